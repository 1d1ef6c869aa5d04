"""Text from tokens as they arrive."""

from collections.abc import Sequence

from mindtrain.tokenizer.base import Tokenizer

_UNFINISHED_CHARACTER = "\ufffd"


class Continuation:
    """Gives out no half of a character, and nothing that may turn out to start a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: Sequence[str] = ()) -> None:
        self.ids: list[int] = []
        self.text = ""  # all that has been given out
        self.stopped = False  # by an end token or a stop string, and not by a limit
        self._tokenizer, self._stops = tokenizer, [stop for stop in stops if stop]
        # Decoded after the prompt's end, since some tokenizers drop a space at the start of a text.
        self._context = prompt[-8:]
        for size in range(9, 12):  # a start inside a character would garble all bytes after it
            if tokenizer.decode(self._context).startswith(_UNFINISHED_CHARACTER):
                self._context = prompt[-size:]
        self._start = len(tokenizer.decode(self._context))

    def add(self, token: int) -> str:
        self.ids.append(token)
        text = self._decoded().rstrip(_UNFINISHED_CHARACTER)
        if places := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return self._give(text[: min(places)])
        begun = (n for stop in self._stops for n in range(len(stop)) if text.endswith(stop[:n]))
        return self._give(text[: len(text) - max(begun, default=0)])

    def finish(self, by_itself: bool) -> str:
        rest = "" if self.stopped else self._give(self._decoded().rstrip(_UNFINISHED_CHARACTER))
        self.stopped |= by_itself
        return rest

    def _decoded(self) -> str:
        return self._tokenizer.decode(self._context + self.ids)[self._start :]

    def _give(self, text: str) -> str:
        piece = text[len(self.text) :]
        self.text += piece
        return piece
