"""Duplicates, held-out leaks, and what is reported for each source."""

import json
import random
import re
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from mindtrain.data import duplicates
from mindtrain.data.config import DataConfig
from mindtrain.data.prepare import Corpus
from mindtrain.data.storage import minhash
from tests.support import command, flags, records, write_corpus, write_records


def distinct_texts(count, seed=0):
    """They take turns between English letters and Chinese characters."""
    rng = random.Random(seed)
    alphabets = "abcdefghijklmnopqrstuvwxyz    ", list(map(chr, range(0x4E00, 0x4F00)))
    return ["x" + "".join(rng.choices(alphabets[n % 2], k=300)) + "x" for n in range(count)]


def edited(text):
    return text[:100] + "changed" + text[104:]


def find(documents, tmp_path, size):
    tokens, ends = np.concatenate(documents), np.cumsum(list(map(len, documents)))
    stretches = (
        minhash.Stretch(tokens[at : at + size], ends[(ends > at) & (ends <= at + size)] - at)
        for at in range(0, len(tokens), size)
    )
    minhash.find_duplicates(stretches, tmp_path / "matches")
    return np.fromfile(tmp_path / "matches", minhash.MATCH)


@pytest.mark.parametrize("size", [61, 10**6])
def test_what_is_found_follows_the_true_similarity(tmp_path, monkeypatch, size):
    monkeypatch.setattr(minhash, "_KEYS_AT_A_TIME", 500)
    monkeypatch.setattr(minhash, "_DOCUMENTS_AT_A_TIME", 16)
    rng = np.random.default_rng(0)
    originals = [rng.integers(1000, size=rng.integers(50, 400)) for _ in range(150)]
    copies = [np.where(rng.random(len(d)) < n / 1500, 1000, d) for n, d in enumerate(originals)]
    matches = find(originals + copies, tmp_path, size)
    assert matches["original"][:150].tolist() == list(range(150))
    for number, (a, b) in enumerate(zip(originals, copies, strict=True)):
        runs = [{tuple(d[max(0, i - 4) : i + 1]) for i in range(len(d))} for d in (a, b)]
        similarity = len(runs[0] & runs[1]) / len(runs[0] | runs[1])
        original, is_exact = matches[150 + number]
        assert is_exact == np.array_equal(a, b)
        if abs(similarity - 0.75) > 0.12:
            assert original == (number if similarity > 0.75 else 150 + number)
    # A run with --dedup resumes only if every release finds the same ones.
    assert int((matches["original"][150:] < 150).sum()) == 49


def test_a_document_that_is_like_two_others_joins_them(tmp_path):
    tokens = np.random.default_rng(0).integers(1000, size=1200)
    first, second, between = tokens[:1000], tokens[200:], tokens[100:1100]
    assert find([first, second], tmp_path, 10**6)["original"].tolist() == [0, 1]
    assert find([first, second, between], tmp_path, 10**6)["original"].tolist() == [0, 0, 0]


def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(minhash, "_KEYS_AT_A_TIME", 2**13)

    def peak(stretches):
        rng, ends = np.random.default_rng(0), np.arange(1, 101) * 10
        made = (minhash.Stretch(rng.integers(999, size=1000), ends) for _ in range(stretches))
        tracemalloc.start()
        minhash.find_duplicates(made, tmp_path / "matches")
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(40) < 1.2 * peak(5)


@pytest.fixture
def prepare(tokenizer):
    def run(*paths, kind="text", **settings):
        config = DataConfig(tuple(map(str, paths)), max_seq_len=2048, **settings)
        return Corpus(config).prepare(tokenizer, kind)

    return run


def test_dedup_leaves_the_tokens_of_the_clean_files(jsonl, prepare, capsys, monkeypatch):
    monkeypatch.setattr(duplicates, "_TOKENS_AT_A_TIME", 700)
    texts = distinct_texts(30)
    clean = prepare(jsonl("a.jsonl", texts[:20]), jsonl("b.jsonl", texts[20:]))
    assert "uplicate" not in capsys.readouterr().err
    first = jsonl("c.jsonl", [*texts[:10], texts[3], *texts[10:20]])
    second = jsonl("d.jsonl", [edited(texts[4]), *texts[20:], edited(texts[5]), texts[21]])
    assert prepare(first, second).documents == 34
    assert "Found 4 duplicate document(s), 2 exact and 2 near" in capsys.readouterr().err
    data = prepare(first, second, dedup=True)
    assert f"document 11 of {first}, document 1 of {second}" in capsys.readouterr().err
    assert (data.sha256, data.sources) == (clean.sha256, clean.sources)
    assert (data.train.fingerprint, data.duplicates) == (clean.train.fingerprint, [(1, 0), (1, 2)])


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("kind", ["text", "conversations"])
def test_the_search_keeps_no_tokens_in_memory(tmp_path, prepare, kind):
    def resident_kib():
        maps = Path("/proc/self/smaps").read_text()
        found = re.findall(rf"{re.escape(str(cache))}/\S+\.bin\n(?s:.*?)Rss: +(\d+)", maps)
        return sum(map(int, found))

    cache, texts = tmp_path / "cache", distinct_texts(1000)
    lines = [{"text": t} if kind == "text" else {"prompt": "a", "response": t} for t in texts]
    held_out = (str(write_records(tmp_path / "b.jsonl", lines[:1])),)
    file = write_records(tmp_path / "a.jsonl", lines[1:])
    data = prepare(file, kind=kind, val_paths=held_out, cache_dir=str(cache))
    after_the_search = resident_kib()
    list(data.train)
    assert after_the_search < resident_kib() / 4


