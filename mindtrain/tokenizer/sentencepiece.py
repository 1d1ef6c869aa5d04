"""A SentencePiece model as a tokenizer."""

import importlib
from typing import Any

import sentencepiece

from mindtrain.errors import DataError
from mindtrain.tokenizer.base import JSON_FILE, MODEL_FILE, SPACE_MARK, Tokenizer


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
        """Returns the byte tokens of a real U+2581, which SentencePiece would take for a space."""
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

    def _model_with_tokens(self, spellings: list[str]) -> bytes | None:
        proto, is_changed = parse_model(self.model_bytes), False
        for spelling in spellings:
            if (token := self.token_id(spelling)) is None:
                proto.pieces.add(piece=spelling, type="CONTROL")
                is_changed = True
            elif (piece := proto.pieces[token]).type == piece.NORMAL:
                piece.type, is_changed = piece.USER_DEFINED, True
        return proto.SerializeToString() if is_changed else None

    def _decode(self, ids: list[int]) -> str:
        return self._processor.Decode(ids) if ids else ""

    def _is_control(self, token_id: int) -> bool:
        return self._processor.IsControl(token_id)

    def _bytes_of(self, token_id: int) -> bytes:
        if self._processor.IsControl(token_id) or token_id in (self.unk_id, self.eos_id):
            return b""
        if self._processor.IsByte(token_id):
            return bytes.fromhex(self.spelling(token_id)[3:5])
        return self.spelling(token_id).replace(SPACE_MARK, " ").encode()


def parse_model(model: bytes) -> Any:
    schema = importlib.import_module("sentencepiece.sentencepiece_model_pb2")
    return schema.ModelProto.FromString(model)
