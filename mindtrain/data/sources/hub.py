"""Data sets on the hub, named as hf://datasets/OWNER/NAME[@REVISION][/FILE, FOLDER or GLOB]."""

import json
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import quote, unquote

from mindtrain import console
from mindtrain.data.formats.readers import is_about_data, is_supported
from mindtrain.data.sources.downloads import download, is_offline
from mindtrain.data.storage.cache import hash_of
from mindtrain.errors import DataError

_ADDRESS = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?")
_HELD_OUT_NAME = re.compile(r"(^|[\W_])(test|val|valid|validation|dev)[\W_]")


def parse_address(address: str) -> tuple[str, str, str]:
    if not (match := _ADDRESS.fullmatch(address)):
        raise DataError(f"{address} is not of the form hf://datasets/OWNER/NAME/FILE.")
    return match[1], unquote(match[2] or "main"), (match[3] or "").strip("/")


def download_dataset(address: str, cache: Path) -> tuple[list[Path], list[Path]]:
    """Returns the local copies, and the names that matched but are not data."""
    from huggingface_hub.utils import build_hf_headers

    repository, revision, pattern = parse_address(address)
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    if is_supported(Path(pattern)) and not set(pattern) & set("*?["):
        names = chosen = [pattern]
    else:
        listing = _list_files(endpoint, repository, revision, cache)
        names = sorted(name for name in listing if _matches(name.split("/"), pattern.split("/")))
        chosen = [
            name for name in names if is_supported(Path(name)) and not is_about_data(Path(name))
        ]
    if not chosen:
        raise DataError(
            f"No data file matches {address}. See its files at {endpoint}/datasets/{repository}."
        )
    if not pattern and any(map(_HELD_OUT_NAME.search, chosen)):
        console.say(
            f"{address} has test or validation files, and they are used too. Name a folder or glob."
        )
    base = f"{endpoint}/datasets/{repository}/resolve/{quote(revision, safe='')}"
    files = [download(f"{base}/{quote(name)}", cache, build_hf_headers()) for name in chosen]
    return files, [Path(name) for name in names if name not in chosen]


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Matches as a shell's glob does, except that a folder stands for all below it."""
    if pattern in ([], [""]):
        return True
    if pattern[0] == "**":
        return any(_matches(parts[skip:], pattern[1:]) for skip in range(len(parts)))
    return bool(parts) and fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _list_files(endpoint: str, repository: str, revision: str, cache: Path) -> list[str]:
    from huggingface_hub import HfApi

    saved = cache / "downloads" / f"{hash_of(endpoint, repository, revision)[:32]}.json"
    if is_offline():
        if not saved.exists():
            raise DataError(f"{repository} is not cached. Unset HF_HUB_OFFLINE to download it.")
        return json.loads(saved.read_text())
    try:
        names = HfApi(endpoint).list_repo_files(repository, revision=revision, repo_type="dataset")
    except Exception as error:  # The library's errors share no base with its HTTP client's.
        status = getattr(getattr(error, "response", None), "status_code", 500)
        cause = type(error).__name__
        if status != 404 and saved.exists():
            console.say(f"Cannot list {repository} ({cause}): using the cached list.")
            return json.loads(saved.read_text())
        raise DataError(
            f"Cannot list the data set {repository} at {endpoint} ({cause}). Check its name; set "
            "HF_TOKEN if it is gated, or HF_ENDPOINT for a mirror."
        ) from None
    saved.parent.mkdir(parents=True, exist_ok=True)
    partial = saved.with_suffix(f".{os.getpid()}")
    partial.write_text(json.dumps(names))
    partial.replace(saved)
    return names
