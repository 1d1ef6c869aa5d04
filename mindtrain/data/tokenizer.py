"""SentencePiece models and tokenizer.json files behind one interface."""

import copy
import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, SupportsInt

import numpy as np
import sentencepiece
import tokenizers
from numpy.typing import NDArray

from mindtrain.data.tokenizer_files import (
    CONFIG_FILE,
    JSON_FILE,
    MODEL_FILE,
    TEMPLATE_FILE,
    find_tokenizer_file,
)
from mindtrain.errors import DataError

END_OF_TEXT = "<|endoftext|>"
CHAT_TOKENS = ("<|im_start|>", "<|im_end|>")
SPACE_MARK = "\u2581"  # how SentencePiece writes a space
_USUAL_END_TOKENS = (
    END_OF_TEXT,
    "<|end_of_text|>",
    "</s>",
    "<eos>",
    "[EOS]",
    "<|im_end|>",
    "[SEP]",
)
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


class Tokenizer(ABC):
    """Text to ids and back. No control token is ever added, or made from text that spells one."""

    file_name: ClassVar[str]
    vocab_size: int
    eos_id: int  # ends a document
    unk_id: int | None

    def __init__(self, model: bytes, config: bytes | None) -> None:
        self.model_bytes = model
        self.settings = _parse_settings(config)  # its tokenizer_config.json
        self.start_ids: list[int] = []  # what its model expects before a text, such as Llama's <s>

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
        return self._encode(texts) if texts else []

    def encode_within(self, text: str, first: bool) -> list[int]:
        """A stretch between control tokens, as the whole text would have it."""
        return self.encode(text)

    @property
    def chat_template(self) -> str | None:
        template = self.settings.get("chat_template")
        if isinstance(template, list):  # several, by name
            named = (t for t in template if isinstance(t, dict) and t.get("name") == "default")
            template = next(named, {}).get("template")
        return template if isinstance(template, str) else None

    def with_chat_template(self, template: str) -> "Tokenizer":
        changed = copy.copy(self)
        changed.settings = self.settings | {"chat_template": template}
        return changed

    def has_tokens_of(self, other: "Tokenizer") -> bool:
        def tokens(tokenizer: Tokenizer) -> list[str]:
            return [
                tokenizer.spelling(i).replace(SPACE_MARK, " ") for i in range(tokenizer.vocab_size)
            ]

        return self.sha256 == other.sha256 or tokens(self) == tokens(other)

    def decode(self, ids: Iterable[SupportsInt]) -> str:
        """Control tokens give no text, nor do the spare ids of a padded embedding table."""
        return self._decode([i for i in map(int, ids) if 0 <= i < self.vocab_size])

    def token_bytes(self) -> NDArray[np.int64]:
        """How many UTF-8 bytes each id stands for; 0 for control tokens."""
        return np.array([self._byte_count(i) for i in range(self.vocab_size)], dtype=np.int64)

    def control_tokens(self) -> dict[str, int]:
        """By spelling. The unknown token is none: corpora use its spelling as a word."""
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
        """The id of one token of the vocabulary, control tokens included."""

    @abstractmethod
    def spelling(self, token_id: int) -> str:
        """A token as the vocabulary writes it."""

    @abstractmethod
    def _encode(self, texts: list[str]) -> list[list[int]]: ...

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _is_control(self, token_id: int) -> bool: ...

    @abstractmethod
    def _byte_count(self, token_id: int) -> int: ...

    def _find_eos(self, model_choice: Sequence[str] = ()) -> int:
        named = self.settings.get("eos_token")
        if isinstance(named, dict):
            named = named.get("content")
        for spelling in [str(named)] if named else [*model_choice, *_USUAL_END_TOKENS]:
            if (found := self.token_id(spelling)) is not None:
                return found
        raise DataError(
            f"it has no token {named or 'to end a document with'}; name one of its tokens as "
            f'"eos_token" in a {CONFIG_FILE} beside it'
        )


