"""Files from URLs: cached, checked with the server at each use, and resumed when cut off."""

import http.client
import json
import re
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from filelock import FileLock

from mindtrain import console
from mindtrain.data.formats.readers import READERS, is_supported
from mindtrain.data.storage.cache import hash_of
from mindtrain.errors import DataError
from mindtrain.redaction import REDACTED

_TIMEOUT_SECONDS = 30
_ATTEMPTS = 4  # in a row without a byte gained
_FIRST_PAUSE_SECONDS = 0.5
_BLOCK = 2**20
_NETWORK_ERRORS = (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError)


def file_name(url: str) -> str:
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
    return url.partition("?")[0]  # a query may hold a token


class _Download:
    def __init__(self, url: str, path: Path, headers: Mapping[str, str]) -> None:
        self._url, self._path, self._headers = url, path, headers
        self._partial, self._record = path.with_name(".partial"), path.with_name(".version")

    def run(self) -> None:
        failures = 0
        while True:
            before = self._have()
            try:
                return self._attempt()
            except _NETWORK_ERRORS as error:
                code = getattr(error, "code", None)
                cause = f"HTTP {code}" if code else str(getattr(error, "reason", error))
                failures = 0 if self._have() > before else failures + 1
                if code == 416:  # what we have is no part of the file any more
                    self._partial.unlink(missing_ok=True)
                elif code and code < 500 and code != 429:
                    raise DataError(
                        f"Cannot download {_shown(self._url)}: {cause}. Check the address, and "
                        "that you have access (for a gated data set, set HF_TOKEN)."
                    ) from None
            if self._path.exists():
                console.say(f"Cannot check {_shown(self._url)} ({cause}): using the cached copy.")
                return None
            if failures >= _ATTEMPTS:
                raise DataError(
                    f"Cannot download {_shown(self._url)}: {cause}. Run again to go on from "
                    f"{console.format_bytes(self._have())}."
                )
            time.sleep(_FIRST_PAUSE_SECONDS * 2**failures)

    def _have(self) -> int:
        """Bytes that can be gone on from, which takes a version to ask for."""
        return self._partial.stat().st_size if self._partial.exists() and self._version() else 0

    def _version(self) -> list[Any] | None:
        try:
            return json.loads(self._record.read_text())
        except (OSError, ValueError):
            return None

    def _attempt(self) -> None:
        known, have = self._version(), self._have()
        request = urllib.request.Request(quote(self._url, safe="%/:?=&+@,;~!$'()*[]#"))
        for name, value in self._headers.items():  # a token is not for where a redirect leads
            request.add_unredirected_header(name, value)
        if have:
            request.add_header("Range", f"bytes={have}-")
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            if response.headers.get_content_type() == "text/html":
                raise DataError(
                    f"{_shown(self._url)} is a web page, not the file. Use the address of its raw "
                    "content, and check that the network needs no sign-in."
                )
            start = have if response.status == 206 else 0
            size = None if response.length is None else start + response.length
            stamp = response.headers["ETag"] or response.headers["Last-Modified"]
            version = [stamp, size] if stamp else None
            if version and version == known and self._path.exists():
                return
            if version:  # else the old copy may be current, and is worth having if this fails
                self._path.unlink(missing_ok=True)
            if start and version != known:  # the rest of another file
                self._partial.unlink()
                return self._attempt()
            with self._partial.open("ab" if start else "wb") as file:
                self._record.write_text(json.dumps(version))
                self._receive(response, file, size)
        self._partial.replace(self._path)

    def _receive(self, response: Any, file: Any, size: int | None) -> None:
        resumed = f", from {console.format_bytes(file.tell())}" if file.tell() else ""
        console.say(f"Downloading {_shown(self._url)}{resumed}.")
        with console.progress("Downloading", size or 1, file.tell()) as report:
            while block := response.read1(_BLOCK):
                file.write(block)
                report(file.tell() if size else 0, console.format_bytes(file.tell()))
        if size is not None and file.tell() != size:
            raise ConnectionError("the connection was cut")
