"""Which columns hold each part of a chat: the usual ones, or those that --columns names."""

from collections.abc import Mapping
from typing import Any, Literal

from mindtrain.data.chat.cells import as_flag
from mindtrain.data.chat.messages import REASONING, Fields
from mindtrain.data.formats.document import RecordError
from mindtrain.errors import did_you_mean

ExampleKind = Literal["conversations", "pairs", "labelled", "prompts"]
_USUAL = {
    "messages": ("conversations", "messages", "conversation", "prompt_messages"),
    "chosen": (
        "chosen",
        "chosen_response",
        "chosen_messages",
        "response_chosen",
        "preferred_output",
    ),
    "rejected": (
        *("rejected", "rejected_response", "rejected_messages", "response_rejected"),
        "non_preferred_output",
    ),
    "prompt": ("instruction", "prompt", "question", "query", "input", "context", "article"),
    "response": ("output", "response", "completion", "answer"),
    "reasoning": REASONING,
    "history": ("history",),
    "system": ("system", "system_prompt", "system_message"),
    "tools": ("tools", "functions"),
    "label": ("label", "kto_tag"),
}
# These can mean other things too. One is taken only for want of a usual one, and with a remark.
_LIKELY = {
    "prompt": ("q", "problem", "message_1", "human", "user", "inputs"),
    "response": (
        *("a", "content", "solution", "generation", "message_2", "assistant", "summary"),
        *("revision", "target", "targets", "answers", "completions", "explanation"),
    ),
}
_REQUIRED = ("messages", "prompt", "response", "chosen", "rejected")


class Columns:
    def __init__(self, named: Mapping[str, str]) -> None:
        self.named = named
        # Naming one layout rules out the other that the record could be taken for.
        rivals = {"messages": "prompt", "chosen": "response"}
        self._usual = {
            part: tuple(
                k for k in keys if k not in named.values() and rivals.get(part) not in named
            )
            for part, keys in _USUAL.items()
        } | {part: (key,) for part, key in named.items() if part in _USUAL}
        self._usual["prompt"] += (named["input"],) if "input" in named else ()

    @property
    def header_names(self) -> tuple[str, ...]:
        """A table's header has some of these."""
        parts = [keys for part, keys in self._usual.items() if part in _REQUIRED]
        return tuple(key for keys in (*parts, *_LIKELY.values(), ("text",)) for key in keys)

    def kind_of(self, fields: Fields) -> ExampleKind | None:
        """What the record is, going by its columns alone."""
        keys = self.find({key: value for key, value in fields.items() if value is not None}, set())
        if keys["rejected"]:
            return "pairs"
        if keys["messages"] or keys["chosen"] or (keys["prompt"] and keys["response"]):
            is_judged = any(as_flag(fields[key]) is not None for key in keys["label"])
            return "labelled" if is_judged else "conversations"
        return "prompts" if keys["prompt"] else None

    def find(self, fields: Fields, remarks: set[str]) -> dict[str, list[str]]:
        """Returns the record's keys for each part."""
        found = {part: [k for k in keys if k in fields] for part, keys in self._usual.items()}
        for part, key in self.named.items():
            if key not in fields and part in _REQUIRED:
                hint = did_you_mean(key, fields) or " Correct --columns."
                raise RecordError(
                    "textless", f"there is no column {key!r}. {seen_columns(fields)}{hint}"
                )
            if key not in fields and (part in _USUAL or part == "input"):
                remarks.add(f"There is no column {key!r}, which --columns names")
        for part, keys in _LIKELY.items():
            if not (found[part] or found["messages"] or (part == "response" and found["chosen"])):
                found[part] = [k for k in keys if k in fields and k not in self.named.values()][:1]
                remarks.update(f"The {part} is taken from {key!r}" for key in found[part])
        return found


def refusal(fields: Fields, is_pair: bool) -> RecordError:
    parts = ("prompt", "chosen", "rejected") if is_pair else ("prompt", "response")
    wanted = "a prompt, chosen and rejected" if is_pair else "messages, or a prompt and a response"
    return RecordError(
        "textless",
        f"the record needs {wanted}. {seen_columns(fields)} Say which is which, with --columns "
        f"{','.join(f'{part}=COLUMN' for part in parts)}, or check --objective.",
    )


def seen_columns(fields: Mapping[str, Any]) -> str:
    names = ", ".join(repr(key[:40])[1:-1] for key in list(fields)[:30] if key)
    return f"Its columns are {names or 'none'}{' and more' if len(fields) > 30 else ''}."
