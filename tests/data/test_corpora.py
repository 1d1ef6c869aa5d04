"""Corpora as other tools leave them: zips, WikiExtractor's folders, saved data sets and .bin."""

import gzip
import io
import json
import random
import stat
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

from mindtrain.data.config import DataConfig
from mindtrain.data.formats import document, flat_tokens
from mindtrain.data.formats.readers import read_records, reading_options
from mindtrain.data.prepare import Corpus, check_sources
from mindtrain.data.sources import archives
from mindtrain.data.sources.files import find_sources
from mindtrain.errors import DataError
from mindtrain.evaluation.exams import read_exam
from tests.data import forms
from tests.data.forms import FORMS, TEXTS, saved_dataset, zipped
from tests.data.test_formats import mutate, stream
from tests.support import command

CHATS = [
    {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}]}
    for text in TEXTS
]
OTHERS = [{"text": "one"}, {"text": "two"}]


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINDTRAIN_CACHE", str(tmp_path / ".cache"))

    def files(contents):
        for name, content in contents.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)

    return files


@pytest.fixture
def tokens(tokenizer):
    def read(*paths, **settings):
        check_sources(config := DataConfig(paths, **settings))
        return stream(Corpus(config).prepare(tokenizer, hold_out=False))

    return read


def found(pattern, **options):
    return [file.as_posix() for file in find_sources([pattern], None, **options).files]


@pytest.mark.parametrize("pattern", ["in/a.ZIP", "in", "in/*.ZIP"])
def test_a_zip_reads_as_its_folder(write, tokens, reference_stream, capsys, pattern):
    members = {
        "语料/z.txt": "The last.",
        "语料/rows.parquet": FORMS["rows.parquet"],
        "语料/a.csv.gz": FORMS["a.csv.GZ"],
        "语料/AA/wiki_00": forms.articles(["The first."]),
        **saved_dataset(OTHERS, "语料\\saved\\"),
        "__MACOSX/语料/._z.txt": b"\0\5\26\7",
        "语料/.DS_Store": b"\0",
        "README.md": "About",
        "photo.png": b"x",
        "more.zip": zipped({"a.txt": "no"}),
    }
    write({"in/a.ZIP": zipped(members)})
    expected = reference_stream(["The first.", *TEXTS, *TEXTS, "one", "two", "The last."])
    assert tokens(pattern) == tokens(pattern) == expected
    said = capsys.readouterr().err
    assert said.count("Unpacking") == 1
    for name in ("__MACOSX", "README.md", "photo.png", "more.zip"):
        assert f" in/a.ZIP/{name}" in said
    write({"in/a.ZIP": zipped({"a.txt": "New."}, zipfile.ZIP_LZMA)})
    assert tokens(pattern) == reference_stream(["New."])


@pytest.mark.parametrize(
    "copy", [{"in/a/b/c.txt": "Edited."}, {"in/b/c.txt": "Words."}], ids=["own folder", "beside"]
)
def test_a_zip_is_left_out_beside_its_copy_or_without_data(write, copy):
    write({"in/a.zip": zipped({"b/c.txt": "Words."}), "in/b.zip": zipped({"a.png": "x"})} | copy)
    assert found("in") == list(copy)
    assert found("in/*.zip") == ["in/a.zip"]
    with pytest.raises(DataError, match=r"b\.zip holds no data"):
        found("in/b.zip")


def test_members_stay_in_the_cache_and_a_link_is_no_text(write, tokens, reference_stream):
    link = zipfile.ZipInfo("link.txt")
    link.external_attr = stat.S_IFLNK << 16
    write({"a.zip": zipped({"../../a.txt": "Words.", link: "a.txt"})})
    assert tokens("a.zip") == reference_stream(["Words."])
    assert [path.parent.name for path in Path().rglob("a.txt")] == ["a.zip"]


def with_header_byte(content, offset, value):
    at = content.index(b"PK\1\2") + offset
    return content[:at] + bytes([value]) + content[at + 1 :]


STORED = zipped({"a.txt": "Some words."}, zipfile.ZIP_STORED)
BAD_ZIPS = {
    "cut off or damaged": STORED[:-9],
    "damaged .*CRC": STORED.replace(b"Some", b"Same"),
    "needs a password": with_header_byte(STORED, 8, 1),
    "compression method": with_header_byte(STORED, 10, 9),
    "two files of one name, such as a.txt": zipped({"a.txt": "a", "./a.txt": "b"}),
    "limit of 3": zipped({f"{n}.txt": "a" for n in range(4)}),
    "over 200 times": zipped({"a.txt": "a" * 10**6}),
    r"/b\.jsonl, line 2: broken JSON": zipped({"b.jsonl": '{"text": "a"}\n{'}),
}


