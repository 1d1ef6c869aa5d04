"""Zip archives. Each is unpacked into the cache once, so that it reads as a folder does."""

import errno
import shutil
import stat
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mindtrain import console
from mindtrain.data.formats.decoding import ARCHIVE_ERRORS
from mindtrain.data.storage.cache import build_once, file_sha256, hash_of
from mindtrain.errors import DataError

MAX_MEMBERS = 1_000_000
MAX_RATIO = 200  # Text packs about 4 to 1.
ANY_RATIO_BYTES = 2**30  # Up to this size, any ratio is harmless.
_LAYOUT_VERSION = 1
_CURE = "Unpack it yourself, and name the folder."


def member_sizes(path: Path) -> dict[Path, int]:
    with _open(path) as archive:
        return {Path(member.filename): member.file_size for member in _members(archive)}


def unpack(path: Path, cache: Path) -> Path:
    """Returns a folder with the archive's name, so that a message about a member shows both."""

    def extract(folder: Path) -> None:
        with _open(path) as archive:
            members = _members(archive)
            size = sum(member.file_size for member in members)
            _check(path, members, size)
            if size > shutil.disk_usage(folder).free:
                raise OSError(f"{path} unpacks to {console.format_bytes(size)}")
            console.say(f"Unpacking {path} into the cache.")
            (folder / path.name).mkdir()
            with console.progress("Unpacking", len(members)) as report:
                for done, member in enumerate(members, 1):
                    # This keeps a name such as ../a.txt inside the folder.
                    archive.extract(member, folder / path.name)
                    report(done)
        if sum(file.is_file() for file in folder.rglob("*")) < len(members):
            ((name, _),) = Counter(m.filename.lower().lstrip("./") for m in members).most_common(1)
            raise DataError(f"{path} has two files of one name, such as {name}. {_CURE}")

    key = hash_of(_LAYOUT_VERSION, path.name, file_sha256(path, cache))
    return build_once(cache / "unpacked", key, extract) / path.name


def _members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    for member in archive.infolist():
        member.filename = member.filename.replace("\\", "/")  # PowerShell writes backslashes.
        if stat.S_ISLNK(member.external_attr >> 16):
            member.filename += ".link"  # It holds only a path, so it must not pass for data.
    return [member for member in archive.infolist() if not member.filename.endswith("/")]


def _check(path: Path, members: list[zipfile.ZipInfo], size: int) -> None:
    if len(members) > MAX_MEMBERS:
        problem = f"has more files than the limit of {MAX_MEMBERS:,}"
    elif size > max(ANY_RATIO_BYTES, MAX_RATIO * path.stat().st_size):
        problem = f"unpacks to {console.format_bytes(size)}, over {MAX_RATIO} times its size"
    elif any(member.flag_bits & 1 for member in members):
        problem = "needs a password"
    else:
        return
    raise DataError(f"{path} {problem}. {_CURE}")


@contextmanager
def _open(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        try:  # macOS writes names in UTF-8 without marking them so.
            archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            archive = zipfile.ZipFile(path)
        with archive:
            yield archive
    except NotImplementedError as error:
        raise DataError(f"{path}: {error}. {_CURE}") from None
    except (zipfile.BadZipFile, ValueError, OSError, *ARCHIVE_ERRORS) as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise  # It is the disk's fault, not the archive's.
        raise DataError(
            f"{path}: the archive is cut off or damaged ({error}). Download or copy it again."
        ) from None
