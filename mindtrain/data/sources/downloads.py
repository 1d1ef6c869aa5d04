"""Data at an address: a URL, or hf://datasets/OWNER/NAME[@REVISION][/FILE, FOLDER or GLOB].

huggingface_hub makes every request, so it retries, resumes and obeys HF_HUB_OFFLINE for both.
"""

import json
import logging
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from filelock import FileLock
from huggingface_hub import constants, get_cached_repo_tree, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers, http_stream_backoff

from mindtrain import console
from mindtrain.data.formats.readers import READERS, is_about_data, is_supported
from mindtrain.data.storage.cache import hash_of
from mindtrain.errors import DataError
from mindtrain.hub import download_snapshot
from mindtrain.redaction import REDACTED

_DATASET = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?")
_HELD_OUT_NAME = re.compile(r"(^|[\W_])(test|val|valid|validation|dev)[\W_]")
_TIMEOUT_SECONDS = 30
_RETRIES = 3


def parse_dataset_address(address: str) -> tuple[str, str, str]:
    """Returns the repository, the revision and the pattern."""
    if not (match := _DATASET.fullmatch(address)):
        raise DataError(f"{address} is not of the form hf://datasets/OWNER/NAME/FILE.")
    return match[1], unquote(match[2] or "main"), (match[3] or "").strip("/")


def download_dataset(address: str, cache: Path) -> tuple[list[Path], list[Path]]:
    """Returns the local copies, and the names that matched but are not data."""
    repository, revision, pattern = parse_dataset_address(address)
    options: dict[str, Any] = {
        "repo_type": "dataset",
        "cache_dir": cache / "hub",
        "revision": revision,
    }
    # Every repository has this small file, and fetching it caches the list of the others.
    folder = download_snapshot(repository, [".gitattributes"], DataError, **options)
    tree = get_cached_repo_tree(repository, **options | {"revision": folder.name})
    listing = (file.path for file in tree)
    names = sorted(name for name in listing if _matches(name.split("/"), pattern.split("/")))
    chosen = [
        name
        for name in names
        if is_supported(Path(name)) and (name == pattern or not is_about_data(Path(name)))
    ]
    if not chosen:
        page = f"{constants.ENDPOINT}/datasets/{repository}"
        raise DataError(f"No data file matches {address}. See its files at {page}.")
    if not pattern and any(map(_HELD_OUT_NAME.search, chosen)):
        console.say(
            f"{address} has test or validation files, and they are used too. Name a folder or glob."
        )
    # A snapshot would start an unfinished file again in a later run, and these can be many GB.
    urls = (hf_hub_url(repository, n, repo_type="dataset", revision=revision) for n in chosen)
    files = [download_url(url, cache, build_hf_headers()) for url in urls]
    return files, [Path(name) for name in names if name not in chosen]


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
        raise DataError(f"The credential of {_shown(url)} was not saved. Give --data again.")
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
        raise DataError(f"{_shown(url)} must end in its format: one of {', '.join(READERS)}.")
    return name


def download_url(url: str, cache: Path, headers: dict[str, str] | None = None) -> Path:
    """Returns the cached copy, which is brought up to date if the server allows it."""
    path = cache / "downloads" / hash_of(url)[:32] / url_file_name(url)
    if constants.HF_HUB_OFFLINE:
        if not path.exists():
            raise DataError(f"{_shown(url)} is not cached. Unset HF_HUB_OFFLINE to download it.")
        return path
    for handler in logging.getLogger("huggingface_hub").handlers:
        handler.addFilter(_hide_query)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(".lock")):
            _update(url, path, headers or {})
    except DataError:
        raise
    except Exception as error:  # Each version lets the errors of another HTTP library through.
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"HTTP {status}" if status else str(error).rstrip(".") or type(error).__name__
        if path.exists() and status not in (404, 410):
            console.say(f"Cannot check {_shown(url)} ({cause}): using the cached copy.")
            return path
        cure = "Run again to go on from where it stopped."
        if status in (400, 401, 403, 404, 410):
            cure = "Check the address and your access (for a gated data set, set HF_TOKEN)."
        elif getattr(error, "errno", None):
            cure = f"If {cache} is full or read-only, choose another with --data.cache-dir."
        raise DataError(f"Cannot download {_shown(url)}: {cause}. {cure}") from None
    return path


def _update(url: str, path: Path, headers: dict[str, str]) -> None:
    headers = headers | {"Accept-Encoding": "identity"}
    retries = 0 if path.exists() else _RETRIES  # A cached copy beats waiting.
    # Only the answer's headers are read. It is no HEAD request, as signed URLs refuse those.
    with http_stream_backoff(
        "GET", url, headers=headers, max_retries=retries, timeout=_TIMEOUT_SECONDS
    ) as response:
        response.raise_for_status()
    if response.headers.get("Content-Type", "").lower().startswith("text/html"):
        raise DataError(
            f"{_shown(url)} is a web page, not the file. Use the address of its raw content, and "
            "check that the network needs no sign-in."
        )
    stamp = response.headers.get("ETag") or response.headers.get("Last-Modified")
    size = int(response.headers.get("Content-Length", 0)) or None
    version, version_file = json.dumps([stamp, size]), path.with_name(".version")
    partial = path.with_name(".partial")
    is_unchanged = stamp and version_file.exists() and version_file.read_text() == version
    if is_unchanged and path.exists():
        return
    if not is_unchanged or "Content-Encoding" in response.headers:  # That cannot be resumed.
        partial.unlink(missing_ok=True)
    if stamp:  # Without one, the old copy may be current, and serves if this download fails.
        path.unlink(missing_ok=True)
        headers["If-Range"] = stamp  # A file that changes meanwhile is then sent from its start.
    version_file.write_text(version)
    console.say(f"Downloading {_shown(url)}.")
    with partial.open("ab") as file:
        if file.tell() != size:
            http_get(
                url, file, resume_size=file.tell(), headers=headers, displayed_filename=path.name
            )
    partial.replace(path)


def _shown(url: str) -> str:
    return url.partition("?")[0]  # A query may hold a token.


def _hide_query(record: logging.LogRecord) -> bool:
    """The library announces each retry with the whole URL."""
    record.msg, record.args = re.sub(r"\?\S+", "", record.getMessage()), ()
    return True