@pytest.mark.parametrize("message", BAD_ZIPS)
def test_a_bad_zip_is_named_with_its_cause(write, tokens, monkeypatch, message):
    monkeypatch.setattr(archives, "MAX_MEMBERS", 3)
    monkeypatch.setattr(archives, "ANY_RATIO_BYTES", 10**5)
    write({"a.zip": BAD_ZIPS[message]})
    with pytest.raises(DataError, match=rf"a\.zip.*{message}"):
        tokens("a.zip")
    assert not list(Path().rglob("*.partial"))


def test_fuzzed_zips_give_only_our_own_errors(write):
    rng, refused = random.Random(0), 0
    for method in [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA] * 70:
        write({"a.zip": mutate(zipped({"a/语.jsonl": forms.jsonl(), "b.txt": "b"}, method), rng)})
        try:
            find_sources(["a.zip"], Path(".cache"))
        except DataError as error:
            refused += "a.zip" in str(error)
    assert refused > 150


@pytest.mark.parametrize("path", ["chats.zip", "saved", "saved.zip"])
def test_chats_give_the_same_rows_in_every_container(write, tokenizer, path):
    halves = {"1.jsonl": forms.jsonl(CHATS[:2]), "2.parquet": forms.parquet(CHATS[2:])}
    write({"a.jsonl": forms.jsonl(CHATS), "chats.zip": zipped(halves)})
    write(saved_dataset(CHATS, "saved/") | {"saved.zip": zipped(saved_dataset(CHATS))})
    corpus, plain = Corpus(DataConfig((path,))), Corpus(DataConfig(("a.jsonl",)))
    assert corpus.holds_conversations()
    assert len({c.prepare(tokenizer, "conversations").sha256 for c in (corpus, plain)}) == 1


def test_wikiextractors_forms_give_the_same_articles(write, tokens, reference_stream, capsys):
    texts = ["AT&T: 1 < 2, ?a&copy=1 and &lt;\n</doc>", "", "Second."]
    escaped = ["AT&amp;T: 1 &lt; 2, ?a&amp;copy=1 and &amp;lt;\n&lt;/doc&gt;", "", "Second."]
    write({"a/AA/wiki_00": forms.articles(texts), "a/LICENSE": "Not data."})
    write({"b/AA/wiki_00": forms.jsonl([{"id": "1", "title": "T", "text": t} for t in escaped])})
    assert tokens("a") == tokens("b/*/wiki_*") == reference_stream(texts[::2])
    assert capsys.readouterr().err.count("Skipped 1 empty") == 2
    write({"wiki_00": '<doc id="1">\nIt has no title.\n</doc>'})
    assert tokens("wiki_00") == reference_stream(["It has no title."])


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        ('<doc id="2">\nCut\n', "line 7: .*no </doc>"),
        ("stray\n", "line 7: .*outside <doc>"),
        (forms.articles(["long\n" * 30]), "line 7: .*longer than the limit"),
    ],
    ids=["unclosed", "stray", "long"],
)
def test_a_broken_article_stops_the_run_or_is_skipped(
    write, tokens, reference_stream, monkeypatch, middle, message
):
    monkeypatch.setattr(document, "MAX_RECORD_CHARS", 100)
    write({"wiki_00": forms.articles(["a"]) + middle + forms.articles(["b"])})
    with pytest.raises(DataError, match=message):
        tokens("wiki_00")
    assert tokens("wiki_00", skip_bad_records=True) == reference_stream("ab")


@pytest.mark.parametrize("pattern", ["saved", "saved/*", "saved/*.arrow", "."])
def test_a_saved_data_set_gives_only_its_own_shards(write, tokens, reference_stream, pattern):
    leftovers = ("saved/cache-0743e98f69798d96.arrow", "saved/data-00000-of-00001.arrow")
    write(saved_dataset(forms.records(), "saved/") | dict.fromkeys(leftovers, forms.arrow(OTHERS)))
    assert tokens(pattern) == reference_stream(TEXTS)
    Path("saved/data-00001-of-00002.arrow").unlink()
    with pytest.raises(DataError, match=r"00001-of-00002\.arrow is missing"):
        tokens(pattern)


def test_another_state_file_is_data_and_old_indices_are_refused(write, tokens, reference_stream):
    write({"a/state.json": json.dumps(OTHERS), **saved_dataset(OTHERS, "b/")})
    assert tokens("a") == reference_stream(["one", "two"])
    state = json.loads(Path("b/state.json").read_text())
    write({"b/state.json": json.dumps(state | {"_indices_data_files": [{"filename": "i.arrow"}]})})
    with pytest.raises(DataError, match="flatten_indices"):
        tokens("b")


