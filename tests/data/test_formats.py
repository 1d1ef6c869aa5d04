import bz2
import gzip
import json
import random
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

from mindtrain.data.config import DataConfig
from mindtrain.data.formats import decoding, document
from mindtrain.data.formats.decoding import zstd
from mindtrain.data.formats.document import Document
from mindtrain.data.formats.readers import read_documents, reading_options
from mindtrain.data.prepare import Corpus
from mindtrain.errors import DataError
from tests.data import forms
from tests.data.forms import FORMS, TEXTS

RARE_WORDS = "鵝，鴨，鷹，鶴，鴿，鴉，鵲，鷗，鷺，鸚鵡，鴛鴦，鵪鶉，鷓鴣。"


@pytest.fixture
def prepared(tmp_path, tokenizer):
    def run(name, content, **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        config = DataConfig((str(tmp_path / name),), cache_dir=str(tmp_path / "cache"), **settings)
        return Corpus(config).prepare(tokenizer, hold_out=False)

    return run


def stream(data):
    return [token for row in data.train for token in row.targets.tolist()]


@pytest.mark.parametrize("chunk", [3, 2**20])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_tokens(prepared, reference_stream, monkeypatch, name, chunk):
    monkeypatch.setattr(decoding, "CHUNK_CHARS", chunk)
    assert stream(prepared(name, FORMS[name])) == reference_stream(TEXTS)


def test_a_field_can_be_named_and_is_never_guessed_among_several(prepared, reference_stream):
    content = forms.jsonl(records := forms.records("answer", question="Why?"))
    with pytest.raises(DataError, match=r"line 1: .*question, answer.*--text-field"):
        prepared("a.jsonl", content)
    for name, data in {"a.jsonl": content, "a.parquet": forms.parquet(records)}.items():
        assert stream(prepared(name, data, text_field="Answer")) == reference_stream(TEXTS)


@pytest.mark.parametrize(
    ("encoding", "likely", "text"),
    [
        ("gbk", "gb18030", "这是我们的中文，不是别的。"),
        ("big5", "big5", "這是我們的中文，不是別的。"),
        ("cp1252", "cp1252", "A café in Zürich"),
    ],
)
@pytest.mark.parametrize("ending", ["txt", "csv", "jsonl"])
def test_a_legacy_encoding_is_named_and_then_read(
    prepared, reference_stream, encoding, likely, text, ending
):
    content = {"txt": text, "csv": f"text\n{text}", "jsonl": f'{{"text": "{text}"}}'}[ending]
    with pytest.raises(DataError, match=rf"a.{ending}, line \d: .*--encoding {likely}"):
        prepared(f"a.{ending}", content.encode(encoding), skip_bad_records=True)
    for saved_as in (encoding, "utf-8"):  # a UTF-8 file beside the others is not garbled
        data = prepared(f"a.{ending}", content.encode(saved_as), encoding=likely)
        assert stream(data) == reference_stream([text])


@pytest.mark.parametrize(
    ("text", "saved_as", "encoding"),
    [
        ("Android 平台 SDK", "gbk", "gbk"),  # These bytes are valid UTF-8 too.
        ("The café’s doors open at nine.", "cp1252", "cp1252"),
        ("A café in Zürich", "utf-8", "gbk"),  # These bytes are valid GBK too.
        ("Привет, 3 × 4", "utf-8", "gbk"),
        ("一，二，三，四，五，六，七。", "big5", "big5"),  # chardet's weak guess is GBK.
    ],
)
def test_bytes_that_look_like_another_encoding(
    prepared, reference_stream, text, saved_as, encoding
):
    data = prepared("a.txt", text.encode(saved_as), encoding=encoding)
    assert stream(data) == reference_stream([text])


def test_only_a_named_encoding_has_another_cache_key_than_version_1():
    path, rest = Path("a.txt"), [False, False]
    assert reading_options(path, DataConfig()) == [".txt", None, None, *rest]
    assert reading_options(path, DataConfig(encoding="gbk")) != [".txt", None, "gbk", *rest]


MANY = "".join(json.dumps({"text": f"line {n} {n**7}"}) + "\n" for n in range(30000)).encode()
BROKEN = {
    "cut.jsonl.gz": (gzip.compress(MANY)[:-9000], r"line 2\d{4}: the archive is cut off"),
    "cut.txt.zst": (zstd.compress(MANY)[:-9], r"line 2\d{4}: the archive is cut off"),
    "cut.jsonl.bz2": (bz2.compress(MANY, 1)[:-9000], r"line 2\d{4}: the archive is cut off"),
    "bad.txt.bz2": (FORMS["a.jsonl.bz2"][:20] + bytes(99), "line 1: the archive is damaged"),
    "cut.arrow": (FORMS["stream.arrow"][:-20], "row 4: not a valid"),
    "cut.json": ('[\n{"text": "a"},\n{"text": "b', "line 3: .*cut off"),
    "ends.json": ('[\n{"text": "a"}', "line 2: .*cut off"),
    "comma.json": ('[\n{"text": "a"}\n{"text": "b"}]', "line 3: .*expected ','"),
    "after.json": ('[{"text": "a"}]\n[]', "line 2: .*more after"),
    "quote.csv": ('id,text\n1,"open\n2,b\n3,c\n', "line 2: broken quoting"),
    "headless.csv": ("some words\nmore words\n", "no header names a text column"),
    "cut.parquet": (FORMS["rows.parquet"][:-20], "not a valid"),
    "not.h5": (b"hello", "not a valid"),
    "deep.json": ("[" + '{"a":' * 10**5, "line 1: .*nesting"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_line_and_cause_and_cannot_be_skipped(prepared, name):
    with pytest.raises(DataError, match=f"{re.escape(name)}.*{BROKEN[name][1]}"):
        prepared(name, BROKEN[name][0], skip_bad_records=True)


DEEP = '{"text": "x", "a": ' + "[" * 101 + "]" * 101 + "}"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": \n{"text": "b"}\n{"other": "x"}'),
        ("a.jsonl", '{"text": "a"}\n{"text": "' + "x" * 3000 + '"}\n{"text": "b"}\n' + DEEP),
        ("a.json", '[{"text": "a"},\n{"text": 5},\n{"text": "b"},\n' + DEEP + "]"),
        ("a.csv", 'id,text\n1,x,y\n2,a\n3,"x"y\n4,b'),
    ],
    ids=["jsonl", "limits", "json", "csv"],
)
def test_skipping_is_opt_in_and_counted(
    prepared, reference_stream, capsys, monkeypatch, name, content
):
    monkeypatch.setattr(document, "MAX_RECORD_CHARS", 1000)
    with pytest.raises(DataError, match=r"line 2: .*--skip-bad-records"):
        prepared(name, content)
    data = prepared(name, content, skip_bad_records=True)
    assert (stream(data), data.documents, data.skipped) == (reference_stream("ab"), 2, 2)
    assert sorted(re.findall(r"line (\d)", capsys.readouterr().err)) == ["2", "4"]


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '["'), ("a.csv", 'text\n"')]
)
def test_an_endless_record_is_refused_at_the_limit(prepared, name, start):
    with pytest.raises(DataError, match="limit of 33,554,432 characters"):
        prepared(name + ".gz", gzip.compress(start.encode()) + gzip.compress(b"x" * 2**20) * 200)


