"""A checkpoint's tensors, as safetensors files that are written and read a piece at a time.

A key is a file's stem, a slash, and the tensor's name. One rank writes whole tensors. Several
write a shard each, in which a piece is named NAME@START, and the metadata has NAME's whole shape.

torch's distributed checkpoint would save no code here. Its own storage keeps the metadata in a
pickle. Its safetensors storage holds a whole file's bytes in memory, one piece of a tensor for
each rank, and hashes nothing. Its planners want DTensors, and ZeRO's state is flat partitions.
"""

import itertools
import json
import math
import re
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mindtrain.checkpoint.manifest import (
    DamagedCheckpointError,
    is_base_file,
    shard_rank,
    tensor_file,
)
from mindtrain.model.layout import Box, Layout, Piece, assemble

LOSS_SCALE = "optimizer/loss_scale"
State = Callable[[], Iterable[tuple[str, Piece]]]  # each call yields the same pieces, in order
Chunk = tuple[str, bytes | memoryview]  # a file's name, and its next bytes
_CHUNK_BYTES = 2**23
_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.uint8: "U8", torch.int8: "I8"}
_MAX_DIMENSIONS = 8
_NUMBERS = re.compile(rf"(\d{{1,12}}(,\d{{1,12}}){{0,{_MAX_DIMENSIONS - 1}}})?")


def weight_key(name: str) -> str:
    return f"model/{name}"


def reference_name(name: str) -> str:
    """Of a weight of the frozen model that a KL term holds the policy to."""
    return f"reference.{name}"


def optimizer_key(name: str, slot: str) -> str:
    return f"optimizer/{name}.{slot}"


def saved_dtype(values: Tensor) -> torch.dtype:
    return values.dtype if values.dtype in _DTYPES else torch.float32


def encode(state: State, rank: int | None) -> Iterator[Chunk]:
    """Yields the bytes of a rank's files. Without a rank, they hold whole tensors.

    The library's writer needs all of a file in memory at once. Here the state is gone through
    twice, so that the headers come first and a file can be hashed as it is written.
    """

    def pieces() -> Iterator[tuple[str, str, Piece]]:
        # An empty piece says something only of an empty tensor.
        own = ((key, p) for key, p in state() if p.box.numel or not p.shape.numel())
        for key, piece in _joined(own) if rank is None else own:
            stem, name = key.split("/", 1)
            yield tensor_file(stem, rank), name, piece

    headers: dict[str, dict[str, Any]] = defaultdict(dict)
    ends = Counter[str]()
    for file, name, piece in pieces():
        if rank is not None:
            headers[file].setdefault("__metadata__", {})[name] = ",".join(map(str, piece.shape))
            name = f"{name}@{','.join(map(str, piece.start))}"
        dtype = saved_dtype(piece.values)
        offsets = [ends[file], ends[file] + dtype.itemsize * piece.box.numel]
        headers[file][name] = {
            "dtype": _DTYPES[dtype],
            "shape": piece.box.size,
            "data_offsets": offsets,
        }
        ends[file] = offsets[1]
    for file, header in headers.items():
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        yield file, struct.pack("<Q", len(text)) + text
    for file, _, piece in pieces():
        values = piece.values.detach().to("cpu", saved_dtype(piece.values)).contiguous()
        data = values.view(-1).view(torch.uint8).numpy().data if values.numel() else b""
        for start in range(0, len(data), _CHUNK_BYTES):
            yield file, data[start : start + _CHUNK_BYTES]


def _joined(state: Iterable[tuple[str, Piece]]) -> Iterator[tuple[str, Piece]]:
    waiting: dict[str, list[Piece]] = defaultdict(list)
    for key, piece in state:
        waiting[key].append(piece)
        if _covers(piece.shape, [part.box for part in waiting[key]]):
            parts = waiting.pop(key)
            yield key, Piece.whole(assemble(parts)) if len(parts) > 1 else piece
    if waiting:
        raise ValueError(f"the pieces of {min(waiting)} do not cover it exactly once")


def _covers(shape: torch.Size, boxes: list[Box]) -> bool:
    """Boxes cover a tensor exactly once if their corners, with signs, add up to its own."""
    whole = Layout.whole(shape).boxes[0]
    if boxes == [whole]:
        return True
    if sum(box.numel for box in boxes) != whole.numel:
        return False
    corners = Counter[tuple[int, ...]]()
    signs = [math.prod(each) for each in itertools.product((1, -1), repeat=len(shape))]
    for weight, box in [(-1, whole), *((1, box) for box in boxes)]:
        points = itertools.product(*((edge.start, edge.stop) for edge in box.slices))
        for point, sign in zip(points, signs, strict=True):
            corners[point] += weight * sign
    return not any(corners.values())


