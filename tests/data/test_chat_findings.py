"""What a run learns from unusual records, and what it says about the text that it leaves out."""

import json
import math

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mindtrain.data.chat.conversations import is_conversation
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.data.config import DataConfig
from mindtrain.data.prepare import Corpus
from mindtrain.errors import ConfigError, DataError
from mindtrain.tokenizer.loading import load_tokenizer
from tests.data.forms import read_conversation, read_pair
from tests.data.test_conversations import learned_text
from tests.support import command, last_checkpoint, write_records

ASKED, ANSWERED = {"role": "user", "content": "a dog"}, {"role": "assistant", "content": "the cat"}
PLAIN = {"messages": [ASKED, ANSWERED]}
CALL = {"role": "tool_call", "content": '{"name": "f", "arguments": {}}'}
CALLED = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
FORGETFUL = (
    "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] | trim }}<|im_end|>"
    "{% endfor %}{{ '<|im_start|>assistant\n' * add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def own(trained):
    return load_tokenizer(last_checkpoint(trained))


@pytest.fixture
def prepare(trained, tmp_path, capsys):
    """Runs the command on a file or on records, and returns its result and what it said."""

    def run(data, *words, objective="sft", tokenizer=None):
        file = write_records(tmp_path / "a.jsonl", data) if isinstance(data, list) else data
        words += ("--tokenizer", tokenizer or last_checkpoint(trained), "--objective", objective)
        status, out, said = command(capsys, "prepare", "--data", file, "--json", *words)
        return None if status else json.loads(out), said

    return run


def reply(**fields):
    return {"messages": [ASKED, ANSWERED | fields]}


@pytest.mark.parametrize(
    ("record", "learned"),
    [
        (
            reply(
                content="the cat sees 老师",
                train_detail=[
                    {"begin_offset": 0, "end_offset": 6, "train": False},
                    {"begin_offset": 7, "end_offset": 11, "train": True},
                ],
            ),
            "sees",
        ),
        (reply(content=[{"text": "a dog", "train": False}, {"text": " sees a dog"}]), "sees a dog"),
        ({"messages": [ASKED, ANSWERED | {"loss": False}, CALL]}, CALLED),
        ({"messages": [ASKED, ANSWERED, CALL | {"loss": False}, CALL]}, "the cat"),
        ({"prompt": [ASKED, ANSWERED], "completion": "sees"}, "sees"),
        ({"chosen": [ASKED], "completion": [ANSWERED]}, "the cat"),
        ({"prompt": "a", "completions": ["b", "c"], "labels": [True, True]}, "b\nc"),
        ({"question": "a", "choices": ["b", "c"], "solution": "c"}, "c"),
        ({"article": "a", "summary": "b"}, "b"),
        ({"conversations": ["a", "b"]}, "b"),
        ({"prompt": "a", "response": "b", "reasoning": "on"}, "b"),
        ({"prompt": "a", "response": "b", "cot": "<think>c</think>"}, "<think>\nc\n</think>\n\nb"),
        ({"prompt": "a", "response": "Human: b\n\nAssistant: c"}, "Human: b\n\nAssistant: c"),
        ({"prompt": "a", "response": "[{'role': 'admin'}]"}, "[{'role': 'admin'}]"),
        ({"prompt": "a", "response": "['b', 'c']"}, "['b', 'c']"),
    ],
)
def test_what_is_learned(own, record, learned):
    assert learned_text(own, record).strip() == f"{learned}<|im_end|>"


def test_two_texts_give_their_shared_words_as_the_prompt():
    implicit = read_pair({"chosen": "The sky is blue.", "rejected": "The sky is black."})
    assert implicit == read_pair(
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " black."}
    )


@pytest.mark.parametrize(
    ("keys", "is_chat"),
    [
        ("q a", True),
        ("input reasoning_content content", True),
        ("question content", False),
        ("article summary", False),
        ("text problem solution", False),
    ],
)
def test_a_corpus_is_not_taken_for_chats(keys, is_chat):
    assert is_conversation(dict.fromkeys(keys.split(), "words")) == is_chat


def test_a_tools_result_that_is_not_parts_stays_json():
    hits = [{"text": "a", "score": None}]
    record = {"messages": [ASKED, CALL, {"role": "tool", "content": hits}, ANSWERED]}
    assert read_conversation(record).messages[2]["content"] == json.dumps(hits)


