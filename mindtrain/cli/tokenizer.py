"""mindtrain tokenizer"""

from pathlib import Path
from typing import Any

from mindtrain.cli.flags import Arguments
from mindtrain.cli.options import FromConfig
from mindtrain.errors import ConfigError
from mindtrain.training.assembly.inputs import Inputs

Options = FromConfig
SETTINGS = ("data.", "model.preset", "model.vocab_size", "checkpoint.out_dir")


def run(arguments: Arguments) -> dict[str, Any]:
    config = arguments.config()
    if config.data.tokenizer:
        raise ConfigError("This command trains a tokenizer. Leave out --tokenizer.")
    folder = Path(config.checkpoint.out_dir or "tokenizer")
    if any((folder / name).exists() for name in ("tokenizer.model", "tokenizer.json")):
        raise ConfigError(f"{folder} already holds a tokenizer. Choose another --out-dir.")
    inputs = Inputs(config)
    inputs.check_data()
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = inputs.corpus.tokenizer(config.model.vocab_size)
    path = tokenizer.save(folder)[0]
    print(f"{path}: {tokenizer.vocab_size:,} tokens. Train with it by --tokenizer {folder}")
    return {"vocab_size": tokenizer.vocab_size, "path": str(path), "sha256": tokenizer.sha256}
