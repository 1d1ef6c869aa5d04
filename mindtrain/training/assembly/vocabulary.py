"""What --special-tokens, --chat-template and training on chats change in a tokenizer."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mindtrain.console import say
from mindtrain.data.chat import extras
from mindtrain.data.chat.examples import AS_TEXT
from mindtrain.data.chat.template import CHATML, ChatTemplate, with_start_token
from mindtrain.data.formats.decoding import read_chunks
from mindtrain.data.prepare import Corpus, Kind
from mindtrain.data.prepared import PreparedData
from mindtrain.data.sources.files import format_examples
from mindtrain.errors import ConfigError, DataError
from mindtrain.tokenizer.base import DATA_TOKENS, MODEL_IDS, Tokenizer
from mindtrain.tokenizer.loading import load_tokenizer

if TYPE_CHECKING:
    from mindtrain.checkpoint.reading import ModelSource

_MAX_TEMPLATE_BYTES = 2**20
_USUAL_CONTROL_TOKEN = re.compile(r"<\|\w+\|>")


class NamedTemplate(NamedTuple):
    name: str
    source: str
    tokens: list[str]  # the control tokens that it writes


def customised(
    tokenizer: Tokenizer, special_tokens: Sequence[str], template: NamedTemplate | None = None
) -> Tokenizer:
    """Gives it this template and these tokens, and says which are new."""
    size = tokenizer.vocab_size
    tokenizer = tokenizer.with_tokens([*special_tokens, *(template.tokens if template else ())])
    if new := [tokenizer.spelling(i) for i in range(size, tokenizer.vocab_size)]:
        say(f"Added {len(new):,} special token(s) to the tokenizer: {format_examples(new)}.")
    if special_tokens:
        # Any other token of the vocabulary is read from a text already.
        control = tokenizer.control_tokens()
        declared = [*tokenizer.data_tokens, *(s for s in special_tokens if s in control)]
        tokenizer = tokenizer.with_settings({DATA_TOKENS: list(dict.fromkeys(declared))})
    return _with_template(tokenizer, template) if template else tokenizer


def with_template_untrained(tokenizer: Tokenizer, name: str) -> Tokenizer:
    """For a finished model, which can learn no new token."""
    template = read_template(name)
    if missing := [
        text for text in dict.fromkeys(template.tokens) if tokenizer.token_id(text) is None
    ]:
        raise ConfigError(
            f"The template {name} writes {format_examples(missing)}, which this model lacks. "
            "Teach them by `fit --objective sft` with this --chat-template."
        )
    return _ending_with_a_turn(_with_template(tokenizer, template))


def for_kind(
    tokenizer: Tokenizer, kind: Kind, corpus: Corpus, model: "ModelSource | None"
) -> Tokenizer:
    """A model that learns chats keeps their template, and ends its text where a turn ends."""
    usual = model.usual_template if model and kind not in ("text", "conversations") else None
    if usual and not tokenizer.chat_template:
        tokenizer = tokenizer.with_chat_template(usual)
    # Rewards alone would not teach a model a template.
    if kind == "text" or (kind == "prompts" and not tokenizer.chat_template):
        return tokenizer
    if not tokenizer.chat_template:
        tokenizer = tokenizer.with_chat_template(corpus.default_chat_template(tokenizer))
    return _ending_with_a_turn(tokenizer)


def _ending_with_a_turn(tokenizer: Tokenizer) -> Tokenizer:
    ends = list(dict.fromkeys([*tokenizer.end_ids, ChatTemplate(tokenizer).end_id]))
    return tokenizer.with_settings({MODEL_IDS: tokenizer.model_ids | {"eos_token_id": ends}})


def as_trained(tokenizer: Tokenizer, data: PreparedData) -> Tokenizer:
    """If the template lacked parts of the data, other programs must write them as we did."""
    if not any(AS_TEXT in source.findings for source in data.sources):
        return tokenizer
    template = ChatTemplate(tokenizer)
    own = extras.unextended(template.source)
    return tokenizer.with_chat_template(extras.extended(own, template.unknown_parts))


def unlearned_tokens(
    base: Tokenizer, tokenizer: Tokenizer, named: Sequence[str], in_chats: bool, is_base_model: bool
) -> set[int]:
    """Returns those of the named and the template's tokens that are new to `base`'s model."""
    ids = {i for text in named if (i := tokenizer.token_id(text)) is not None}
    ids -= set(base.data_tokens.values())
    if in_chats:
        has_chatted = ChatTemplate(base).is_in_use and not is_base_model
        ids |= _template_tokens(tokenizer) - (_template_tokens(base) if has_chatted else set())
    return ids - {base.eos_id, *base.start_ids}


def _template_tokens(tokenizer: Tokenizer) -> set[int]:
    template = ChatTemplate(tokenizer)
    written = (i for text, i in tokenizer.control_tokens().items() if text in template.source)
    return {template.end_id, *written}


def _with_template(tokenizer: Tokenizer, template: NamedTemplate) -> Tokenizer:
    """A template from elsewhere may leave out the start token that this model expects."""
    tokenizer, start = tokenizer.with_chat_template(template.source), tokenizer.start_ids
    try:
        opening = ChatTemplate(tokenizer).prompt([{"role": "user", "content": "?"}])
    except DataError as error:
        raise ConfigError(f"{template.name}: {error} Repair it, or name another.") from None
    if opening[: len(start)] == start:
        return tokenizer
    return tokenizer.with_chat_template(with_start_token(template.source, tokenizer))


def read_template(name: str) -> NamedTemplate:
    path = Path(name)
    if name.lower() == "chatml":
        source = CHATML
    elif path.is_file() and path.suffix.lower() not in (".json", ".model"):
        if path.stat().st_size > _MAX_TEMPLATE_BYTES:
            raise ConfigError(
                f"{path} is past a template's limit of {_MAX_TEMPLATE_BYTES:,} bytes."
            )
        source = "".join(read_chunks(path, None))
    else:
        return _template_of_model(name)
    if "messages" not in source:
        raise ConfigError(f"{path} is no chat template. Give a Jinja file that renders `messages`.")
    return NamedTemplate(name, source, _USUAL_CONTROL_TOKEN.findall(source))


def _template_of_model(name: str) -> NamedTemplate:
    path = Path(name)
    theirs = load_tokenizer(path.parent if path.is_file() else name)
    if not (source := theirs.chat_template):
        raise ConfigError(
            f"{name} has no chat template. Give --chat-template a chat model, a Jinja file, or "
            "chatml."
        )
    return NamedTemplate(name, source, [text for text in theirs.control_tokens() if text in source])
