"""Finding the documents that repeat an earlier one, exactly or nearly.

rensa gives each document a MinHash of its runs of five tokens. Documents that agree in a band of
it are compared. Signatures and bands go to disk, and only each document's result stays mapped.
"""

import itertools
import math
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rensa
from numpy.typing import NDArray

# This is part of the cache key. Raise the number when other documents would be found.
CACHE_VERSION = f"1, rensa {rensa.RMinHash.ALGORITHM_VERSION}"
SIMILARITY = 0.75  # the share of their runs that near duplicates have in common (Jaccard's)
_RUN, _HASHES = 5, 128
_BANDS, _BAND_SIZE = 21, 6  # A pair at that similarity shares a band 98 times in 100.
_KEYS_AT_A_TIME, _DOCUMENTS_AT_A_TIME = 2**19, 2**11
_ODD = np.uint64(0x9E3779B97F4A7C15)
_EXACT_KEY = np.uint64(2**63)  # This bit tells the hash of a whole document from that of a band.
_KEY = np.dtype([("key", "<u8"), ("document", "<i8")])
_SKETCH = np.dtype([("exact", "<u8"), ("minhash", "<u2", _HASHES)])
# `original` is the first document of its group of duplicates, which may be itself.
MATCH = np.dtype([("original", "<i8"), ("is_exact", "?")])


class Stretch(NamedTuple):
    """Some tokens of the corpus. Those after the last end belong to a document that goes on."""

    tokens: NDArray[np.int64]
    ends: NDArray[np.int64]  # just past each document that ends here


def find_duplicates(stretches: Iterable[Stretch], result: Path, exact_only: bool = False) -> None:
    """Writes a MATCH for each document."""
    with tempfile.TemporaryDirectory(dir=result.parent) as scratch:
        file = Path(scratch, "sketches")
        with file.open("wb") as stream:
            stream.writelines(some.tobytes() for some in _sketches(stretches))
        count = file.stat().st_size // _SKETCH.itemsize
        matches = np.memmap(result, MATCH, "w+", shape=count)
        for part in _slices(count):
            matches["original"][part] = np.arange(part.start, part.stop)
        for keys in _sorted_keys(file, count, 0 if exact_only else _BANDS):
            _match(keys, file, matches)
        for part in _slices(count):
            matches["original"][part] = _firsts(matches["original"], matches["original"][part])
        matches.flush()


