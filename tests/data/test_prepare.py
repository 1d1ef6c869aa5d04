import hashlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from mindtrain.data.config import DataConfig
from mindtrain.data.prepare import Corpus, check_sources
from mindtrain.data.sources.files import find_sources
from mindtrain.data.sources.sample import sample_files
from mindtrain.data.storage import shards, tokenizing
from mindtrain.errors import DataError
from mindtrain.tokenizer.loading import load_tokenizer


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("MINDTRAIN_CACHE", str(folder))
    return folder


def config(*paths, **settings):
    return DataConfig(paths=tuple(map(str, paths)), **{"max_seq_len": 37, **settings})


def targets(rows):
    return [token for row in rows for token in row.targets.tolist()]


def test_rows_pack_every_token_once(jsonl, documents, tokenizer, reference_stream, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 1001)
    monkeypatch.setattr(tokenizing, "_BATCH_CHARS", 3000)
    data = Corpus(config(jsonl("a.jsonl", documents))).prepare(tokenizer, hold_out=False)
    stream = reference_stream(documents)
    assert targets(data.train) == stream
    assert [i for row in data.train for i in row.input_ids] == [tokenizer.eos_id, *stream[:-1]]
    assert {len(row.targets) for row in list(data.train)[:-1]} == {37}
    assert (data.documents, data.tokens, data.skipped, len(data.val)) == (200, len(stream), 0, 0)
    assert data.bytes == len("".join(documents).encode())
    assert data.sha256 == hashlib.sha256(np.array(stream, "<u4").tobytes()).hexdigest()


def test_format_and_name_do_not_change_the_tokens(
    tmp_path, jsonl, documents, tokenizer, reference_stream
):
    text = "\n".join(documents * 2)
    (tmp_path / "book.txt").write_text(text + "\n", encoding="utf-16", newline="\r\n")
    from_text = Corpus(config(tmp_path / "book.txt", val_fraction=0.1)).prepare(tokenizer)
    from_jsonl = Corpus(config(jsonl("b.jsonl", [text]), val_fraction=0.1)).prepare(tokenizer)
    assert from_text.sha256 == from_jsonl.sha256
    assert from_text.train.fingerprint == from_jsonl.train.fingerprint
    assert targets(from_text.train) + targets(from_text.val) == reference_stream([text])
    assert from_text.val.tokens == round(0.1 * from_text.tokens)


def test_fingerprints_follow_tokens_split_and_length(jsonl, documents, tokenizer):
    path, other = jsonl("a.jsonl", documents), jsonl("b.jsonl", documents[::-1])
    configs = [
        config(path),
        config(other),
        config(path, max_seq_len=8),
        config(path, val_fraction=0.5),
    ]
    prepared = [Corpus(each).prepare(tokenizer) for each in configs]
    assert len({rows.fingerprint for data in prepared for rows in (data.train, data.val)}) == 8


def test_whole_documents_are_held_out_of_each_file(jsonl, documents, tokenizer, reference_stream):
    first, second = documents[:120], documents[120:]
    paths = jsonl("a.jsonl", first), jsonl("b.jsonl", second)
    data = Corpus(config(*paths, val_fraction=0.2)).prepare(tokenizer)
    held_out = tokenizer.decode(targets(data.val))
    train = [text for text in documents if text not in held_out]
    assert first[-1] not in train and second[-1] not in train
    assert targets(data.train) == reference_stream(train)
    assert targets(data.val) == reference_stream(text for text in documents if text not in train)
    assert data.val.tokens / data.tokens == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize("fraction", [None, 1e-9, 0.1, 0.999])
@pytest.mark.parametrize("file_count", [1, 2, 60])
def test_neither_part_is_ever_empty(
    tmp_path, documents, tokenizer, reference_stream, file_count, fraction
):
    texts = ["a", *documents][:file_count]
    for index, text in enumerate(texts):
        (tmp_path / f"{index:02d}.txt").write_text(text, encoding="utf-8")
    data = Corpus(config(tmp_path, val_fraction=fraction)).prepare(tokenizer)
    assert data.train.tokens and data.val.tokens
    assert sorted(targets(data.train) + targets(data.val)) == sorted(reference_stream(texts))
    assert abs(data.val.tokens - (fraction or 0.01) * data.tokens) <= 64


def test_named_held_out_files(jsonl, documents, tokenizer, reference_stream, capsys):
    train, val = jsonl("a.jsonl", documents[:9]), jsonl("b.jsonl", documents[9:12])
    data = Corpus(config(train, val_paths=(val,))).prepare(tokenizer)
    assert targets(data.train) == reference_stream(documents[:9])
    assert targets(data.val) == reference_stream(documents[9:12])
    assert data.sha256 == Corpus(config(train)).prepare(tokenizer).sha256
    Corpus(config(train, val, val_paths=(val,))).prepare(tokenizer)
    assert "also trained on" in capsys.readouterr().err


