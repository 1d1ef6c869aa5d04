"""Prompts for reinforcement learning, each with the columns that its rewards may read.

A prompt is stored as a sequence whose only target is a placeholder after its last token. Its note
has `prompt` (as the file had it: a text, or messages), `messages`, `answer` and `columns`.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mindtrain.data.chat import cells
from mindtrain.data.chat.columns import Columns, seen_columns
from mindtrain.data.chat.conversations import EMPTY_TURN, Conversation, RecordReader
from mindtrain.data.chat.examples import REMARKS, Encoder, Example, read_each, sequence
from mindtrain.data.chat.messages import Fields, Message
from mindtrain.data.config import DataConfig
from mindtrain.data.formats.document import BadRecord, RecordError
from mindtrain.data.formats.readers import stop_or_skip
from mindtrain.data.storage.shards import SourceRecord
from mindtrain.errors import DataError
from mindtrain.seeds import derive_seed
from mindtrain.tokenizer.base import Tokenizer

_ANSWERS = (
    *("answer", "gold", "gt", "ground_truth", "final_answer", "solution", "target"),
    *("output", "response", "completion", "label"),
)
_OWN_TOOLS = "A prompt offers tools that --tools lacks, and a call to one of those gets an error"
_NO_TOOLS = "A prompt offers tools, and without --tools its first reply is its last"


class PromptReader(RecordReader):
    def __init__(self, fields: Fields, columns: Columns, is_table: bool) -> None:
        super().__init__(fields, columns, is_table)
        self._answer_keys = [key] if (key := columns.named.get("response")) else _ANSWERS
        self.remarks -= {remark for remark in self.remarks if remark.startswith("The response")}
        if "prompt" in self._keys["prompt"]:  # As in TRL, all else is for the reward.
            self._keys |= {"prompt": ["prompt"], "messages": []}

    def prompt(self) -> tuple[Conversation, dict[str, Any]]:
        """Returns the turns that the model is to answer, and the prompt's note."""
        if not (self._keys["messages"] or self._keys["prompt"]):
            raise RecordError(
                "textless",
                f"the record needs a prompt, or messages. {seen_columns(self._fields)} Name it, "
                "with --columns prompt=COLUMN.",
            )
        is_text = not self._has("messages") and not self._reader.holds_messages(
            self._reader.unpacked(self._left.get(next(iter(self._keys["prompt"]), "")))
        )
        messages, reply = self._context(), None
        if messages and messages[-1]["role"] == "assistant":
            reply = messages.pop()["content"] or None
        if reply and not self._keys["messages"]:
            self.remarks.add("A prompt's last turn is the assistant's, and is not continued")
        if not any(m["role"] == "user" and m["content"].strip() for m in messages):
            raise RecordError(EMPTY_TURN, "a user's turn is empty.")
        conversation = self._finish([messages], len(messages))[0]
        answers = (self._fields.get(key) for key in self._answer_keys)
        turns = [{k: v for k, v in m.items() if k != "tools"} for m in conversation.messages]
        return conversation, {
            "prompt": messages[0]["content"] if is_text and len(messages) == 1 else turns,
            "messages": turns,
            "answer": next((answer for answer in answers if answer not in (None, "")), reply),
            "columns": {key: value for key, value in self._fields.items() if key != "prompt"},
        }


def read_prompts(
    file: Path, config: DataConfig, stats: SourceRecord
) -> Iterator[tuple[int, tuple[Conversation, dict[str, Any]]]]:
    return read_each(file, config, stats, PromptReader, PromptReader.prompt)


class PromptEncoder(Encoder):
    def __init__(self, config: DataConfig, tokenizer: Tokenizer, tools: list[Any]) -> None:
        """`tools` are offered to each prompt that has none of its own."""
        super().__init__(config, tokenizer, pairs=False)
        self._tools = tools
        self._continues_text = config.raw_prompts or not tokenizer.chat_template

    def examples(self, file: Path, stats: SourceRecord) -> Iterator[Example]:
        for line, (conversation, note) in read_prompts(file, self._config, stats):
            try:
                ids = self._encode_prompt(conversation, note)
            except DataError as error:
                stop_or_skip(file, BadRecord(line, "broken", str(error)), self._config)
                stats.skip("broken", line)
                continue
            if _names(conversation.tools) - _names(self._tools):
                stats.note(REMARKS, {_OWN_TOOLS if self._tools else _NO_TOOLS: 0}, line)
            learned = [False] * len(ids) + [True]
            yield Example(line, [sequence([*ids, self._tokenizer.eos_id], learned)], note)

    def _encode_prompt(self, conversation: Conversation, note: dict[str, Any]) -> list[int]:
        tools = conversation.tools or self._tools or None
        if isinstance(note["prompt"], str) and self._continues_text and not tools:
            texts = [message["content"] for message in conversation.messages]
            return self._tokenizer.start_ids + self._tokenizer.encode("\n".join(texts))
        note |= {"think": self._thinks(conversation.messages), "tools": sorted(_names(tools))}
        return self._template.prompt(conversation.messages, note["think"], tools)

    def _thinks(self, messages: list[Message]) -> bool | None:
        if (share := self._config.thinking_share) is None:
            return None
        return derive_seed(0, "thinking", *cells.strings_in(messages)) / 2**63 < share


def _names(schemas: list[Any] | None) -> set[str]:
    functions = (tool.get("function", tool) for tool in schemas or () if isinstance(tool, dict))
    return {str(f["name"]) for f in functions if isinstance(f, dict) and "name" in f}