def test_control_tokens_stay_text_unless_parsing_is_on(prepared, tokenizer, capsys):
    content = forms.jsonl([{"text": "<|im_start|>a <unk><|im_end|>"}] * 5)
    start, end, eos = (
        tokenizer.token_id("<|im_start|>"),
        tokenizer.token_id("<|im_end|>"),
        tokenizer.eos_id,
    )
    assert {start, end}.isdisjoint(stream(prepared("a.jsonl", content)))
    assert re.search("10 times.*--parse-control-tokens", capsys.readouterr().err)
    parsed = prepared("a.jsonl", content, parse_control_tokens=True)
    assert stream(parsed) == [start, *tokenizer.encode("a <unk>"), end, eos] * 5


def test_token_files_give_their_tokens(tmp_path, tokenizer, reference_stream):
    def config(tokens):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file["tokens"] = tokens
        return DataConfig((str(tmp_path / "a.h5"),))

    expected = reference_stream(TEXTS)
    data = Corpus(config(np.array(expected, np.int32))).prepare(tokenizer, hold_out=False)
    assert (stream(data), data.documents) == (expected, 4)
    with pytest.raises(DataError, match="--tokenizer openai-community/gpt2"):
        Corpus(config([1, 2])).tokenizer(300)
    with pytest.raises(DataError, match="token 1: id 50256"):
        Corpus(config([1, 50256])).prepare(tokenizer)
    with pytest.raises(DataError, match="itself hold"):
        Corpus(config(h5py.ExternalLink("other.h5", "tokens"))).prepare(tokenizer)


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data) + 1)
        junk = rng.choice(
            [
                b"",
                b'"',
                b"\n",
                b"\0",
                b"[",
                b"}",
                b",",
                b"\\ud800",
                b"\r",
                b"1e999",
                rng.randbytes(2),
            ]
        )
        data[at : rng.choice([at, at + 1, at + len(junk), at + len(junk), at + 9, len(data)])] = (
            junk
        )
    return bytes(data)


