"""mindtrain eval"""

from dataclasses import dataclass
from typing import Any

from mindtrain.cli.flags import Arguments
from mindtrain.cli.options import FromCheckpoint
from mindtrain.errors import ConfigError
from mindtrain.fields import setting
from mindtrain.settings.layer import make_layer
from mindtrain.settings.resolve import section
from mindtrain.training.config import Config

SETTINGS = (
    "data.paths",
    "data.text_field",
    "data.encoding",
    "data.skip_bad_records",
    "data.parse_control_tokens",
    "data.max_seq_len",
    "data.cache_dir",
)


@dataclass(frozen=True)
class Options(FromCheckpoint):
    batch_size: int = setting(8, "rows at a time", at_least=1)
    limit: int | None = setting(None, "score the first N rows; default: all", at_least=1)


def run(arguments: Arguments) -> dict[str, Any]:
    options: Options = arguments.options
    given = section(make_layer(arguments.settings), "data")
    if not given.get("paths"):
        raise ConfigError("Name the text to score: --data FILE.")
    model, tokenizer, trained_length = options.load()
    import torch

    from mindtrain.backends.world import World
    from mindtrain.data.config import DataConfig
    from mindtrain.data.prepare import prepare
    from mindtrain.evaluation.held_out import held_out_scores

    given.setdefault("max_seq_len", trained_length)
    config = Config(model.config, DataConfig(**given))
    rows = prepare(config.data, tokenizer, hold_out=False).train
    world = World(model.embedding.device)
    with torch.no_grad():
        scores = held_out_scores(model, rows, tokenizer, world, options.batch_size, options.limit)
    print(
        f"loss {scores['loss']:.4f}  perplexity {scores['perplexity']:,.1f}  "
        f"{scores['bpb']:.3f} bits per byte  on {scores['tokens']:,} tokens"
    )
    return scores
