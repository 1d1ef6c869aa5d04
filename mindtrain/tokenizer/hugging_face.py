"""A tokenizer.json as a tokenizer."""

import json
import re
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import tokenizers

from mindtrain.errors import DataError
from mindtrain.tokenizer.base import JSON_FILE, Tokenizer

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
# A byte-level vocabulary writes the bytes that Latin-1 cannot print as characters from U+0100 on.
_BYTE_OF_STAND_IN = dict(enumerate([*range(33), *range(127, 161), 173], start=256))
# This matches format 1.0 of the file and format 2.0, which tokenizers 1.x saves.
_PREPEND_FIRST = re.compile(rb'("prepend(?:_scheme)?":\s*)"first"')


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
            self._backend, self._encode_batch = _compile(description)
        except Exception as error:  # The library raises a plain Exception.
            if "Unknown tokenizer version" in str(error):
                raise DataError(
                    f"its format is newer than tokenizers {tokenizers.__version__} reads. "
                    "Run: pip install --upgrade tokenizers"
                ) from None
            raise DataError(f"it is not a valid {JSON_FILE} ({error})") from None
        self._byte_level = '"ByteLevel"' in json.dumps(description.get("decoder"))
        self._added = _added_tokens(self._backend)
        self.vocab_size = max(self._backend.get_vocab().values(), default=-1) + 1
        self.eos_id = self._find_eos()
        unknown = description["model"].get("unk_token")
        self.unk_id = self.token_id(unknown) if unknown else description["model"].get("unk_id")
        self._control_ids = {i for i, token in self._added.items() if token.special}
        self._control_ids |= {self.eos_id} | ({self.unk_id} if self.unk_id is not None else set())
        self.start_ids = self._find_start()
        spacing = [description.get("pre_tokenizer"), description.get("piece_normalizer")]
        self._spaces_first_only = bool(_PREPEND_FIRST.search(json.dumps(spacing).encode()))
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

    def _find_start(self) -> list[int]:
        """Returns what the post-processor puts before a text."""
        whole, (bare,) = self._backend.encode("a").ids, self._encode_plainly(["a"])
        return next(whole[:i] for i in range(len(whole) + 1) if whole[i : i + len(bare)] == bare)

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

    def _model_with_tokens(self, spellings: list[str]) -> bytes | None:
        description, size = json.loads(self.model_bytes), self.vocab_size
        entries = []
        for spelling in spellings:
            if (token := self.token_id(spelling)) is None:
                entries.append(added_token(size, spelling, special=True))
                size += 1
            elif token not in self._added:
                entries.append(added_token(token, spelling, special=False))
        description["added_tokens"] = [*description.get("added_tokens", ()), *entries]
        return json.dumps(description, ensure_ascii=False).encode() if entries else None

    @property
    def _continuing(self) -> Tokenizer:
        return self._unspaced if self._spaces_first_only else self

    @cached_property
    def _unspaced(self) -> Tokenizer:
        model = _PREPEND_FIRST.sub(rb'\1"never"', self.model_bytes)
        return JsonTokenizer(model, json.dumps(self.settings).encode())

    def _encode_plainly(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._encode_batch(texts, add_special_tokens=False)]

    def _decode(self, ids: list[int]) -> str:
        return self._backend.decode([i for i in ids if i not in self._control_ids])

    def _is_control(self, token_id: int) -> bool:
        return token_id in self._control_ids

    def _bytes_of(self, token_id: int) -> bytes:
        spelling = self.spelling(token_id)
        if token_id in self._control_ids:
            return b""
        if _BYTE_TOKEN.fullmatch(spelling) and not self._byte_level:
            return bytes.fromhex(spelling[3:5])
        if token_id in self._added:
            return spelling.encode()
        if self._byte_level:
            return spelling.translate(_BYTE_OF_STAND_IN).encode("latin-1", "replace")
        # Decoders treat the first token specially, so take a second one.
        once, twice = self._decode([token_id]), self._decode([token_id, token_id])
        return twice.encode()[len(once.encode()) :]


def added_token(token_id: int, spelling: str, special: bool) -> dict[str, Any]:
    """Returns an entry for a tokenizer.json's `added_tokens`, which matches just its spelling."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": spelling, **flags, "special": special}


def _compile(description: dict[str, Any]) -> tuple[Any, Callable[..., list[Any]]]:
    """Returns the library's tokenizer, and its batch encoder that reads control tokens as text."""
    backend: Any = tokenizers.Tokenizer.from_str(json.dumps(description))
    if hasattr(backend, "compile"):  # This is new in tokenizers 1.0.
        backend = backend.compile()
        return backend, partial(backend.encode_batch, encode_special_tokens=True)
    backend.encode_special_tokens = True
    return backend, backend.encode_batch_fast


def _added_tokens(backend: Any) -> dict[int, Any]:
    if hasattr(backend, "added_tokens"):  # This is new in tokenizers 1.0.
        return backend.added_tokens
    return backend.get_added_tokens_decoder()
