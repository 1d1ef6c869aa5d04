"""Any of our tokenizers in the form of a tokenizer.json that gives the same ids.

It is written without the tokenizers library, whose 1.x saves a form that its 0.x cannot read.
"""

import base64
import json
from typing import Any

from mindtrain.tokenizer.base import JSON_FILE, SPACE_MARK, Tokenizer
from mindtrain.tokenizer.hugging_face import added_token
from mindtrain.tokenizer.sentencepiece import parse_model


def describe_tokenizer(tokenizer: Tokenizer) -> dict[str, Any] | None:
    """Returns None for SentencePiece's word and character models."""
    if tokenizer.file_name == JSON_FILE:
        return json.loads(tokenizer.model_bytes) | {"truncation": None, "padding": None}
    proto = parse_model(tokenizer.model_bytes)
    # With real spaces in the vocabulary, a real U+2581 in a text stays what it is.
    pieces = [piece.piece.replace(SPACE_MARK, " ") for piece in proto.pieces]
    if (model := _model(proto, pieces)) is None:
        return None
    decoders: list[dict[str, Any]] = [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if proto.normalizer_spec.add_dummy_prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": _added_tokens(proto, pieces),
        "normalizer": _normalizer(proto.normalizer_spec),
        "pre_tokenizer": None,
        "post_processor": _post_processor(tokenizer.start_ids, pieces),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": model,
    }


def _model(proto: Any, pieces: list[str]) -> dict[str, Any] | None:
    training, scores = proto.trainer_spec, [piece.score for piece in proto.pieces]
    if training.model_type == training.UNIGRAM:
        return {
            "type": "Unigram",
            "unk_id": training.unk_id,
            "vocab": [list(scored) for scored in zip(pieces, scores, strict=True)],
            "byte_fallback": training.byte_fallback,
        }
    if training.model_type != training.BPE:
        return None
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    learned = [i for i, piece in enumerate(proto.pieces) if piece.type == piece.NORMAL]
    return {
        "type": "BPE",
        "dropout": None,
        "unk_token": pieces[training.unk_id],
        "continuing_subword_prefix": None,
        "end_of_word_suffix": None,
        "fuse_unk": True,
        "byte_fallback": training.byte_fallback,
        "ignore_merges": False,
        "vocab": vocabulary,
        "merges": [
            [pieces[i][:cut], pieces[i][cut:]]
            for i in sorted(learned, key=lambda i: -scores[i])
            for cut in range(len(pieces[i]) - 1, 0, -1)
            if pieces[i][:cut] in vocabulary and pieces[i][cut:] in vocabulary
        ],
    }


def _added_tokens(proto: Any, pieces: list[str]) -> list[dict[str, Any]]:
    # The unknown token is not added: corpora use its spelling as a word.
    return [
        added_token(index, pieces[index], special=piece.type == piece.CONTROL)
        for index, piece in enumerate(proto.pieces)
        if piece.type in (piece.CONTROL, piece.USER_DEFINED)
    ]


def _normalizer(spec: Any) -> dict[str, Any] | None:
    steps: list[dict[str, Any]] = []
    if spec.precompiled_charsmap:
        charsmap = base64.b64encode(spec.precompiled_charsmap).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": charsmap})
    if spec.remove_extra_whitespaces:
        steps += [
            {"type": "Replace", "pattern": {"Regex": r"\A +| +\z"}, "content": ""},
            {"type": "Replace", "pattern": {"Regex": " +"}, "content": " "},
        ]
    if spec.add_dummy_prefix:
        steps.append({"type": "Prepend", "prepend": " "})
    return {"type": "Sequence", "normalizers": steps} if steps else None


def _post_processor(start_ids: list[int], pieces: list[str]) -> dict[str, Any] | None:
    if not start_ids:
        return None
    starts = [{"SpecialToken": {"id": pieces[i], "type_id": 0}} for i in start_ids]
    first, second = ({"Sequence": {"id": name, "type_id": n}} for n, name in enumerate("AB"))
    return {
        "type": "TemplateProcessing",
        "single": [*starts, first],
        "pair": [first, second],
        "special_tokens": {
            pieces[i]: {"id": pieces[i], "ids": [i], "tokens": [pieces[i]]} for i in start_ids
        },
    }