def _parse_settings(config: bytes | None) -> dict[str, Any]:
    try:
        return dict(json.loads(config or "{}").items())
    except (ValueError, AttributeError, RecursionError) as error:
        raise DataError(f"its {CONFIG_FILE} is not a JSON object ({error})") from None


class SentencePieceTokenizer(Tokenizer):
    file_name = MODEL_FILE

    def __init__(self, model: bytes, config: bytes | None = None) -> None:
        super().__init__(model, config)
        self._processor = sentencepiece.SentencePieceProcessor()
        try:
            self._processor.LoadFromSerializedProto(model)
        except (RuntimeError, ValueError, OSError):
            raise DataError(f"it is neither a SentencePiece model nor a {JSON_FILE}") from None
        self.vocab_size = self._processor.vocab_size()
        self.unk_id = self._processor.unk_id()
        own_eos = self._processor.eos_id()
        self.eos_id = self._find_eos([self.spelling(own_eos)] if own_eos >= 0 else [])
        self._space_mark_ids = self._spell_space_mark()
        if self.settings.get("add_bos_token") and self._processor.bos_id() >= 0:
            self.start_ids = [self._processor.bos_id()]

    def token_id(self, spelling: str) -> int | None:
        found: int = self._processor.PieceToId(spelling)
        return found if self.spelling(found) == spelling else None

    def spelling(self, token_id: int) -> str:
        return self._processor.IdToPiece(token_id)

    def _spell_space_mark(self) -> list[int]:
        """The byte tokens of a real U+2581, which SentencePiece would take for a space."""
        ids = [self.token_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]
        # With a dummy prefix, encoding the parts around the mark would put spaces in.
        if None in ids or self._processor.Encode("a", out_type=str)[0].startswith(SPACE_MARK):
            return []
        return [i for i in ids if i is not None]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        batch: list[list[int]] = self._processor.Encode(texts)
        for index, text in enumerate(texts):
            if self._space_mark_ids and SPACE_MARK in text:
                first, *rest = self._processor.Encode(text.split(SPACE_MARK))
                batch[index] = first + [i for part in rest for i in self._space_mark_ids + part]
        return batch

    def _decode(self, ids: list[int]) -> str:
        return self._processor.Decode(ids) if ids else ""

    def _is_control(self, token_id: int) -> bool:
        return self._processor.IsControl(token_id)

    def _byte_count(self, token_id: int) -> int:
        if self._processor.IsControl(token_id) or token_id in (self.unk_id, self.eos_id):
            return 0
        if self._processor.IsByte(token_id):
            return 1
        return len(self.spelling(token_id).replace(SPACE_MARK, " ").encode())


