"""Any of our tokenizers in the form of a tokenizer.json that gives the same ids."""

import importlib
import json
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, processors

from mindtrain.data.tokenizer import SPACE_MARK, Tokenizer
from mindtrain.data.tokenizer_files import JSON_FILE


def describe_tokenizer(tokenizer: Tokenizer) -> dict[str, Any] | None:
    """None for SentencePiece's word and character models."""
    if tokenizer.file_name == JSON_FILE:
        return json.loads(tokenizer.model_bytes) | {"truncation": None, "padding": None}
    schema = importlib.import_module("sentencepiece.sentencepiece_model_pb2")

    proto = schema.ModelProto.FromString(tokenizer.model_bytes)
    kinds, training = schema.ModelProto.SentencePiece, proto.trainer_spec
    # With real spaces in the vocabulary, a real U+2581 in a text stays what it is.
    pieces = [piece.piece.replace(SPACE_MARK, " ") for piece in proto.pieces]
    scores = [piece.score for piece in proto.pieces]
    if training.model_type == training.BPE:
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        learned = [i for i, piece in enumerate(proto.pieces) if piece.type == kinds.NORMAL]
        merges = [
            (pieces[i][:cut], pieces[i][cut:])
            for i in sorted(learned, key=lambda i: -scores[i])
            for cut in range(len(pieces[i]) - 1, 0, -1)
            if pieces[i][:cut] in vocabulary and pieces[i][cut:] in vocabulary
        ]
        model: Any = models.BPE(
            vocabulary,
            merges,
            unk_token=pieces[training.unk_id],
            fuse_unk=True,
            byte_fallback=training.byte_fallback,
        )
    elif training.model_type == training.UNIGRAM:
        scored = list(zip(pieces, scores, strict=True))
        model = models.Unigram(scored, training.unk_id, training.byte_fallback)
    else:
        return None
    result = tokenizers.Tokenizer(model)
    if steps := _normalizers(proto.normalizer_spec):
        result.normalizer = normalizers.Sequence(steps)
    unprefix = [decoders.Strip(" ", 1, 0)] * proto.normalizer_spec.add_dummy_prefix
    result.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), *unprefix])
    # The unknown token is not added: corpora use its spelling as a word.
    for piece, text in zip(proto.pieces, pieces, strict=True):
        if piece.type == kinds.CONTROL:
            result.add_special_tokens([AddedToken(text, normalized=False, special=True)])
        elif piece.type == kinds.USER_DEFINED:
            result.add_tokens([AddedToken(text, normalized=False)])
    for start in tokenizer.start_ids:
        special = [(pieces[start], start)]
        result.post_processor = processors.TemplateProcessing(f"{pieces[start]} $A", None, special)
    return json.loads(result.to_str())


def _normalizers(spec: Any) -> list[Any]:
    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps += [
            normalizers.Replace(Regex(r"\A +| +\z"), ""),
            normalizers.Replace(Regex(" +"), " "),
        ]
    return steps + [normalizers.Prepend(" ")] * spec.add_dummy_prefix
