"""Runs side by side: what differs in their settings, and what that cost or saved."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from mindtrain.console import format_bytes
from mindtrain.tracking.metrics_file import Record, read_metrics

_LABELS = {
    "step": "steps",
    "loss": "last loss",
    "val_loss": "held-out loss",
    "val_bpb": "bits per byte",
    "reward": "last reward",
    "val_reward": "held-out reward",
    "tokens_per_s": "tokens/s, median",
    "peak_memory_bytes": "peak memory",
}
# The other metrics are summed up by their last value.
_SUMMARIES: dict[str, Any] = {"tokens_per_s": statistics.median, "peak_memory_bytes": max}
_IF_ANY = ("val_loss", "val_bpb", "reward", "val_reward")
_NOT_COMPARED = ("checkpoint.run_name",)


@dataclass(frozen=True)
class History:
    name: str
    settings: dict[str, Any]  # The keys are dotted.
    records: list[Record]

    @classmethod
    def read(cls, folder: Path, name: str, settings: dict[str, Any]) -> "History":
        return cls(name, settings, list(read_metrics(folder)))

    def series(self, key: str) -> dict[int, Any]:
        """Returns a metric by step. A value that was not finite is missing."""
        values = {
            r["step"]: r[key] for r in self.records if isinstance(r.get(key), int | float | list)
        }
        if key == "tokens_per_s" and len(values) > 1:
            del values[min(values)]  # The first step also compiles and warms up.
        return values

    def results(self) -> dict[str, float | None]:
        series = {key: list(self.series(key).values()) for key in _LABELS}
        return {
            key: _SUMMARIES.get(key, itemgetter(-1))(values) if values else None
            for key, values in series.items()
        }


def compare(runs: Sequence[History]) -> dict[str, Any]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in _NOT_COMPARED)
    settings = {key: [run.settings.get(key) for run in runs] for key in keys}
    differing = {
        key: values for key, values in settings.items() if values.count(values[0]) < len(runs)
    }
    asked = [values for key, values in differing.items() if not key.startswith("in_effect.")]
    return {
        "runs": [
            {"name": run.name, **run.results(), "largest_loss_gap": _largest_gap(runs[0], run)}
            for run in runs
        ],
        # A value in effect is left out where it only repeats a setting.
        "differences": {
            key: values
            for key, values in differing.items()
            if not (key.startswith("in_effect.") and values in asked)
        },
    }


def _largest_gap(first: History, other: History) -> float | None:
    ours, theirs = first.series("loss"), other.series("loss")
    return max((abs(ours[step] - theirs[step]) for step in ours.keys() & theirs), default=None)


def table(comparison: dict[str, Any]) -> list[list[str]]:
    runs = comparison["runs"]
    rows = [["", *(run["name"] for run in runs)]]
    rows += [[key, *map(_setting, values)] for key, values in comparison["differences"].items()]
    for key, label in _LABELS.items():
        if key not in _IF_ANY or any(run.get(key) is not None for run in runs):
            rows.append([label, *(_result(key, run, runs[0]) for run in runs)])
    if len(runs) > 1:
        gaps = (run["largest_loss_gap"] for run in runs[1:])
        rows.append(["largest gap in loss", "", *("-" if g is None else f"{g:.1e}" for g in gaps)])
    return rows


def _setting(value: Any) -> str:
    text = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return "-" if value is None else text if len(text) <= 32 else f"…{text[-31:]}"


def _result(key: str, run: dict[str, Any], first: dict[str, Any]) -> str:
    if (value := run[key]) is None:
        return "-"
    text = f"{value:,.0f}" if key in ("step", "tokens_per_s") else f"{value:.4f}"
    text = format_bytes(value) if key == "peak_memory_bytes" else text
    is_compared = run is not first and first[key] and key != "step"
    return f"{text} ({(value - first[key]) / abs(first[key]):+.1%})" if is_compared else text


def as_text(rows: list[list[str]]) -> str:
    widths = [max(map(cell_len, column)) + 2 for column in zip(*rows, strict=True)]
    return "\n".join(
        "".join(c + " " * (w - cell_len(c)) for c, w in zip(row, widths, strict=True)).rstrip()
        for row in rows
    )
