"""mindtrain prepare"""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mindtrain.cli.flags import Arguments
from mindtrain.cli.options import FromConfig
from mindtrain.fields import setting
from mindtrain.training.assembly.inputs import Inputs

if TYPE_CHECKING:
    from mindtrain.data.loading.rows import RowSet
    from mindtrain.tokenizer.base import Tokenizer

SETTINGS = (
    "data.",
    "model.preset",
    "model.vocab_size",
    "objective.name",
    "objective.teacher",
    "checkpoint.init_from",
)


@dataclass(frozen=True)
class Options(FromConfig):
    show: int = setting(0, "display this many rows, with their tokens and loss mask", at_least=0)


def run(arguments: Arguments) -> dict[str, Any]:
    inputs = Inputs(arguments.config())
    inputs.check_data()
    data, tokenizer = inputs.corpus.prepare(inputs.tokenizer, inputs.kind), inputs.tokenizer
    for index in range(min(arguments.options.show, len(data.train))):
        print(f"row {index}\n{_describe(data.train, index, tokenizer)}\n")
    result = {
        "documents": data.documents,
        "tokens": data.tokens,
        **data.details,
        "bytes_per_token": round(data.bytes / data.tokens, 3),
        "skipped": data.skipped,
        "train_rows": len(data.train),
        "rows_filled": round(data.train.tokens / (len(data.train) * data.train.length), 3),
        "held_out_tokens": data.val.tokens,
        "vocab_size": tokenizer.vocab_size,
        "sha256": data.sha256,
    }
    if not arguments.options.json:
        for name, value in result.items():
            print(f"{name.replace('_', ' '):<17}{value:{'' if name == 'sha256' else ','}}")
    return result


def _describe(rows: "RowSet", index: int, tokenizer: "Tokenizer") -> str:
    from mindtrain.data.chat.examples import LEARNED
    from mindtrain.data.chat.packing import PackedRows

    if not isinstance(rows, PackedRows):
        ids = rows[index].targets.tolist()
        mask = ("1" * len(ids)).ljust(rows.length, "0")
        return f"  text    {tokenizer.decode(ids)!r}\n{_tokens(ids, mask, tokenizer)}"
    lines = []
    for number, stored in rows.sequences(index).items():
        ids, mask = (stored % LEARNED).tolist(), (stored // LEARNED).tolist()
        lines.append(f" sequence {number}")
        for learned, group in itertools.groupby(zip(ids, mask, strict=True), lambda pair: pair[1]):
            text = _with_control_tokens([token for token, _ in group], tokenizer)
            lines.append(f"  {'learned' if learned else 'given':<8}{text!r}")
        lines.append(_tokens(ids, "".join(map(str, mask)), tokenizer))
    return "\n".join(lines)


def _tokens(ids: list[int], mask: str, tokenizer: "Tokenizer") -> str:
    return f"  tokens  {list(map(tokenizer.spelling, ids))}\n  ids     {ids}\n  mask    {mask}"


def _with_control_tokens(ids: list[int], tokenizer: "Tokenizer") -> str:
    control = set(tokenizer.control_tokens().values())
    return "".join(
        "".join(map(tokenizer.spelling, group)) if is_control else tokenizer.decode(group)
        for is_control, group in itertools.groupby(ids, control.__contains__)
    )
