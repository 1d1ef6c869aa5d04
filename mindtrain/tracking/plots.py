"""The curves of one run, or of several overlaid, above their table."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from mindtrain.tracking.comparison import MOST_COLUMNS, History, compare, fitted_table

PICTURE = "report.png"
_PANELS = {
    "reward": "reward",
    "val_reward": "held-out reward",
    "loss": "loss",
    "val_loss": "held-out loss",
    "grad_norm": "gradient norm",
    "lr": "learning rate",
    "tokens_per_s": "target tokens per second",
    "peak_memory_bytes": "peak memory (MiB)",
    "expert_load": "share of tokens, per expert",
    "accuracy": "preference accuracy",
    "kl": "KL from the teacher or the reference",
    "completion_length": "tokens in a sample",
    "flat_share": "share of groups with equal rewards",
    "entropy": "entropy",
}
_FROM_ZERO = ("grad_norm", "lr", "tokens_per_s", "peak_memory_bytes", "expert_load", "accuracy")
_STYLES = ("-", "--", ":", "-.")  # Runs whose curves coincide must both stay visible.
_CHINESE_FONTS = ("Noto Sans CJK SC", "Microsoft YaHei", "PingFang SC", "WenQuanYi Zen Hei")
_MOST_POINTS, _MOST_POINTS_OF_MANY_RUNS = 300, 50
_COLUMNS, _PANEL_INCHES, _ROW_INCHES = 3, 2.7, 0.24


def draw(runs: Sequence[History], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.font_manager import get_font_names

    fonts = ["DejaVu Sans", *sorted(set(_CHINESE_FONTS) & set(get_font_names()))]
    style: Any = {"font.family": fonts, "font.size": 9, "text.parse_math": False}
    panels = [key for key in _PANELS if any(run.series(key) for run in runs)] or ["loss"]
    rows, cells = -(-len(panels) // _COLUMNS), fitted_table(compare(runs))
    heights = [_PANEL_INCHES] * rows + [_ROW_INCHES * len(cells)]
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((12, sum(heights)), dpi=100, layout="constrained")
        grid = figure.add_gridspec(rows + 1, _COLUMNS, height_ratios=heights)
        for index, key in enumerate(panels):
            _draw_panel(figure.add_subplot(grid[divmod(index, _COLUMNS)]), key, runs)
        names = [run.name + (" (diverged)" if run.has_diverged else "") for run in runs]
        columns = max(1, min(8, 150 // (max(map(len, names)) + 8)))
        lines = figure.axes[0].lines
        figure.legend(lines, names, loc="outside upper center", ncols=columns, frameon=False)
        _draw_table(figure.add_subplot(grid[rows, :]), cells, len(runs))
        figure.savefig(path)


def _colour(index: int, count: int) -> Any:
    from matplotlib import colormaps

    # The first ten of these are the usual ones, and the rest their lighter shades.
    return colormaps["tab20"](2 * index % 20 + index // 10 % 2) if count > 10 else f"C{index}"


def _draw_panel(axes: Any, key: str, runs: Sequence[History]) -> None:
    sound = [run for run in runs if run.series(key) and not run.has_diverged] or runs
    most = _MOST_POINTS if len(runs) <= MOST_COLUMNS else _MOST_POINTS_OF_MANY_RUNS
    for index, run in enumerate(runs):
        steps, values = _points(run, key, most)
        look = {"linestyle": _STYLES[index % len(_STYLES)], "linewidth": 1.3, "markersize": 4}
        look |= {"color": _colour(index, len(runs)), "marker": "o" if len(steps) < 12 else ""}
        axes.plot(steps, values, visible=any(run is other for other in sound), **look)
    # The scale is that of the runs that have not diverged, whose curves would else be flat.
    axes.relim(visible_only=True)
    axes.autoscale_view(scalex=False)
    axes.set_ylim(axes.get_ylim())
    for line in axes.lines:
        line.set_visible(True)
    axes.set(title=_PANELS[key], xlabel="step", xlim=(0, None))
    axes.xaxis.get_major_locator().set_params(integer=True)
    if key in _FROM_ZERO:
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.grid(alpha=0.3)


def _points(run: History, key: str, most: int) -> tuple[list[float], list[Any]]:
    """A long series is drawn as the means of its stretches."""
    import numpy as np

    series = run.series(key)
    steps, values = np.array(list(series), float), np.array(list(series.values()), float)
    if len(steps) > most:
        steps, values = (
            np.array([part.mean(axis=0) for part in np.array_split(both, most)])
            for both in (steps, values)
        )
    return list(steps), list(values / 2**20 if key == "peak_memory_bytes" else values)


def _draw_table(axes: Any, cells: list[list[str]], runs: int) -> None:
    axes.axis("off")
    width, by_rows = min(1.0, 0.22 * len(cells[0])), runs > MOST_COLUMNS
    sizes = [max(map(cell_len, column)) + 3 for column in zip(*cells, strict=True)]
    place = (1 - width) / 2, 0, width, 1
    drawn = axes.table(cells, colWidths=sizes, cellLoc="left", edges="B", bbox=place)
    drawn.auto_set_font_size(False)
    drawn.set_fontsize(min(9, 1400 * width / sum(sizes)))
    for (row, column), cell in drawn.get_celld().items():
        cell.set(edgecolor="0.85")
        cell.PAD = 1 / sizes[column]
        number, is_name = (row, column == 0) if by_rows else (column, row == 0)
        if is_name and number:
            cell.set_text_props(color=_colour(number - 1, runs), weight="bold")
