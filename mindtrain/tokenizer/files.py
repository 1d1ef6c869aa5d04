"""Finding a tokenizer's files, on disk or on the Hugging Face hub."""

import re
from pathlib import Path

from mindtrain.errors import DataError
from mindtrain.paths import expand_home, suggest_path

JSON_FILE = "tokenizer.json"
MODEL_FILE = "tokenizer.model"
CONFIG_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
# Where both are present, tokenizer.json also holds the tokens that were added later.
_PREFERENCE = (JSON_FILE, MODEL_FILE, "spiece.model")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def find_tokenizer_file(source: str | Path) -> Path:
    return local_tokenizer_file(source) or _download(str(source))


def local_tokenizer_file(source: str | Path) -> Path | None:
    """Returns the file that `source` means, or None for a hub name. It never uses the network."""
    path = expand_home(source)
    if path.is_file():
        return path
    if path.is_dir():
        for name in _PREFERENCE:
            if (path / name).is_file():
                return path / name
        raise DataError(f"The folder {path} holds no {JSON_FILE} and no {MODEL_FILE}.")
    if isinstance(source, str) and is_hub_name(source):
        return None
    raise DataError(f"The tokenizer {path} does not exist.{suggest_path(path)}")


def is_hub_name(source: str) -> bool:
    if not _HUB_NAME.fullmatch(source) or source.lower().endswith((".json", ".model")):
        return False
    return "/" not in source or not Path(source).parent.is_dir()


def _download(name: str) -> Path:
    import huggingface_hub

    try:
        # A snapshot asks only for files that exist, and some mirrors refuse a request for others.
        wanted = [*_PREFERENCE, CONFIG_FILE, TEMPLATE_FILE]
        folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
        for file in _PREFERENCE:
            if (folder / file).is_file():
                return folder / file
        reason = f"it has no {JSON_FILE} and no {MODEL_FILE}"
    except Exception as error:  # The type of the error depends on the library's version.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    hint = suggest_path(Path(name)) or " Check the name and the connection, or give a local copy."
    raise DataError(
        f"The tokenizer {name} is no local file or folder, and the Hugging Face hub did not "
        f"supply it: {reason}.{hint}"
    )