@pytest.mark.parametrize("rounds", [25, pytest.param(500, marks=pytest.mark.slow)])
def test_fuzzed_files_give_only_our_own_errors(tmp_path, rounds):
    rng, outcomes = random.Random(rounds), {"read": 0, "refused": 0}
    with h5py.File(tmp_path / "seed.h5", "w") as file:
        file["tokens"] = np.arange(50, dtype=np.int32)
    seeds = FORMS | {"a.txt": TEXTS[1].encode(), "a.h5": (tmp_path / "seed.h5").read_bytes()}
    for name, data in seeds.items():
        for _ in range(rounds):
            (tmp_path / name).write_bytes(mutate(data, rng))
            config = DataConfig(
                skip_bad_records=rng.random() < 0.5, encoding=rng.choice([None, None, "gbk"])
            )
            try:
                for item in read_documents(tmp_path / name, config):
                    if isinstance(item, Document):
                        "".join(item.pieces()).encode()
                outcomes["read"] += 1
            except DataError as error:
                assert name in str(error)
                outcomes["refused"] += 1
    assert min(outcomes.values()) > rounds


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        (
            "a.csv",
            "text\none\nsend a call, text, or mail\ntwo",
            ["one", "send a call, text, or mail", "two"],
        ),
        (
            "a.csv",
            "title,type,review\nFirst,blog,Good\nSecond,article,Bad\nThird,news,Fine",
            ["Good", "Bad", "Fine"],
        ),
        (
            "a.tsv",
            'id\ttext\n1\t"It began\n2\t"Hi," he said\n3\tended."',
            ['"It began', '"Hi," he said', 'ended."'],
        ),
        ("a.txt", "BZh9 starts a bzip2 file.", ["BZh9 starts a bzip2 file."]),
        ("a.txt", "Привет, как дела".encode("utf-16-le"), ["Привет, как дела"]),
        ("a.txt", "一二三，这是中文。\n第二行".encode("utf-16-le"), ["一二三，这是中文。\n第二行"]),
        ("a.jsonl", b'{"text": "a"}\n{"text": "cut \xe4\xb8"}\n{"text": "b"}', ["a", "b"]),
    ],
    ids=lambda value: value if value in ("a.csv", "a.tsv", "a.txt", "a.jsonl") else "",
)
def test_look_alikes_are_read_right(prepared, reference_stream, name, content, texts):
    assert stream(prepared(name, content, skip_bad_records=True)) == reference_stream(texts)


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.json", '{"version": "v1", "data": [{"text": "a"}]}', {}, "no key"),
        ("a.jsonl", '{"key": "doc one", "messages": []}', {}, "has no text"),
        ("a.jsonl", '{"id": 1, "source": "web"}\n{"text": "a"}', {}, "line 1: .*no key"),
        ("a.jsonl", '{"about": "mine"}\n{"text": "a"}', {"skip_bad_records": True}, "line 2"),
        ("a.txt", "안녕하세요 이것은 한국어입니다".encode("cp949"), {}, "--encoding cp949"),
        ("a.txt", "привет, как твои дела сегодня".encode("cp1251"), {}, "--encoding cp1251"),
        (
            "a.txt",
            "這是我們的中文，不是別的。".encode("big5"),
            {"encoding": "gbk"},
            "looks like big5",
        ),
        ("a.txt", RARE_WORDS.encode("big5"), {"encoding": "gbk"}, "looks like big5"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1", {}, "LFS pointer"),
    ],
    ids=range(9),
)
def test_what_would_be_a_guess_is_refused(prepared, name, content, settings, message):
    with pytest.raises(DataError, match=message):
        prepared(name, content, **settings)