class JsonTokenizer(Tokenizer):
    file_name = JSON_FILE

    def __init__(self, model: bytes, config: bytes | None = None) -> None:
        super().__init__(model, config)
        try:
            description = json.loads(model)
            description.update(truncation=None, padding=None)
            if str(self.settings.get("tokenizer_class")).startswith("GPT2Tokenizer"):
                self._split_as_gpt2(description)
            if "dropout" in description["model"]:
                description["model"]["dropout"] = None
            self._backend = tokenizers.Tokenizer.from_str(json.dumps(description))
        except Exception as error:  # the library raises plain Exception
            raise DataError(f"it is not a valid {JSON_FILE} ({error})") from None
        self._backend.encode_special_tokens = True
        self._byte_level = '"ByteLevel"' in json.dumps(description.get("decoder"))
        self._added = self._backend.get_added_tokens_decoder()
        self.vocab_size = max(self._backend.get_vocab().values(), default=-1) + 1
        self.eos_id = self._find_eos()
        unknown = description["model"].get("unk_token")
        self.unk_id = self.token_id(unknown) if unknown else description["model"].get("unk_id")
        self._control_ids = {i for i, token in self._added.items() if token.special}
        self._control_ids |= {self.eos_id} | ({self.unk_id} if self.unk_id is not None else set())
        whole = self._backend.encode("a")
        self.start_ids = whole.ids[: [*whole.special_tokens_mask, 0].index(0)]
        self._spaces_first_only = '"prepend_scheme": "first"' in json.dumps(
            description.get("pre_tokenizer")
        )
        spellings = [self.spelling(i) for i in sorted(self._control_ids)]
        self._inside_control_token = re.compile(
            "|".join(f"(?<={re.escape(s[:1])})(?={re.escape(s[1:])})" for s in spellings)
        )

    def _split_as_gpt2(self, description: dict[str, Any]) -> None:
        """For this class transformers 5 keeps only the byte-level step, and our ids are its ids.

        That drops SmolLM2's splitting of digits, which changes the white space before a number.
        """
        steps = (description.get("pre_tokenizer") or {}).get("pretokenizers", [])
        if last := [step for step in steps if step["type"] == "ByteLevel"]:
            description["pre_tokenizer"] = last[0] | {"use_regex": True}
            self.model_bytes = json.dumps(description, ensure_ascii=False).encode()

    def token_id(self, spelling: str) -> int | None:
        return self._backend.token_to_id(spelling)

    def spelling(self, token_id: int) -> str:
        return self._backend.id_to_token(token_id) or ""

    def _encode(self, texts: list[str]) -> list[list[int]]:
        batch = self._encode_plainly(texts)
        for index, text in enumerate(texts):
            # Unigram and whole-word models find control tokens in their ordinary vocabulary.
            if not self._control_ids.isdisjoint(batch[index]):
                parts = self._encode_plainly(self._inside_control_token.split(text))
                batch[index] = [i for part in parts for i in part]
        return batch

    def encode_within(self, text: str, first: bool) -> list[int]:
        return (self if first or not self._spaces_first_only else self._unspaced).encode(text)

    @cached_property
    def _unspaced(self) -> Tokenizer:
        model = re.sub(rb'("prepend_scheme":\s*)"first"', rb'\1"never"', self.model_bytes)
        return JsonTokenizer(model, json.dumps(self.settings).encode())

    def _encode_plainly(self, texts: list[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _decode(self, ids: list[int]) -> str:
        return self._backend.decode([i for i in ids if i not in self._control_ids])

    def _is_control(self, token_id: int) -> bool:
        return token_id in self._control_ids

    def _byte_count(self, token_id: int) -> int:
        spelling = self.spelling(token_id)
        if token_id in self._control_ids:
            return 0
        if _BYTE_TOKEN.fullmatch(spelling) and not self._byte_level:
            return 1
        if token_id in self._added:
            return len(spelling.encode())
        if self._byte_level:
            return len(spelling)
        # Decoders treat the first token specially, so measure a second one.
        once, twice = self._decode([token_id]), self._decode([token_id, token_id])
        return len(twice.encode()) - len(once.encode())


def load_tokenizer(source: str | Path) -> Tokenizer:
    """From a SentencePiece model, a tokenizer.json, a folder with either, or a hub name."""
    path = find_tokenizer_file(source)
    config_path = path.with_name(CONFIG_FILE)
    try:
        model = path.read_bytes()
        config = config_path.read_bytes() if config_path.is_file() else None
        is_json = path.suffix.lower() == ".json" or model.startswith(b"{")
        tokenizer: Tokenizer = (JsonTokenizer if is_json else SentencePieceTokenizer)(model, config)
        if (template := path.with_name(TEMPLATE_FILE)).is_file():
            return tokenizer.with_chat_template(template.read_text("utf-8-sig", "replace"))
        return tokenizer
    except OSError as error:
        raise DataError(f"Cannot read the tokenizer {path}: {error.strerror}.") from None
    except DataError as error:
        raise DataError(f"Cannot use the tokenizer {path}: {error}.") from None
