"""The curves of one run, or of several overlaid, above their table."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mindtrain.tracking.comparison import History, compare, table

PICTURE = "report.png"
_PANELS = {
    "reward": "reward",
    "val_reward": "held-out reward",
    "loss": "loss",
    "val_loss": "held-out loss",
    "grad_norm": "gradient norm",
    "lr": "learning rate",
    "tokens_per_s": "tokens per second",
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
_COLUMNS, _PANEL_INCHES, _ROW_INCHES = 3, 2.7, 0.24


def draw(runs: Sequence[History], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.font_manager import get_font_names

    fonts = ["DejaVu Sans", *sorted(set(_CHINESE_FONTS) & set(get_font_names()))]
    style: Any = {"font.family": fonts, "font.size": 9, "text.parse_math": False}
    panels = [key for key in _PANELS if any(run.series(key) for run in runs)] or ["loss"]
    rows, cells = -(-len(panels) // _COLUMNS), table(compare(runs))
    heights = [_PANEL_INCHES] * rows + [_ROW_INCHES * len(cells)]
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((12, sum(heights)), dpi=100, layout="constrained")
        grid = figure.add_gridspec(rows + 1, _COLUMNS, height_ratios=heights)
        for index, key in enumerate(panels):
            _draw_panel(figure.add_subplot(grid[divmod(index, _COLUMNS)]), key, runs)
        figure.axes[0].legend(figure.axes[0].lines, [run.name for run in runs])
        _draw_table(figure.add_subplot(grid[rows, :]), cells)
        figure.savefig(path)


def _draw_panel(axes: Any, key: str, runs: Sequence[History]) -> None:
    for index, run in enumerate(runs):
        series = run.series(key)
        values = [v / 2**20 if key == "peak_memory_bytes" else v for v in series.values()]
        look = {"color": f"C{index}", "linestyle": _STYLES[index % len(_STYLES)], "linewidth": 1.3}
        axes.plot(
            list(series), values, marker="o" if len(series) < 12 else "", markersize=4, **look
        )
    axes.set(title=_PANELS[key], xlabel="step", xlim=(0, None))
    axes.xaxis.get_major_locator().set_params(integer=True)
    if key in _FROM_ZERO:
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.grid(alpha=0.3)


def _draw_table(axes: Any, cells: list[list[str]]) -> None:
    axes.axis("off")
    width = min(1.0, 0.22 * len(cells[0]))
    drawn = axes.table(cells, cellLoc="left", edges="B", bbox=((1 - width) / 2, 0, width, 1))
    for (row, column), cell in drawn.get_celld().items():
        cell.set(edgecolor="0.85")
        if row == 0 and column:
            cell.set_text_props(color=f"C{column - 1}", weight="bold")
