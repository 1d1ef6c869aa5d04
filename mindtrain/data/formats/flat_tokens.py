"""Token ids one after another in a .bin file, as nanoGPT, Megatron and llm.c write them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mindtrain.data.config import DataConfig
from mindtrain.data.formats.decoding import open_bytes
from mindtrain.data.formats.document import Item, Tokens
from mindtrain.errors import DataError

_TOKENS_PER_READ = 2**20
_LARGEST_VOCABULARY = 2**22
# These are torch's two formats, GGUF, NumPy's, and a pointer of Git LFS.
_OTHER_FORMATS = (b"PK\3\4", b"\x80\2\x8a\nl", b"GGUF", b"\x93NUMPY", b"version https://git-lfs")
_LLM_C_MAGIC, _LLM_C_HEADER_BYTES = (20240520, 20240801), 1024


def is_another_format(path: Path) -> bool:
    """Model weights have the same ending."""
    with path.open("rb") as file:
        return file.read(32).startswith(_OTHER_FORMATS)


def read_documents(path: Path, config: DataConfig) -> Iterator[Item]:
    if is_another_format(path):
        raise DataError(
            f"{path} is a model, a NumPy file or a Git LFS pointer, not bare token ids. Write "
            "them with NumPy's `tofile`, or run `git lfs pull`."
        )
    if config.token_dtype is None:
        raise DataError(
            f"{path} does not say how wide its token ids are. Add --token-dtype uint16, as for "
            "nanoGPT's files, or uint32, int32 or int64."
        )
    dtype, start = np.dtype(config.token_dtype).newbyteorder("<"), 0
    # Only the name says if it is compressed, as the id 35,615 has the bytes that start a .gz file.
    with path.open("rb") if path.suffix.lower() == ".bin" else open_bytes(path) as stream:
        has_header = int.from_bytes(stream.read(4), "little") in _LLM_C_MAGIC
        stream.seek(_LLM_C_HEADER_BYTES if has_header else 0)
        while block := stream.read(_TOKENS_PER_READ * dtype.itemsize):
            ids = np.frombuffer(block, dtype, len(block) // dtype.itemsize)
            if len(block) % dtype.itemsize:
                raise DataError(
                    f"{path}, token {start + len(ids)}: the file ends inside a {dtype.name}. "
                    "Check --token-dtype, or copy the file again."
                )
            if (ids < 0).any() or (ids >= _LARGEST_VOCABULARY).any():
                place = np.argmax((ids < 0) | (ids >= _LARGEST_VOCABULARY))
                raise DataError(
                    f"{path}, token {start + place}: as {dtype.name} this is {ids[place]}, which "
                    "is in no vocabulary. Give the --token-dtype that the file was written with."
                )
            if start == 0 and _are_halves(ids):
                raise DataError(
                    f"{path}: as {dtype.name}, every second id is 0 or nearly, so the ids are "
                    "wider. Give the --token-dtype that the file was written with."
                )
            yield Tokens(start, ids)
            start += len(ids)


def _are_halves(ids: NDArray[np.integer]) -> bool:
    """Wider ids fall into parts that are all in the vocabulary, so nothing else would show it."""
    if len(ids) < 8:
        return False
    low, high = int(ids[::2].max()), int(ids[1::2].max())
    return high < 8 and low > 1000 * high