def _slices(count: int, size: int = _DOCUMENTS_AT_A_TIME) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def _scrambled(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    values = (values ^ (values >> np.uint64(32))) * _ODD
    return values ^ (values >> np.uint64(29))


def _sketches(stretches: Iterable[Stretch]) -> Iterator[NDArray[Any]]:
    # Of the document that goes on: its last tokens, its length so far, and its hashes so far.
    before, length = np.zeros(_RUN - 1, np.uint64), 0
    open_exact, open_minhash = np.zeros(1, np.uint64), np.full(_HASHES, 2**32 - 1, np.uint32)
    for tokens, ends in itertools.chain.from_iterable(map(_with_few_documents, stretches)):
        bounds = np.unique(np.concatenate(([0], ends, [len(tokens)])))
        positions = np.arange(len(tokens)) - np.repeat(bounds[:-1], np.diff(bounds))
        positions[: bounds[1]] += length
        padded = np.concatenate((before, tokens.astype(np.uint64) + 1))
        runs = _runs(padded, positions)
        exact = np.add.reduceat(_scrambled(runs + positions.astype(np.uint64)), bounds[:-1])
        matrix = rensa.RMinHash.digest_matrix_from_flat_token_hashes(
            runs, bounds.astype(np.uint64), _HASHES, 0
        )
        minhash = np.array(matrix.to_rows(), np.uint32)
        if length:
            exact[:1] += open_exact
            minhash[0] = np.minimum(minhash[0], open_minhash)
        before, length = padded[1 - _RUN :], int(positions[-1] + 1) * (len(exact) > len(ends))
        open_exact, open_minhash = exact[-1:], minhash[-1]
        sketches = np.empty(len(ends), _SKETCH)
        sketches["exact"], sketches["minhash"] = exact[: len(ends)], minhash[: len(ends)]
        yield sketches


def _runs(padded: NDArray[np.uint64], positions: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Hashes the run that ends at each token. None reaches into the document before."""
    early = np.flatnonzero(positions < _RUN - 1)
    runs, cut = np.zeros(len(positions), np.uint64), np.zeros(len(early), np.uint64)
    for back in range(_RUN):
        tokens = padded[_RUN - 1 - back :][: len(positions)]
        np.multiply(np.add(runs, tokens, out=runs), _ODD, out=runs)
        cut = (cut + tokens[early] * (positions[early] >= back)) * _ODD
    runs[early] = cut
    return _scrambled(runs)


def _with_few_documents(stretch: Stretch) -> Iterator[Stretch]:
    """A signature is far larger than a short document."""
    tokens, ends = stretch
    while len(ends) > _DOCUMENTS_AT_A_TIME:
        cut = ends[_DOCUMENTS_AT_A_TIME - 1]
        yield Stretch(tokens[:cut], ends[:_DOCUMENTS_AT_A_TIME])
        tokens, ends = tokens[cut:], ends[_DOCUMENTS_AT_A_TIME:] - cut
    yield Stretch(tokens, ends)


def _sorted_keys(file: Path, count: int, bands: int) -> Iterator[NDArray[Any]]:
    """Yields parts that each fit in memory, with equal keys together and in documents' order."""
    parts, scratch = math.ceil(count * (bands + 1) / _KEYS_AT_A_TIME), file.parent
    for some in _slices(count, _KEYS_AT_A_TIME // (_BANDS + 1)):
        sketches = np.fromfile(
            file, _SKETCH, some.stop - some.start, offset=some.start * _SKETCH.itemsize
        )
        keys = np.zeros((len(sketches), bands + 1), _KEY)
        keys["document"] = np.arange(some.start, some.stop)[:, None]
        hashes = np.arange(bands, dtype=np.uint64)
        for values in np.split(sketches["minhash"][:, : bands * _BAND_SIZE], _BAND_SIZE, axis=1):
            hashes = _scrambled((hashes + values) * _ODD)
        keys["key"] = np.column_stack((hashes & ~_EXACT_KEY, sketches["exact"] | _EXACT_KEY))
        homes = keys["key"].ravel() % np.uint64(parts)
        bounds = np.cumsum(np.bincount(homes.astype(np.int64), minlength=parts))[:-1]
        for part, own in enumerate(np.split(keys.ravel()[homes.argsort(kind="stable")], bounds)):
            with (scratch / str(part)).open("ab") as stream:
                stream.write(own.tobytes())
    for part in range(parts):
        keys = np.fromfile(scratch / str(part), _KEY)
        yield keys[keys["key"].argsort(kind="stable")]


def _match(keys: NDArray[Any], file: Path, matches: NDArray[Any]) -> None:
    """Compares a document with the first and the previous of those that share a key with it."""
    is_first = np.insert(keys["key"][1:] != keys["key"][:-1], 0, True)[: len(keys)]
    firsts, later = np.flatnonzero(is_first), np.flatnonzero(~is_first)
    originals, known_exact = matches["original"], matches["is_exact"]
    for part in _slices(len(later)):
        at = later[part]
        for others in (firsts[np.searchsorted(firsts, at) - 1], at - 1):
            pairs = keys["document"][[at, others]]
            # Duplicates share many keys. Once they are joined, only the exact one tells more.
            may_be_exact = (keys["key"][at] >= _EXACT_KEY) & ~known_exact[pairs[0]]
            is_new = np.not_equal(*_firsts(originals, pairs)) | may_be_exact
            documents, earlier = pairs = pairs[:, is_new]
            own, theirs = _read_sketches(file, pairs)
            is_exact = own["exact"] == theirs["exact"]
            is_alike = is_exact | ((own["minhash"] == theirs["minhash"]).mean(1) >= SIMILARITY)
            _join(originals, documents[is_alike], earlier[is_alike])
            known_exact[documents[is_exact]] = True


def _read_sketches(file: Path, documents: NDArray[np.int64]) -> NDArray[Any]:
    """Through a map, each would bring the pages around it into this process's memory."""
    wanted, places = np.unique(documents, return_inverse=True)
    found = []
    with file.open("rb", buffering=0) as stream:
        for document in wanted.tolist():
            stream.seek(document * _SKETCH.itemsize)
            found.append(stream.read(_SKETCH.itemsize))
    return np.frombuffer(b"".join(found), _SKETCH)[places.reshape(documents.shape)]


def _join(originals: NDArray[np.int64], some: NDArray[np.int64], others: NDArray[np.int64]) -> None:
    """Merges the groups of each pair of documents."""
    while len(some):
        originals[some], originals[others] = _firsts(originals, some), _firsts(originals, others)
        a, b = originals[some], originals[others]
        some, others = np.maximum(a, b)[a != b], np.minimum(a, b)[a != b]
        np.minimum.at(originals, some, others)


def _firsts(originals: NDArray[np.int64], documents: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each document leads to an earlier one of its group, and so to the first."""
    while ((earlier := originals[documents]) != documents).any():
        documents = earlier
    return documents
