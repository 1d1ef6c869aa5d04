"""The steps that `plan` shows, and what it finds odd about them."""

import json

import pytest

from mindtrain.training.assembly import counting
from tests.support import SMALL, command, flags, records

SHAPE = {key: SMALL[key] for key in ("model", "hidden_size", "vocab_size", "max_seq_len")}


def plan(capsys, **settings):
    status, out, said = command(capsys, "plan", *flags(**SHAPE | settings), "--json")
    assert status == 0, said
    return json.loads(out), said


def test_it_counts_the_steps_that_fit_takes(fit, corpus, capsys, monkeypatch):
    settings = {"data": corpus, "epochs": 2.5, "batch_size": 2, "grad_accum": 2}
    steps = records(fit(**settings))[-1]["step"]
    found, said = plan(capsys, **settings)
    assert (found["train_steps"], found["tokens_per_step"], found["warnings"]) == (steps, 128, [])
    assert f"128 tokens a step, for {steps} steps" in said
    monkeypatch.setattr(counting, "_MOST_BYTES", 100)
    found, said = plan(capsys, **settings)
    assert steps / 2 < found["train_steps"] < 2 * steps and "by the files' size" in said


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"train_steps": 3}, "3 steps are too few"),
        ({"global_batch": 10**6}, "more than any model gains from"),
        ({"train_steps": 100, "warmup_steps": 500}, "never reaches its rate"),
        ({"train_steps": 20, "batch_size": 1}, "too few for a new model"),
        ({"global_batch": 512, "data": True}, "the data has only"),
        ({"train_steps": 1000, "data": True}, "will memorise"),
    ],
)
def test_it_warns_of_a_length_that_makes_no_sense(settings, warning, corpus, capsys):
    found, said = plan(capsys, **settings | ({"data": corpus} if "data" in settings else {}))
    assert warning in said and any(warning in text for text in found["warnings"])


def test_data_that_is_elsewhere_does_not_stop_a_plan(capsys):
    found, said = plan(capsys, data="on-the-server.jsonl")
    assert found["train_steps"] is None and "--data is not used to count the steps" in said
