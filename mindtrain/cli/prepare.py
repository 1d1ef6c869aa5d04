"""mindtrain prepare"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mindtrain.cli.flags import Arguments
from mindtrain.cli.options import FromConfig
from mindtrain.fields import setting

if TYPE_CHECKING:
    from mindtrain.data.rows import Row
    from mindtrain.data.tokenizer import Tokenizer

SETTINGS = ("data.", "model.preset", "model.vocab_size", "train.objective")


@dataclass(frozen=True)
class Options(FromConfig):
    show: int = setting(0, "display this many rows, with their tokens and loss mask", at_least=0)


def run(arguments: Arguments) -> dict[str, Any]:
    config = arguments.config()
    from mindtrain.data.prepare import check_sources, obtain_tokenizer, prepare

    check_sources(config.data)
    tokenizer = obtain_tokenizer(config.data, config.model.vocab_size)
    data = prepare(config.data, tokenizer)
    for index in range(min(arguments.options.show, len(data.train))):
        print(f"row {index}\n{_describe(data.train[index], data.train.length, tokenizer)}\n")
    result = {
        "documents": data.documents,
        "tokens": data.tokens,
        "bytes_per_token": round(data.bytes / data.tokens, 3),
        "skipped": data.skipped,
        "train_rows": len(data.train),
        "held_out_tokens": data.val.tokens,
        "vocab_size": tokenizer.vocab_size,
        "sha256": data.sha256,
    }
    if not arguments.options.json:
        for name, value in result.items():
            print(f"{name.replace('_', ' '):<17}{value:{'' if name == 'sha256' else ','}}")
    return result


def _describe(row: "Row", length: int, tokenizer: "Tokenizer") -> str:
    targets = row.targets.tolist()
    return (
        f"  text    {tokenizer.decode(targets)!r}\n"
        f"  tokens  {[tokenizer.spelling(token) for token in targets]}\n"
        f"  ids     {targets}\n"
        f"  mask    {('1' * len(targets)).ljust(length, '0')}"
    )
