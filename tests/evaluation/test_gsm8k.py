import itertools
import json
import random

import pytest
import torch

import mindtrain
from mindtrain.data.config import DataConfig
from mindtrain.evaluation import gsm8k
from tests.support import command, write_records

SOLUTION = "So 3 + 4 = 7.\n#### 1,250"


@pytest.mark.parametrize(
    ("text", "strict", "flexible"),
    [
        (" It is 7.\n#### 1250", True, True),
        ("#### 1,250.\n#### 3", True, False),
        ("She pays $1,250.", False, True),
        ("1250.0", False, False),
        ("1250 is it...", False, False),  # The harness takes those dots for the last number.
        ("", False, False),
    ],
)
def test_answers_are_read_as_the_harness_reads_them(text, strict, flexible):
    assert [gsm8k.is_right(text, SOLUTION, way) for way in (True, False)] == [strict, flexible]


def test_pass_at_k_is_the_share_of_all_choices_of_k():
    answers = [["1250", "1", "1250", "2", "3"], ["1"] * 5]
    result = gsm8k.grade_answers([gsm8k.Problem("?", SOLUTION)] * 2, answers)
    for k in (1, 2, 4, 5):
        choices = [c for texts in answers for c in itertools.combinations(texts, k)]
        share = sum("1250" in choice for choice in choices) / len(choices)
        low, high = result[f"pass@{k}_interval"]
        assert result[f"pass@{k}"] == pytest.approx(share) and low < share < high
    assert (result["acc"], result["acc_strict"]) == (pytest.approx(0.2), 0)


def test_examples_are_drawn_from_the_train_split_as_the_harness_draws_them(tmp_path):
    train = [{"question": f"q{n}", "answer": f"#### {n}"} for n in range(20)]
    write_records(tmp_path / "train.jsonl", train)
    write_records(tmp_path / "test.jsonl", [{"question": "Why?", "answer": SOLUTION}] * 3)
    problems, rng = (
        gsm8k.read_problems(DataConfig(paths=(str(tmp_path),)), 2, 2),
        random.Random(1234),
    )
    assert len(problems) == 2
    for problem in problems:
        shown = "".join(
            f"Question: {e['question']}\nAnswer: {e['answer']}\n\n" for e in rng.sample(train, 2)
        )
        assert problem.prompt == f"{shown}Question: Why?\nAnswer:"


def test_the_command_gives_greedy_answers_or_samples(trained, assistant, tmp_path, capsys):
    rows = [{"question": "2+3?", "answer": "#### 5"}, {"prompt": "Count.", "gold": 6.0}]
    words = "eval", "--task", "gsm8k", "--data", write_records(tmp_path / "q.jsonl", rows), "--json"

    def answered(run, *more):
        status, out, said = command(capsys, *words, "--checkpoint", run, *more)
        assert status == 0, said
        return json.loads(out)

    model, tokenizer = mindtrain.load(trained)
    ids = prompt = tokenizer.encode("Question: 2+3?\nAnswer:")
    while len(ids) < len(prompt) + 8 and ids[-1] != tokenizer.eos_id:
        ids = [*ids, int(model(torch.tensor([ids]))[0, -1].argmax())]
    short = "--max-new-tokens", 8
    assert answered(trained, *short)["answers"][0] == [tokenizer.decode(ids[len(prompt) :])]
    first, again, other = (
        answered(trained, *short, "--samples", 4, "--seed", s) for s in (0, 0, 1)
    )
    assert first == again != other and len(set(first["answers"][0])) > 1
    assert answered(assistant, "--chat")["acc"] == 0.5
    assert "--samples is for" in command(capsys, "eval", "--data", "a", "--samples", 2)[2]
    write_records(tmp_path / "q.jsonl", [{"text": "a"}])
    assert "q.jsonl, line 1: a question of" in command(capsys, *words, "--checkpoint", trained)[2]
