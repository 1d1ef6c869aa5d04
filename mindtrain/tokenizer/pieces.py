"""Cutting long text where tokenizers cut it anyway."""

import re
from collections.abc import Iterable, Iterator

PIECE_CHARS = 16_384
# Best first. Each match ends at the last such place: before a lone space, or at a line's start.
_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\n(?=\S)", re.DOTALL))


def split_into_pieces(chunks: Iterable[str], limit: int = PIECE_CHARS) -> Iterator[str]:
    """The same text in pieces of at most `limit` characters, however it was chunked before."""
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
    # Not inside the spelling of a control token.
    opening = text.rfind("<", max(start + 1, stop - 32), stop)
    return opening if opening > 0 and ">" not in text[opening:stop] else stop
