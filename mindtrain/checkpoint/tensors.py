"""A checkpoint's tensors, written and read one at a time.

A key is a file's stem, a slash, and the name inside that file.
"""

import json
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import safe_open
from torch import Tensor

from mindtrain.model.layout import Box

LOSS_SCALE = "optimizer/loss_scale"
_HEADER_BYTES_PER_TENSOR = 160  # for its type, shape and offsets
_MAX_TENSORS_PER_PARAMETER = 8  # in one file, such as an optimizer's moments


def weight_key(name: str) -> str:
    return f"model/{name}"


def optimizer_key(name: str, slot: str) -> str:
    return f"optimizer/{name}.{slot}"


def slot_reader(state: Mapping[str, Tensor], name: str) -> Callable[[str], Tensor | None]:
    return lambda slot: state.get(optimizer_key(name, slot))


def write_tensors(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], names: Iterable[str]
) -> None:
    """Writes the state of the parameters with these names in fp32, each tensor as it arrives.

    The library's writer needs all of a file's tensors in memory at once, which a sharded run
    cannot afford. The format lets a header be padded, so room is left for it and filled in last.
    """
    entries = (len(json.dumps(name)) + _HEADER_BYTES_PER_TENSOR for name in names)
    room = _MAX_TENSORS_PER_PARAMETER * sum(entries)
    files: dict[str, tuple[BinaryIO, dict[str, Any]]] = {}
    with ExitStack() as stack:
        for key, tensor in tensors:
            stem, name = key.split("/", 1)
            if stem not in files:
                files[stem] = stack.enter_context((folder / f"{stem}.safetensors").open("wb")), {}
                files[stem][0].seek(8 + room)
            file, header = files[stem]
            start = file.tell() - 8 - room
            size = file.write(tensor.float().contiguous().view(-1).numpy().data)
            offsets = [start, start + size]
            header[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": offsets}
        for file, header in files.values():
            encoded = json.dumps(header).encode()
            assert len(encoded) <= room
            file.seek(0)
            file.write(struct.pack("<Q", room) + encoded.ljust(room))


class SavedState(Mapping[str, Tensor]):
    """Whole tensors by key, of which a rank can read just the boxes that it holds."""

    def shape(self, key: str) -> torch.Size:
        return self[key].shape

    def read(self, key: str, box: Box) -> Tensor:
        return self[key][box.slices]


class StoredTensors(SavedState):
    """Reads on access and keeps nothing, not even mapped pages."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths: dict[str, Path] = {}
        for path in paths:
            with safe_open(path, framework="pt") as file:
                self._paths |= {f"{path.stem}/{name}": path for name in file.keys()}  # noqa: SIM118

    def __getitem__(self, key: str) -> Tensor:
        with safe_open(self._paths[key], framework="pt") as file:
            return file.get_tensor(key.split("/", 1)[1]).clone()

    def __contains__(self, key: object) -> bool:
        return key in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)
