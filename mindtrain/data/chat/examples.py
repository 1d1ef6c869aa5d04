"""Tokenized conversations on disk. An example is one sequence, or a chosen and a rejected one."""

import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mindtrain import console
from mindtrain.data.chat import untemplated
from mindtrain.data.chat.cells import strings_in
from mindtrain.data.chat.columns import Columns
from mindtrain.data.chat.conversations import EMPTY_TURN, SEGMENT, Conversation, RecordReader
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.data.config import DataConfig
from mindtrain.data.formats import hdf5
from mindtrain.data.formats.document import BadRecord, RecordError
from mindtrain.data.formats.readers import is_table, read_records, stop_or_skip
from mindtrain.data.storage.shards import MANIFEST_FILE, SourceRecord, source_record
from mindtrain.errors import DataError
from mindtrain.tokenizer.base import Tokenizer, any_token

FORMAT_VERSION = 1
# This is part of the cache key. Raise it when the same records would give other rows or findings.
READING_VERSION = 3
TARGET_BIT = 2**31  # This bit is set in a token that is a target.
# These are the kinds of finding.
UNUSED, DROPPED, REMARKS = "unused", "dropped", "remarks"
SPELLED, AS_TEXT = "spelled", "as text"
_TOKENS, _ENDS = "tokens.bin", "ends.bin"


def read_examples(
    file: Path, config: DataConfig, pairs: bool, stats: SourceRecord
) -> Iterator[tuple[int, tuple[Conversation, ...]]]:
    """Yields each example with its line. What is left out is counted in `stats`."""
    columns, has_cells = Columns(config.named_columns()), is_table(file)
    for record in read_records(file, config, columns.header_names):
        if isinstance(record, BadRecord):
            stats.skip(record.reason, record.line)
            continue
        try:
            reader = RecordReader(record.fields, columns, has_cells)
            if not pairs and reader.is_undesirable():
                stats.skip("undesirable", record.line)
                continue
            example = reader.pair() if pairs else (reader.conversation(),)
        except RecordError as error:
            if error.reason != EMPTY_TURN:
                stop_or_skip(file, error.at(record.line), config)
            stats.skip(error.reason, record.line)
            continue
        stats.note(UNUSED, reader.unused(example), record.line)
        stats.note(REMARKS, dict.fromkeys(sorted(reader.remarks), 0), record.line)
        yield record.line, example


class _Encoder:
    def __init__(self, config: DataConfig, tokenizer: Tokenizer, pairs: bool) -> None:
        self._config, self._tokenizer, self._pairs = config, tokenizer, pairs
        self._template = ChatTemplate(tokenizer)
        self._segments = untemplated.SegmentEncoder(tokenizer, config.parse_control_tokens)
        self._spelled, self._declared = any_token(tokenizer.control_tokens()), tokenizer.data_tokens

    def examples(
        self, file: Path, stats: SourceRecord
    ) -> Iterator[tuple[int, list[NDArray[np.uint32]]]]:
        """Yields each example's line and its sequences, uncut."""
        if hdf5.is_hdf5(file):
            remark = {"Packed rows keep the chat format that they were made with": 0}
            for number, ids, mask in untemplated.packed_rows(file, self._tokenizer, self._pairs):
                stats.note(REMARKS, remark, number)
                yield number, [_sequence(ids, mask)]
            return
        for line, example in read_examples(file, self._config, self._pairs, stats):
            dropped: Counter[str] = Counter()
            try:
                sequences = [self._encode(side, dropped) for side in example]
            except DataError as error:
                stop_or_skip(file, BadRecord(line, "broken", str(error)), self._config)
                stats.skip("broken", line)
                continue
            stats.note(DROPPED, dropped, line)
            stats.note(SPELLED, self._undeclared_tokens(example), line)
            stats.note(AS_TEXT, dict.fromkeys(self._template.parts_as_text(example[0]), 0), line)
            yield line, sequences

    def _undeclared_tokens(self, example: tuple[Conversation, ...]) -> Counter[str]:
        """Counts the control tokens that its text spells, and that stay text."""
        if self._config.parse_control_tokens and example[0].messages[0]["role"] == SEGMENT:
            return Counter()
        text = "\n".join(strings_in([side.messages for side in example]))
        return Counter(
            found for found in self._spelled.findall(text) if found not in self._declared
        )

    def _encode(self, conversation: Conversation, dropped: Counter[str]) -> NDArray[np.uint32]:
        if not conversation.target_turns:
            return _sequence([], [])
        if conversation.messages[0]["role"] == SEGMENT:
            return _sequence(*self._segments.encode(conversation))
        return _sequence(*self._template.encode(conversation, dropped))


