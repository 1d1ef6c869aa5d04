"""Loading the tokenizer that the user names."""

import json
from pathlib import Path
from typing import Any

from mindtrain.errors import DataError
from mindtrain.hub import download_snapshot, is_hub_name
from mindtrain.paths import expand_home, suggest_path
from mindtrain.tokenizer.base import CONFIG_FILE, JSON_FILE, MODEL_FILE, MODEL_IDS, Tokenizer
from mindtrain.tokenizer.hugging_face import JsonTokenizer
from mindtrain.tokenizer.sentencepiece import SentencePieceTokenizer

_TEMPLATE_FILE = "chat_template.jinja"
# Where both are present, tokenizer.json also holds the tokens that were added later.
_PREFERENCE = (JSON_FILE, MODEL_FILE, "spiece.model")
_MODEL_CONFIGS = ("config.json", "generation_config.json")  # The later one wins.
TOKENIZER_FILES = (*_PREFERENCE, CONFIG_FILE, _TEMPLATE_FILE, *_MODEL_CONFIGS)


def load_tokenizer(source: str | Path) -> Tokenizer:
    """Loads a SentencePiece model, a tokenizer.json, a folder with either, a run or a hub name."""
    path = local_tokenizer_file(source)
    path = path or _file_in(download_snapshot(str(source), TOKENIZER_FILES, DataError), source)
    config_path = path.with_name(CONFIG_FILE)
    try:
        model = path.read_bytes()
        config = config_path.read_bytes() if config_path.is_file() else None
        is_json = path.suffix.lower() == ".json" or model.startswith(b"{")
        tokenizer: Tokenizer = (JsonTokenizer if is_json else SentencePieceTokenizer)(model, config)
        tokenizer = with_model_ids(tokenizer, path.parent)
        if (template := path.with_name(_TEMPLATE_FILE)).is_file():
            return tokenizer.with_chat_template(template.read_text("utf-8-sig", "replace"))
        return tokenizer
    except OSError as error:
        raise DataError(f"Cannot read the tokenizer {path}: {error.strerror}.") from None
    except DataError as error:
        raise DataError(f"Cannot use the tokenizer {path}: {error}.") from None


def with_model_ids(tokenizer: Tokenizer, folder: Path) -> Tokenizer:
    """Adds the start, end and padding ids that the model in this folder names, if there is one."""
    found: dict[str, Any] = {}
    for path in (folder / name for name in _MODEL_CONFIGS if (folder / name).is_file()):
        try:
            settings = dict(json.loads(path.read_bytes()).items())
        except (ValueError, AttributeError, RecursionError) as error:
            if path.name == "config.json":  # It may be another program's. A model's is read anyway.
                continue
            raise DataError(f"{path} is not a JSON object ({error})") from None
        for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
            named = settings[key] if isinstance(settings.get(key), list) else [settings.get(key)]
            if known := [i for i in named if type(i) is int and 0 <= i < tokenizer.vocab_size]:
                found[key] = known if key == "eos_token_id" else known[0]
    ends = [*tokenizer.model_ids.get("eos_token_id", ()), *found.get("eos_token_id", ())]
    ids = (
        tokenizer.model_ids | found | ({"eos_token_id": list(dict.fromkeys(ends))} if ends else {})
    )
    return tokenizer.with_settings({MODEL_IDS: ids}) if ids else tokenizer


def local_tokenizer_file(source: str | Path) -> Path | None:
    """Returns the file that `source` means, or None for a hub name. It never uses the network."""
    path = expand_home(source)
    if path.is_file():
        return path
    if path.is_dir():  # All of a run's checkpoints have the same tokenizer.
        newest = max(path.glob("checkpoints/step-*"), default=path)
        has_own = any((path / name).is_file() for name in _PREFERENCE)
        return _file_in(path if has_own else newest, f"The folder {path}")
    if isinstance(source, str) and is_hub_name(source):
        return None
    raise DataError(f"The tokenizer {path} does not exist.{suggest_path(path)}")


def _file_in(folder: Path, shown_as: str | Path) -> Path:
    for name in _PREFERENCE:
        if (folder / name).is_file():
            return folder / name
    raise DataError(f"{shown_as} holds no {JSON_FILE} and no {MODEL_FILE}.")