def test_what_a_template_drops_is_counted_also_from_the_cache(prepare, own, tmp_path):
    own.with_chat_template(FORGETFUL).save(tmp_path / "forgetful")
    # Each text that is dropped is also in a turn that is kept.
    thinking = ANSWERED | {"content": "<think>my friend</think>\nthe cat"}
    records = [{"system": "a dog", "messages": [ASKED, thinking, ASKED, thinking]}] * 3
    result, said = prepare(records, tokenizer=tmp_path / "forgetful")
    assert result["dropped_chars"] == 3 * len("a dog" + "my friend")
    place = f"in 3 conversations, first at {tmp_path / 'a.jsonl'} line 1"
    assert f"dropped 15 characters of system prompts {place}" in said
    assert f"dropped 27 characters of reasoning (<think> blocks) {place}" in said
    assert prepare(records, tokenizer=tmp_path / "forgetful") == (result, said)
    assert prepare(records)[0]["dropped_chars"] == 0


def test_unused_text_is_named_also_from_the_cache(prepare):
    records = [
        PLAIN | {"id": "first", "score": "9.5", "prompt": "a dog"},
        PLAIN | {"notes": {"why": "because"}},
        reply(critique="weak", weight=0.5),
        {"prompt": "a", "chosen": "b", "rejected": "worse"},
    ]
    result, said = prepare(records)
    assert result["unused_chars"] == len("because" + "weak" + "worse")
    for name in ("'notes'", "'critique' in a message", "'rejected'"):
        assert f"The text of {name} is not used" in said
    assert "A loss weight other than 0 counts as 1: 1 conversation" in said
    assert prepare(records) == (result, said)


@pytest.mark.parametrize("empty", ["", " ", None, math.nan])
def test_empty_cells_are_skipped_and_never_spelled(prepare, empty):
    good = {"instruction": "a dog", "output": "the cat"}
    records = [
        good,
        good | {"input": None if empty == " " else empty, "system": math.nan},
        good | {"instruction": empty},
        {"messages": [ASKED, ANSWERED, ASKED | {"content": empty}, ANSWERED]},
        good | {"output": empty},
        good | {"loss": False},
    ]
    result, said = prepare(records)
    assert result["sha256"] == prepare([good, good])[0]["sha256"]
    assert "Skipped 2 conversations with an empty user turn" in said
    assert "Skipped 2 conversations with nothing to learn" in said


def test_a_null_that_the_user_wrote_is_kept_and_arrows_maps_are_objects(prepare, tmp_path):
    def calling(arguments):
        return [reply(tool_calls=[{"name": "f", "arguments": arguments}])] * 2

    said = prepare(calling({"x": None}), "--show", 1)[1]
    assert '{"x": null}' in said
    assert "is learned as null" in said
    call = pa.struct({"name": pa.string(), "arguments": pa.map_(pa.string(), pa.int64())})
    message = pa.struct({"role": pa.string(), "content": pa.string(), "tool_calls": pa.list_(call)})
    table = pa.Table.from_pylist(calling([("x", 1)]), pa.schema({"messages": pa.list_(message)}))
    pq.write_table(table, tmp_path / "a.parquet")
    from_table, from_records = prepare(tmp_path / "a.parquet")[0], prepare(calling({"x": 1}))[0]
    from_table["sources"][0]["name"] = "a.jsonl"
    assert from_table == from_records


def test_columns_read_any_other_layout(prepare, tmp_path):
    file, expected = tmp_path / "faq.csv", prepare([PLAIN] * 2)[0]["sha256"]
    file.write_text("My FAQ\n\nTitle;Body;Tag\n" + "a dog;the cat;pets\n" * 2)
    said = prepare(file)[1]
    assert "Its columns are title, body, tag." in said
    assert "--columns prompt=COLUMN,response=COLUMN" in said
    assert prepare(file, "--columns", "prompt=Title, response=body")[0]["sha256"] == expected
    assert prepare(file, "--columns", "prompt=body,response=title")[0]["sha256"] != expected
    assert "Did you mean body?" in prepare(file, "--columns", "prompt=title,response=bodi")[1]
    said = prepare(file, "--columns", "prompt=title,response=body,system=rules")[1]
    assert "There is no column 'rules'" in said

    swapped = {"output": "a dog", "input": "the cat", "context": "not named"}
    result, said = prepare([swapped] * 2, "--columns", "prompt=output,response=input")
    assert (result["sha256"], "'context' is not used" in said) == (expected, True)
    log = {"log": [{"who": "Client", "says": "a dog"}, {"who": "Agent", "says": "the cat"}]}
    named = "messages=log,role=who,content=says,user=client,assistant=agent"
    assert prepare([log] * 2, "--columns", named)[0]["sha256"] == expected
    said = prepare([{"text": "a dog " * 99}] * 9, "--columns", named, objective="pretrain")[1]
    assert "--columns is not used" in said


@pytest.mark.parametrize("columns", ["prompt", "promt=a", "prompt=a,prompt=b", "response="])
def test_malformed_columns_are_refused(columns):
    with pytest.raises(ConfigError, match="PART=COLUMN"):
        DataConfig(columns=columns)


