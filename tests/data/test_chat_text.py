"""What stays text, what is read as structure, and what the run says where it could be either."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mindtrain.data.chat import cells
from mindtrain.data.chat.columns import Columns
from mindtrain.data.chat.conversations import RecordReader
from mindtrain.data.chat.examples import REMARKS, UNUSED, read_examples
from mindtrain.data.config import DataConfig
from mindtrain.data.formats.document import RecordError
from mindtrain.data.sources.iterables import spool
from mindtrain.data.storage.shards import SourceRecord
from mindtrain.errors import DataError
from tests.data.test_chat_findings import ANSWERED, ASKED, CALL, PLAIN, prepare, reply  # noqa: F401
from tests.support import write_records

TEXT = {"type": "text", "text": "Hello"}
TWO_ROUNDS = {"messages": [ASKED, ANSWERED | {"content": "wrong"}, ASKED, ANSWERED]}


class Read:
    def __init__(self, file, pairs=False, columns=None):
        stats = SourceRecord()
        [(_, self.sides)] = read_examples(file, DataConfig(columns=columns), pairs, stats)
        self.texts = [message["content"] for message in self.sides[-1].messages]
        self.learned = [self.texts[i] for i in self.sides[-1].target_turns]
        self.remarks = "\n".join(stats.findings.get(REMARKS, ()))
        self.unused = {name: tally[1] for name, tally in stats.findings.get(UNUSED, {}).items()}


@pytest.fixture
def read(tmp_path):
    def run(record, ending="jsonl", **options):
        file = tmp_path / f"a.{ending}"
        if ending == "csv":
            pd.DataFrame([record]).to_csv(file, index=False)
        else:
            write_records(file, [record])
        return Read(file, **options)

    return run


@pytest.mark.parametrize(
    "value",
    [
        TEXT,
        [TEXT],
        ANSWERED,
        {"speaker": "user", "text": "Hello"},
        [{"speaker": "user", "text": "Hello"}],
        [{"type": "text", "text": {"content": "x"}}],
    ],
    ids=str,
)
def test_json_in_a_string_is_the_users_text(read, value):
    text = json.dumps(value)
    assert read({"instruction": text, "output": text}).texts == [text, text]
    assert read({"messages": ["a", text]}).learned == [text]


@pytest.mark.parametrize(
    "result",
    [
        [{"text": "hit one"}, {"text": "hit two"}],
        [TEXT, {"type": "button"}],
        json.dumps([{"type": "text", "value": "Bob"}]),
        json.dumps(TEXT),
    ],
    ids=str,
)
def test_a_tools_own_json_is_kept(read, result):
    text = result if isinstance(result, str) else json.dumps(result)
    for content, expected in ((result, text), (text, text), (json.dumps([TEXT]), "Hello")):
        turns = [ASKED, CALL, {"role": "tool", "content": content}, ANSWERED]
        assert read({"messages": turns}).texts[2] == expected


def json_column(name):
    """This is how a pyarrow of any version can write Arrow's JSON type."""
    metadata = {"ARROW:extension:name": "arrow.json", "ARROW:extension:metadata": ""}
    return pa.field(name, pa.string(), metadata=metadata)


@pytest.mark.parametrize("ending", ["parquet", "arrow"])
def test_arrows_json_type_is_decoded_and_keeps_its_nulls(read, tmp_path, ending):
    calls = [{"name": "f", "arguments": {"a": None}}]
    turns = [ASKED | {"content": [TEXT]}, ANSWERED | {"tool_calls": calls}]
    rows = [{k: v if k == "role" else json.dumps(v) for k, v in turn.items()} for turn in turns]
    message = pa.struct([("role", pa.string()), json_column("content"), json_column("tool_calls")])
    schema = pa.schema([("messages", pa.list_(message)), json_column("system")])
    table = pa.Table.from_pylist([{"messages": rows, "system": '"Be brief."'}], schema)
    file = tmp_path / f"a.{ending}"
    with (pq.ParquetWriter if ending == "parquet" else pa.ipc.new_stream)(file, schema) as writer:
        writer.write_table(table)
    assert Read(file).sides == read({"messages": turns, "system": "Be brief."}).sides


