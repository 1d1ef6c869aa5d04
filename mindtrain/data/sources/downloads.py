"""Data at an address: a URL, or hf://datasets/OWNER/NAME[@REVISION][/FILE, FOLDER or GLOB].

huggingface_hub makes every request, with its retries, its token and HF_HUB_OFFLINE. The cache is
ours, because the library's takes no URL, and starts an unfinished file again in a later run.
"""

import functools
import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from filelock import FileLock
from huggingface_hub import HfApi, constants, hf_hub_url
from huggingface_hub.utils import build_hf_headers, http_stream_backoff

from mindtrain import console
from mindtrain.data.formats.readers import ENDINGS, is_metadata_file, is_supported
from mindtrain.data.sources.saved_datasets import Store
from mindtrain.data.storage.cache import hash_of
from mindtrain.errors import DataError
from mindtrain.redaction import REDACTED

_DATASET = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?")
_HELD_OUT_NAME = re.compile(r"(^|[\W_])(test|val|valid|validation|dev)[\W_]")
_TIMEOUT_SECONDS = 30
_RETRIES = 3
_IDENTITY = {"Accept-Encoding": "identity"}


def parse_dataset_address(address: str) -> tuple[str, str, str]:
    """Returns the repository, the revision and the pattern."""
    if not (match := _DATASET.fullmatch(address)):
        raise DataError(f"{address} is not of the form hf://datasets/OWNER/NAME/FILE.")
    return match[1], unquote(match[2] or "main"), (match[3] or "").strip("/")


def download_dataset(
    address: str, cache: Path, choose: Callable[[list[Path], Store], list[Path]]
) -> tuple[list[Path], list[Path]]:
    """Returns the local copies of what `choose` keeps, and the names that are not data."""
    repository, revision, pattern = parse_dataset_address(address)

    @functools.cache
    def download(name: Path) -> Path:
        url = hf_hub_url(repository, name.as_posix(), repo_type="dataset", revision=revision)
        return download_url(url, cache, build_hf_headers())

    if is_supported(Path(pattern)) and not set(pattern) & set("*?["):
        # A single file needs no list, which some mirrors refuse.
        return [download(Path(pattern))], []
    listing = sorted(_list_files(repository, revision, cache))
    names = [Path(name) for name in listing if _matches(name.split("/"), pattern.split("/"))]
    data = [name for name in names if is_supported(name) and not is_metadata_file(name)]
    if not data:
        page = f"{constants.ENDPOINT}/datasets/{repository}"
        raise DataError(f"No data file matches {address}. See its files at {page}.")
    chosen = choose(data, Store(set(map(Path, listing)).__contains__, download))
    if not pattern and any(_HELD_OUT_NAME.search(name.as_posix()) for name in chosen):
        console.say(
            f"{address} has test or validation files, and they are used too. Name a folder or glob."
        )
    return list(map(download, chosen)), sorted(set(names) - set(data))


