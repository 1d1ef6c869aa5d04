"""Files from URLs: cached, checked with the server at each use, and resumed when cut off."""

import json
import os
import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
import urllib3
from filelock import FileLock

from mindtrain import console
from mindtrain.data.formats.readers import READERS, is_supported
from mindtrain.data.storage.cache import hash_of
from mindtrain.errors import DataError
from mindtrain.redaction import REDACTED

_TIMEOUT_SECONDS = 30
_RETRIES = 3
_FIRST_PAUSE_SECONDS = 0.5
_BUSY_STATUSES = (429, 500, 502, 503, 504)


def is_offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")


def file_name(url: str) -> str:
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


def download(url: str, cache: Path, headers: Mapping[str, str] | None = None) -> Path:
    path = cache / "downloads" / hash_of(url)[:32] / file_name(url)
    if is_offline():
        if not path.exists():
            raise DataError(f"{_shown(url)} is not cached. Unset HF_HUB_OFFLINE to download it.")
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(".lock")):
            _Download(url, path, headers or {}).run()
    except OSError as error:
        raise DataError(
            f"Cannot download {_shown(url)} into {path.parent}: {error.strerror or error}. If the "
            "cache is full, choose another with --data.cache-dir."
        ) from None
    return path


def _shown(url: str) -> str:
    return url.partition("?")[0]  # A query may hold a token.


class _AnnouncedRetry(urllib3.Retry):
    def sleep(self, response: Any = None) -> None:
        if response is not None and (seconds := self.get_retry_after(response)):
            console.say(f"The server is busy, and asks to wait {console.format_duration(seconds)}.")
        super().sleep(response)


class _Download:
    """requests retries, follows redirects and guards the token. This class resumes and caches."""

    def __init__(self, url: str, path: Path, headers: Mapping[str, str]) -> None:
        self._url, self._path, self._headers = url, path, {**headers, "Accept-Encoding": "identity"}
        self._partial, self._version_file = path.with_name(".partial"), path.with_name(".version")

    def run(self) -> None:
        stalls = 0
        while stalls <= _RETRIES:
            before = self._resumable_bytes()
            try:
                return self._attempt()
            except urllib3.exceptions.HTTPError:  # It comes from reading the body.
                cause, status = "the connection was cut", 0
                stalls = 0 if self._resumable_bytes() > before else stalls + 1
            except requests.RequestException as error:
                status = getattr(error.response, "status_code", 0)
                cause = f"HTTP {status}" if status >= 400 else _root_cause(error)
                break
        if self._path.exists() and status not in (404, 410):
            console.say(f"Cannot check {_shown(self._url)} ({cause}): using the cached copy.")
            return None
        cure = f"Run again to go on from {console.format_bytes(self._resumable_bytes())}."
        if 400 <= status < 500 and status not in _BUSY_STATUSES:
            cure = "Check the address and your access (for a gated data set, set HF_TOKEN)."
        raise DataError(f"Cannot download {_shown(self._url)}: {cause}. {cure}")

    def _resumable_bytes(self) -> int:
        return self._partial.stat().st_size if self._partial.exists() and self._version() else 0

    def _version(self) -> list[Any] | None:
        """Returns the ETag or date and the size that the server last gave, if it gave any."""
        try:
            return json.loads(self._version_file.read_text())
        except (OSError, ValueError):
            return None

    def _request(self, start: int) -> requests.Response:
        retry = _AnnouncedRetry(
            total=0 if self._path.exists() else _RETRIES,  # A cached copy beats waiting.
            status_forcelist=_BUSY_STATUSES,
            backoff_factor=_FIRST_PAUSE_SECONDS,
            raise_on_status=False,
        )
        session = requests.Session()
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
        # The system's certificates include those of a company's proxy.
        session.verify = ssl.get_default_verify_paths().cafile or True
        headers = self._headers | ({"Range": f"bytes={start}-"} if start else {})
        return session.get(self._url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)

    def _attempt(self) -> None:
        known, have = self._version(), self._resumable_bytes()
        with self._request(have) as response:
            start = have if response.status_code == 206 else 0
            length = response.raw.length_remaining
            size = None if length is None else start + length
            stamp = response.headers.get("ETag") or response.headers.get("Last-Modified")
            version = [stamp, size] if stamp else None
            if have and (response.status_code == 416 or (start and version != known)):
                self._partial.unlink()  # It is part of a file that has changed since.
                return self._attempt()
            response.raise_for_status()
            if response.headers.get("Content-Type", "").lower().startswith("text/html"):
                raise DataError(
                    f"{_shown(self._url)} is a web page, not the file. Use the address of its raw "
                    "content, and check that the network needs no sign-in."
                )
            if version and version == known and self._path.exists():
                return None
            if version:  # Without one, the old copy may be current, and serves if this fails.
                self._path.unlink(missing_ok=True)
            resumed = f", from {console.format_bytes(start)}" if start else ""
            console.say(f"Downloading {_shown(self._url)}{resumed}.")
            with (
                self._partial.open("ab" if start else "wb") as file,
                console.progress("Downloading", size or 1, start) as report,
            ):
                self._version_file.write_text(json.dumps(version))
                while block := response.raw.read1(2**20):
                    file.write(block)
                    report(file.tell() if size else 0, console.format_bytes(file.tell()))
        self._partial.replace(self._path)


def _root_cause(error: BaseException) -> str:
    """The errors that wrap it are long, and repeat the address with its query."""
    return _root_cause(error.__context__) if error.__context__ else str(error)
