"""Tokenized conversations on disk. An example is one sequence, or a chosen and a rejected one."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindtrain import console
from mindtrain.data.chat import conversations
from mindtrain.data.chat.conversations import Conversation
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.data.config import DataConfig
from mindtrain.data.formats.document import BadRecord, RecordError
from mindtrain.data.formats.readers import read_records, stop_or_skip
from mindtrain.data.storage.shards import MANIFEST_FILE, SourceRecord
from mindtrain.errors import DataError
from mindtrain.tokenizer.base import Tokenizer

FORMAT_VERSION = 1
TARGET_BIT = 2**31  # This bit is set in a token that is a target.
_TOKENS, _ENDS = "tokens.bin", "ends.bin"


def read_examples(
    file: Path, config: DataConfig, pairs: bool, stats: SourceRecord
) -> Iterator[tuple[int, tuple[Conversation, ...]]]:
    """Yields each example with its line. What is left out is counted in `stats`."""
    for record in read_records(file, config, conversations.KEYS):
        if isinstance(record, BadRecord):
            stats.skip(record.reason, record.line)
        elif not pairs and conversations.is_undesirable(record.fields):
            stats.skip("undesirable", record.line)
        else:
            try:
                if pairs:
                    yield record.line, conversations.read_pair(record.fields)
                else:
                    yield record.line, (conversations.read_conversation(record.fields),)
            except RecordError as error:
                stop_or_skip(file, error.at(record.line), config)
                stats.skip(error.reason, record.line)


def write_examples(
    folder: Path, files: list[Path], config: DataConfig, tokenizer: Tokenizer, pairs: bool
) -> None:
    template, token_bytes = ChatTemplate(tokenizer), tokenizer.token_bytes()
    sources, digest, end = [SourceRecord() for _ in files], hashlib.sha256(), 0
    counts = {"targets": 0, "truncated": 0}
    with (
        (folder / _TOKENS).open("wb") as tokens,
        (folder / _ENDS).open("wb") as ends,
        console.progress("Tokenizing", len(files)) as report,
    ):
        for done, (file, stats) in enumerate(zip(files, sources, strict=True)):
            for line, example in read_examples(file, config, pairs, stats):
                try:
                    whole = [_sequence(template, conversation) for conversation in example]
                except DataError as error:
                    stop_or_skip(file, BadRecord(line, "broken", str(error)), config)
                    stats.skip("broken", line)
                    continue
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


def _sequence(template: ChatTemplate, conversation: Conversation) -> NDArray[np.uint32]:
    ids, learned = template.encode(conversation) if conversation.target_turns else ([], [])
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
            self.sources = [SourceRecord(**source) for source in manifest["sources"]]
            self._bounds = np.insert(np.fromfile(folder / _ENDS, "<i8"), 0, 0)
            total = sum(source.tokens for source in self.sources)
            if not self._bounds[-1] == total == (folder / _TOKENS).stat().st_size // 4:
                raise ValueError("a file has the wrong size")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DataError(
                f"The conversations in {folder} are damaged ({error}). Delete that folder to have "
                "them made again."
            ) from None
        self._tokens = np.memmap(folder / _TOKENS, "<u4", "r") if total else np.empty(0, "<u4")

    def __len__(self) -> int:
        return (len(self._bounds) - 1) // self.group_size

    @property
    def sizes(self) -> NDArray[np.int64]:
        """Each example takes this many places in a row, as a sequence's last token is no input."""
        return np.diff(self._bounds[:: self.group_size]) - self.group_size

    def sequence(self, number: int) -> NDArray[np.int64]:
        return np.array(self._tokens[self._bounds[number] : self._bounds[number + 1]], np.int64)