def _list_files(repository: str, revision: str, cache: Path) -> list[str]:
    saved = cache / "downloads" / f"{hash_of(constants.ENDPOINT, repository, revision)[:32]}.json"
    try:
        names = HfApi().list_repo_files(repository, revision=revision, repo_type="dataset")
    except Exception as error:
        status, cause = _status_and_cause(error)
        if saved.exists() and saved.stat().st_size and status != 404:
            console.say(f"Cannot list {repository} ({cause}): using the cached list.")
            return json.loads(saved.read_text())
        raise DataError(
            f"Cannot list the data set {repository} at {constants.ENDPOINT} ({cause}). Check its "
            "name; set HF_TOKEN if it is gated, or HF_ENDPOINT for a mirror."
        ) from None
    saved.parent.mkdir(parents=True, exist_ok=True)
    partial = saved.with_suffix(f".{os.getpid()}")
    partial.write_text(json.dumps(names))
    partial.replace(saved)
    return names


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Matches as a shell's glob does, except that a folder stands for all below it.

    In the library's own patterns a * crosses folders, so *.zst would fetch all of the Pile.
    """
    if pattern in ([], [""]):
        return True
    if pattern[0] == "**":
        return any(_matches(parts[skip:], pattern[1:]) for skip in range(len(parts)))
    return bool(parts) and fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def url_file_name(url: str) -> str:
    """Checks the address, and returns a safe name for its file."""
    if f"={REDACTED}" in url:
        raise DataError(
            f"The credential of {_without_query(url)} was not saved. Give --data again."
        )
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise DataError("A data address must be a whole http://, https:// or hf://datasets/ one.")
    if parts.username is not None:
        raise DataError("A password in a URL would be saved with the run. Download the file first.")
    name = re.sub(r"[^\w.\- ]", "_", unquote(parts.path.rpartition("/")[2]))[-60:].lstrip(".")
    if not is_supported(Path(name)):
        raise DataError(
            f"{_without_query(url)} must end in its format: one of {', '.join(ENDINGS)}."
        )
    return name


def download_url(url: str, cache: Path, headers: dict[str, str] | None = None) -> Path:
    """Returns the cached copy, which is brought up to date if the server allows it."""
    path = cache / "downloads" / hash_of(url)[:32] / url_file_name(url)
    if path.is_file() and not path.stat().st_size:  # The cache has been emptied.
        path.unlink(missing_ok=True)
    if constants.HF_HUB_OFFLINE:
        if not path.exists():
            raise DataError(
                f"{_without_query(url)} is not cached. Unset HF_HUB_OFFLINE to download it."
            )
        return path
    for handler in logging.getLogger("huggingface_hub").handlers:
        handler.addFilter(_hide_query)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(".lock")):
            _update(url, path, headers or {})
    except DataError:
        raise
    except Exception as error:
        status, cause = _status_and_cause(error)
        if path.exists() and status not in (404, 410):
            console.say(f"Cannot check {_without_query(url)} ({cause}): using the cached copy.")
            return path
        cure = "Run again to go on from where it stopped."
        if status in (400, 401, 403, 404, 410):
            cure = "Check the address and your access (for a gated data set, set HF_TOKEN)."
        elif getattr(error, "errno", None):
            cure = f"If {cache} is full or read-only, choose another with --data.cache-dir."
        raise DataError(f"Cannot download {_without_query(url)}: {cause}. {cure}") from None
    return path


def _update(url: str, path: Path, headers: dict[str, str]) -> None:
    """A connection that is cut is opened again, for as long as that brings more of the file."""
    furthest = failures = 0
    while True:
        try:
            return _fetch(url, path, headers)
        except ConnectionAbortedError:
            size = path.with_name(".partial").stat().st_size
            furthest, failures = max(furthest, size), 0 if size > furthest else failures + 1
            if failures > _RETRIES or path.exists():
                raise


def _fetch(url: str, path: Path, headers: dict[str, str]) -> None:
    """`.version` holds the server's ETag or date, and the size, of the file or of `.partial`."""
    partial, version_file = path.with_name(".partial"), path.with_name(".version")
    known = version_file.read_text() if version_file.exists() else ""
    start = partial.stat().st_size if partial.exists() and known.startswith("[") else 0
    with http_stream_backoff(
        "GET",
        url,
        headers=headers | _IDENTITY | ({"Range": f"bytes={start}-"} if start else {}),
        max_retries=0 if path.exists() else _RETRIES,  # A cached copy beats waiting.
        timeout=_TIMEOUT_SECONDS,
    ) as response:
        if not (is_past_end := start and response.status_code == 416):
            _check_response(url, response)
        start = start if response.status_code == 206 else 0
        length = response.headers.get("Content-Length")
        size = start + int(length) if length else None
        validator = response.headers.get("ETag") or response.headers.get("Last-Modified")
        version = json.dumps([validator, size] if validator else None)
        if is_past_end or (start and version != known):  # `.partial` is of another file.
            partial.unlink()
            return _fetch(url, path, headers)
        if validator and version == known and path.exists():
            return None
        if validator:  # Without one, the old copy may be current, and serves if this fails.
            path.unlink(missing_ok=True)
        resumed = f", from {console.format_bytes(start)}" if start else ""
        console.say(f"Downloading {_without_query(url)}{resumed}.")
        with (
            partial.open("ab" if start else "wb") as file,
            console.progress("Downloading", size or 1, start) as report,
        ):
            version_file.write_text(version)
            for block in _blocks(response):
                file.write(block)
                report(file.tell() if size else 0, console.format_bytes(file.tell()))
    partial.replace(path)


def _check_response(url: str, response: Any) -> None:
    response.raise_for_status()
    if response.headers.get("Content-Type", "").lower().startswith("text/html"):
        raise DataError(
            f"{_without_query(url)} is a web page, not the file. Use the address of its raw "
            "content, and check that the network needs no sign-in."
        )


def _blocks(response: Any) -> Iterator[bytes]:
    try:
        yield from response.iter_raw()
    except Exception as error:
        raise ConnectionAbortedError("the connection was cut") from error


def _status_and_cause(error: Exception) -> tuple[int | None, str]:
    """Each version of huggingface_hub lets the errors of another HTTP library through."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status, f"HTTP {status}" if status else str(error).rstrip(".") or type(error).__name__


def _without_query(url: str) -> str:
    return url.partition("?")[0]  # A query may hold a token.


def _hide_query(record: logging.LogRecord) -> bool:
    """The library announces each retry with the whole URL."""
    record.msg, record.args = re.sub(r"\?\S+", "", record.getMessage()), ()
    return True
