"""Loading the tokenizer that the user names."""

from pathlib import Path

from mindtrain.errors import DataError
from mindtrain.hub import download_snapshot, is_hub_name
from mindtrain.paths import expand_home, suggest_path
from mindtrain.tokenizer.base import CONFIG_FILE, JSON_FILE, MODEL_FILE, Tokenizer
from mindtrain.tokenizer.hugging_face import JsonTokenizer
from mindtrain.tokenizer.sentencepiece import SentencePieceTokenizer

_TEMPLATE_FILE = "chat_template.jinja"
# Where both are present, tokenizer.json also holds the tokens that were added later.
_PREFERENCE = (JSON_FILE, MODEL_FILE, "spiece.model")
TOKENIZER_FILES = (*_PREFERENCE, CONFIG_FILE, _TEMPLATE_FILE)


def load_tokenizer(source: str | Path) -> Tokenizer:
    """Loads a SentencePiece model, a tokenizer.json, a folder with either, or a hub name."""
    path = local_tokenizer_file(source)
    path = path or _file_in(download_snapshot(str(source), TOKENIZER_FILES, DataError), source)
    config_path = path.with_name(CONFIG_FILE)
    try:
        model = path.read_bytes()
        config = config_path.read_bytes() if config_path.is_file() else None
        is_json = path.suffix.lower() == ".json" or model.startswith(b"{")
        tokenizer: Tokenizer = (JsonTokenizer if is_json else SentencePieceTokenizer)(model, config)
        if (template := path.with_name(_TEMPLATE_FILE)).is_file():
            return tokenizer.with_chat_template(template.read_text("utf-8-sig", "replace"))
        return tokenizer
    except OSError as error:
        raise DataError(f"Cannot read the tokenizer {path}: {error.strerror}.") from None
    except DataError as error:
        raise DataError(f"Cannot use the tokenizer {path}: {error}.") from None


def local_tokenizer_file(source: str | Path) -> Path | None:
    """Returns the file that `source` means, or None for a hub name. It never uses the network."""
    path = expand_home(source)
    if path.is_file():
        return path
    if path.is_dir():
        return _file_in(path, f"The folder {path}")
    if isinstance(source, str) and is_hub_name(source):
        return None
    raise DataError(f"The tokenizer {path} does not exist.{suggest_path(path)}")


def _file_in(folder: Path, shown_as: str | Path) -> Path:
    for name in _PREFERENCE:
        if (folder / name).is_file():
            return folder / name
    raise DataError(f"{shown_as} holds no {JSON_FILE} and no {MODEL_FILE}.")
