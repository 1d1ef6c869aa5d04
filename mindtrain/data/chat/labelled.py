"""Replies that are each labelled good or bad, for KTO.

An example has two sequences: the conversation, and its prompt with the reply to another one. KTO
measures on those how far the model has moved. The example's note is its `label`.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from mindtrain.data.chat import cells
from mindtrain.data.chat.columns import seen_columns
from mindtrain.data.chat.conversations import Conversation, RecordReader
from mindtrain.data.chat.examples import UNUSED, Encoder, Example, Tokens, read_each
from mindtrain.data.config import DataConfig
from mindtrain.data.formats.document import RecordError
from mindtrain.data.storage.shards import SourceRecord
from mindtrain.tokenizer.base import Tokenizer

Labelled = tuple[Conversation, bool]


class LabelReader(RecordReader):
    def labelled(self) -> tuple[list[Labelled], dict[str, int]]:
        """A preference pair gives both its sides. Also returns the text that is not used."""
        if self._keys["rejected"]:
            found = list(zip(self.pair(), (True, False), strict=True))
        elif (label := cells.as_flag(self._take("label"))) is None:
            raise RecordError(
                "textless",
                f"the record needs a label, true or false. {seen_columns(self._fields)} Name it, "
                "with --columns label=COLUMN, or check --objective.",
            )
        else:
            whole = self.conversation()  # The label judges its last reply.
            found = [(whole._replace(target_turns=whole.target_turns[-1:]), label)]
        return found, self.unused([conversation for conversation, _ in found])


def read_labelled(
    file: Path, config: DataConfig, stats: SourceRecord
) -> Iterator[tuple[int, Labelled]]:
    for line, (found, unused) in read_each(file, config, stats, LabelReader, LabelReader.labelled):
        stats.note(UNUSED, unused, line)
        yield from ((line, labelled) for labelled in found)


class LabelledEncoder(Encoder):
    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer, pairs=False)

    def examples(self, file: Path, stats: SourceRecord) -> Iterator[Example]:
        latest = other = None  # `other` is the latest conversation with another prompt.
        for line, (own, label) in read_labelled(file, self._config, stats):
            if not (sequences := self.encode_sides(file, line, (own,), stats)):
                continue
            if own.target_turns:
                other = latest if latest and _prompt(latest) != _prompt(own) else other
                latest = own
            mismatched = self._with_reply_of(other, own) if other and own.target_turns else None
            sequences.append(sequences[0] if mismatched is None else mismatched)
            yield Example(line, sequences, {"label": label})

    def _with_reply_of(self, other: Conversation, own: Conversation) -> Tokens | None:
        reply = other.messages[other.target_turns[-1]]
        messages = [*_prompt(own), reply]
        tokens = self._encode(Conversation(messages, own.tools, [len(messages) - 1]), Counter())
        return tokens if self.has_targets(tokens[: self._config.max_seq_len + 1]) else None


def _prompt(conversation: Conversation) -> list[dict[str, object]]:
    return conversation.messages[: conversation.target_turns[0]]
