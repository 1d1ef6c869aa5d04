"""From what the user names to a tokenizer."""

from pathlib import Path

from mindtrain.data.tokenizer import Tokenizer
from mindtrain.data.tokenizer_files import (
    CONFIG_FILE,
    TEMPLATE_FILE,
    find_tokenizer_file,
)
from mindtrain.data.tokenizer_json import JsonTokenizer
from mindtrain.data.tokenizer_sentencepiece import SentencePieceTokenizer
from mindtrain.errors import DataError


def load_tokenizer(source: str | Path) -> Tokenizer:
    """From a SentencePiece model, a tokenizer.json, a folder with either, or a hub name."""
    path = find_tokenizer_file(source)
    config_path = path.with_name(CONFIG_FILE)
    try:
        model = path.read_bytes()
        config = config_path.read_bytes() if config_path.is_file() else None
        is_json = path.suffix.lower() == ".json" or model.startswith(b"{")
        tokenizer: Tokenizer = (JsonTokenizer if is_json else SentencePieceTokenizer)(model, config)
        if (template := path.with_name(TEMPLATE_FILE)).is_file():
            return tokenizer.with_chat_template(template.read_text("utf-8-sig", "replace"))
        return tokenizer
    except OSError as error:
        raise DataError(f"Cannot read the tokenizer {path}: {error.strerror}.") from None
    except DataError as error:
        raise DataError(f"Cannot use the tokenizer {path}: {error}.") from None