def write_examples(
    folder: Path, files: list[Path], config: DataConfig, tokenizer: Tokenizer, pairs: bool
) -> None:
    encoder, token_bytes = _Encoder(config, tokenizer, pairs), tokenizer.token_bytes()
    sources, digest, end = [SourceRecord() for _ in files], hashlib.sha256(), 0
    counts = {"targets": 0, "truncated": 0}
    with (
        (folder / _TOKENS).open("wb") as tokens,
        (folder / _ENDS).open("wb") as ends,
        console.progress("Tokenizing", len(files)) as report,
    ):
        for done, (file, stats) in enumerate(zip(files, sources, strict=True)):
            for line, whole in encoder.examples(file, stats):
                kept = [sequence[: config.max_seq_len + 1] for sequence in whole]
                if not _has_targets(kept):
                    stats.skip("too long" if _has_targets(whole) else "nothing to learn", line)
                    continue
                stats.documents += 1
                counts["truncated"] += max(map(len, whole)) > config.max_seq_len + 1
                for sequence in kept:
                    end += len(sequence)
                    tokens.write(sequence.tobytes())
                    ends.write(end.to_bytes(8, "little"))
                    digest.update(sequence.tobytes())
                    stats.tokens += len(sequence)
                    stats.bytes += int(token_bytes[sequence % TARGET_BIT].sum())
                    counts["targets"] += int((sequence[1:] >= TARGET_BIT).sum())
                report(done, f"{end:,} tokens")
    manifest = {"version": FORMAT_VERSION, "sha256": digest.hexdigest(), **counts}
    manifest["sources"] = list(map(dataclasses.asdict, sources))
    (folder / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1))


def _sequence(ids: ArrayLike, learned: ArrayLike) -> NDArray[np.uint32]:
    return (np.array(ids, np.int64) + TARGET_BIT * np.array(learned, np.int64)).astype("<u4")


def _has_targets(example: list[NDArray[np.uint32]]) -> bool:
    alike = len(example) == 2 and np.array_equal(example[0], example[1])
    return not alike and all((sequence[1:] >= TARGET_BIT).any() for sequence in example)


class Examples:
    def __init__(self, folder: Path, pairs: bool) -> None:
        self.group_size = 2 if pairs else 1  # the sequences in an example
        try:
            manifest: dict[str, Any] = json.loads((folder / MANIFEST_FILE).read_bytes())
            self.sha256: str = manifest["sha256"]
            self.targets: int = manifest["targets"]
            self.truncated: int = manifest["truncated"]
            self.sources = list(map(source_record, manifest["sources"]))
            self._bounds = np.insert(np.fromfile(folder / _ENDS, "<i8"), 0, 0)
            total = sum(source.tokens for source in self.sources)
            if not self._bounds[-1] == total == (folder / _TOKENS).stat().st_size // 4:
                raise ValueError("a file has the wrong size")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DataError(
                f"The conversations in {folder} are damaged ({error}). Delete that folder to have "
                "them made again."
            ) from None
        self._file = folder / _TOKENS
        self._tokens = np.memmap(self._file, "<u4", "r") if total else np.empty(0, "<u4")

    def __len__(self) -> int:
        return (len(self._bounds) - 1) // self.group_size

    @property
    def sizes(self) -> NDArray[np.int64]:
        """Each example takes this many places in a row, as a sequence's last token is no input."""
        return np.diff(self._bounds[:: self.group_size]) - self.group_size

    def characters(self, kind: str) -> int:
        """Returns how much text the findings of this kind count."""
        found = (source.findings.get(kind, {}) for source in self.sources)
        return sum(characters for tallies in found for _, characters, _ in tallies.values())

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        return np.array(self._tokens[start:stop], np.int64)

    def read_once(self, start: int, stop: int) -> NDArray[np.int64]:
        """Does without the map, whose pages would count as this process's memory."""
        return np.fromfile(self._file, "<u4", stop - start, offset=4 * start).astype(np.int64)

    def ends_between(self, start: int, stop: int) -> NDArray[np.int64]:
        """Returns where the examples end whose last token is one of these."""
        ends = self._bounds[:: self.group_size]
        return ends[slice(*np.searchsorted(ends, (start, stop), "right"))]

    def sequence(self, number: int) -> NDArray[np.int64]:
        return self.read(self._bounds[number], self._bounds[number + 1])
