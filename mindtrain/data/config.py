"""What text to train on, and how it is cut into rows."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from mindtrain.errors import ConfigError, did_you_mean
from mindtrain.fields import check_fields, setting

_CHAT_PARTS = (
    *("prompt", "input", "response", "reasoning", "system", "history", "messages", "tools"),
    *("chosen", "rejected", "label", "role", "content", "user", "assistant"),
)
_MAX_TOKENS, _MAX_TOKEN_CHARS = 10_000, 100
_PART_ALIASES = {"instruction": "prompt", "query": "input", "output": "response"}


@dataclass(frozen=True)
class DataConfig:
    paths: tuple[str, ...] = setting(
        (),
        "files, folders, globs, URLs or hf://datasets/...; default: the built-in sample",
        path=True,
    )
    val_paths: tuple[str, ...] = setting(
        (), "held-out files; default: a small share of the training data", path=True
    )
    val_fraction: float | None = setting(
        None, "share held out; default: 1%, up to 250,000 tokens", above=0, below=1
    )
    weights: tuple[float, ...] = setting((), "each path's share of the rows; default: by its size")
    dedup: bool = setting(False, "leave out exact and near duplicates of earlier documents")
    find_duplicates: bool = setting(
        True, "look for duplicates and report them, without --dedup too"
    )
    sample: Literal["stories", "python"] = setting(
        "stories", "the built-in sample: synthetic stories, or this Python's help and source"
    )
    text_field: str | None = setting(
        None, "the key or column that holds the text; default: find it"
    )
    columns: str | None = setting(
        None, "which column holds each part of a chat, as prompt=question,response=answer"
    )
    token_dtype: Literal["uint16", "uint32", "int32", "int64"] | None = setting(
        None, "of the token ids in flat .bin files"
    )
    encoding: str | None = setting(None, "of the files that are not Unicode, such as gbk or big5")
    skip_bad_records: bool = setting(
        False, "leave out and count broken records, in place of stopping"
    )
    parse_control_tokens: bool = setting(
        False, "read <|im_end|> and the like in the text as tokens"
    )
    tokenizer: str | None = setting(
        None,
        "a SentencePiece model, a tokenizer.json, a folder with either, a run, or a hub name; "
        "default: train one",
        path=True,
    )
    special_tokens: tuple[str, ...] = setting(
        (), "tokens that the data may contain, added to the tokenizer if it lacks them"
    )
    chat_template: str | None = setting(
        None,
        "a Jinja file, a model that has one, or chatml; default: the tokenizer's, or else ChatML",
        path=True,
    )
    add_bos: bool = setting(True, "start each document as the tokenizer does, such as with <s>")
    max_seq_len: int = setting(
        512, "tokens per row; with pairs, per side; with grpo and ppo, per prompt", at_least=2
    )
    shift_rows: bool = setting(False, "each pass over a text cuts it into rows at other places")
    packing: bool = setting(True, "several conversations to a row; false: one, padded")
    cache_dir: str | None = setting(
        None,
        "for tokenizers and shards; default: $MINDTRAIN_CACHE or ~/.cache/mindtrain",
        path=True,
    )
    raw_prompts: bool = setting(
        False, "grpo, ppo: a prompt that is a text is continued, without the chat template"
    )
    thinking_share: float | None = setting(
        None,
        "grpo, ppo: so many prompts open the reasoning, where the template has such a switch",
        at_least=0,
        at_most=1,
    )
    curriculum_paths: tuple[str, ...] = setting(
        (), "grpo, ppo: easier prompts, for the first steps", path=True
    )
    curriculum_steps: int = setting(100, "the steps that take those prompts", at_least=0)

    def named_columns(self) -> dict[str, str]:
        """Maps each part of a chat to its column, in lower case as a record's keys are."""
        named: dict[str, str] = {}
        for entry in filter(str.strip, (self.columns or "").lower().split(",")):
            part, _, column = (word.strip() for word in entry.partition("="))
            part = _PART_ALIASES.get(part, part)
            if part not in _CHAT_PARTS or not column or part in named:
                hint = "" if part in _CHAT_PARTS else did_you_mean(part, _CHAT_PARTS)
                raise ConfigError(
                    f"--columns cannot take {entry!r}. Write PART=COLUMN, each part once, as in "
                    f"prompt=question,response=answer. The parts are {', '.join(_CHAT_PARTS)}."
                    + hint
                )
            named[part] = column
        return named

    def __post_init__(self) -> None:
        check_fields(self, "data")
        self.named_columns()
        object.__setattr__(self, "special_tokens", _listed_tokens(self.special_tokens))
        if self.weights and len(self.weights) != len(self.paths):
            raise ConfigError(
                f"There are {len(self.weights)} --data-weights for {len(self.paths)} --data paths. "
                "Give one for each, and put a glob in quotes."
            )
        if not all(1e-9 <= weight < math.inf for weight in self.weights):
            raise ConfigError(
                "Each of --data-weights must be above 0. Leave out a path not wanted."
            )
        try:
            b"a".decode(self.encoding or "ascii", "replace")
        except (LookupError, ValueError):
            raise ConfigError(
                f"There is no --encoding {self.encoding}. Usual ones are gbk, big5 and cp1252."
            ) from None


def _listed_tokens(words: tuple[str, ...]) -> tuple[str, ...]:
    """One word may list several, as in `<think>,</think>`."""
    tokens = tuple(dict.fromkeys(t for word in words for t in re.split(r"[\s,，]+", word) if t))
    if len(tokens) > _MAX_TOKENS or not all(
        2 <= len(token) <= _MAX_TOKEN_CHARS and token.isprintable() for token in tokens
    ):
        raise ConfigError(
            f"--special-tokens takes up to {_MAX_TOKENS:,} tokens of 2 to {_MAX_TOKEN_CHARS} "
            "printable characters, with no space or comma. Put each in quotes, as '<think>'."
        )
    return tokens
