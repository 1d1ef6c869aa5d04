"""From the files, folders and globs that the user names to a list of files."""

import glob
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mindtrain.data.formats.readers import READERS, is_metadata_file, is_supported
from mindtrain.errors import DataError, did_you_mean
from mindtrain.paths import expand_home, suggest_path

_RUN_FILE = "native_options.json"  # This file marks a run folder, whose metrics.jsonl is no data.
_FORMATS = ", ".join(READERS) + " (text formats also as .gz, .zst or .xz)"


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


def find_sources(patterns: Iterable[str], cache: Path | None) -> Sources:
    """Keeps the order given, and sorts a folder or glob. Without a cache, nothing is fetched."""
    sources = Sources()
    seen: set[Path] = set()
    for pattern in patterns:
        try:
            remote = "://" in pattern
            files = _downloaded(pattern, cache, sources) if remote else _files_of(pattern, sources)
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


def _downloaded(address: str, cache: Path | None, sources: Sources) -> list[Path]:
    from mindtrain.data.sources import downloads  # Importing an HTTP library takes a while.

    on_hub = address.startswith("hf://")
    if cache is None:
        check = downloads.parse_dataset_address if on_hub else downloads.url_file_name
        check(address)
        return []
    if not on_hub:
        return [downloads.download_url(address, cache)]
    files, others = downloads.download_dataset(address, cache)
    for name in others:
        sources.left_out["not data"].append(name)
    return files


def _files_of(pattern: str, sources: Sources) -> list[Path]:
    if not pattern:
        raise DataError("A data path is empty. Name a file, a folder or a glob.")
    path = expand_home(pattern)
    if path.is_dir():
        matches = sorted(path.iterdir())
    elif path.exists():
        _check_named_file(path)
        return [path]
    elif any(char in pattern for char in "*?["):
        found = glob.glob(str(path), recursive=True, include_hidden=True)  # noqa: PTH207
        matches = sorted(map(Path, found))
        if not matches:
            hint = "" if path.parent.exists() else suggest_path(path.parent)
            raise DataError(f"No file matches {pattern}.{hint}")
    else:
        raise DataError(f"The data path {path} does not exist.{suggest_path(path)}")
    spelled_out = {part for part in path.parts if part.startswith(".")}
    files = list(dict.fromkeys(_usable_files(matches, spelled_out, set(), sources)))
    if not files:
        notes = "".join(f" {note}" for note in sources.notes())
        raise DataError(f"{path} holds no data. The supported formats are {_FORMATS}.{notes}")
    return files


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
        elif not is_supported(entry):
            sources.left_out["unsupported format"].append(entry)
        elif is_metadata_file(entry):
            sources.left_out["not data"].append(entry)
        elif entry.suffix.lower() == ".xz" and entry.with_suffix("").exists():
            sources.left_out["its unpacked copy is there"].append(entry)
        elif entry.stat().st_size == 0:
            sources.left_out["empty"].append(entry)
        else:
            _check_named_file(entry)
            yield entry


def _belongs_to_a_run(entry: Path) -> bool:
    """A recursive glob names a run's checkpoints one by one, so their parents count too."""
    above = [folder.parent for folder in entry.parents if folder.name == "checkpoints"]
    return any((folder / _RUN_FILE).exists() for folder in (entry, entry.parent, *above))


def _check_named_file(path: Path) -> None:
    if not path.is_file():
        raise DataError(f"{path} is a pipe or device. Write its content to a file first.")
    if not is_supported(path):
        raise DataError(
            f"{path} is not in a supported format. Convert it to one of {_FORMATS}, or rename it "
            f"if it already is one.{did_you_mean(path.suffix.lower(), READERS)}"
        )
    if path.stat().st_size == 0:
        raise DataError(f"{path} is empty. Name a file that holds text.")
    if not os.access(path, os.R_OK):
        raise DataError(f"Cannot read {path}: permission denied.")
