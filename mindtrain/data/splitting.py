"""From tokenized files to the rows that are trained on and those that are held out."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from mindtrain import console
from mindtrain.data.chat import examples
from mindtrain.data.chat.examples import Examples
from mindtrain.data.chat.packing import PackedRows
from mindtrain.data.config import DataConfig
from mindtrain.data.duplicates import Duplicates, Numbers
from mindtrain.data.loading.rows import (
    MixedRows,
    Rows,
    RowSet,
    default_val_fraction,
    hold_out_tails,
)
from mindtrain.data.prepared import PreparedData, name_sources
from mindtrain.data.sources.files import Sources, format_examples
from mindtrain.data.storage import shards
from mindtrain.data.storage.cache import cache_root, hash_of
from mindtrain.data.storage.shards import ShardSet
from mindtrain.data.storage.tokenizing import document_start
from mindtrain.errors import DataError
from mindtrain.tokenizer.base import Tokenizer

S = TypeVar("S", ShardSet, Examples)
_NONE = np.empty(0, np.int64)
_HELD_OUT_PROMPTS = 200  # Each is answered at every evaluation.


class Tokenized(NamedTuple, Generic[S]):
    stored: S
    patterns: Sequence[str]
    found: Sources

    @property
    def files_by_source(self) -> dict[str, list[int]]:
        return name_sources(self.patterns, self.found)


def split_text(
    data: Tokenized[ShardSet],
    others: Tokenized[ShardSet] | None,  # the files of --val-data
    config: DataConfig,
    tokenizer: Tokenizer,
    hold_out: bool,
) -> PreparedData:
    stream, files, duplicates, leaks = data.stored, data.found.files, None, 0
    if (hold_out and config.find_duplicates) or config.dedup:
        duplicates = _find_duplicates(data, others, config, "document")
        if config.dedup and len(stream := duplicates.shards_of_originals(tokenizer)) < 2:
            raise _nothing_left_error()
    file_spans = shards.file_spans(stream.sources)
    spans, val_spans = file_spans if config.weights else [range(len(stream))], list[range]()
    if hold_out and not others:
        spans, val_spans = hold_out_tails(stream, config.val_fraction)
    if duplicates and not config.dedup:
        leaks = _report_leaks(duplicates, *duplicates.in_spans(val_spans), files, "document")

    bos_id = next(iter(document_start(tokenizer, config)), None)
    rows = partial(Rows, length=config.max_seq_len, bos_id=bos_id)
    val_stream, held_out = stream, _by_file(val_spans, file_spans)
    trained = [len(span) - len(held_out.get(file, ())) for file, span in enumerate(file_spans)]
    if others:
        val_stream, val_spans = others.stored, [range(len(others.stored))]
        held_out = dict(enumerate(shards.file_spans(val_stream.sources)))
    val_parts: dict[str, RowSet] = {
        name: rows(val_stream, [held_out[file] for file in own if file in held_out])
        for name, own in (others or data).files_by_source.items()
    }
    train = rows(stream, spans, shifts=config.shift_rows)
    for stored in (stream, val_stream):
        stored.keep_open()
    shares = [count / sum(trained) for count in trained]
    if len(config.weights) > 1:
        by_path, shares = _weighted(config, data.found, _by_file(spans, file_spans))
        train = MixedRows(stream, by_path, train.length, config.weights, bos_id, config.shift_rows)
    return PreparedData(
        train=train,
        val=rows(val_stream, val_spans),
        sources=stream.sources,
        sha256=stream.sha256,
        files_by_source=data.files_by_source,
        trained_tokens=trained,
        shares=shares,
        val_by_source=_if_several(val_parts) if hold_out else {},
        duplicates=duplicates.counts if duplicates else None,
        leaks=leaks,
    )


def split_conversations(
    data: Tokenized[Examples],
    others: Tokenized[Examples] | None,
    config: DataConfig,
    tokenizer: Tokenizer,
    hold_out: bool,
) -> PreparedData:
    stored, noun = data.stored, data.stored.noun
    is_wanted = (hold_out and config.find_duplicates) or config.dedup
    duplicates = _find_duplicates(data, others, config, noun) if is_wanted else None
    used = duplicates.originals() if duplicates and config.dedup else np.arange(len(stored))
    if not len(used):
        raise _nothing_left_error()
    length, sequences = stored.group_size * config.max_seq_len, stored.group_size * len(stored)
    rows = partial(PackedRows, length=length, eos_id=tokenizer.eos_id, packing=config.packing)
    train, val_stored, first = used, stored, 0
    if others:
        val_stored, first, held_out = others.stored, sequences, np.arange(len(others.stored))
        sequences += val_stored.group_size * len(val_stored)
    elif not hold_out:
        held_out = _NONE
    else:
        usual = min(0.1, _HELD_OUT_PROMPTS / len(used)) if stored.kind == "prompts" else None
        places = _evenly_spaced_share(stored.sizes[used], config.val_fraction or usual, noun)
        train, held_out = np.delete(used, places), used[places]
    own_held_out, leaks = _NONE if others else held_out, 0
    if duplicates and not config.dedup:
        leaks = _report_leaks(duplicates, own_held_out, _NONE, data.found.files, noun)

    train_rows, val = rows(stored, train), rows(val_stored, held_out, first_number=first)
    if stored.group_size == 2:  # A checkpoint keeps the reference's scores of held-out pairs too.
        train_rows.fingerprint = hash_of(train_rows.fingerprint, val.fingerprint)
    val_files = _files_of(val_stored, held_out)
    val_parts: dict[str, RowSet] = {
        name: rows(val_stored, held_out[np.isin(val_files, own)], first_number=first)
        for name, own in (others or data).files_by_source.items()
    }
    trained = np.bincount(_files_of(stored, train), stored.sizes[train], len(stored.sources))
    details = {"targets": stored.targets, "truncated": stored.truncated}
    for kind in (examples.UNUSED, examples.DROPPED):
        details[f"{kind}_chars"] = stored.characters(kind)
    return PreparedData(
        train=train_rows,
        val=val,
        sources=stored.sources,
        sha256=stored.sha256,
        files_by_source=data.files_by_source,
        trained_tokens=trained.astype(int).tolist(),
        shares=(trained / trained.sum()).tolist(),
        val_by_source=_if_several(val_parts) if hold_out else {},
        duplicates=duplicates.counts if duplicates else None,
        leaks=leaks,
        sequences=sequences,
        details=details,
        stores={0: stored, first: val_stored},
    )


def with_curriculum(data: PreparedData, easy: Examples, config: DataConfig) -> PreparedData:
    first, chosen = data.sequences, np.arange(len(easy))
    rows = PackedRows(easy, chosen, config.max_seq_len, data.train.eos_id, False, first)
    stores = data.stores | {first: easy}
    return replace(data, curriculum=rows, stores=stores, sequences=first + len(easy))


def _find_duplicates(
    data: Tokenized[S], others: Tokenized[S] | None, config: DataConfig, noun: str
) -> Duplicates:
    held_out = others.stored if others else None
    duplicates = Duplicates(data.stored, held_out, cache_root(config.cache_dir))
    count, names = duplicates.describe(duplicates.copies(), data.found.files, noun)
    if count:
        near = sum(near for _, near in duplicates.counts)
        what = f"{count:,} duplicate {noun}(s), {count - near:,} exact and {near:,} near: {names}."
        console.say(f"Left out {what}" if config.dedup else f"Found {what} --dedup drops them.")
    return duplicates


def _report_leaks(
    duplicates: Duplicates, held_out: Numbers, also_trained: Numbers, files: list[Path], noun: str
) -> int:
    count, names = duplicates.describe(duplicates.leaks(held_out, also_trained), files, noun)
    if count:
        console.say(
            f"Warning: the held-out loss will be too good, because {count:,} duplicate(s) of "
            f"held-out {noun}s are trained on: {names}. --dedup leaves none."
        )
    return count


def _nothing_left_error() -> DataError:
    return DataError("--dedup leaves nothing: all of --data is in --val-data. Name other files.")


def _if_several(parts: dict[str, RowSet]) -> dict[str, RowSet]:
    if len(parts) < 2:
        return {}
    if small := [name for name, rows in parts.items() if not len(rows)]:
        console.say(f"Too small for a held-out loss of its own: {format_examples(small)}.")
    return {name: rows for name, rows in parts.items() if len(rows)}


def _by_file(spans: list[range], file_spans: list[range]) -> dict[int, range]:
    stops = [span.stop for span in file_spans]
    return {bisect.bisect_right(stops, span.start): span for span in spans if span}


def _weighted(
    config: DataConfig, found: Sources, spans: dict[int, range]
) -> tuple[list[list[range]], list[float]]:
    """Returns each path's spans, and each file's share of the rows."""
    by_path, shares = [], []
    bounds = itertools.pairwise(itertools.accumulate(found.counts, initial=0))
    for path, weight, (first, stop) in zip(config.paths, config.weights, bounds, strict=True):
        own = [spans.get(file, range(0)) for file in range(first, stop)]
        if not (tokens := sum(map(len, own))):
            raise DataError(f"{path} has a weight but no text of its own. Leave it out.")
        by_path.append(own)
        shares += [weight / sum(config.weights) * len(span) / tokens for span in own]
    return by_path, shares


def _files_of(stored: Examples, numbers: Numbers) -> Numbers:
    stops = np.cumsum([source.documents for source in stored.sources])
    return np.searchsorted(stops, numbers, "right")


def _evenly_spaced_share(sizes: Numbers, fraction: float | None, noun: str) -> Numbers:
    if len(sizes) < 2:
        raise DataError(f"One {noun} leaves none to hold out. Add more, or give --val-data.")
    fraction = fraction or default_val_fraction(int(sizes.sum()))
    count = min(max(1, round(fraction * len(sizes))), len(sizes) - 1)
    return np.arange(1, count + 1) * len(sizes) // count - 1