@pytest.mark.parametrize(
    ("record", "objective", "problem"),
    [
        (reply(mask=1), "sft", "tools disagree"),
        (reply(loss="maybe"), "sft", "Make it true or false"),
        (reply(train_detail=[{"train": False}]), "sft", "needs begin_offset"),
        (reply(content=[{"type": "image_url", "image_url": "a.png"}]), "sft", "is not text"),
        (PLAIN | {"loss_mask": [0, 1, 1]}, "sft", "one value for each message"),
        ({"messages": [{"role": "user", "says": "a"}]}, "sft", "--columns role=who"),
        ({"messages": "[print('a')]"}, "sft", "not valid JSON"),
        ({"messages": "[" * 150 + "]" * 150}, "sft", "nesting"),
        ({"prompt": json.dumps([ASKED, ANSWERED])[:-9], "response": "a"}, "sft", "not valid JSON"),
        ({"ask": "Why?", "chosen": "It is so", "rejected": "It is not"}, "dpo", "are ask, chosen"),
        (PLAIN, "dpo", "chosen=COLUMN,rejected=COLUMN"),
    ],
)
def test_a_doubtful_record_is_refused_with_its_line(prepare, record, objective, problem):
    result, said = prepare([record], objective=objective)
    assert (result, "a.jsonl, line 1: " in said, problem in said) == (None, True, True), said


def test_segments_take_no_template(prepare):
    segments = [{"label": False, "text": "a dog"}, {"label": True, "text": "老师<|im_end|>"}]
    assert "stay text: <|im_end|> (2)" in prepare([{"segments": segments}] * 2)[1]
    said = prepare([{"segments": segments}] * 2, "--parse-control-tokens", "--show", 1)[1]
    assert "given   'a dog'\n  learned '老师<|im_end|>'" in said


def test_packed_rows_keep_their_tokens_and_mask(own, tmp_path):
    rng = np.random.default_rng(0)
    tokens, mask = rng.integers(3, 300, (5, 16), np.int32), rng.integers(0, 2, (5, 16), np.int8)

    def corpus(**arrays):
        with h5py.File(tmp_path / "sft_packed.h5", "w") as file:
            file.update(arrays)
        return Corpus(DataConfig((str(tmp_path / "sft_packed.h5"),), max_seq_len=16))

    packed = corpus(tokens=tokens, loss_mask=mask)
    data = packed.prepare(own, "conversations")
    rows = [rows[i] for rows in (data.train, data.val) for i in range(len(rows))]
    assert np.array_equal([row.input_ids for row in rows], tokens[:, :-1])
    assert np.array_equal([row.targets for row in rows], np.where(mask, tokens, -100)[:, 1:])
    assert packed.holds_conversations()
    template = ChatTemplate(own.with_chat_template(packed.default_chat_template(own)))
    assert template.render([ASKED], prompt=True) == "<|user|>\na dog<|endoftext|><|assistant|>\n"
    for kind, problem in (("text", "Add --objective sft"), ("pairs", "no preference pairs")):
        with pytest.raises(DataError, match=problem):
            packed.prepare(own, kind)
    with pytest.raises(DataError, match=r"row 1: id \d+ is not among"):
        corpus(tokens=tokens + 50_000, loss_mask=mask).prepare(own, "conversations")
    with pytest.raises(DataError, match="`tokens` and `loss_mask`"):
        corpus(tokens=tokens, loss_mask=mask[1:]).prepare(own, "conversations")


@pytest.mark.parametrize(
    ("name", "objective", "shown"),
    [
        ("turn_marked_no_loss.jsonl", "sft", ["WRONG<|im_end|>\\n", "learned 'It is 2."]),
        ("reasoning_column.jsonl", "sft", ["learned 'THOUGHT"]),
        ("distilled_columns.jsonl", "sft", ["learned 'THOUGHT", "是0。<|im_end|>'"]),
        ("tool_calls.parquet", "sft", ['"arguments": {"city": "Lund"}}']),
        ("tool_result_in_parts.jsonl", "sft", ["<tool_response>\\nSUNNY\\n"]),
        ("tool_roles.jsonl", "sft", ["<tool_response>\\nSUNNY\\n"]),
        ("human_assistant_pairs.jsonl", "sft", ["learned '第0个回答", "learned '没有了。"]),
        ("history_q_a.csv", "sft", ["learned '你好！", "learned '第0个回答"]),
        ("transcript_pairs.jsonl", "dpo", ["learned 'A pear.", "learned 'A brick."]),
        ("rejected_response.jsonl", "dpo", ["learned 'A pear.", "learned 'A brick."]),
    ],
)
def test_reported_cases(prepare, shared, name, objective, shown):
    file, tokenizer = shared / "cases" / name, shared / "checkpoints/minimind3"
    said = prepare(file, "--show", 9, objective=objective, tokenizer=tokenizer)[1]
    assert [text for text in shown if text not in said] == []
