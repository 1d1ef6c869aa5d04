import datetime
import errno
import io
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow
import pytest

from mindtrain.data.config import DataConfig
from mindtrain.data.formats.readers import read_documents
from mindtrain.data.prepare import Corpus
from mindtrain.data.sources.iterables import spool
from mindtrain.errors import DataError
from tests.data.forms import TEXTS

CHATS = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": t}] for t in TEXTS]
PAIRS = [{"prompt": "Hi", "chosen": text, "rejected": "No."} for text in TEXTS]
DOCUMENTS = [{"text": text} for text in TEXTS]
EXTRAS = {"n": np.int64(1), "vector": np.ones(2), "day": datetime.date(2020, 1, 1)}


@pytest.mark.parametrize(
    ("items", "records", "kind"),
    [
        (TEXTS, DOCUMENTS, "text"),
        ([{"text": np.str_(text), **EXTRAS} for text in TEXTS], DOCUMENTS, "text"),
        (CHATS, [{"messages": chat} for chat in CHATS], "conversations"),
        (np.array(CHATS), [{"messages": chat} for chat in CHATS], "conversations"),
        (PAIRS, PAIRS, "pairs"),
    ],
)
def test_an_iterable_gives_the_tokens_of_its_file(tmp_path, tokenizer, items, records, kind):
    file = tmp_path / "a.jsonl"
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    from_iterable, from_file = (
        Corpus(DataConfig((str(path),))).prepare(tokenizer, kind)
        for path in (spool(iter(items), str(tmp_path)), file)
    )
    assert from_iterable.sha256 == from_file.sha256


def test_a_map_style_dataset_ends_at_its_length_whatever_the_encoding(tmp_path):
    class Cyclic:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            assert index < 100
            return {"items": ["x"], "text": "word " * 1000 * (1 + index % 2)}

    documents = read_documents(spool(Cyclic(), str(tmp_path)), DataConfig(encoding="utf-16"))
    assert [len("".join(document.chunks)) for document in documents] == [5000, 10000]


def test_ranks_share_one_file_that_is_named_by_its_content(tmp_path, documents):
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(spool, [documents] * 4, [str(tmp_path)] * 4))
    assert paths == set(tmp_path.glob("iterables/*")) and len(paths) == 1
    assert spool(documents[1:], str(tmp_path)) not in paths


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter([]), "no items.*only once"),
        ("some text", "not a str.*in a list"),
        ({"train": TEXTS}, r"data\['train'\]"),
        (set(TEXTS), "sorted"),
        (lambda: TEXTS, "call it"),
        (["a", "b", [1, 2]], r"index 2 is \[1, 2\]"),
        (pyarrow.table({"text": TEXTS}), "to_pylist"),
        ([{"input_ids": [1, 2]}], "index 0 holds token ids"),
        (["a", {"text": b"b"}], "index 1 .* bytes"),
        (map(Path.read_text, [Path("missing.txt")]), "failed at index 0.*missing.txt"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(tmp_path, data, message):
    with pytest.raises(DataError, match=message):
        spool(data, str(tmp_path))
    assert not list(tmp_path.glob("iterables/*"))


def test_a_full_disk_mentions_endless_iterables(tmp_path, monkeypatch):
    class Full(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "open", lambda *_: Full())
    with pytest.raises(DataError, match=r"No space left.*islice"):
        spool(itertools.repeat("a"), str(tmp_path))
