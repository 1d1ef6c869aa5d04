"""train-llm-from-scratch's HDF5: one flat array `tokens`, or rows of it with a `loss_mask`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindtrain.data.config import DataConfig
from mindtrain.data.formats.decoding import format_ending
from mindtrain.data.formats.document import Item, Tokens
from mindtrain.errors import DataError, require_extra

_TOKENS_PER_READ = 2**20


def is_hdf5(path: Path) -> bool:
    return format_ending(path) in (".h5", ".hdf5")


def has_loss_mask(path: Path) -> bool:
    with _open(path) as file:
        return _array(file, "loss_mask", path) is not None


def read_documents(path: Path, config: DataConfig) -> Iterator[Item]:
    with _open(path) as file:
        if _array(file, "loss_mask", path) is not None:
            raise DataError(f"{path} holds conversations with a loss mask. Add --objective sft.")
        if (tokens := _array(file, "tokens", path)) is None or tokens.ndim != 1:
            raise DataError(f"{path} must itself hold one flat integer array named `tokens`.")
        for start in range(0, len(tokens), _TOKENS_PER_READ):
            yield Tokens(start, tokens[start : start + _TOKENS_PER_READ])


def read_packed_rows(path: Path) -> Iterator[tuple[NDArray[np.integer], NDArray[Any]]]:
    with _open(path) as file:
        tokens, mask = _array(file, "tokens", path), _array(file, "loss_mask", path)
        if tokens is None or mask is None or tokens.ndim != 2 or tokens.shape != mask.shape:
            raise DataError(
                f"{path} must itself hold `tokens` and `loss_mask`, each [rows, length]. A file of "
                "tokens alone is for --objective pretrain."
            )
        if not 0 < tokens.shape[1] <= _TOKENS_PER_READ:
            raise DataError(f"{path} must have rows of 1 to {_TOKENS_PER_READ:,} tokens.")
        step = _TOKENS_PER_READ // tokens.shape[1]
        for start in range(0, len(tokens), step):
            yield from zip(tokens[start : start + step], mask[start : start + step], strict=True)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    require_extra("h5py", f"Reading {path.name}", extra="hdf5")
    import h5py

    try:
        with h5py.File(path) as file:
            yield file
    except (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError) as error:
        raise DataError(
            f"{path}: not a valid HDF5 file ({error}). Unpack it, or copy it again."
        ) from None


def _array(file: Any, name: str, path: Path) -> Any:
    """Returns None unless the file itself stores numbers under this name."""
    import h5py

    # Links and external storage would let a file have other files read.
    array = file[name] if isinstance(file.get(name, getlink=True), h5py.HardLink) else None
    if not isinstance(array, h5py.Dataset) or array.is_virtual or array.external:
        return None
    if array.size > 2**12 * path.stat().st_size:
        raise OSError("it declares far more tokens than it stores")
    return array if array.dtype.kind in ("iu" if name == "tokens" else "biuf") else None
