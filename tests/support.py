"""Small runs, and ways to compare them."""

import json
import random
import subprocess
import sys
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from mindtrain.cli.main import main
from mindtrain.data.loading.batch import Batch
from mindtrain.kernels.choice import REFERENCES
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.model.layout import Layout
from mindtrain.optim.base import optimizer_spec, parameters_of
from mindtrain.optim.shares import Saved, Share
from tests.advice import unusable_flags

ROOT = Path(__file__).resolve().parents[1]
SMALL = {
    "model": "tiny",
    "hidden_size": 32,
    "vocab_size": 320,
    "max_seq_len": 32,
    "train_steps": 4,
    "log_every": 1,
    "lr": 3e-3,
    "tracker": "none",
    "tracking.picture": False,
    "device": "cpu",
}


def random_gpt(config, seed=0, std=0.02, kernels=None):
    spec = gpt_spec(config)
    return spec.load(spec.initial_weights(seed, std), kernels=kernels)


def make_optimizer(config, groups, kernels=REFERENCES, dtype=torch.float32):
    spec = optimizer_spec(config)
    optimizer = spec.build(groups, kernels, False, dtype)
    spec.allocate_state(optimizer, parameters_of(optimizer))
    return optimizer


def export_state(config, optimizer, weight):
    """One whole parameter's optimizer state, by slot, as a checkpoint would hold it."""
    slots = optimizer_spec(config).export(optimizer, Share(weight, Layout.whole(weight.shape)))
    return {slot: piece.values.clone() for slot, piece in slots}


def restore_state(config, optimizer, weight, state):
    def read(slot):
        return (
            Saved(state[slot].shape, lambda box: state[slot][box.slices]) if slot in state else None
        )

    optimizer_spec(config).restore(optimizer, Share(weight, Layout.whole(weight.shape)), read)


def before_each_step(monkeypatch, action):
    """Calls action(trainer, step) at the start of each step, where no callback runs."""
    from mindtrain.training.trainer import Trainer

    take = Trainer.train_step

    def watched(trainer, *arguments):
        action(trainer, trainer.step + 1)
        return take(trainer, *arguments)

    monkeypatch.setattr(Trainer, "train_step", watched)


def write_corpus(path, documents=60, seed=0):
    rng = random.Random(seed)
    subjects = ["the cat", "a dog", "my friend", "小猫", "老师", "the old sailor"]
    verbs = ["sees", "follows", "paints", "喜欢", "看见"]

    def sentence():
        return f"{rng.choice(subjects)} {rng.choice(verbs)} {rng.choice(subjects)}."

    texts = (" ".join(sentence() for _ in range(rng.randint(2, 9))) for _ in range(documents))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def packed_batch(rows, length, vocabulary, seed=0, first_number=0):
    """`rows`: the sizes of each row's sequences. A sequence's first target is not learned."""
    ids, targets = torch.randint(
        vocabulary, (2, len(rows), length), generator=torch.Generator().manual_seed(seed)
    )
    positions, sequences = torch.ones_like(ids), torch.full((len(rows), 256), -1)
    for row, sizes in enumerate(rows):
        positions[row, : sum(sizes)] = torch.tensor([n for size in sizes for n in range(size)])
        sequences[row, : len(sizes)] = first_number + torch.arange(len(sizes))
        targets[row, sum(sizes) :] = -100
        first_number += len(sizes)
    lengths = torch.tensor([sum(sizes) for sizes in rows])
    return Batch(ids, targets.masked_fill(positions == 0, -100), lengths, positions, sequences)


def flags(**settings):
    return [word for key, value in settings.items() for word in (f"--{key}", str(value))]


def records(run, key="loss"):
    lines = (Path(run) / "metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if key in record]


def series(run, key):
    return [record[key] for record in records(run, key)]


def last_checkpoint(run):
    return max((Path(run) / "checkpoints").glob("step-*"))


def tensors(run):
    """Read by the safetensors library and as docs/formats.md says, not by our own reader."""
    found = {}
    for path in last_checkpoint(run).glob("*.safetensors"):
        stem, _, rank = path.stem.partition(".")
        stem = "model" if stem == "base" else stem
        with safe_open(path, "pt") as file:
            shapes = file.metadata()
        for entry, values in load_file(path).items():
            if not rank:
                found[f"{stem}/{entry}"] = values
                continue
            name, start = entry.rsplit("@", 1)
            whole = torch.full(json.loads(f"[{shapes[name]}]"), torch.nan).to(values.dtype)
            place = zip(json.loads(f"[{start}]"), values.shape, strict=True)
            whole = found.setdefault(f"{stem}/{name}", whole)
            whole[tuple(slice(at, at + size) for at, size in place)] = values
    return found


def assert_identical_runs(first, second):
    for key in ("step", "loss", "grad_norm", "lr", "tokens"):
        assert [r[key] for r in records(first)] == [r[key] for r in records(second)], key
    ours, theirs = tensors(first), tensors(second)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not ours[name].equal(theirs[name])] == []


def command(capsys, *words):
    """Runs the command line in this process: status, standard output and standard error."""
    capsys.readouterr()
    status = main(words := [str(word) for word in words])
    out, said = capsys.readouterr()
    # So every test of an error checks its advice too.
    assert not (unusable := unusable_flags(words, said)), unusable
    return status, out, said


def process(*words, timeout=300, **options):
    words = [sys.executable, "-m", *map(str, words)]
    return subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)
