"""Loading the tokenizer that the user names."""

from pathlib import Path

from mindtrain.errors import DataError
from mindtrain.tokenizer.base import Tokenizer
from mindtrain.tokenizer.files import CONFIG_FILE, TEMPLATE_FILE, find_tokenizer_file
from mindtrain.tokenizer.hugging_face import JsonTokenizer
from mindtrain.tokenizer.sentencepiece import SentencePieceTokenizer


def load_tokenizer(source: str | Path) -> Tokenizer:
    """Loads a SentencePiece model, a tokenizer.json, a folder with either, or a hub name."""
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
