"""Text from tokens as they arrive."""

from collections.abc import Iterable, Iterator

from mindtrain.data.tokenizer import Tokenizer

_UNFINISHED_CHARACTER = "\ufffd"


def stream_text(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Pieces of the continuation. A character that spans tokens comes whole."""
    # Decoded after the prompt's end, since some tokenizers drop a space at the start of a text.
    ids = prompt[-8:]
    text = tokenizer.decode(ids)
    shown = len(text)
    for token in tokens:
        ids.append(token)
        text = tokenizer.decode(ids)
        if piece := text[shown:].rstrip(_UNFINISHED_CHARACTER):
            shown += len(piece)
            yield piece
    if text[shown:]:
        yield text[shown:]
