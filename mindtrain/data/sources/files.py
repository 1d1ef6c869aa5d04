"""From the files, folders and globs that the user names to a list of files."""

import glob
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mindtrain.data.formats import flat_tokens, wikiextractor
from mindtrain.data.formats.decoding import format_ending
from mindtrain.data.formats.readers import ENDINGS, is_metadata_file, is_supported, is_zip
from mindtrain.data.sources import archives
from mindtrain.data.sources.saved_datasets import Store, unused_files
from mindtrain.errors import DataError, did_you_mean
from mindtrain.paths import expand_home, suggest_path

_RUN_FILE = "native_options.json"  # This file marks a run folder, whose metrics.jsonl is no data.
_CHECKPOINTS = ("checkpoints", "kept")  # A run has its checkpoints in these.
_FORMATS = ", ".join(ENDINGS) + " and WikiExtractor's (text also as .gz, .zst, .xz or .bz2)"
# Folders that runs were started on may have a .gz or .zst beside its copy, and must still resume.
_LEFT_OUT_BESIDE_A_COPY = (".xz", ".bz2", ".zip")
_COPY = "its unpacked copy is there"


@dataclass
class Sources:
    files: list[Path] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)  # Each pattern gave this many files.
    left_out: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))

    def notes(self) -> list[str]:
        # A recursive glob meets a file twice, by itself and in its folder.
        return [
            f"Left out ({reason}): {format_examples(list(dict.fromkeys(paths)))}."
            for reason, paths in self.left_out.items()
        ]


def format_examples(examples: Sequence[object], total: int | None = None) -> str:
    """Names the first few. `total` counts them all, where the examples are only a part."""
    shown, total = examples[:5], total or len(examples)
    more = f" and {total - len(shown):,} more" if total > len(shown) else ""
    return ", ".join(map(str, shown)) + more


def find_sources(
    patterns: Iterable[str],
    cache: Path | None,
    *,
    token_files: bool = False,
    held_out: bool = False,
) -> Sources:
    """Keeps the order given, and sorts a folder or glob.

    Without a cache, nothing is fetched or unpacked. `token_files` takes a folder's .bin files too,
    and `held_out` takes a saved DatasetDict's test splits in place of its others.
    """
    sources = Sources()
    seen: set[Path] = set()
    for pattern in patterns:
        takes_bin = token_files or format_ending(Path(pattern)) == ".bin"
        try:
            files = _Search(sources, cache, takes_bin, held_out).files_of(pattern)
        except OSError as error:
            raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from None
        for file in files:
            if (real := file.resolve()) in seen:
                sources.left_out["listed twice, used once"].append(file)
            else:
                seen.add(real)
                sources.files.append(file)
        sources.counts.append(len(sources.files) - sum(sources.counts))
    return sources


