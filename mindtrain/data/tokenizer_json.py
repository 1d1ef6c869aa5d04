"""A tokenizer.json as a tokenizer."""

import json
import re
from functools import cached_property
from typing import Any

import tokenizers

from mindtrain.data.tokenizer import Tokenizer
from mindtrain.data.tokenizer_files import (
    JSON_FILE,
)
from mindtrain.errors import DataError

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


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
