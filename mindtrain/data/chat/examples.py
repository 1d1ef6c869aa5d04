"""Tokenized conversations on disk.

An example is one sequence, or two, such as a chosen and a rejected one. Some kinds also keep a note
in JSON for each.
"""

import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mindtrain import console
from mindtrain.data.chat import untemplated
from mindtrain.data.chat.cells import strings_in
from mindtrain.data.chat.columns import Columns, ExampleKind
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
_TOKENS, _ENDS, _NOTES, _NOTE_ENDS = "tokens.bin", "ends.bin", "notes.jsonl", "note_ends.bin"

Tokens = NDArray[np.uint32]
R = TypeVar("R", bound=RecordReader)
T = TypeVar("T")
_NOUNS = {"pairs": "pair", "prompts": "prompt"}


class Example(NamedTuple):
    line: int
    sequences: list[Tokens]  # uncut
    note: dict[str, Any] | None = None


def read_each(
    file: Path,
    config: DataConfig,
    stats: SourceRecord,
    make_reader: Callable[..., R],
    read: Callable[[R], T | None],
) -> Iterator[tuple[int, T]]:
    """Yields what `read` makes of each record, with its line. The rest is counted in `stats`."""
    columns, has_cells = Columns(config.named_columns()), is_table(file)
    for record in read_records(file, config, columns.header_names):
        if isinstance(record, BadRecord):
            stats.skip(record.reason, record.line)
            continue
        try:
            found = read(reader := make_reader(record.fields, columns, has_cells))
        except RecordError as error:
            if error.reason != EMPTY_TURN:
                stop_or_skip(file, error.at(record.line), config)
            stats.skip(error.reason, record.line)
            continue
        if found is None:
            stats.skip("undesirable", record.line)
            continue
        stats.note(REMARKS, dict.fromkeys(sorted(reader.remarks), 0), record.line)
        yield record.line, found


def read_examples(
    file: Path, config: DataConfig, pairs: bool, stats: SourceRecord
) -> Iterator[tuple[int, tuple[Conversation, ...]]]:
    def read(reader: RecordReader) -> tuple[tuple[Conversation, ...], dict[str, int]] | None:
        if not pairs and reader.is_undesirable():
            return None
        example = reader.pair() if pairs else (reader.conversation(),)
        return example, reader.unused(example)

    for line, (example, unused) in read_each(file, config, stats, RecordReader, read):
        stats.note(UNUSED, unused, line)
        yield line, example


class Encoder:
    def __init__(self, config: DataConfig, tokenizer: Tokenizer, pairs: bool) -> None:
        self._config, self._tokenizer, self._pairs = config, tokenizer, pairs
        self._template = ChatTemplate(tokenizer)
        self._segments = untemplated.SegmentEncoder(tokenizer, config.parse_control_tokens)
        self._spelled, self._declared = any_token(tokenizer.control_tokens()), tokenizer.data_tokens

    def examples(self, file: Path, stats: SourceRecord) -> Iterator[Example]:
        if hdf5.is_hdf5(file):
            remark = {"Packed rows keep the chat format that they were made with": 0}
            for number, ids, mask in untemplated.packed_rows(file, self._tokenizer, self._pairs):
                stats.note(REMARKS, remark, number)
                yield Example(number, [sequence(ids, mask)])
            return
        for line, example in read_examples(file, self._config, self._pairs, stats):
            if sequences := self.encode_sides(file, line, example, stats):
                yield Example(line, sequences)

    def encode_sides(
        self, file: Path, line: int, example: tuple[Conversation, ...], stats: SourceRecord
    ) -> list[Tokens]:
        """Returns nothing for an example that is skipped."""
        dropped: Counter[str] = Counter()
        try:
            sequences = [self._encode(side, dropped) for side in example]
        except DataError as error:
            stop_or_skip(file, BadRecord(line, "broken", str(error)), self._config)
            stats.skip("broken", line)
            return []
        stats.note(DROPPED, dropped, line)
        stats.note(SPELLED, self._undeclared_tokens(example), line)
        stats.note(AS_TEXT, dict.fromkeys(self._template.parts_as_text(example[0]), 0), line)
        return sequences

    @staticmethod
    def has_targets(tokens: Tokens) -> bool:
        return bool((tokens[1:] >= TARGET_BIT).any())

    def teaches(self, sequences: list[Tokens]) -> bool:
        is_alike = self._pairs and np.array_equal(sequences[0], sequences[1])
        return not is_alike and all(map(self.has_targets, sequences))

    def _undeclared_tokens(self, example: tuple[Conversation, ...]) -> Counter[str]:
        """Counts the control tokens that its text spells, and that stay text."""
        if self._config.parse_control_tokens and example[0].messages[0]["role"] == SEGMENT:
            return Counter()
        text = "\n".join(strings_in([side.messages for side in example]))
        return Counter(
            found for found in self._spelled.findall(text) if found not in self._declared
        )

    def _encode(self, conversation: Conversation, dropped: Counter[str]) -> Tokens:
        if not conversation.target_turns:
            return sequence([], [])
        if conversation.messages[0]["role"] == SEGMENT:
            return sequence(*self._segments.encode(conversation))
        return sequence(*self._template.encode(conversation, dropped))