class SavedState(Mapping[str, Tensor]):
    """Whole tensors by key, of which a rank can read just the boxes that it holds."""

    def shape(self, key: str) -> torch.Size:
        return self[key].shape

    def read(self, key: str, box: Box) -> Tensor:
        return self[key][box.slices]


class _StoredPiece(NamedTuple):
    path: Path
    entry: str
    shape: torch.Size  # of the whole
    box: Box
    is_fp32: bool


class StoredTensors(SavedState):
    """Reads on access and keeps nothing, not even mapped pages. Opening checks the headers."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._pieces: dict[str, list[_StoredPiece]] = {}
        for path in paths:
            try:
                for key, piece in _read_header(path):
                    self._pieces.setdefault(key, []).append(piece)
            except (SafetensorError, ValueError, KeyError) as error:
                raise DamagedCheckpointError(path, "its header cannot be parsed") from error
        for key, pieces in self._pieces.items():
            shape, *others = {piece.shape for piece in pieces}
            if others or not _covers(shape, [piece.box for piece in pieces]):
                cause = f"the pieces of {key} do not cover it exactly once"
                raise DamagedCheckpointError(pieces[0].path.parent, cause)

    @property
    def is_fp32(self) -> bool:
        return all(piece.is_fp32 for pieces in self._pieces.values() for piece in pieces)

    def shape(self, key: str) -> torch.Size:
        return self._pieces[key][0].shape

    def read(self, key: str, box: Box) -> Tensor:
        shape = self.shape(key)
        if any(edge.stop > size for edge, size in zip(box.slices, shape, strict=True)):
            raise IndexError(f"{key} has the shape {list(shape)}, and no {box}.")
        result = None
        for piece in self._pieces[key]:
            # An empty tensor is read too, for its dtype.
            if shared := box if piece.box == box else _overlap(piece.box, box):
                with safe_open(piece.path, framework="pt") as file:
                    values = file.get_tensor(piece.entry)  # mapped, so only the slice is read
                    result = values.new_empty(box.size) if result is None else result
                    result[_within(shared, box)] = values[_within(shared, piece.box)]
        return torch.empty(box.size) if result is None else result

    def __getitem__(self, key: str) -> Tensor:
        return self.read(key, Layout.whole(self.shape(key)).boxes[0])

    def __contains__(self, key: object) -> bool:
        return key in self._pieces

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)


def _read_header(path: Path) -> Iterator[tuple[str, _StoredPiece]]:
    """The library limits a header's size, and checks that its entries fill the file."""
    is_shard, stem = shard_rank(path.name) is not None, path.name.split(".")[0]
    stem = "model" if is_base_file(path.name) else stem
    with safe_open(path, framework="pt") as file:
        shapes = file.metadata() or {}
        for entry in file.keys():  # noqa: SIM118
            stored = file.get_slice(entry)
            size = tuple(stored.get_shape())
            name, start, shape = entry, (0,) * len(size), size
            if is_shard:
                name, _, position = entry.rpartition("@")
                start, shape = _numbers(position), _numbers(shapes[name])
                is_known = stored.get_dtype() in _DTYPES.values()
                if not len(start) == len(shape) == len(size) or not is_known:
                    raise ValueError(entry)
            place, is_fp32 = (torch.Size(shape), Box(start, size)), stored.get_dtype() == "F32"
            yield f"{stem}/{name}", _StoredPiece(path, entry, *place, is_fp32)


def _numbers(text: str) -> tuple[int, ...]:
    if not _NUMBERS.fullmatch(text):
        raise ValueError(text)
    return tuple(map(int, text.split(","))) if text else ()


def _overlap(first: Box, second: Box) -> Box | None:
    pairs = list(zip(first.slices, second.slices, strict=True))
    start = tuple(max(a.start, b.start) for a, b in pairs)
    size = tuple(min(a.stop, b.stop) - at for (a, b), at in zip(pairs, start, strict=True))
    return Box(start, size) if all(count > 0 for count in size) else None


def _within(part: Box, box: Box) -> tuple[slice, ...]:
    start = tuple(at - origin for at, origin in zip(part.start, box.start, strict=True))
    return Box(start, part.size).slices
