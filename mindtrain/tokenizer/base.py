"""What every tokenizer does, and where long text may be cut for it."""

import copy
import hashlib
import itertools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, SupportsInt

import numpy as np
from numpy.typing import NDArray

from mindtrain.errors import DataError

JSON_FILE = "tokenizer.json"
MODEL_FILE = "tokenizer.model"
CONFIG_FILE = "tokenizer_config.json"
END_OF_TEXT = "<|endoftext|>"
CHAT_TOKENS = ("<|im_start|>", "<|im_end|>")
SPACE_MARK = "\u2581"  # SentencePiece writes a space as this character.
PIECE_CHARS = 16_384
# Our own keys in a tokenizer's settings, by which a checkpoint keeps these with it.
DATA_TOKENS = "mindtrain_data_tokens"  # the control tokens that a text may spell
MODEL_IDS = "mindtrain_model_ids"  # bos_token_id, eos_token_id and pad_token_id of its model
_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|im_end|>", "[SEP]")
# A piece ends before its last lone space or, failing that, at the start of its last line.
_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\n(?=\S)", re.DOTALL))


class Tokenizer(ABC):
    """Text to ids and back. No control token is ever added.

    Text that spells one stays text, unless the user has declared it as one of the `data_tokens`.
    """

    file_name: ClassVar[str]
    vocab_size: int
    eos_id: int  # It ends each document.
    unk_id: int | None

    def __init__(self, model: bytes, config: bytes | None) -> None:
        self.model_bytes = model
        self.settings = _parse_settings(config)  # This is its tokenizer_config.json.
        self.start_ids: list[int] = []  # Its model expects these before a text, as Llama does <s>.

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.model_bytes).hexdigest()

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Iterable[str]) -> list[list[int]]:
        texts = list(texts)
        try:
            for text in texts:
                text.encode()
        except UnicodeEncodeError as error:
            raise DataError(
                f"The text is not valid Unicode at character {error.start + 1}. Pass it as UTF-8."
            ) from None
        return self._encode_with_data_tokens(texts, self) if texts else []

    def encode_within(self, text: str, first: bool) -> list[int]:
        """Encodes a stretch between control tokens as it would be within the whole text."""
        return self._encode_with_data_tokens([text], self if first else self._continuing)[0]

    def _encode_with_data_tokens(self, texts: list[str], opening: "Tokenizer") -> list[list[int]]:
        if not (declared := self.data_tokens):
            return opening._encode(texts)
        splits = list(map(any_token(declared).split, texts))  # Text and tokens alternate.
        batch = opening._encode([split[0] for split in splits])
        later = iter(self._continuing._encode([text for split in splits for text in split[2::2]]))
        for ids, split in zip(batch, splits, strict=True):
            for spelling in split[1::2]:
                ids += [declared[spelling], *next(later)]
        return batch

    @property
    def _continuing(self) -> "Tokenizer":
        """Encodes the text that follows a control token."""
        return self

    @cached_property
    def data_tokens(self) -> dict[str, int]:
        """Maps the spellings of the control tokens that a text may contain to their ids."""
        ids = {s: self.token_id(s) for s in map(str, self.settings.get(DATA_TOKENS) or ())}
        return {spelling: i for spelling, i in ids.items() if i is not None}

    @property
    def model_ids(self) -> dict[str, Any]:
        return self.settings.get(MODEL_IDS, {})

    @property
    def bos_id(self) -> int:
        """Other programs want one named, also for a model that starts its texts with nothing."""
        return [*self.start_ids, self.model_ids.get("bos_token_id", self.eos_id)][0]

    @property
    def end_ids(self) -> list[int]:
        """Any of these ends what the model writes."""
        return list(dict.fromkeys([self.eos_id, *self.model_ids.get("eos_token_id", ())]))

    @property
    def chat_template(self) -> str | None:
        template = self.settings.get("chat_template")
        if isinstance(template, list):  # It has several templates, each with a name.
            named = (t for t in template if isinstance(t, dict) and t.get("name") == "default")
            template = next(named, {}).get("template")
        return template if isinstance(template, str) else None

    def with_chat_template(self, template: str) -> "Tokenizer":
        return self.with_settings({"chat_template": template})

    def with_settings(self, changes: dict[str, Any]) -> "Tokenizer":
        """For the settings that do not change the vocabulary or how text is split."""
        changed = copy.copy(self)
        changed.settings = self.settings | changes
        vars(changed).pop("data_tokens", None)  # It is cached from the settings.
        return changed

    def with_ids_of(self, own: "Tokenizer") -> "Tokenizer":
        """Keeps what a model's own tokenizer knows of it, where another takes its place."""
        kept = {key: own.settings[key] for key in (MODEL_IDS, DATA_TOKENS) if key in own.settings}
        return self.with_settings(kept | self.settings)

    def with_tokens(self, spellings: Iterable[str]) -> "Tokenizer":
        """Adds those that it lacks as control tokens, and makes the others indivisible."""
        model = self._model_with_tokens(list(dict.fromkeys(spellings)))
        return self if model is None else type(self)(model, json.dumps(self.settings).encode())

    def has_tokens_of(self, other: "Tokenizer") -> bool:
        return self.sha256 == other.sha256 or self._tokens() == other._tokens()

    def extends(self, other: "Tokenizer") -> bool:
        size = other.vocab_size
        return self.vocab_size > size and self._tokens()[:size] == other._tokens()

    def _tokens(self) -> list[str]:
        return [self.spelling(i).replace(SPACE_MARK, " ") for i in range(self.vocab_size)]

    def decode(self, ids: Iterable[SupportsInt]) -> str:
        """Control tokens that are no data tokens give no text, nor do a padded table's ids."""
        known = [i for i in map(int, ids) if 0 <= i < self.vocab_size]
        shown = {i: spelling for spelling, i in self.data_tokens.items()}
        if shown.keys().isdisjoint(known):
            return self._decode(known)
        # Some decoders drop the space that a text starts with, so a later part follows a letter.
        (letter,), text = self._encode(["a"]), ""
        for is_shown, group in itertools.groupby(known, shown.__contains__):
            part = list(group)
            if is_shown:
                text += "".join(shown[token] for token in part)
            else:
                text += self._decode(letter + part)[1:] if text else self._decode(part)
        return text

    def token_bytes(self) -> NDArray[np.int64]:
        """Returns how many UTF-8 bytes each id stands for, which is 0 if it gives no text."""
        counts = np.array([len(self.bytes_of(i)) for i in range(self.vocab_size)], dtype=np.int64)
        counts[self.eos_id] = 0
        return counts

    def bytes_of(self, token_id: int) -> bytes:
        """Returns the UTF-8 that it stands for within a text, which may be part of a character."""
        is_shown = token_id in self.data_tokens.values()
        return self.spelling(token_id).encode() if is_shown else self._bytes_of(token_id)

    def control_tokens(self) -> dict[str, int]:
        """Maps spellings to ids. The unknown token is left out, as corpora use it as a word."""
        ids = [i for i in range(self.vocab_size) if self._is_control(i) and i != self.unk_id]
        return {self.spelling(i): i for i in (*ids, self.eos_id)}

    @cached_property
    def adds_leading_space(self) -> bool:
        """Whether each text is encoded as if a space came before it, as Llama 2's is."""
        whole, first, bare, spaced = self.encode_batch(["a b", "a", "b", " b"])
        return whole == first + bare and whole != first + spaced

    def save(self, folder: str | Path) -> list[Path]:
        folder = Path(folder)
        files = {self.file_name: self.model_bytes}
        if self.settings:
            files[CONFIG_FILE] = json.dumps(self.settings, indent=1).encode()
        for name in (JSON_FILE, CONFIG_FILE):
            if name not in files and (folder / name).exists():
                raise DataError(
                    f"{folder / name} belongs to another tokenizer and would be loaded with this "
                    "one. Remove it, or save to another folder."
                )
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
        return [folder / name for name in files]

    @abstractmethod
    def token_id(self, spelling: str) -> int | None:
        """Returns the id of one token of the vocabulary, control tokens included."""

    @abstractmethod
    def spelling(self, token_id: int) -> str:
        """Returns a token as the vocabulary writes it."""

    @abstractmethod
    def _encode(self, texts: list[str]) -> list[list[int]]: ...

    @abstractmethod
    def _model_with_tokens(self, spellings: list[str]) -> bytes | None:
        """Returns None if nothing has to change."""

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _is_control(self, token_id: int) -> bool: ...

    @abstractmethod
    def _bytes_of(self, token_id: int) -> bytes: ...

    def _find_eos(self, model_choice: Sequence[str] = ()) -> int:
        named = self.settings.get("eos_token")
        if isinstance(named, dict):
            named = named.get("content")
        for spelling in [str(named)] if named else [*model_choice, *_END_TOKENS]:
            if (found := self.token_id(spelling)) is not None:
                return found
        raise DataError(
            f"it has no token {named or 'to end a document with'}; name one of its tokens as "
            f'"eos_token" in a {CONFIG_FILE} beside it'
        )


def any_token(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of them, as its only group."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True)))})")


def _parse_settings(config: bytes | None) -> dict[str, Any]:
    try:
        return dict(json.loads(config or "{}").items())
    except (ValueError, AttributeError, RecursionError) as error:
        raise DataError(f"its {CONFIG_FILE} is not a JSON object ({error})") from None


def split_into_pieces(chunks: Iterable[str], limit: int = PIECE_CHARS) -> Iterator[str]:
    """Cuts the text into pieces of at most `limit` characters, where tokenizers cut it anyway."""
    text = ""
    for chunk in chunks:
        text += chunk
        start = 0
        while len(text) - start > limit:
            end = _last_cut(text, start, start + limit)
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


def _last_cut(text: str, start: int, stop: int) -> int:
    for pattern in _CUTS:
        if match := pattern.match(text, start, stop):
            return match.end()
    # The cut must not fall inside the spelling of a control token.
    opening = text.rfind("<", max(start + 1, stop - 32), stop)
    return opening if opening > 0 and ">" not in text[opening:stop] else stop
