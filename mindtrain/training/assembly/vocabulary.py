"""What --special-tokens, --chat-template and training on chats change in a tokenizer."""

import re
from pathlib import Path

from mindtrain.checkpoint.folders import candidates, saved_steps
from mindtrain.console import say
from mindtrain.data.chat import extras
from mindtrain.data.chat.examples import AS_TEXT
from mindtrain.data.chat.template import CHATML, ChatTemplate, with_start_token
from mindtrain.data.config import DataConfig
from mindtrain.data.formats.decoding import read_chunks
from mindtrain.data.prepare import Corpus, PreparedData
from mindtrain.data.sources.files import format_examples
from mindtrain.errors import ConfigError, DataError
from mindtrain.tokenizer.base import DATA_TOKENS, MODEL_IDS, Tokenizer
from mindtrain.tokenizer.loading import load_tokenizer

_MAX_TEMPLATE_BYTES = 2**20
_USUAL_CONTROL_TOKEN = re.compile(r"<\|\w+\|>")


def customised(tokenizer: Tokenizer, config: DataConfig) -> Tokenizer:
    """Gives it the template and the tokens that the config names, and says which are new."""
    template, needed = _read_template(config.chat_template) if config.chat_template else ("", [])
    size, tokenizer = tokenizer.vocab_size, tokenizer.with_tokens([*config.special_tokens, *needed])
    if new := [tokenizer.spelling(i) for i in range(size, tokenizer.vocab_size)]:
        say(f"Added {len(new):,} special token(s) to the tokenizer: {format_examples(new)}.")
    if config.special_tokens:
        # Any other token of the vocabulary is read from a text already.
        control = tokenizer.control_tokens()
        declared = [*tokenizer.data_tokens, *(s for s in config.special_tokens if s in control)]
        tokenizer = tokenizer.with_settings({DATA_TOKENS: list(dict.fromkeys(declared))})
    try:
        return _with_template(tokenizer, template) if template else tokenizer
    except DataError as error:
        raise ConfigError(f"{config.chat_template}: {error} Repair it, or name another.") from None


def for_chats(tokenizer: Tokenizer, corpus: Corpus) -> Tokenizer:
    """A model that learns chats keeps their template, and ends its text where a turn ends."""
    if not tokenizer.chat_template:
        tokenizer = tokenizer.with_chat_template(corpus.default_chat_template(tokenizer))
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
    base: Tokenizer, tokenizer: Tokenizer, in_chats: bool, is_base_model: bool
) -> tuple[int, ...]:
    """Returns the special tokens of a run that the model of `base` may never have learned."""
    ids = {*range(base.vocab_size, tokenizer.vocab_size), *tokenizer.data_tokens.values()}
    ids -= set(base.data_tokens.values())
    if in_chats:
        # Some base models come with a template, but none is set to stop where its turns end.
        stops = base.chat_template and ChatTemplate(base).end_id in base.end_ids
        has_chatted = stops and not is_base_model
        ids |= _template_tokens(tokenizer) - (_template_tokens(base) if has_chatted else set())
    return tuple(sorted(ids - {base.eos_id, *base.start_ids}))


def _template_tokens(tokenizer: Tokenizer) -> set[int]:
    template = ChatTemplate(tokenizer)
    written = (i for text, i in tokenizer.control_tokens().items() if text in template.source)
    return {template.end_id, *written}


def _with_template(tokenizer: Tokenizer, source: str) -> Tokenizer:
    """A template from elsewhere may leave out the start token that this model expects."""
    tokenizer, start = tokenizer.with_chat_template(source), tokenizer.start_ids
    turns = [{"role": "user", "content": "?"}]
    if ChatTemplate(tokenizer).prompt(turns)[: len(start)] == start:
        return tokenizer
    return tokenizer.with_chat_template(with_start_token(source, tokenizer))


def _read_template(name: str) -> tuple[str, list[str]]:
    """Returns its source, and the control tokens that it writes."""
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
    return source, _USUAL_CONTROL_TOKEN.findall(source)


def _template_of_model(name: str) -> tuple[str, list[str]]:
    path = Path(name)
    folder = candidates(path)[0] if saved_steps(path) else path.parent if path.is_file() else name
    theirs = load_tokenizer(folder)
    if not (source := theirs.chat_template):
        raise ConfigError(
            f"{name} has no chat template. Give --chat-template a chat model, a Jinja file, or "
            "chatml."
        )
    return source, [text for text in theirs.control_tokens() if text in source]
