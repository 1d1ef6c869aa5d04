"""safetensors files, written and read a tensor at a time."""

import json
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import safe_open
from torch import Tensor

_HEADER_BYTES_PER_TENSOR = 256


def write_tensors(folder: Path, tensors: Iterable[tuple[str, Tensor]], at_most: int) -> None:
    """Each `file/name` goes to `file.safetensors` as it arrives.

    The library's writer needs all tensors in memory at once. The format lets a header be padded
    with spaces, so room for `at_most` entries is left here, and filled in last.
    """
    room = at_most * _HEADER_BYTES_PER_TENSOR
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


class StoredTensors(Mapping[str, Tensor]):
    """Reads on access and keeps nothing, not even mapped pages."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths: dict[str, Path] = {}
        for path in paths:
            with safe_open(path, framework="pt") as file:
                self._paths |= {f"{path.stem}/{name}": path for name in file.keys()}  # noqa: SIM118

    def __getitem__(self, key: str) -> Tensor:
        with safe_open(self._paths[key], framework="pt") as file:
            return file.get_tensor(key.split("/", 1)[1]).to(torch.float32, copy=True)

    def __contains__(self, key: object) -> bool:
        return key in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)