def test_all_that_is_left_out_is_said_once(tmp_path, jsonl, capsys):
    path = jsonl("a.jsonl", ["one", "", " \n", None, "two"])
    jsonl(".hidden/b.jsonl", ["no"])
    jsonl("deep/c.jsonl", ["three"])
    jsonl("empty.jsonl", [])
    (tmp_path / "photo.png").write_bytes(b"x")
    (tmp_path / "deep/loop").symlink_to(tmp_path / "deep")
    for pattern in (tmp_path, tmp_path / "*"):  # the second time from the cache
        corpus = Corpus(config(pattern, path))
        data = corpus.prepare(corpus.tokenizer(5000))
        assert (data.documents, data.skipped) == (3, 3)
        said = capsys.readouterr().err
        for part in (
            "(hidden)",
            "photo.png",
            "empty.jsonl",
            "twice",
            "a.jsonl line 4",
            "too small",
        ):
            assert said.count(part) == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("corpus/tran.jsonl", "Did you mean .*corpus/train.jsonl"),
        ("corpsu/train.jsonl", "Did you mean .*corpus/train.jsonl"),
        ("corpus/*.txt", "No file matches"),
        ("empty.txt", "is empty"),
        ("other/a.pdf", "not in a supported format"),
        ("other", "holds no data.*a.pdf"),
    ],
)
def test_mistakes_are_found_before_any_work(tmp_path, jsonl, cache, name, message):
    jsonl("corpus/train.jsonl", ["a"])
    jsonl("empty.txt", [])
    jsonl("other/a.pdf", ["a"])
    for settings in (config(tmp_path / name), config(val_paths=(str(tmp_path / name),))):
        with pytest.raises(DataError, match=message):
            check_sources(settings)
    assert not list(cache.iterdir())


def test_an_archive_beside_its_unpacked_copy_is_left_out(tmp_path):
    for name in ("a.txt", "a.txt.xz", "b.txt.xz"):
        (tmp_path / name).write_text("text")
    assert [file.name for file in find_sources([str(tmp_path)], None).files] == [
        "a.txt",
        "b.txt.xz",
    ]


def test_a_missing_tokenizer_is_found_before_any_work(tmp_path):
    with pytest.raises(DataError, match="does not exist"):
        check_sources(config(tokenizer=str(tmp_path / "missing")))


def test_files_without_text_are_refused(jsonl, tokenizer):
    settings = config(jsonl("a.jsonl", ["", " "]))
    with pytest.raises(DataError, match="no text"):
        Corpus(settings).tokenizer(300)
    with pytest.raises(DataError, match="no text"):
        Corpus(settings).prepare(tokenizer)


def test_the_cache_follows_content(jsonl, tokenizer, reference_stream, monkeypatch):
    for text in ("one", "two"):
        data = Corpus(config(jsonl("a.jsonl", [text]))).prepare(tokenizer, hold_out=False)
        assert targets(data.train) == reference_stream([text])
    monkeypatch.setattr(tokenizing, "tokenize_files", lambda *_: pytest.fail("not cached"))
    assert Corpus(config(jsonl("renamed.jsonl", ["two"]))).prepare(tokenizer).sha256 == data.sha256


def test_a_file_that_changes_while_read_leaves_nothing(jsonl, tokenizer, cache, monkeypatch):
    encode_batch = tokenizer.encode_batch

    def encode_and_edit(texts):
        jsonl("a.jsonl", ["two"])
        return encode_batch(texts)

    monkeypatch.setattr(tokenizer, "encode_batch", encode_and_edit)
    with pytest.raises(DataError, match="changed while it was read"):
        Corpus(config(jsonl("a.jsonl", ["one"]))).prepare(tokenizer)
    assert not [path for path in cache.glob("shards/*") if path.is_dir()]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokenizer_sha256": "0" * 64}, "another tokenizer"),
        ({"version": 99}, "format 99"),
        ({"shards": [{"file": "00000.bin", "tokens": 999}]}, "damaged"),
    ],
)
def test_unfit_shards_are_refused(jsonl, tokenizer, cache, change, message):
    settings = config(jsonl("a.jsonl", ["one"]))
    Corpus(settings).prepare(tokenizer)
    (manifest,) = cache.glob("shards/*/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    manifest.with_name(".sizes.json").unlink()  # As in an older cache. Else it would be rebuilt.
    with pytest.raises(DataError, match=message):
        Corpus(settings).prepare(tokenizer)


def test_ids_above_65535(tmp_path, jsonl):
    vocabulary = {f"w{i}": i for i in range(70_000)} | {"</s>": 70_000}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.save(str(tmp_path / "tokenizer.json"))
    settings = config(jsonl("a.jsonl", ["w7 w69999"]))
    data = Corpus(settings).prepare(load_tokenizer(tmp_path), hold_out=False)
    assert targets(data.train) == [7, 69_999, 70_000]


def test_processes_share_the_work_and_need_no_torch(jsonl, documents):
    script = (
        "import sys; from mindtrain.data.prepare import *\n"
        "corpus = Corpus(DataConfig(paths=(sys.argv[1],)))\n"
        "print(corpus.prepare(corpus.tokenizer(600)).sha256, 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, jsonl("a.jsonl", documents)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) for _ in "abc"]
    outputs, logs = zip(*(process.communicate() for process in processes), strict=True)
    assert len(set(outputs)) == 1 and outputs[0].endswith("False\n")
    assert "".join(logs).count("Training a tokenizer") == 1


@pytest.mark.parametrize("name", ["stories", "python"])
def test_the_built_in_sample(name, cache, capsys):
    corpus = Corpus(DataConfig(sample=name))
    data = corpus.prepare(corpus.tokenizer(2048))
    assert 4e6 < data.bytes < 6e6
    assert data.bytes / data.tokens > 2.7
    assert capsys.readouterr().err.count("built-in sample") == 1
    assert len({sample_files(name, root)[0].parent.name for root in (cache, cache / "other")}) == 1


def test_real_chinese_text_comes_back_whole(shared):
    path = shared / "data/pretrain/zh/luxun.jsonl"
    settings = config(path, max_seq_len=4096)
    tokenizer = Corpus(settings).tokenizer(3000)
    data = Corpus(settings).prepare(tokenizer, hold_out=False)
    with path.open(encoding="utf-8") as lines:
        text = "".join(json.loads(line)["text"] for line in lines)
    assert tokenizer.decode(targets(data.train)) == text
    assert data.bytes / data.tokens > 2.7
