"""The folders that the page was given. Every path that a visitor names is checked here."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mindtrain.checkpoint.folders import LOCK, saved_steps
from mindtrain.data.formats.readers import is_supported
from mindtrain.errors import ConfigError
from mindtrain.tracking.status import HOLDER
from mindtrain.ui.jobs import JOBS

_MOST_CHOICES, _MOST_FOLDERS, _DEEPEST = 2000, 5000, 5
_NAME = re.compile(r"\w[\w.-]{0,63}")


def is_run(folder: Path) -> bool:
    return (folder / LOCK).exists() or (folder / JOBS).exists() or bool(saved_steps(folder))


def _is_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() or (folder / "adapter_config.json").is_file()


def _walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yields folders with their files. It enters no hidden folder, link, run or model."""
    for place, inner, files in itertools.islice(os.walk(root), _MOST_FOLDERS):
        folder = Path(place)
        is_leaf = (
            len(folder.relative_to(root).parts) == _DEEPEST or is_run(folder) or _is_model(folder)
        )
        inner[:] = [] if is_leaf else sorted(filter(_is_shown, inner))
        yield folder, sorted(filter(_is_shown, files))


def _is_shown(name: str) -> bool:
    return name.isprintable() and not name.startswith((".", "__pycache__", "site-packages"))


class Folders:
    def __init__(self, runs: Path, data: Sequence[Path]) -> None:
        self.runs, self.data = runs.resolve(), [folder.resolve() for folder in data]

    def run_folders(self) -> dict[str, Path]:
        """By name. A visitor names a run only by looking it up here."""
        found = (folder for folder, _ in _walk(self.runs) if is_run(folder))
        return {f.name if f == self.runs else f.relative_to(self.runs).as_posix(): f for f in found}

    def new_run(self, name: str) -> Path:
        if not _NAME.fullmatch(name):
            raise ConfigError("Name the run with up to 64 letters, digits, dots and dashes.")
        folder = self.runs / name
        # A run that failed before it began leaves only the page's own files.
        if (
            folder.is_symlink()
            or folder.is_file()
            or {*folder.glob("*")} - {folder / name for name in (JOBS, LOCK, HOLDER)}
        ):
            raise ConfigError("That name is taken. Choose another, or resume that run.")
        return folder

    def data_choices(self) -> dict[str, str]:
        """Maps paths to their labels."""

        def found() -> Iterator[Path]:
            for folder, files in itertools.chain(*map(_walk, self.data)):
                if not (is_run(folder) or _is_model(folder)):
                    usable = [folder / name for name in files if is_supported(Path(name))]
                    parents = filter(self._is_data, (folder, *folder.parents))
                    yield from parents if usable else ()
                    yield from filter(self._holds, usable)

        paths = sorted(set(itertools.islice(found(), _MOST_CHOICES)))
        return {str(path): self._label(path) + ("/" if path.is_dir() else "") for path in paths}

    def model_choices(self) -> dict[str, str]:
        runs = {
            str(folder): name for name, folder in self.run_folders().items() if saved_steps(folder)
        }
        others = (folder for root in self.data for folder, _ in _walk(root) if _is_model(folder))
        return runs | {str(folder): self._label(folder) for folder in others}

    def checked(self, choice: str) -> str:
        """Returns a choice as a command takes it, unless it or a link in it leads elsewhere."""
        path = Path(choice)
        links = (entry for entry in path.rglob("*") if entry.is_symlink())
        if not (path.exists() and self._holds(path) and all(map(self._holds, links))):
            raise ConfigError(
                "A file that you chose has gone, or links to a place outside the page's folders. "
                "Reload the page, or add that place with --data-dir."
            )
        return as_argument(path)

    def _is_data(self, folder: Path) -> bool:
        """A folder that holds the runs too is a workspace, and no corpus."""
        return any(map(folder.is_relative_to, self.data)) and not self.runs.is_relative_to(folder)

    def _holds(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return any(real.is_relative_to(root) for root in (self.runs, *self.data))

    def _label(self, path: Path) -> str:
        root = next(root for root in self.data if path.is_relative_to(root))
        return path.relative_to(
            root.parent if len(self.data) > 1 or path == root else root
        ).as_posix()


def as_argument(path: Path) -> str:
    """Relative where that is shorter, and never like a flag or a home folder."""
    short = str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else str(path)
    return f".{os.sep}{short}" if short.startswith(("-", "~")) else short