def test_a_datasets_json_feature_keeps_its_nulls(tmp_path):
    class Json: ...

    class List:
        feature = {"own": Json(), "padded": {"a": "int"}}  # noqa: RUF012

    class Dataset(list):
        features = {"calls": List()}  # noqa: RUF012

    file = spool(Dataset([{"calls": [{"own": {"a": None}, "padded": {"a": None}}]}]), str(tmp_path))
    assert json.loads(file.read_bytes()) == {"calls": [{"own": {"a": None}, "padded": {}}]}


@pytest.mark.parametrize(
    ("more", "learned"),
    [
        ({"reasoning_steps": ["one", "two"], "answer": "a"}, "a"),
        ({"answers": {"text": ["a", "the a"], "answer_start": [1, 0]}}, "a"),
        ({"completion": [{"text": "a"}]}, "a"),
        ({"completion": [TEXT]}, "Hello"),
        ({"completion": ANSWERED}, "the cat"),
    ],
)
def test_what_pandas_wrote_is_read_as_from_json(read, more, learned):
    table, lines = (read({"question": "q"} | more, ending) for ending in ("csv", "jsonl"))
    assert (table.sides, table.unused, table.learned) == (lines.sides, lines.unused, [learned])


@pytest.mark.parametrize("text", ["['good', 'bad']", '[{"text": "a"}]', "{'name': 'Bob'}"])
def test_a_cell_that_may_be_the_answer_stays_text_with_a_remark(read, text):
    found = read({"instruction": "q", "output": text}, "csv")
    assert (found.learned, "in 'output' stays text" in found.remarks) == ([text], True)


def test_ranked_cells_images_and_numpys_numbers(read):
    ranked = read({"instruction": "q", "output": ["good", "bad"]}, "csv", pairs=True)
    assert (ranked.learned, ranked.remarks) == (["bad"], "")
    with pytest.raises(DataError, match="is not text"):
        read({"prompt": [{"type": "image", "image": "a.png"}, TEXT], "completion": "a"}, "csv")
    for zero in (np.float64(0), np.int64(0), np.False_):
        turns = [ASKED, ANSWERED | {"weight": zero}, ASKED, ANSWERED | {"content": "np.True_"}]
        assert read({"messages": turns}, "csv").learned == ["np.True_"]


def test_an_unclosed_string_is_scanned_once():
    text = json.dumps({"html": '<a href="x">y</a> ' * 50})[:-5]
    assert [found.lastgroup for found in cells._NUMPY.finditer(text)] == ["item", "unclosed"]
    with pytest.raises(RecordError, match="not valid JSON"):
        cells.parsed(text, "it")


def test_a_reply_has_a_limit_on_marked_parts(prepare):  # noqa: F811
    parts = [{"text": "a dog ", "loss": False}, {"text": "the cat "}]
    said = prepare([reply(content=parts * 128)] * 2)[1]
    assert "What 'loss' marks in replies is given, not learned: 2 conversations" in said
    assert "line 1: A reply has 129 parts" in prepare([reply(content=parts * 129)] * 2)[1]


@pytest.mark.parametrize(
    ("record", "learned", "remark"),
    [
        ({"text": "Human: a\n\nAssistant: b\nHuman: c\nAssistant: d"}, ["b", "d"], "no blank line"),
        ({"text": "Human: a\nAssistant: b\n\nHuman: c\n\nAssistant: d"}, ["b", "d"], "no blank"),
        ({"text": "Human: a\n\nAssistant: b\nHuman: c"}, ["b\nHuman: c"], "stays its text"),
        ({"text": "User: a\nAssistant: b\nuser: root\nid: 1"}, ["b\nuser: root\nid: 1"], "stays"),
        ({"text": "System: s\nUSER: a\nAssistant: b"}, ["b"], ""),
        (
            {"chat": "USER: a\n\n\nASSISTANT: b\n\n\nFUNCTION RESPONSE: {}\n\n\nASSISTANT: c"},
            ["b", "c"],
            "",
        ),
        (
            {
                "prompt": "Human: a\n\nAssistant: b\n\nHuman: c",
                "chosen": "Assistant: d",
                "rejected": "Assistant: e",
            },
            ["d"],
            "",
        ),
        ({"prompt": "Human: a", "response": " Assistant: b"}, ["b"], ""),
        ({"prompt": "Human: a\nAssistant: b", "response": "polite"}, ["polite"], "stays one turn"),
        ({"prompt": "Who signs?", "response": "Assistant: Bo"}, ["Assistant: Bo"], ""),
    ],
)
def test_transcripts(read, record, learned, remark):
    found = read(record)
    assert (found.learned, remark in found.remarks) == (learned, True)
    assert bool(found.remarks) == bool(remark)


