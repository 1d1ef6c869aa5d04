"""Runs side by side: what differs in their settings, and what that cost or saved."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from mindtrain.console import format_bytes, format_quantity
from mindtrain.tracking.health import Health
from mindtrain.tracking.metrics_file import Record, read_metrics

_LABELS = {
    "step": "steps",
    "mean_loss": "loss, last tenth",
    "val_loss": "held-out loss",
    "val_bpb": "bits per byte",
    "mean_reward": "reward, last tenth",
    "val_reward": "held-out reward",
    "tokens_per_s": "target tokens/s",
    "peak_memory_bytes": "peak memory",
}
# The other metrics are summed up by their last value.
_SUMMARIES: dict[str, Any] = {"tokens_per_s": statistics.median, "peak_memory_bytes": max}
_IF_ANY = ("val_loss", "val_bpb", "mean_reward", "val_reward")
_NOT_COMPARED = ("checkpoint.run_name", "train.automatic", "train.rationale")
_OF_THE_BATCHES = ("data.paths", "data.weights", "data.shift_rows", "train.seed", "objective.name")
_DERIVED = ("in_effect.", "model.trained_length", "model.is_base")
_ENOUGH_BATCHES = 5  # for a mean to be compared with that of other batches
MOST_COLUMNS = 4  # More runs get a row each.
GAP, DIVERGED = "largest gap in loss", "diverged"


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

    def latest(self, key: str) -> list[float]:
        """Returns a metric's values in the last tenth of the steps, as one batch's is noisy."""
        values = self.series(key)
        start = 0.9 * max(values, default=0)
        return [value for step, value in values.items() if step >= start]

    @property
    def has_diverged(self) -> bool:
        has_scale = not (self.series("reward") or self.settings.get("objective.class_path"))
        size = self.settings.get("model.vocab_size") if has_scale else None
        return not Health(size, self.records).is_sound

    def results(self) -> dict[str, Any]:
        series = {key: list(self.series(key).values()) for key in (*_LABELS, "loss", "reward")}
        results = {
            key: _SUMMARIES.get(key, itemgetter(-1))(values) if values else None
            for key, values in series.items()
        }
        for key in ("loss", "reward"):
            results[f"mean_{key}"] = statistics.fmean(self.latest(key)) if series[key] else None
        return results | {"records_in_mean": len(self.latest("loss")), DIVERGED: self.has_diverged}


def compare(runs: Sequence[History]) -> dict[str, Any]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in _NOT_COMPARED)
    settings = {key: [run.settings.get(key) for run in runs] for key in keys}
    differing = {
        key: values for key, values in settings.items() if values.count(values[0]) < len(runs)
    }
    asked = [values for key, values in differing.items() if not key.startswith("in_effect.")]
    return {
        "runs": [{"name": run.name, **run.results(), **_largest_gap(runs[0], run)} for run in runs],
        # A value in effect is left out where it only repeats a setting.
        "differences": {
            key: values
            for key, values in differing.items()
            if not (key.startswith("in_effect.") and values in asked)
        },
    }


def _largest_gap(first: History, other: History) -> dict[str, Any]:
    """It means something only on the same batches, and after the weights have changed."""
    ours, theirs = first.series("loss"), other.series("loss")
    steps = (ours.keys() & theirs.keys()) - {1}
    own_tokens, other_tokens = first.series("tokens"), other.series("tokens")
    is_same = all(first.settings.get(key) == other.settings.get(key) for key in _OF_THE_BATCHES)
    if not (is_same and all(own_tokens.get(step) == other_tokens.get(step) for step in steps)):
        return {"largest_loss_gap": None, "compared_steps": 0, "same_batches": False}
    gap = max((abs(ours[step] - theirs[step]) for step in steps), default=None)
    return {"largest_loss_gap": gap, "compared_steps": len(steps), "same_batches": True}


def table(comparison: dict[str, Any]) -> list[list[str]]:
    """Has a column for each run."""
    runs = comparison["runs"]
    rows = [["", *(run["name"] for run in runs)]]
    rows += [[key, *map(_setting, values)] for key, values in comparison["differences"].items()]
    return rows + _result_rows(runs, with_changes=True)


def fitted_table(comparison: dict[str, Any]) -> list[list[str]]:
    """With many runs it has a row for each, which ends with the settings that set it apart."""
    runs = comparison["runs"]
    if len(runs) <= MOST_COLUMNS:
        return table(comparison)
    apart: list[list[tuple[tuple[bool, int, bool], str]]] = [[] for _ in runs]
    for key, values in comparison["differences"].items():
        shown = list(map(_setting, values))
        counts = Counter(shown)
        for settings, value in zip(apart, shown, strict=True):
            if 2 * counts[value] <= len(runs):  # The rarest come first, and the optimizer's.
                rank = key.startswith(_DERIVED), counts[value], not key.startswith("optim.")
                settings.append((rank, f"{key}={value}"))
    columns = [
        ["", *(run["name"] for run in runs)],
        *_result_rows(runs, with_changes=False),
        [
            "unlike most",
            *(_first_few([text for _, text in sorted(settings)]) for settings in apart),
        ],
    ]
    return [list(row) for row in zip(*columns, strict=True)]


def _first_few(settings: list[str]) -> str:
    return " ".join(settings[:2]) + (f" and {len(settings) - 2} more" if settings[2:] else "")


def _result_rows(runs: list[dict[str, Any]], with_changes: bool) -> list[list[str]]:
    rows = [
        [label, *(_result(key, run, runs[0] if with_changes else run) for run in runs)]
        for key, label in _LABELS.items()
        if key not in _IF_ANY or any(run.get(key) is not None for run in runs)
    ]
    if len(runs) > 1 and with_changes:
        rows.append([GAP, "", *map(_gap, runs[1:])])
    return rows


def _gap(run: dict[str, Any]) -> str:
    if not run["same_batches"]:
        return "other batches"
    steps = format_quantity(run["compared_steps"], "step")
    return (
        f"{run['largest_loss_gap']:.1e} in {steps}" if run["compared_steps"] else "no shared step"
    )


def _setting(value: Any) -> str:
    text = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return "-" if value is None else text if len(text) <= 32 else f"…{text[-31:]}"


def _result(key: str, run: dict[str, Any], first: dict[str, Any]) -> str:
    if (value := run[key]) is None:
        return "-"
    if key == "step":
        return f"{value:,}, {DIVERGED}" if run[DIVERGED] else f"{value:,}"
    text = (
        f"{value:,.0f}"
        if key == "tokens_per_s"
        else f"{value:.4f}"
        if abs(value) < 100
        else f"{value:.3g}"
    )
    text = format_bytes(value) if key == "peak_memory_bytes" else text
    is_compared = run is not first and first[key] and not (run[DIVERGED] or first[DIVERGED])
    if key.startswith("mean_"):
        is_steady = min(run["records_in_mean"], first["records_in_mean"]) >= _ENOUGH_BATCHES
        is_alike = run["compared_steps"] and all(
            run[k] == first[k] for k in ("step", "records_in_mean")
        )
        is_compared = is_compared and (is_steady or is_alike)
    return f"{text} ({(value - first[key]) / abs(first[key]):+.1%})" if is_compared else text


def as_text(rows: list[list[str]]) -> str:
    widths = [max(map(cell_len, column)) + 2 for column in zip(*rows, strict=True)]
    return "\n".join(
        "".join(c + " " * (w - cell_len(c)) for c, w in zip(row, widths, strict=True)).rstrip()
        for row in rows
    )
