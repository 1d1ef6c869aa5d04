"""Every setting changes the run, or is named."""

import hashlib
import json
import re
import shutil
from contextlib import suppress

import pytest

import mindtrain
from mindtrain.config.names import flag_of
from mindtrain.config.schema import CONFIG_FIELDS
from mindtrain.fields import choices, item_type
from mindtrain.model.presets import preset_settings
from tests.sorting import EXAMPLES, ROLLOUTS
from tests.support import SMALL, command, flags, records, write_records

BASE = SMALL | {"train_steps": 6, "batch_size": 2, "num_layers": 2, "checkpoint_every": 2}
BASE |= {"checkpoint.background": False, "train.eval_rows": 2, "data.val_fraction": 0.05}
# These are the changes that no rule by type would find. $ stands for the folder of the files.
VALUES = {
    "model.preset": "tiny-moe", "model.model_type": "mistral", "model.vocab_size": 330,
    "model.hidden_size": 64, "model.num_heads": 2, "model.num_kv_heads": 1, "model.head_size": 16,
    "model.ffn_size": 32, "model.ffn_ratio": 5, "model.num_layers": 1, "model.max_positions": 64,
    "model.global_layers": 0, "model.no_rope_layers": 0, "model.lora_targets": "q",
    "model.lora_token_ids": 5, "model.dropout": 0.5, "model.trained_length": 64,
    "data.paths": "$/other.jsonl", "data.val_paths": "$/other.jsonl", "data.val_fraction": 0.2,
    "data.weights": 2, "data.text_field": "title", "data.columns": "prompt=title",
    "data.encoding": "gbk", "data.tokenizer": "$/other", "data.special_tokens": "<think>",
    "data.chat_template": "chatml", "data.max_seq_len": 24, "data.cache_dir": "$/run/cache",
    "data.thinking_share": 0.5, "data.curriculum_paths": "$/other.jsonl",
    "objective.teacher": "$/other", "objective.rewards": "exact", "objective.top_p": 0.5,
    "objective.tools": f"{EXAMPLES / 'tools.py'}", "objective.teacher_weight": 0.9,
    "objective.gamma": 0.5, "objective.gae_lambda": 0.5,
    "train.steps": 7, "train.epochs": 0.1, "train.batch_size": 3, "train.global_batch": 4,
    "train.train_for": "5s", "train.earlier_lengths": "2:40", "train.stop_after": 3,
    "train.time_limit": "0.001s", "train.eval_every": 2, "train.eval_rows": 1,
    "train.tasks": "ceval=$/exam", "train.patience": 1,
    "optim.lr": 0.01, "optim.min_lr": 1e-5, "optim.beta1": 0.5, "optim.beta2": 0.5,
    "optim.muon_momentum": 0.5, "optim.decay_fraction": 0.9, "optim.eps": 1e-3,
    "optim.grad_clip": 0.01,
    "backend.name": "ddp", "backend.device": "cuda", "backend.deepspeed_config": "{}",
    "memory.budget": "20GiB",
    "checkpoint.out_dir": "$/run/inner", "checkpoint.run_name": "name", "checkpoint.every": 3,
    "checkpoint.interval": "0.001s", "checkpoint.keep_last": 1, "checkpoint.background": True,
    "checkpoint.resume": True, "checkpoint.new_paths": "$/other.jsonl",
    "checkpoint.init_from": "$/other",
    "tracking.log_every": 4, "tracking.tracker": "tensorboard", "tracking.picture": True,
    "tracking.experiment": "other",
}  # fmt: skip
# These say what to do if something happens, so it must happen.
OCCASIONS = {
    "data.encoding": {"data": "$/gbk.txt"},
    "data.skip_bad_records": {"data": "$/broken.jsonl"},
    "data.shift_rows": {"data": "$/short.txt"},
    "train.epochs": {"train_steps": "null"},
    "train.patience": {"eval_every": 1, "lr": 0.2},
    "checkpoint.interval": {"keep_last": 0},
    "checkpoint.background": {"report_memory": True},
    "backend.zero_stage": {"backend": "single"},
    "backend.deepspeed_config": {"backend": "single"},
}
# A run writes these two for its reader. The last is tried in tests/training, as it takes a minute.
NOT_TRIED = ("train.rationale", "train.automatic", "backend.compile")
# These describe the weights to the commands that read them, and so show only in a checkpoint.
OF_THE_MODEL = ("model_type", "trained_length", "is_base", "max_positions")
VARYING = re.compile(r"^(step \d|saved|memory:|Training a tok).*\n|[\d.]+ [GM]iB", re.M)


