"""Turns new tokens into text as they come, at a cost that does not grow with the text."""

from collections.abc import Mapping, Sequence

from mindtrain.tokenizer.base import Tokenizer

_UNFINISHED_CHARACTER = "\ufffd"
_KEPT_TOKENS, _LONGEST_WINDOW = 8, 64


def unfinished_length(text: str, endings: Sequence[str]) -> int:
    """Returns how many of the text's last characters may be the start of one of the endings."""
    sizes = (
        n for end in endings for n in range(min(len(end), len(text) + 1)) if text.endswith(end[:n])
    )
    return max(sizes, default=0)


class Continuation:
    """One prompt's new text. It holds back half a character, and what may start a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        markers: Mapping[int, str] = {},
        streams: bool = True,
    ) -> None:
        """Unless it streams or has stop strings, it decodes all tokens at once, at the end."""
        self.stopped = False  # A stop string sets this.
        self._tokenizer, self._markers = tokenizer, markers
        self._stops, self._held = [stop for stop in stops if stop], ""
        self._pieces: list[str] = []
        self._defers, self._deferred = not (streams or self._stops), list[int]()
        self._start_window(prompt)

    @property
    def text(self) -> str:
        """All that has been streamed so far."""
        return "".join(self._pieces)

    def add(self, token: int) -> str:
        if marker := self._markers.get(token):
            text = self._held + self._decode_deferred() + marker
        else:
            self._deferred.append(token)
            if self._defers:
                return ""
            text = self._held + self._decode_deferred()
        if places := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped, self._held = True, ""
            return self._emit(text[: min(places)])
        shown = len(text) - unfinished_length(text, self._stops)
        self._held = text[shown:]
        return self._emit(text[:shown])

    def finish(self) -> str:
        rest, self._held = self._held + self._decode_deferred(), ""
        return self._emit(rest)

    def _start_window(self, ids: Sequence[int]) -> None:
        """New tokens are decoded after the last few, since some tokenizers drop a leading space."""
        for size in range(_KEPT_TOKENS, _KEPT_TOKENS + 4):
            self._window = list(ids[-size:])
            text = self._tokenizer.decode(self._window)
            # A start inside a character would garble all bytes after it.
            if not text.startswith(_UNFINISHED_CHARACTER):
                break
        self._decoded = len(text)

    def _decode_deferred(self) -> str:
        tokens, self._deferred = self._deferred, []
        text = self._tokenizer.decode(self._window + tokens) if len(tokens) > 1 else None
        # Some tokenizers garble a whole run of bytes for one bad byte, so those go one at a time.
        if text is None or _UNFINISHED_CHARACTER in text:
            return "".join(map(self._decode, tokens))
        piece = text[self._decoded :]
        self._start_window(self._window + tokens)
        return piece

    def _decode(self, token: int) -> str:
        self._window.append(token)
        text = self._tokenizer.decode(self._window)
        is_overdue = len(self._window) >= _LONGEST_WINDOW  # These bytes will never be a character.
        whole = text if is_overdue else text.rstrip(_UNFINISHED_CHARACTER)
        piece, self._decoded = whole[self._decoded :], max(self._decoded, len(whole))
        if whole == text and len(self._window) >= 2 * _KEPT_TOKENS:
            self._start_window(self._window)
        return piece

    def _emit(self, piece: str) -> str:
        self._pieces.append(piece)
        return piece
