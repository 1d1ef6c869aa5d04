"""metrics.jsonl: one record a line, and each step once."""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

METRICS = "metrics.jsonl"
Record = dict[str, Any]


def json_line(value: Any) -> str:
    """Returns strict JSON, in which a number that is not finite becomes null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None)) + "\n"


def is_evaluation(record: Record) -> bool:
    return "val_loss" in record or "val_reward" in record


def held_out_key(record: Record) -> str:
    return "val_reward" if "val_reward" in record else "val_loss"


def held_out_cost(record: Record) -> float:
    """What a run is judged by, where lower is better. A saved one that was not finite is null."""
    if (value := record.get(held_out_key(record))) is None:
        return math.inf
    return -value if "val_reward" in record else value


def append_record(run: Path, record: Record) -> None:
    with (run / METRICS).open("a", encoding="utf-8") as file:
        file.write(json_line(record))


def read_metrics(run: Path) -> Iterator[Record]:
    if not (run / METRICS).exists():
        return
    with (run / METRICS).open("rb") as file:
        yield from parse_records(file)


def parse_records(lines: Iterable[str | bytes]) -> Iterator[Record]:
    for line in lines:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):  # A kill can cut the last line short.
            continue
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            yield record


def restart_records(run: Path, history: Path, step: int) -> None:
    """Starts the run's file with `history`'s records up to `step`; later ones will be redone."""
    partial = run / f".{METRICS}.partial"
    with partial.open("w", encoding="utf-8") as file:
        file.writelines(json_line(r) for r in read_metrics(history) if step and r["step"] <= step)
    partial.replace(run / METRICS)