class WholePairEncoder(Encoder):
    """A sequence's last token is no input, so a placeholder follows the one that must be read."""

    def _encode(self, conversation: Conversation, dropped: Counter[str]) -> Tokens:
        tokens = super()._encode(conversation, dropped)
        return np.append(tokens, tokens[-1:] % TARGET_BIT).astype(tokens.dtype)


def write_examples(
    folder: Path, files: list[Path], config: DataConfig, tokenizer: Tokenizer, encoder: Encoder
) -> None:
    token_bytes, note_ends = tokenizer.token_bytes(), [0]
    sources, digest, end = [SourceRecord() for _ in files], hashlib.sha256(), 0
    counts, columns = {"targets": 0, "truncated": 0}, dict[str, None]()
    with (
        (folder / _TOKENS).open("wb") as tokens,
        (folder / _ENDS).open("wb") as ends,
        (folder / _NOTES).open("wb") as notes,
        console.progress("Tokenizing", len(files)) as report,
    ):
        for done, (file, stats) in enumerate(zip(files, sources, strict=True)):
            for line, whole, note in encoder.examples(file, stats):
                kept = [one[: config.max_seq_len + 1] for one in whole]
                if not encoder.teaches(kept):
                    stats.skip("too long" if encoder.teaches(whole) else "nothing to learn", line)
                    continue
                stats.documents += 1
                own = whole[:1] if note else whole  # KTO's second sequence is not the user's.
                counts["truncated"] += max(map(len, own)) > config.max_seq_len + 1
                for one in kept:
                    end += len(one)
                    tokens.write(one.tobytes())
                    ends.write(end.to_bytes(8, "little"))
                    digest.update(one.tobytes())
                    stats.tokens += len(one)
                    stats.bytes += int(token_bytes[one % TARGET_BIT].sum())
                    counts["targets"] += int((one[1:] >= TARGET_BIT).sum())
                if note:
                    columns |= dict.fromkeys(note.get("columns", ()))
                    digest.update(json.dumps(note, default=str).encode())
                    text = json.dumps(note | {"file": done, "line": line}, default=str) + "\n"
                    note_ends.append(note_ends[-1] + notes.write(text.encode()))
                report(done, f"{end:,} tokens")
    np.array(note_ends, "<i8").tofile(folder / _NOTE_ENDS)
    manifest = {"version": FORMAT_VERSION, "sha256": digest.hexdigest(), **counts}
    manifest |= {"sources": list(map(dataclasses.asdict, sources)), "columns": list(columns)}
    (folder / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1))


def sequence(ids: ArrayLike, learned: ArrayLike) -> Tokens:
    return (np.array(ids, np.int64) + TARGET_BIT * np.array(learned, np.int64)).astype("<u4")


class Examples:
    def __init__(self, folder: Path, kind: ExampleKind, files: list[Path]) -> None:
        self.kind, self.noun, self._files = kind, _NOUNS.get(kind, "conversation"), files
        self.group_size = 2 if kind in ("pairs", "labelled") else 1  # the sequences in an example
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
            if kind in ("labelled", "prompts"):
                self._open_notes(folder, manifest["columns"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DataError(
                f"The conversations in {folder} are damaged ({error}). Delete that folder to have "
                "them made again."
            ) from None
        self._file = folder / _TOKENS
        self._tokens = np.memmap(self._file, "<u4", "r") if total else np.empty(0, "<u4")

    def _open_notes(self, folder: Path, columns: list[str]) -> None:
        self._columns, self._note_bounds = columns, np.fromfile(folder / _NOTE_ENDS, "<i8")
        size = (folder / _NOTES).stat().st_size
        if len(self._note_bounds) != len(self) + 1 or self._note_bounds[-1] != size:
            raise ValueError("a file has the wrong size")
        self._notes = np.memmap(folder / _NOTES, "u1", "r") if size else np.empty(0, "u1")

    def note(self, number: int) -> dict[str, Any]:
        """Returns the note of this sequence's example. Every note has all the data's columns."""
        index = number // self.group_size
        note = json.loads(self._notes[slice(*self._note_bounds[index : index + 2])].tobytes())
        columns = dict.fromkeys(self._columns) | note.get("columns", {})
        place = f"{self._files[note['file']]}, line {note['line']}"
        return note | {"columns": columns, "place": place}

    def __len__(self) -> int:
        return (len(self._bounds) - 1) // self.group_size

    @property
    def sizes(self) -> NDArray[np.int64]:
        """Each example takes this many places in a row, as a sequence's last token is no input."""
        return np.diff(self._bounds[:: self.group_size]) - self.group_size

    @property
    def longest_sequence(self) -> int:
        return int(np.diff(self._bounds).max()) - 1

    @property
    def room(self) -> NDArray[np.int64]:
        """What packing allows each. Half a row then holds all first sequences, or all second."""
        if self.kind != "labelled":
            return self.sizes
        return 2 * (np.diff(self._bounds).reshape(-1, 2).max(axis=1) - 1)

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