@pytest.mark.parametrize("held_out", ["files", "tail", "part of a document"])
def test_a_duplicate_of_held_out_text_is_reported_or_removed(jsonl, prepare, capsys, held_out):
    texts = distinct_texts(20)
    training = [texts[0], edited(texts[19]), *texts[1:19], texts[2]]
    if held_out == "files":
        file, settings = jsonl("a.jsonl", training), {"val_paths": (jsonl("v.jsonl", texts[19:]),)}
    else:
        file = jsonl("a.jsonl", [*training, texts[19]])
        settings = {"val_fraction": 0.065 if held_out == "tail" else 0.02}
    assert prepare(file, **settings).leaks == 1
    assert f"held-out documents are trained on: document 2 of {file}." in capsys.readouterr().err
    data = prepare(file, dedup=True, **settings)
    assert (data.leaks, data.documents) == (0, 19 if held_out == "files" else 20)


def test_conversations_that_only_share_a_system_prompt_stay(tmp_path, prepare):
    def chat(question):
        turns = {"system": distinct_texts(1)[0], "user": question, "assistant": "yes"}
        return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}

    file = write_records(tmp_path / "chats.jsonl", map(chat, "abcdbea"))
    assert prepare(file, kind="conversations").leaks == 1  # The last is held out.
    data = prepare(file, kind="conversations", dedup=True)
    assert data.duplicates == [(2, 0)]
    assert [n for rows in (data.train, data.val) for r in rows for n in sorted(r.sequences)] == [
        *(0, 1, 2, 3, 5)
    ]


def test_prepare_reports_each_source(tmp_path, capsys):
    texts = {"en": distinct_texts(40)[::2], "中文": distinct_texts(20)[1::2]}
    for name, own in texts.items():
        (tmp_path / name).mkdir()
        write_records(tmp_path / name / "part.jsonl", ({"text": text} for text in [*own, own[0]]))
    words = ["--data", *(tmp_path / name for name in texts), "--data-weights", 1, 3, "--epochs", 2]
    words += flags(vocab_size=700, max_seq_len=4)
    result = json.loads(command(capsys, "prepare", *words, "--json")[1])
    for source, (name, own), share in zip(
        result["sources"], texts.items(), (0.25, 0.75), strict=True
    ):
        assert (source["name"], source["share"], source["exact_duplicates"]) == (name, share, 1)
        size = len("".join([*own, own[0]]).encode())
        assert source["bytes_per_token"] == pytest.approx(size / source["tokens"], abs=1e-3)
        drawn = 2 * share * result["tokens"]
        assert source["repeats"] == pytest.approx(drawn / source["tokens"], rel=0.03)
    assert "75.0%" in command(capsys, "prepare", *words)[1].splitlines()[-1]
    unchecked = command(capsys, "prepare", *words, "--data.find_duplicates", "false")[1]
    assert unchecked.count("not checked") == 3 + 2 * len(texts)


def test_each_source_has_the_held_out_loss_that_eval_gives_it(fit, tmp_path, capsys):
    files = [write_corpus(tmp_path / f"{name}.jsonl", 9, seed=name) for name in "ab"]
    run = fit(val_data=files)
    (record,) = records(run, "val_loss")
    assert "bits per byte  on b.jsonl" in capsys.readouterr().err
    for file in files:
        scores = json.loads(command(capsys, "eval", *flags(checkpoint=run, data=file), "--json")[1])
        for key in ("loss", "bpb"):
            assert record[f"val_{key}/{file.name}"] == pytest.approx(scores[key], rel=1e-5)


def test_held_out_tails_belong_to_their_own_source(jsonl, prepare, tokenizer):
    texts = distinct_texts(40)
    data = prepare(jsonl("en.jsonl", texts[::2]), jsonl("zh.jsonl", texts[1::2]), val_fraction=0.05)
    for name, last in (("en.jsonl", texts[-2]), ("zh.jsonl", texts[-1])):
        (row,) = data.val_by_source[name]
        assert tokenizer.decode(row.targets.tolist()) == last