@dataclass
class _Search:
    """Finds the files of one pattern, and notes in `sources` what it leaves out."""

    sources: Sources
    cache: Path | None
    token_files: bool
    held_out: bool

    def files_of(self, pattern: str) -> list[Path]:
        is_remote = "://" in pattern
        found = self._downloaded(pattern) if is_remote else self._local(pattern)
        present, files = set(found), []
        for file in found:
            files += self._members(file, present) if is_zip(file) else [file]
        if not files and (self.cache or not is_remote):
            name = pattern.partition("?")[0] if is_remote else pattern  # A query may be secret.
            notes = "".join(f" {note}" for note in self.sources.notes())
            raise DataError(f"{name} holds no data. The supported formats are {_FORMATS}.{notes}")
        return files

    def _downloaded(self, address: str) -> list[Path]:
        from mindtrain.data.sources import downloads  # Importing an HTTP library takes a while.

        on_hub = address.startswith("hf://")
        if self.cache is None:
            check = downloads.parse_dataset_address if on_hub else downloads.url_file_name
            check(address)
            return []
        if not on_hub:
            return [downloads.download_url(address, self.cache)]
        files, others = downloads.download_dataset(address, self.cache, self._choose)
        for name in others:
            self.sources.left_out["not data"].append(name)
        return files

    def _local(self, pattern: str) -> list[Path]:
        if not pattern:
            raise DataError("A data path is empty. Name a file, a folder or a glob.")
        path = expand_home(pattern)
        if path.is_dir():
            matches = sorted(path.iterdir())
        elif path.exists():
            _check_named_file(path)
            return [path]
        elif any(char in pattern for char in "*?["):
            # A folder that exists is meant as it is, though its name may have brackets.
            root = next(folder for folder in path.parents if folder.is_dir())
            rest = str(path.relative_to(root))
            found = glob.glob(rest, root_dir=root, recursive=True, include_hidden=True)  # noqa: PTH207
            matches = sorted(root / name for name in found)
            if not matches:
                hint = "" if path.parent.exists() else suggest_path(path.parent)
                raise DataError(f"No file matches {pattern}.{hint}")
        else:
            raise DataError(f"The data path {path} does not exist.{suggest_path(path)}")
        spelled_out = {part for part in path.parts if part.startswith(".")}
        files = dict.fromkeys(_usable_files(matches, spelled_out, set(), self.sources))
        return self._choose(list(files), Store())

    def _choose(self, files: list[Path], store: Store) -> list[Path]:
        """Leaves out what is no data because of the files around it, here and on the hub alike."""
        reasons = dict(unused_files(files, store, self.held_out))
        if packed := [file for file in files if file.suffix.lower() in _LEFT_OUT_BESIDE_A_COPY]:
            present = {*files, *(folder for file in files for folder in file.parents)}
            reasons |= {file: _COPY for file in packed if file.with_suffix("") in present}
        for file in files:
            if format_ending(file) != ".bin":
                continue
            if not self.token_files:
                reasons[file] = "add --token-dtype if it holds token ids"
            elif file not in reasons and flat_tokens.is_another_format(store.local_copy(file)):
                reasons[file] = "not token ids"
        for file, reason in reasons.items():
            self.sources.left_out[reason].append(file)
        return [file for file in files if file not in reasons]

    def _members(self, archive: Path, others: set[Path]) -> list[Path]:
        sizes = {
            archive.parent / name: size
            for name, size in archives.member_sizes(archive).items()
            if is_supported(name) and not (name.name.startswith(".") or is_metadata_file(name))
        }
        if not sizes:
            self.sources.left_out["no supported file in it"].append(archive)
        elif all(file in others and file.stat().st_size == sizes[file] for file in sizes):
            self.sources.left_out[_COPY].append(archive)
        elif self.cache is None:
            return [archive]
        else:
            folder, inner = archives.unpack(archive, self.cache), Sources()
            files = replace(self, sources=inner)._local(str(folder))
            inner.left_out["a zip inside a zip"] = list(filter(is_zip, files))
            for reason, paths in inner.left_out.items():
                for path in paths:
                    self.sources.left_out[reason].append(archive / path.relative_to(folder))
            return [file for file in files if not is_zip(file)]
        return []


def _usable_files(
    entries: list[Path], spelled_out: set[str], visited: set[Path], sources: Sources
) -> Iterator[Path]:
    for entry in entries:
        if any(part.startswith(".") and part not in spelled_out for part in entry.parts):
            sources.left_out["hidden"].append(entry)
        elif _belongs_to_a_run(entry):
            sources.left_out["a run's own"].append(entry)
        elif entry.is_dir():
            if (real := entry.resolve()) not in visited:  # Links can form a loop.
                visited.add(real)
                yield from _usable_files(sorted(entry.iterdir()), spelled_out, visited, sources)
        elif not _has_reader(entry):
            sources.left_out["unsupported format"].append(entry)
        elif is_metadata_file(entry):
            sources.left_out["not data"].append(entry)
        elif entry.stat().st_size == 0:
            sources.left_out["empty"].append(entry)
        else:
            _check_named_file(entry)
            yield entry


def _has_reader(path: Path) -> bool:
    if is_supported(path):
        return True
    return not format_ending(path) and path.is_file() and wikiextractor.is_its_output(path)


def _belongs_to_a_run(entry: Path) -> bool:
    """A recursive glob names a run's checkpoints one by one, so their parents count too."""
    above = [folder.parent for folder in entry.parents if folder.name in _CHECKPOINTS]
    return any((folder / _RUN_FILE).exists() for folder in (entry, entry.parent, *above))


def _check_named_file(path: Path) -> None:
    if not path.is_file():
        raise DataError(f"{path} is a pipe or device. Write its content to a file first.")
    if not _has_reader(path):
        raise DataError(
            f"{path} is not in a supported format. Convert it to one of {_FORMATS}, or rename it "
            f"if it already is one.{did_you_mean(path.suffix.lower(), ENDINGS)}"
        )
    if path.stat().st_size == 0:
        raise DataError(f"{path} is empty. Name a file that holds text.")
    if not os.access(path, os.R_OK):
        raise DataError(f"Cannot read {path}: permission denied.")
