"""A tokenizer as GGUF's keys. llama.cpp has a fixed set of them, chosen by name."""

import re
from typing import Any

from mindtrain.interop.writing.job import ExportJob
from mindtrain.interop.writing.tokenizer_json import describe_tokenizer
from mindtrain.tokenizer.base import SPACE_MARK, Tokenizer

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
)
_SPLITS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS + r"\p{N}" + _REST, "ByteLevel"): "qwen2",
    (_WORDS + r"\p{N}{1,3}" + _REST, "ByteLevel"): "llama-bpe",
    (_CASED_WORDS + r"\p{N}" + _REST.replace(r"\n]*", r"\n/]*"), "ByteLevel"): "tekken",
}
_SENTENCEPIECE, _SPACE = "default", {"String": " "}
_BYTE = re.compile("<0x[0-9A-F]{2}>")


def vocabulary_kind(tokenizer: Tokenizer) -> str | None:
    """Returns llama.cpp's name for how the text is split, if it has one."""
    description = describe_tokenizer(tokenizer)
    if description is None or description["model"].get("type", "BPE") != "BPE":
        return None
    splits = _steps(description.get("pre_tokenizer"), "pretokenizers")
    normalisers = {step["type"] for step in _steps(description.get("normalizer"), "normalizers")}
    if description["model"].get("byte_fallback"):
        only_spaces = all(step["type"] == "Metaspace" for step in splits) or (
            # Gemma's splits at spaces, which its normaliser has already replaced.
            "Replace" in normalisers and [step.get("pattern") for step in splits] == [_SPACE]
        )
        keeps_spaces = len(tokenizer.encode("a    a")) > len(tokenizer.encode("a a"))
        plain = only_spaces and keeps_spaces and normalisers <= {"Prepend", "Replace"}
        return _SENTENCEPIECE if plain else None
    if normalisers - {"NFC"} or any(step.get("add_prefix_space") for step in splits):
        return None
    if description.get("piece_normalizer"):
        return None
    # Format 2.0 of the file wraps each pattern, and makes the byte-level step part of the model.
    names = [step.get("pattern", {}).get("Regex", step["type"]) for step in splits]
    names = [name["pattern"] if isinstance(name, dict) else name for name in names]
    names += ["ByteLevel"] if description["model"].get("byte_level") else []
    return _SPLITS.get(tuple(names))


def _steps(step: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return step.get(key, [step]) if step else []


def add_vocabulary(writer: Any, job: ExportJob) -> None:
    from gguf import TokenType

    tokenizer, kind = job.tokenizer, vocabulary_kind(job.tokenizer)
    description = describe_tokenizer(tokenizer)
    assert description is not None
    model = description["model"]
    added = {token["id"]: token for token in description["added_tokens"]}
    texts = {index: text for text, index in model["vocab"].items()}
    texts |= {index: token["content"] for index, token in added.items()}
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    shown = set(tokenizer.data_tokens.values()) - set(job.chat.stop_ids)

    def type_of(index: int) -> int:
        if index in added and added[index]["special"] and index not in shown:
            return TokenType.CONTROL
        # Gemma adds runs of spaces, whose marks llama.cpp would print in a user's token.
        if index in added and texts[index].strip(SPACE_MARK):
            return TokenType.USER_DEFINED
        # As any other type, the unknown token would match the word "<unk>" in a text.
        if index not in texts or index == tokenizer.unk_id:
            return TokenType.UNUSED
        is_byte = kind == _SENTENCEPIECE and _BYTE.fullmatch(texts[index])
        return TokenType.BYTE if is_byte else TokenType.NORMAL

    tokens = [texts.get(index, f"[PAD{index}]") for index in range(job.config.vocab_size)]
    writer.add_tokenizer_model("llama" if kind == _SENTENCEPIECE else "gpt2")
    writer.add_tokenizer_pre(kind)
    writer.add_token_types([type_of(index) for index in range(len(tokens))])
    if kind == _SENTENCEPIECE:
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.adds_leading_space)
        tokens = [token.replace(" ", SPACE_MARK) for token in tokens]
    else:
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_bos_token_id(tokenizer.bos_id)
    writer.add_eos_token_id(tokenizer.eos_id)
    # It has room for two further ends, and knows the usual ones by their text.
    ends = [job.chat.end_id] if job.is_chat_model else []
    further = dict.fromkeys(i for i in (*ends, *job.chat.stop_ids) if i != tokenizer.eos_id)
    for add, token in zip(
        (writer.add_eot_token_id, writer.add_eom_token_id), further, strict=False
    ):
        add(token)
    if tokenizer.unk_id is not None:
        writer.add_unk_token_id(tokenizer.unk_id)
    writer.add_add_bos_token(bool(tokenizer.start_ids))
    writer.add_add_eos_token(False)
    if job.is_chat_model:  # Ollama and llama.cpp apply any template that they find.
        writer.add_chat_template(job.chat.source)
