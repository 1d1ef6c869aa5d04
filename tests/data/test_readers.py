import json
import random

import pytest

from mindtrain.data.config import DataConfig
from mindtrain.data.formats import decoding, readers
from mindtrain.errors import DataError
from mindtrain.tokenizer.base import split_into_pieces

TEXTS = ["First line\n\n  第二行 😀", "a line\u2028separator"]
CLEAN = {
    ".txt": TEXTS[0] + "\n",
    ".jsonl": "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS),
}
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16-without-bom": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank-lines": lambda text: f"\n\n{text}\n\n".encode(),
    "no-final-newline": lambda text: text[:-1].encode(),
}


def read(path, content, **settings):
    path.write_bytes(content)
    documents = readers.read_documents(path, DataConfig(**settings))
    return ["".join(document.pieces()) for document in documents]


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("suffix", CLEAN)
def test_ordinary_files_read_as_clean_ones(tmp_path, monkeypatch, suffix, form):
    monkeypatch.setattr(decoding, "CHUNK_CHARS", 1)
    texts = read(tmp_path / f"语 料{suffix.upper()}", SAVED_AS[form](CLEAN[suffix]))
    assert texts == (TEXTS if suffix == ".jsonl" else TEXTS[:1])


def test_the_text_field_is_found_or_named(tmp_path):
    path = tmp_path / "a.jsonl"
    assert read(path, b'{"id": 1, "Text": "a"}\n  \n{"TEXT": "x", "text": "b"}') == ["a", "b"]
    assert read(path, b'{"text": "x", "body": "c\\r\\n"}', text_field="body") == ["c\r\n"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "broken JSON.*repair"),
        (b"[" * 100_000, "nesting is deeper"),
        (b'["text"]', "not a JSON object"),
        (b'{"texts": "a"}', "text-field. Did you mean texts"),
        (b'{"text": 3}', "not a string"),
        (b'{"text": "\\udc80"}', "lone surrogate"),
        ('{"text": "你好，世界"}'.encode("gbk"), "--encoding gb18030"),
        ('{"text": "café au lait"}'.encode("cp1252"), "--encoding cp1252"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_names_file_line_and_cure(tmp_path, line, message):
    with pytest.raises(DataError, match=rf"bad\.jsonl, line 3: .*{message}"):
        read(tmp_path / "bad.jsonl", b'{"text": "a"}\n\n' + line)


def test_bad_bytes_deep_in_a_text_file_name_their_line(tmp_path):
    with pytest.raises(DataError, match="line 300001: these bytes"):
        read(tmp_path / "bad.txt", b"line\r\n" * 300_000 + b"\xff")
    with pytest.raises(DataError, match="line 2: these bytes"):
        read(tmp_path / "cut.txt", "a\nb".encode("utf-16")[:-1])


@pytest.mark.parametrize("suffix", CLEAN)
def test_damaged_files_give_only_our_own_errors(tmp_path, suffix):
    rng = random.Random(0)
    for _ in range(300):
        content = bytearray(rng.choice(list(SAVED_AS.values()))(CLEAN[suffix]))
        start = rng.randrange(len(content))
        content[start : start + rng.randrange(4)] = rng.randbytes(rng.randrange(4))
        try:
            "".join(read(tmp_path / f"fuzz{suffix}", content)).encode()
        except DataError as error:
            assert ", line " in str(error)


def test_pieces_do_not_depend_on_the_chunks(documents):
    text = "".join(documents[:20]) + "无" * 200
    pieces = list(split_into_pieces([text], 50))
    assert "".join(pieces) == text
    assert max(map(len, pieces)) == 50
    assert list(split_into_pieces(iter(text), 50)) == pieces
