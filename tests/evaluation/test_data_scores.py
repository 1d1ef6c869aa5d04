"""`eval` on each kind of data that `fit` takes."""

import json

import pytest
import torch
import torch.nn.functional as F

import mindtrain
from tests.support import command, records, write_records

PAIRS = [
    {"prompt": f"a dog {n}", "chosen": "the cat sees a dog.", "rejected": "zq " * (1 + n % 3)}
    for n in range(7)
]


@pytest.fixture
def score(capsys):
    def run(checkpoint, data, *more):
        words = ["--checkpoint", checkpoint, "--data", data, "--json", *more]
        status, out, said = command(capsys, "eval", *words)
        return json.loads(out) if status == 0 else said

    return run


@torch.no_grad()
def reply_losses(run, side):
    """Each reply's summed loss and tokens, with ChatML written out."""
    model, tokenizer = mindtrain.load(run)
    start, end = map(tokenizer.token_id, ("<|im_start|>", "<|im_end|>"))
    for pair in PAIRS:
        asked = [start, *tokenizer.encode(f"user\n{pair['prompt']}"), end, *tokenizer.encode("\n")]
        asked += [start, *tokenizer.encode("assistant\n")]
        reply = [*tokenizer.encode(pair[side]), end]
        logits = model(torch.tensor([asked + reply]))[0, len(asked) - 1 : -1]
        yield F.cross_entropy(logits, torch.tensor(reply), reduction="sum").item(), len(reply)


def test_without_flags_it_finds_the_kind_and_matches_plain_torch(trained, score, tmp_path):
    good, bad = (torch.tensor(list(reply_losses(trained, side))) for side in ("chosen", "rejected"))
    losses = [(each[:, 0].sum() / each[:, 1].sum()).item() for each in (good, bad)]
    chats = [{"prompt": pair["prompt"], "response": pair["chosen"]} for pair in PAIRS]
    labelled = [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair in PAIRS
        for side in ("chosen", "rejected")
    ]
    for kind, rows in {"conversations": chats, "pairs": PAIRS, "labelled": labelled}.items():
        found = score(trained, write_records(tmp_path / "a.jsonl", rows), "--max-seq-len", 64)
        assert (found["kind"], found["n"]) == (kind, len(rows))
        assert found["loss"] == pytest.approx(losses[0], rel=1e-4)
        assert found.get("rejected_loss", losses[1]) == pytest.approx(losses[1], rel=1e-4)
        if kind == "pairs":
            wins = good[:, 0] / good[:, 1] < bad[:, 0] / bad[:, 1]
            assert found["accuracy"] == pytest.approx(wins.float().mean().item())


@pytest.mark.parametrize("objective", ["sft", "dpo", "orpo", "simpo", "kto", "reward"])
def test_a_runs_own_data_gets_its_held_out_loss(objective, fit, trained, score, tmp_path):
    data = write_records(tmp_path / "pairs.jsonl", PAIRS)
    run = fit(objective=objective, init_from=trained, data=data, val_data=data, max_seq_len=64)
    expected, found = records(run, "val_loss")[-1], score(run, data, "--objective", objective)
    assert found["loss"] == pytest.approx(expected["val_loss"], rel=1e-3)
    assert found.get("accuracy") == expected.get("val_accuracy")
    assert objective == "sft" or score(run, data) == found


def test_prompts_get_the_runs_held_out_reward(reinforce, sorter, score, tmp_path):
    data = tmp_path / "few.jsonl"
    data.write_text("".join(sorter[0]["data"].read_text().splitlines(keepends=True)[:5]))
    run = reinforce(val_data=data, train_steps=1)
    expected = records(run, "val_reward")[-1]
    assert score(run, data)["reward"] == pytest.approx(expected["val_reward"])
    found = score(run, data, "--reward", "exact", "--limit", 5)
    assert found["reward"] == pytest.approx(expected["val_reward/exact"])


def test_what_is_missing_is_named(trained, score, tmp_path, capsys):
    asked = write_records(tmp_path / "asked.jsonl", [{"prompt": "a"}])
    assert "Add --reward" in score(trained, asked)
    pairs = write_records(tmp_path / "pairs.jsonl", PAIRS)
    assert "no reward model" in score(trained, pairs, "--objective", "reward")
    words = ["--checkpoint", trained, "--data", pairs, "--objective", "dpo", "--max-seq-len", 64]
    assert "--reference" in command(capsys, "eval", *words)[2]
    assert "dpo loss 0.6931" in command(capsys, "eval", *words, "--reference", trained)[1]