@pytest.mark.parametrize(
    ("mark", "key"),
    [
        *(({key: False}, key) for key in ("calc_loss", "has_loss", "is_target", "train_on")),
        ({"skip": True}, "skip"),
        ({"metadata": {"weight": 0}}, "metadata.weight"),
    ],
)
def test_a_marked_reply_is_given_and_its_key_named(read, mark, key):
    found = read({"messages": [ASKED, ANSWERED | {"content": "wrong"} | mark, ASKED, ANSWERED]})
    assert (found.learned, f"What {key!r} marks" in found.remarks) == (["the cat"], True)


@pytest.mark.parametrize("ending", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("record", "learned", "remark"),
    [
        (PLAIN | {"masked": True}, [], "What 'masked' marks"),
        (TWO_ROUNDS | {"mask": [False, True]}, ["wrong"], "What 'mask' marks"),
        (TWO_ROUNDS | {"mask": [False, True, False, False]}, ["the cat"], "What 'mask' marks"),
        (PLAIN | {"mask": [False, True]}, ["the cat"], "'mask' is not read"),
        (PLAIN | {"mask": 1}, ["the cat"], "'mask' is not read"),
        (PLAIN | {"weight": "[kg]"}, ["the cat"], "'weight' is not read"),
        (reply(graded=0), ["the cat"], "'graded' is not read"),
    ],
)
def test_a_mark_is_honoured_or_named(read, record, learned, remark, ending):
    found = read(record, ending)
    assert (found.learned, remark in found.remarks) == (learned, True)


@pytest.mark.parametrize(
    ("record", "unused"),
    [
        (reply(tool_calls=[{"name": "f", "thought": "why"}]), {"'thought' in a tool call": 3}),
        (
            reply(tool_calls=[{"type": "function", "function": {"name": "f", "x": "why"}}]),
            {"'x' in a tool call": 3},
        ),
        (
            {"conversation": [{"q": "b", "a": "c"}, {"q": "d", "note": "why"}]},
            {"'note' in a round": 3},
        ),
        (PLAIN | {"numbers": "12, 13, 14", "score": "9"}, {"'numbers'": 10}),
        ({"question": "q", "choices": ["3", "four"], "answer": "B"}, {"'choices'": 5}),
    ],
)
def test_text_that_is_left_is_counted(read, record, unused):
    assert read(record).unused == unused


def test_a_calls_kwargs_are_its_arguments(read):
    calls = [[{"name": "f", key: {"a": "b"}}] for key in ("kwargs", "arguments")]
    assert read(reply(tool_calls=calls[0])).sides == read(reply(tool_calls=calls[1])).sides


def test_the_first_of_several_rejected_replies_is_taken(read):
    found = read(PLAIN | {"rejected_response": ["r1", "r22"]}, pairs=True)
    assert (found.learned, list(found.unused.values())) == (["r1"], [3])


def test_words_and_switches_are_not_confused(read):
    record = {"question": "q", "answer": "a", "label": "no", "system": False, "history": 0}
    for ending in ("jsonl", "csv"):
        assert read(record | {"tools": False}, ending).texts == ["q", "a"]
    assert read(reply(label="no")).learned == ["the cat"]


def test_choices_join_the_prompt_only_as_in_axolotl():
    record = {"question": "q", "choices": ["b", "c"], "solution": "c"}
    for named, prompt in (({}, 'q\n- "b"\n- "c"'), ({"prompt": "question"}, "q")):
        assert RecordReader(record, Columns(named)).conversation().messages[0]["content"] == prompt


def test_a_cell_that_names_a_column_is_no_header(tmp_path):
    (tmp_path / "a.csv").write_text("title,body\nHow?,Thus.\nWhy?,answer\n")
    with pytest.raises(DataError, match=r"Its columns are title, body\..*--columns"):
        Read(tmp_path / "a.csv")


def test_two_texts_may_name_their_source(read):
    pair = {"chosen": "The sky is blue.", "rejected": "The sky is green.", "source": "web"}
    assert read(pair, pairs=True).texts == ["The sky is", " green."]
