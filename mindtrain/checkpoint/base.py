"""Frozen weights, which a run writes once: LoRA's base, or the reference of a KL term.

It has files of its own, and each later checkpoint gets hard links to them. So every checkpoint is
whole by itself, and any of them can be copied or removed.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from mindtrain.checkpoint.manifest import is_base_file
from mindtrain.checkpoint.tensors import State, weight_key
from mindtrain.console import say
from mindtrain.model.layout import Piece


class FrozenBase:
    def __init__(self, names: Iterable[str] = ()) -> None:
        self.keys = {weight_key(name): f"base/{name}" for name in names}
        self._folder, self._hashes = Path(), dict[str, str]()
        self._has_warned = False

    def remember(self, folder: Path, hashes: Mapping[str, str]) -> None:
        """Notes a checkpoint of the same base, which any number of ranks may have written."""
        self._folder = folder
        self._hashes = {name: digest for name, digest in hashes.items() if is_base_file(name)}

    def link(self, folder: Path) -> dict[str, str]:
        """Returns the hashes of the files that the folder now has, which are all or none."""
        try:
            for name in self._hashes:
                os.link(self._folder / name, folder / name)
        except OSError as error:
            for name in self._hashes:
                (folder / name).unlink(missing_ok=True)
            if not self._has_warned:
                say(f"Writing the frozen base again, as it cannot be linked: {error.strerror}.")
            self._has_warned = True
            return {}
        return self._hashes

    def set_apart(self, state: State, is_linked: bool) -> State:
        def pieces() -> Iterator[tuple[str, Piece]]:
            for key, piece in state():
                if not (is_linked and key in self.keys):
                    yield self.keys.get(key, key), piece

        return pieces
