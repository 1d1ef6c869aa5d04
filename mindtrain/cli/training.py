"""The commands that take a config: fit, prepare, tokenizer, plan and verify."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from mindtrain import api
from mindtrain.cli.command import FromConfig
from mindtrain.config import tuned
from mindtrain.config.parser import Settings
from mindtrain.config.schema import Config
from mindtrain.constants import IGNORED
from mindtrain.errors import ConfigError
from mindtrain.fields import setting

if TYPE_CHECKING:
    from mindtrain.data.loading.rows import RowSet
    from mindtrain.tokenizer.base import Tokenizer as AnyTokenizer
    from mindtrain.training.assembly.inputs import Inputs

_Marked = tuple[list[int], list[int]]  # token ids, and a 1 for each that is learned
_DATA_KEYS = (
    "data.",
    "model.preset",
    "model.depth",
    "model.vocab_size",
    "compat.context_length",
    "compat.train_path",
)
_MEASURES = {
    "loss": "loss",
    "grad_norm": "gradient norm, relative",
    "weights": "weights, relative to their update",
}


class Fit(FromConfig):
    summary = "Train a model: tokenizer, shards, training and checkpoints."

    def run(self, settings: Settings) -> dict[str, Any]:
        return api.fit(self.resolve(settings))


@dataclass(frozen=True)
class Prepare(FromConfig):
    summary = "Tokenize the data, and report on it."
    keys = (
        *_DATA_KEYS,
        "objective.name",
        "objective.teacher",
        "objective.tools",
        "checkpoint.init_from",
        "compat.pref_path",
        *(
            f"train.{name}"
            for name in ("steps", "epochs", "batch_size", "grad_accum", "global_batch")
        ),
    )
    show: int = setting(0, "display this many rows, with their tokens and loss mask", at_least=0)

    def run(self, settings: Settings) -> dict[str, Any]:
        inputs = _inputs(self.resolve(settings))
        inputs.check_data()
        inputs.fit_vocabulary_to_text()
        from mindtrain.training.assembly import little_data
        from mindtrain.training.assembly.situation import report_unused

        if little_data.may_need_it(inputs):
            little_data.suit_to_data(inputs, devices=1)
        data, tokenizer = inputs.data, inputs.tokenizer
        report_unused(inputs, "prepare")
        shown_rows = []
        for index in range(min(self.show, len(data.train))):
            sequences = _sequences(data.train, index, tokenizer)
            if inputs.kind == "prompts":  # The last token only holds the answer's place.
                sequences = {n: (ids[:-1], marks[:-1]) for n, (ids, marks) in sequences.items()}
            elif inputs.kind == "labelled":  # The others are made up, and not learned.
                sequences = dict(list(sequences.items())[::2])
            print(f"row {index}\n{_describe(sequences, data.train.length, tokenizer)}\n")
            shown_rows.append(
                [piece for one in sequences.values() for piece in _pieces(one, tokenizer)]
            )
        result = {
            "documents": data.documents,
            "tokens": data.tokens,
            **data.details,
            "bytes_per_token": round(data.bytes / data.tokens, 3),
            "skipped": data.skipped,
            **data.duplicates_in(range(len(data.sources))),
            "held_out_leaks": data.leaks if data.duplicates else None,
            "train_rows": len(data.train),
            "rows_filled": round(data.train.tokens / (len(data.train) * data.train.length), 3),
            "held_out_tokens": data.val.tokens,
            "vocab_size": tokenizer.vocab_size,
            "sha256": data.sha256,
        }
        config = inputs.config
        if tuned.follows_rules(config) and not config.train.train_for:
            config = tuned.by_rules(config, None, data.train.tokens, groups=1)
        train = config.train
        rows = (train.steps or 0) * train.rows_per_step() or (train.epochs or 1) * len(data.train)
        sources = data.by_source(round(rows))
        if not self.json:
            for name, value in result.items():
                shown = _cell(value, "" if name == "sha256" else ",")
                print(f"{name.replace('_', ' '):<18}{shown}")
            if inputs.kind != "text":
                print("Conversations count as duplicates only if they are equal.")
            elif any(source.documents == 1 for source in data.sources):
                print("A file that is one document counts as a duplicate only as a whole.")
            print(f"\n{_sources_table(sources)}")
        return result | {"sources": sources} | ({"rows": shown_rows} if self.show else {})


class Tokenizer(FromConfig):
    summary = "Train a SentencePiece tokenizer."
    keys = (*_DATA_KEYS, "checkpoint.out_dir", "compat.save_dir")

    def run(self, settings: Settings) -> dict[str, Any]:
        config = self.resolve(settings)
        if config.data.tokenizer:
            raise ConfigError("This command trains a tokenizer. Leave out --tokenizer.")
        folder = Path(config.checkpoint.out_dir or "tokenizer")
        if any((folder / name).exists() for name in ("tokenizer.model", "tokenizer.json")):
            raise ConfigError(f"{folder} already holds a tokenizer. Choose another --out-dir.")
        inputs = _inputs(config)
        inputs.check_data()
        inputs.fit_vocabulary_to_text()
        folder.mkdir(parents=True, exist_ok=True)
        tokenizer = inputs.tokenizer
        from mindtrain.training.assembly.situation import report_unused

        report_unused(inputs, "tokenizer")
        path = tokenizer.save(folder)[0]
        print(f"{path}: {tokenizer.vocab_size:,} tokens. Train with it by --tokenizer {folder}")
        return {"vocab_size": tokenizer.vocab_size, "path": str(path), "sha256": tokenizer.sha256}


@dataclass(frozen=True)
class Plan(FromConfig):
    summary = "Predict the memory and time of a fit, without a GPU or a model."
    world_size: int = setting(1, "number of devices", at_least=1)
    node_size: int | None = setting(None, "devices per node; default: up to 8", at_least=1)
    card: str | None = setting(None, "3060, 3090, 4090, A100 or H100; default: this machine")
    largest: Literal["model", "row"] | None = setting(
        None, "plan for the largest model of this shape that fits, or for the longest row"
    )

    def run(self, settings: Settings) -> dict[str, Any]:
        from mindtrain.interop.sources import without_weights
        from mindtrain.training.assembly.preview import preview

        with without_weights():
            inputs = _inputs(self.resolve(settings, self.world_size))
            record, text = preview(inputs, self.world_size, self.node_size, self.card, self.largest)
        print(text)
        return record


@dataclass(frozen=True)
class Verify(FromConfig):
    summary = "Check that these settings train as a plain single device does."
    verify_steps: int = setting(5, "optimizer steps to compare", at_least=1)

    def run(self, settings: Settings) -> dict[str, Any]:
        result = api.verify(self.resolve(settings), steps=self.verify_steps)
        print(f"{'largest difference in':<36}{'found':<10}limit")
        for name, label in _MEASURES.items():
            print(f"{label:<36}{result[f'{name}_difference']:<10.1e}{result['limits'][name]:.1e}")
        if result["ok"]:
            print("OK: these settings train as a plain single device does.")
        else:
            print(
                "FAILED: these settings change the training. To find the cause, turn off "
                "--compile, --precision, --grad-checkpointing and --backend, one at a time."
            )
        return result


def _inputs(config: Config) -> "Inputs":
    from mindtrain.training.assembly.inputs import Inputs  # It imports NumPy, which --help skips.

    return Inputs(config)


def _cell(value: object, spec: str) -> str:
    return "not checked" if value is None else format(value, spec)


def _sources_table(sources: list[dict[str, Any]]) -> str:
    """The name comes last, since a Chinese one is wider than its length."""
    lines = [["share", "documents", "tokens", "repeats", "bytes/token", "exact dup.", "near dup."]]
    formats = {"share": ".1%", "documents": ",", "tokens": ",", "repeats": ".2f"}
    formats |= {"bytes_per_token": ".2f", "exact_duplicates": ",", "near_duplicates": ","}
    lines += [[_cell(source[key], spec) for key, spec in formats.items()] for source in sources]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    names = ["source", *(source["name"] for source in sources)]
    return "\n".join(
        "  ".join([*map(str.rjust, line, widths), name])
        for line, name in zip(lines, names, strict=True)
    )


def _sequences(rows: "RowSet", index: int, tokenizer: "AnyTokenizer") -> dict[int | None, _Marked]:
    """Returns a row's conversations by their numbers, or its text as None."""
    from mindtrain.data.chat.examples import TARGET_BIT
    from mindtrain.data.chat.packing import PackedRows

    if isinstance(rows, PackedRows):
        stored = rows.sequences(index).items()
        return {
            n: ((both % TARGET_BIT).tolist(), (both // TARGET_BIT).tolist()) for n, both in stored
        }
    row = rows[index]
    # A start token is given and not learned, and the row's first input may be one.
    opens = row.input_ids[0] in set(tokenizer.start_ids) - {rows.eos_id}
    targets = [*([IGNORED] if opens else []), *row.targets.tolist()]
    ids = [tokenizer.bos_id if target == IGNORED else target for target in targets]
    return {None: (ids, [int(target != IGNORED) for target in targets])}


def _pieces(marked: _Marked, tokenizer: "AnyTokenizer") -> list[dict[str, Any]]:
    groups = itertools.groupby(zip(*marked, strict=True), lambda pair: pair[1])
    return [
        {
            "text": _with_control_tokens([token for token, _ in group], tokenizer),
            "learned": bool(learned),
        }
        for learned, group in groups
    ]


def _describe(sequences: dict[int | None, _Marked], length: int, tokenizer: "AnyTokenizer") -> str:
    lines = []
    for number, (ids, marks) in sequences.items():
        mask = "".join(map(str, marks))
        if number is None:
            lines.append(f"  text    {tokenizer.decode(ids)!r}")
            mask = mask.ljust(length, "0")
        else:
            lines.append(f" sequence {number}")
            pieces = _pieces((ids, marks), tokenizer)
            lines += [f"  {'learned' if p['learned'] else 'given':<8}{p['text']!r}" for p in pieces]
        lines.append(_tokens(ids, mask, tokenizer))
    return "\n".join(lines)


def _tokens(ids: list[int], mask: str, tokenizer: "AnyTokenizer") -> str:
    return f"  tokens  {list(map(tokenizer.spelling, ids))}\n  ids     {ids}\n  mask    {mask}"


def _with_control_tokens(ids: list[int], tokenizer: "AnyTokenizer") -> str:
    control = set(tokenizer.control_tokens().values())
    return "".join(
        "".join(map(tokenizer.spelling, group)) if is_control else tokenizer.decode(group)
        for is_control, group in itertools.groupby(ids, control.__contains__)
    )
