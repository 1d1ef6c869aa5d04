"""What text to train on, and how it is cut into rows."""

from dataclasses import dataclass

from mindtrain.fields import check_fields, setting


@dataclass(frozen=True)
class DataConfig:
    paths: tuple[str, ...] = setting(
        (), "files, folders or globs; default: the built-in sample", path=True
    )
    val_paths: tuple[str, ...] = setting(
        (), "held-out files; default: a small share of the training data", path=True
    )
    val_fraction: float | None = setting(
        None, "share held out; default: 1%, up to 250,000 tokens", above=0, below=1
    )
    text_field: str = setting("text", "the key that holds the text in a JSONL record")
    tokenizer: str | None = setting(
        None,
        "a SentencePiece model, a tokenizer.json, a folder with either, or a hub name; "
        "default: train one",
        path=True,
    )
    max_seq_len: int = setting(512, "tokens per row", at_least=2)
    cache_dir: str | None = setting(
        None,
        "for tokenizers and shards; default: $MINDTRAIN_CACHE or ~/.cache/mindtrain",
        path=True,
    )

    def __post_init__(self) -> None:
        check_fields(self, "data")