def other_value(key):
    field = CONFIG_FIELDS[key]
    usual = (
        preset_settings("tiny").get(field.name, field.default) if "model." in key else field.default
    )
    if key in VALUES:
        return VALUES[key]
    if choices(field):
        return next(choice for choice in reversed(choices(field)) if choice != usual)
    if item_type(field) is bool:
        return not usual
    return (usual or 1) + 1 if item_type(field) is int else (usual or 1) * 2


@pytest.fixture(scope="module")
def files(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    texts = [json.loads(line)["text"] for line in corpus.read_text().splitlines()]
    texts = [*texts[:9], *(f"{text}<|im_end|>" for text in texts)]
    write_records(folder / "data.jsonl", [{"text": t, "title": t[::-1]} for t in texts + texts[:9]])
    write_records(folder / "other.jsonl", [{"text": text.upper()} for text in texts])
    (folder / "broken.jsonl").write_text(corpus.read_text() + "{broken\n")
    (folder / "gbk.txt").write_text("\n".join(texts), "gbk")
    (folder / "short.txt").write_text(texts[0] * 3)
    (folder / "exam/val").mkdir(parents=True)
    (folder / "exam/val/logic_val.csv").write_text("id,question,A,B,C,D,answer\n0,a,1,2,3,4,B\n")
    mindtrain.fit(BASE | {"data": folder / "other.jsonl", "out_dir": folder / "other"})
    return folder


def outcome(capsys, files, settings, *more):
    """All that a user could see of a run, except its times and the settings that it records."""
    shutil.rmtree(run := files / "run", ignore_errors=True)
    words = flags(**{"data": "$/data.jsonl", "out_dir": "$/run"} | settings)
    status, _, said = command(
        capsys, "fit", *(str(w).replace("$", str(files)) for w in (*words, *more))
    )
    seen = {"status": status, "files": sorted(str(p.relative_to(run)) for p in run.glob("*/*"))}
    seen["files"] += sorted(path.name for path in run.glob("*"))
    with suppress(OSError, mindtrain.MindtrainError):
        seen["records"] = [
            {
                key: value
                for key, value in record.items()
                if "_per_s" not in key and "bytes" not in key
            }
            for record in records(run, "step")
        ]
        weights = max(run.glob("checkpoints/*/model.safetensors")).read_bytes()
        model = mindtrain.load(run)[0].config
        seen["model"] = hashlib.sha256(weights).digest(), [getattr(model, n) for n in OF_THE_MODEL]
        seen["template"] = mindtrain.load(run)[1].chat_template
    return seen, said


def is_named(key, said):
    lines = [line for line in said.splitlines() if re.search("not used|^error|Not using", line)]
    spellings = flag_of(key), key, key.partition(".")[2].replace("_", "-"), key.split(".")[1]
    return any(spelling.lower() in line.lower() for spelling in spellings for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize("section", sorted({key.split(".")[0] for key in CONFIG_FIELDS}))
def test_every_setting_changes_the_run_or_is_named(section, files, capsys):
    bases, silent, wrongly_named = {}, [], []
    for key in (k for k in CONFIG_FIELDS if k.startswith(f"{section}.") and k not in NOT_TRIED):
        settings = BASE | OCCASIONS.get(key, {})
        if str(settings) not in bases:
            bases[str(settings)] = outcome(capsys, files, settings)
        before, said_before = bases[str(settings)]
        given = {
            name: value
            for name, value in settings.items()
            if flag_of(key) not in (f"--{name}", f"--{name.replace('_', '-')}")
        }
        after, said = outcome(capsys, files, given, f"--{key}", other_value(key))
        is_said = VARYING.sub("", said) != VARYING.sub("", said_before)
        if f"{flag_of(key)} is not used" in said:
            wrongly_named += [key] if after != before else []
        elif after["status"] > before["status"]:
            silent += [] if is_named(key, said) or str(other_value(key)) in said else [key]
        elif after == before and not is_said:
            silent.append(key)
    assert (silent, wrongly_named) == ([], [])


@pytest.mark.parametrize(
    ("given", "named", "cure"),
    [
        ({"model.num_experts": 4}, "--model.num_experts", {"use_moe": True}),
        ({"optim.muon_momentum": 0.5}, "--optim.muon_momentum", {"optimizer": "muon"}),
        (
            {"optim.decay_fraction": 0.5, "schedule": "cosine"},
            "--optim.decay_fraction",
            {"schedule": "wsd"},
        ),
        ({"min_lr": 1e-5, "schedule": "constant"}, "--min-lr", {"schedule": "cosine"}),
        ({"dpo_beta": 0.5}, "--dpo-beta", None),
        ({"data.val_fraction": 0.5, "val_data": "$/other.jsonl"}, "--data.val_fraction", None),
    ],
)
def test_it_is_named_once_and_not_where_it_is_used(given, named, cure, files, capsys):
    base = SMALL | {"train_steps": 1}
    assert outcome(capsys, files, base | given)[1].count(f"{named} is not used") == 1
    if cure:
        assert "not used" not in outcome(capsys, files, base | given | cure)[1]


def test_only_what_the_user_has_said_is_named(fit, trained, tmp_path, capsys):
    settings = {"init_from": trained, "train_steps": 3}
    run = fit(**settings, stop_after=1)
    again = ["--config", run / "config.yaml", "--out-dir", tmp_path / "again"]
    for words in (["--resume", run, "--stop-after", 2], again):
        assert "not used" not in command(capsys, "fit", *words)[2]
    said = command(capsys, "fit", "--resume", run, "--init-from", trained)[2]
    assert "--init-from is not used" in said
    (own := tmp_path / "own.yaml").write_text("model: {preset: tiny, num_experts: 8}\n")
    assert "--model.num_experts is not used" in command(capsys, "plan", "--config", own)[2]


def test_ppos_settings_are_named_in_grpo(reinforce, capsys):
    reinforce(train_steps=1, gae_lambda=0.5, max_turns=2, group_size=ROLLOUTS["group_size"])
    said = capsys.readouterr().err
    assert re.findall(r"(\S+) is not used", said) == ["--gae-lambda", "--max-turns"]


def test_plan_and_verify_name_what_they_do_without(corpus, capsys):
    words = [*flags(model="tiny", vocab_size=320, hidden_size=32, time_limit="2h"), "--data"]
    said = command(capsys, "plan", *words, "hf://datasets/a/b")[2]
    assert "--time-limit is not used by `plan`" in said and "--data is not used to count" in said
    said = command(capsys, "verify", *words, corpus, "--max-seq-len", 32, "--verify-steps", 1)[2]
    assert "--time-limit is not used by `verify`" in said


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("generate --temperature 0 --top-k 5 --seed 3", "--top-k, --seed are"),
        ("chat --prompt a --batch-size 4", "--batch-size is"),
        ("chat --prompt a --max-turns 2", "--max-turns is"),
        ("generate --top-k 5 --seed 3", None),
    ],
)
def test_a_commands_own_flags_are_named_too(line, named, assistant, capsys):
    said = command(capsys, *line.split(), "--checkpoint", assistant, "--max-new-tokens", 1)[2]
    assert re.findall(r"^(.*) not used", said, re.M) == ([named] if named else [])
