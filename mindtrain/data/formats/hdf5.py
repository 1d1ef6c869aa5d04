"""train-llm-from-scratch's token files: HDF5 with one flat array named `tokens`."""

from collections.abc import Iterator
from pathlib import Path

from mindtrain.data.config import DataConfig
from mindtrain.data.formats.document import Item, Tokens
from mindtrain.errors import DataError, require_extra

_TOKENS_PER_READ = 2**20


def read_documents(path: Path, config: DataConfig) -> Iterator[Item]:
    require_extra("h5py", f"Reading {path.name}", extra="hdf5")
    import h5py

    start = 0
    try:
        with h5py.File(path) as file:
            # Links and external storage would let a file have other files read.
            own = isinstance(file.get("tokens", getlink=True), h5py.HardLink)
            tokens = file["tokens"] if own else None
            stored = isinstance(tokens, h5py.Dataset) and not (tokens.is_virtual or tokens.external)
            if tokens is None or not stored or tokens.ndim != 1 or tokens.dtype.kind not in "iu":
                raise DataError(f"{path} must itself hold one flat integer array named `tokens`.")
            if len(tokens) > 2**12 * path.stat().st_size:
                raise OSError("it declares far more tokens than it stores")
            for start in range(0, len(tokens), _TOKENS_PER_READ):
                yield Tokens(start, tokens[start : start + _TOKENS_PER_READ])
    except (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError) as error:
        raise DataError(
            f"{path}, token {start}: not a valid HDF5 file ({error}). Unpack it, or copy it again."
        ) from None