def test_held_out_splits_are_not_trained_on_unless_named(write, tokens, reference_stream, capsys):
    write({"d/dataset_dict.json": "{}", **saved_dataset(forms.records(), "d/train_sft/")})
    write(saved_dataset(OTHERS, "d/test_sft/") | saved_dataset(OTHERS, "d/validation/"))
    assert tokens("d") == tokens("d/**/*.arrow") == reference_stream(TEXTS)
    assert "held-out split, for --val-data): d/test_sft/" in capsys.readouterr().err
    assert tokens("d/test_sft") == tokens("d/val*") == reference_stream(["one", "two"])
    assert {Path(f).parent.name for f in found("d", held_out=True)} == {"test_sft", "validation"}


def test_values_that_datasets_stores_as_json_are_parsed(write):
    item = pa.field("item", pa.string(), metadata={"ARROW:extension:name": "arrow.json"})
    schema = pa.schema({"messages": pa.list_(item), "note": pa.string()})
    rows = [{"messages": list(map(json.dumps, chat["messages"])), "note": "[1]"} for chat in CHATS]
    write({"a.arrow": forms.arrow(rows, schema=schema)})
    records = read_records(Path("a.arrow"), DataConfig(), ["messages"])
    assert [record.fields for record in records] == [chat | {"note": "[1]"} for chat in CHATS]


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int32", "int64"])
def test_flat_token_files_need_their_own_dtype(write, tokens, reference_stream, monkeypatch, dtype):
    monkeypatch.setattr(flat_tokens, "_TOKENS_PER_READ", 16)
    ids = np.array(reference_stream(TEXTS) * 4, dtype)
    raw = ids.tobytes()
    header = np.array([20240520, 1, len(ids)] + [0] * 253, "<i4").tobytes()
    write({"a.bin": raw, "b.bin.gz": gzip.compress(raw), "c.bin": header + raw})
    assert tokens("*.bin", "b.bin.gz", token_dtype=dtype) == ids.tolist() * 3
    for wrong in (None, "uint16", "uint32", "int64"):
        if not wrong or np.dtype(wrong).itemsize != ids.itemsize:
            with pytest.raises(DataError, match=r"a\.bin.*--token-dtype"):
                tokens("*.bin", "b.bin.gz", token_dtype=wrong)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (np.array([5, 6, 600], "<u2").tobytes(), "token 2: id 600 is not among"),
        (np.array([35615, 8], "<u2").tobytes(), "token 0: id 35615"),  # A .gz file starts so.
        (b"\5\0\6", "token 1: the file ends inside a uint16"),
        (b"PK\3\4", "is a model"),
    ],
    ids=range(4),
)
def test_a_bad_token_file_is_named(write, tokens, content, message):
    write({"a.bin": content})
    with pytest.raises(DataError, match=rf"a\.bin.*{message}"):
        tokens("a.bin", token_dtype="uint16")


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_model_in_a_folder_is_never_taken_for_tokens(write, as_zip):
    torch.save({"a": torch.ones(2)}, model := io.BytesIO(), _use_new_zipfile_serialization=as_zip)
    write({"in/a.txt": "a", "in/pytorch_model.bin": model.getvalue(), "in/train.bin": b"\5\0"})
    assert found("in") == found("in/*") == ["in/a.txt"]
    assert found("in", token_files=True) == ["in/a.txt", "in/train.bin"]


def test_the_dtype_is_in_the_cache_key_of_token_files_alone():
    for name, keys in (("a.bin", 2), ("a.h5", 1), ("a.jsonl", 1)):
        configs = (DataConfig(), DataConfig(token_dtype="int32"))
        assert len({str(reading_options(Path(name), config)) for config in configs}) == keys


def test_the_dtype_and_val_data_choose_among_a_folders_files(
    write, tokens, tokenizer, reference_stream, capsys
):
    write({"in/train.bin": b"\5\0\6\0", "d/dataset_dict.json": "{}"})
    assert tokens("in", token_dtype="uint16") == [5, 6]
    write(saved_dataset(forms.records(), "d/train/") | saved_dataset(OTHERS, "d/test/"))
    data = Corpus(DataConfig(("d",), ("d",), token_dtype="uint16")).prepare(tokenizer)
    assert [i for row in data.val for i in row.targets.tolist()] == reference_stream(["one", "two"])
    words = ["--data", "d", "--token-dtype", "uint16", "--vocab-size", 320]
    assert command(capsys, "prepare", *words)[2].count("--token-dtype is not used") == 1


def test_an_exam_scores_a_saved_data_sets_test_split(write):
    write({"d/dataset_dict.json": "{}"})
    for split in ("train", "test"):
        rows = [{"goal": split, "sol1": "a", "sol2": "b", "label": 0}] * 2
        write(saved_dataset(rows, f"d/{split}/"))
    assert ["test" in str(q) for q in read_exam("piqa", DataConfig(("d",)))] == [True, True]
