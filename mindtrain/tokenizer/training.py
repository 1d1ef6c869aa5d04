"""Training a SentencePiece BPE tokenizer that can spell any text."""

import hashlib
import heapq
import io
import re
from collections import Counter
from collections.abc import Iterable

import sentencepiece

from mindtrain.errors import DataError
from mindtrain.tokenizer.base import (
    CHAT_TOKENS,
    END_OF_TEXT,
    SPACE_MARK,
    Tokenizer,
    split_into_pieces,
)
from mindtrain.tokenizer.sentencepiece import SentencePieceTokenizer

# This is part of the cache key. Raise the number when the same text would give another tokenizer.
CACHE_VERSION = f"1, sentencepiece {sentencepiece.__version__}"
MIN_VOCAB_SIZE = 280  # It fits 256 bytes, the control and tab tokens, and a few characters.
SAMPLE_BYTES = 16 * 2**20
_SENTENCE_CHARS = 1024
# SentencePiece never learns tabs: to its trainer a tab is a gap that no token may cross.
_GAP = "\t"
_TAB_TOKENS = ["\t", "\t\t", "\t\t\t\t"]
# The trainer drops these characters, or gives them a meaning of its own.
_UNLEARNABLE = {"\0", _GAP, SPACE_MARK, "\u2585"}


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """The tokenizer has fewer than `vocab_size` tokens if the text is too small for them."""
    if vocab_size < MIN_VOCAB_SIZE:
        raise DataError(
            f"A vocabulary of {vocab_size} has no room for the 256 bytes and the control tokens. "
            f"Set --vocab-size to {MIN_VOCAB_SIZE} or more."
        )
    # The space must be a token even if the text has none: its bytes would spell U+2581.
    sentences = [*draw_sample(texts, SAMPLE_BYTES), "a a"]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.Train(
        sentence_iterator=iter(_without_rare_characters(sentences, vocab_size)),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        byte_fallback=True,
        character_coverage=1.0,
        required_chars=SPACE_MARK,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        user_defined_symbols=_TAB_TOKENS,
        control_symbols=list(CHAT_TOKENS),
        eos_piece=END_OF_TEXT,
        eos_id=0,
        bos_id=-1,
        unk_id=1 + len(CHAT_TOKENS),
        unk_surface="",
        max_sentence_length=4 * _SENTENCE_CHARS,
        num_threads=4,  # The model stores this, so it must not follow the machine.
        minloglevel=2,
    )
    return SentencePieceTokenizer(model.getvalue())


def draw_sample(texts: Iterable[str], budget: int) -> list[str]:
    """Keeps the distinct sentences with the lowest hashes, which is an even draw in any order."""
    kept: dict[int, bytes] = {}
    highest_first: list[int] = []
    size, ceiling = 0, 2**64
    for text in texts:
        for sentence in map(str.encode, split_into_pieces([text], _SENTENCE_CHARS)):
            rank = int.from_bytes(hashlib.blake2b(sentence, digest_size=8).digest())
            if rank >= ceiling or rank in kept:
                continue
            kept[rank] = sentence
            heapq.heappush(highest_first, -rank)
            size += len(sentence)
            while size > budget:
                ceiling = -heapq.heappop(highest_first)
                size -= len(kept.pop(ceiling))
    return [kept[rank].decode() for rank in sorted(kept)]


def _without_rare_characters(sentences: list[str], vocab_size: int) -> list[str]:
    """Leaves rare characters to the byte tokens, so that room remains for merges.

    SentencePiece's own setting for this cannot go below 98% of the text, which in Chinese is
    thousands of characters.
    """
    counts: Counter[str] = Counter()
    for sentence in sentences:
        counts.update(sentence)
    commonest = sorted(counts.keys() - _UNLEARNABLE, key=lambda char: (-counts[char], char))
    room = (vocab_size - 256) // 2
    # Below one in 200,000, a merge is a better use of the id.
    floor = counts.total() // 200_000
    alphabet = " a" + "".join(char for char in commonest[:room] if counts[char] > floor)
    rare = re.compile(f"[^{re.escape(alphabet)}]+")
    return [rare.sub(_GAP, sentence) for sentence in sentences]
