import os
import random
import subprocess
import sys
from collections import Counter

import pytest

from mindtrain.data.config import DataConfig
from mindtrain.data.loading.loader import training_steps
from mindtrain.data.prepare import Corpus
from mindtrain.data.storage import cache, shards, tokenizing

KILLED_PREPARATION = """
import itertools, os, sys
from mindtrain.data.prepare import Corpus
from mindtrain.data.storage import shards
from mindtrain.data.storage import tokenizing
from mindtrain.data.config import DataConfig
from mindtrain.tokenizer.loading import load_tokenizer
shards.SHARD_TOKENS, tokenizing._BATCH_CHARS = 2000, 700
write, calls = shards.ShardWriter.write, itertools.count()
shards.ShardWriter.write = lambda *a: (write(*a), next(calls) == 30 and os.kill(os.getpid(), 9))
Corpus(DataConfig(tuple(sys.argv[2:]), cache_dir=sys.argv[1])).prepare(load_tokenizer(sys.argv[1]))
"""


@pytest.mark.parametrize("damaged", [False, True])
def test_a_killed_preparation_keeps_its_finished_shards(
    jsonl, documents, tokenizer, tmp_path, monkeypatch, damaged
):
    paths = (jsonl("a.jsonl", ["", *documents[:50]]), jsonl("b.jsonl", documents[50:]))
    unbroken = Corpus(DataConfig(paths, cache_dir=str(tmp_path / "other"))).prepare(tokenizer)
    tokenizer.save(tmp_path)
    assert (
        subprocess.run([sys.executable, "-c", KILLED_PREPARATION, tmp_path, *paths]).returncode
        == -9
    )
    if damaged:
        next(tmp_path.glob("shards/*.partial/00000.bin")).write_bytes(bytes(4000))

    encoded, encode = [], tokenizer.encode_batch
    monkeypatch.setattr(shards, "SHARD_TOKENS", 2000)
    monkeypatch.setattr(
        tokenizer, "encode_batch", lambda texts: encoded.extend(texts) or encode(texts)
    )
    data = Corpus(DataConfig(paths, cache_dir=str(tmp_path))).prepare(tokenizer)
    assert (len(set(encoded) & set(documents)) < 120) != damaged
    for name in ("sha256", "documents", "bytes", "skipped"):
        assert getattr(data, name) == getattr(unbroken, name)
    assert [r.targets.tolist() for r in data.train] == [r.targets.tolist() for r in unbroken.train]


def test_a_remembered_hash_is_not_fooled_by_the_same_size_and_date(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_NS", -(10**9))
    path, hashes = tmp_path / "a.txt", set()
    for letter in b"ab":
        path.write_bytes(bytes([letter]) * 2**23)
        os.utime(path, (1, 1))
        hashes |= {cache.file_sha256(path, tmp_path) for _ in range(2)}
        subprocess.run(["sleep", "0.05"])
    assert len(hashes) == len(list(tmp_path.glob("hashes/*"))) == 2


def taken(rows, seed, cursor, count, global_batch=None, micro_batch=1, ranks=1):
    """Each step's rows, sorted, since ranks may take them in any order."""
    shape = {"global_batch": global_batch or 1, "micro_batch": micro_batch, "world_size": ranks}
    loaders = [
        training_steps(rows, seed=seed, cursor=cursor, rank=r, pin_memory=False, **shape)
        for r in range(ranks)
    ]
    steps = [
        sorted(
            tuple(row[:length].tolist())
            for loader in loaders
            for batch in next(loader)
            for row, length in zip(batch.targets, batch.lengths, strict=True)
            if length
        )
        for _ in range(count)
    ]
    for loader in loaders:
        loader.close()
    return steps


@pytest.mark.parametrize("seed", range(12))
def test_packing_and_order_hold_for_random_corpora_and_divisions(
    jsonl, documents, tokenizer, reference_stream, monkeypatch, seed
):
    rng = random.Random(seed)
    monkeypatch.setattr(shards, "SHARD_TOKENS", rng.randint(50, 900))
    monkeypatch.setattr(tokenizing, "_BATCH_CHARS", rng.randint(1, 3000))
    corpora = [rng.sample(documents, rng.randint(2, 15)) for _ in range(rng.randint(1, 3))]
    paths = tuple(jsonl(f"{n}.jsonl", texts) for n, texts in enumerate(corpora))
    settings = {"max_seq_len": rng.randint(2, 70), "val_fraction": rng.uniform(0.01, 0.3)}
    data = Corpus(DataConfig(paths, **settings)).prepare(tokenizer)

    held_out = Counter(token for row in data.val for token in row.targets.tolist())
    epoch = taken(data.train, seed, len(data.train) * rng.randint(0, 3), len(data.train))
    everything = Counter(reference_stream([text for texts in corpora for text in texts]))
    assert Counter(token for (row,) in epoch for token in row) + held_out == everything

    weights = tuple(rng.uniform(0.1, 3) for _ in paths)
    for rows in (
        data.train,
        Corpus(DataConfig(paths, weights=weights, **settings)).prepare(tokenizer).train,
    ):
        size, resumed = rng.randint(1, 9), rng.randint(0, 5)
        whole = taken(rows, seed, 0, 9, size, size)
        divided = taken(
            rows, seed, resumed * size, 9 - resumed, size, rng.randint(1, 4), rng.randint(1, 4)
        )
        assert divided == whole[resumed:]


def test_sources_are_mixed_by_weight_each_with_its_own_epochs(jsonl, tokenizer, tmp_path):
    for part in range(2):
        jsonl(f"big/{part}.jsonl", [" ".join(map(str, range(part, 900, 2)))])
    paths = (
        str(tmp_path / "big"),
        jsonl("small.jsonl", ["".join(map(chr, range(0x4E00, 0x4E64)))]),
    )
    config = DataConfig(paths, weights=(1, 3), max_seq_len=16)
    rows = Corpus(config).prepare(tokenizer, hold_out=False).train
    small = Corpus(DataConfig(paths[1:], max_seq_len=16)).prepare(tokenizer, hold_out=False).train
    small_rows = [tuple(row.targets.tolist()) for row in small]

    drawn = [row for (row,) in taken(rows, 0, 0, 4 * len(small))]
    assert Counter(row for row in drawn if row in small_rows) == Counter(small_rows * 3)
    assert {sum(row in small_rows for row in drawn[n : n + 4]) for n in range(len(drawn) - 4)} == {
        3
    }
    assert rows.passes(4 * len(small))[1] == 3
