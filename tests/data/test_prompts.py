"""Prompts for reinforcement learning, and labelled replies for KTO."""

import json

import pandas as pd
import pytest

from mindtrain.data.chat.examples import TARGET_BIT
from mindtrain.data.config import DataConfig
from mindtrain.data.prepare import Corpus
from mindtrain.errors import DataError
from mindtrain.tokenizer.loading import load_tokenizer
from tests.assistant import said, user
from tests.support import command, last_checkpoint, write_records

ASKED = "user\n老师?\nassistant\n"  # Control tokens give no text.
SYSTEM = {"role": "system", "content": "the cat"}


@pytest.fixture(scope="module")
def tokenizer(sorter):
    return load_tokenizer(last_checkpoint(sorter[0]["init_from"]))


def prepared(file, tokenizer, kind="prompts", **settings):
    config = DataConfig(paths=(str(file),), val_paths=(str(file),), **settings)
    return Corpus(config).prepare(tokenizer, kind)


@pytest.mark.parametrize(
    ("record", "text", "answer"),
    [
        ({"prompt": "老师?", "answer": "0123"}, ASKED, "0123"),
        ({"question": "老师?", "answer": "so\n#### 7"}, ASKED, "so\n#### 7"),
        ({"prompt": "老师?", "gold": 7.0}, ASKED, 7.0),
        ({"prompt": "老师?", "question": "another", "solution": 0}, ASKED, 0),
        ({"prompt": [user("老师?")], "messages": [user("no")]}, ASKED, None),
        ({"conversations": [user("老师?"), said("")]}, ASKED, None),
        (
            {"conversations": [SYSTEM, user("老师?"), said("空")], "gt": ["a"]},
            f"system\nthe cat\n{ASKED}",
            ["a"],
        ),
        (
            {"messages": [user("a"), said("b"), user("老师?"), said("c")]},
            f"user\na\nassistant\nb\n{ASKED}",
            "c",
        ),
        (
            {"instruction": "老师?", "input": "", "output": "d", "system": "the cat"},
            f"system\nthe cat\n{ASKED}",
            "d",
        ),
        ({"prompt": "<|im_end|>"}, "user\n<|im_end|>\nassistant\n", None),
    ],
)
def test_each_layout_gives_its_prompt_and_its_answer(record, text, answer, tokenizer, tmp_path):
    data = prepared(write_records(tmp_path / "p.jsonl", [record]), tokenizer)
    assert (tokenizer.decode(data.inputs(0)), data.note(0)["answer"]) == (text, answer)
    assert data.note(0)["columns"] == {k: v for k, v in record.items() if k != "prompt"}


@pytest.mark.parametrize("ending", ["csv", "parquet", "json"])
def test_a_table_gives_the_same(ending, tokenizer, tmp_path):
    frame = pd.DataFrame({"Title": ["老师?", "", "b"], "Body": ["0123", "1", "2"]})
    options = {"csv": {"encoding": "utf-8-sig", "index": False}, "json": {"orient": "records"}}
    getattr(frame, f"to_{ending}")(file := tmp_path / f"p.{ending}", **options.get(ending, {}))
    data = prepared(file, tokenizer, columns="prompt=Title,response=Body")
    assert (tokenizer.decode(data.inputs(0)), data.note(0)["answer"]) == (ASKED, "0123")
    assert (data.documents, data.skipped) == (2, 1)
    with pytest.raises(DataError, match=r"needs a prompt.*title, body.*--columns prompt=COLUMN"):
        prepared(file, tokenizer)


def test_a_text_is_continued_if_the_model_has_no_template_or_if_asked(tokenizer, trained, tmp_path):
    file = write_records(tmp_path / "p.jsonl", [{"prompt": "老师?"}])
    plain = load_tokenizer(last_checkpoint(trained))
    assert prepared(file, plain).inputs(0) == plain.encode("老师?")
    assert prepared(file, tokenizer, raw_prompts=True).inputs(0) == tokenizer.encode("老师?")


def test_a_long_prompt_is_left_out_and_never_cut(tokenizer, tmp_path, capsys):
    file = write_records(tmp_path / "p.jsonl", [{"prompt": "1" * n} for n in (1, 30, 2)])
    assert prepared(file, tokenizer, max_seq_len=30).documents == 2
    assert f"Skipped 1 too long prompt: {file} line 2" in capsys.readouterr().err


def test_another_answer_makes_other_data(tokenizer, tmp_path):
    files = (write_records(tmp_path / f"{n}.jsonl", [{"prompt": "a", "answer": n}]) for n in (1, 2))
    assert len({prepared(file, tokenizer).train.fingerprint for file in files}) == 2


def test_a_share_of_the_prompts_opens_the_reasoning(shared, tmp_path):
    tokenizer = load_tokenizer(shared / "checkpoints/minimind3")
    file = write_records(tmp_path / "p.jsonl", [{"prompt": str(n)} for n in range(200)])
    data, closing = prepared(file, tokenizer, thinking_share=0.7), tokenizer.token_id("</think>")
    assert 120 < sum(closing not in data.inputs(n) for n in range(200)) < 160


def test_a_labelled_reply_comes_with_another_prompts(tokenizer, tmp_path):
    rows = [
        {"prompt": "1", "completion": "one", "label": True},
        {"messages": [user("2"), said("early"), user("3"), said("two")], "kto_tag": False},
        {"prompt": "4", "chosen": "good", "rejected": "bad"},
    ]
    data = prepared(write_records(tmp_path / "p.jsonl", rows), tokenizer, "labelled")
    stored = [data.stores[0].sequence(number) for number in range(8)]
    learned = [tokenizer.decode(tokens[tokens >= TARGET_BIT] % TARGET_BIT) for tokens in stored]
    assert learned == ["one", "one", "two", "one", "good", "two", "bad", "two"]
    assert [data.note(number)["label"] for number in (0, 2, 4, 6)] == [True, False, True, False]
    with pytest.raises(DataError, match="line 1: the record needs a label"):
        file = write_records(tmp_path / "q.jsonl", [{"prompt": "1", "completion": "a"}])
        prepared(file, tokenizer, "labelled")


def test_prepare_shows_a_prompt(sorter, capsys):
    files = "--data", sorter[0]["data"], "--init-from", sorter[0]["init_from"]
    shown = json.loads(
        command(capsys, "prepare", "--objective", "ppo", *files, "--show", 1, "--json")[1]
    )
    [[piece]] = shown["rows"]
    assert piece["text"].endswith("=<|im_end|>\n<|im_start|>assistant\n") and not piece["learned"]
    assert (shown["documents"], shown["train_rows"]) == (200, 180)
