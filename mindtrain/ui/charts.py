"""Curves of runs, and the bar of a memory plan."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from nicegui import ui

from mindtrain.console import format_bytes
from mindtrain.tracking.comparison import History
from mindtrain.ui.language import tr
from mindtrain.ui.widgets import COLOURS, box, card

_MOST_POINTS = 500
_CURVES = {
    "loss": "Loss",
    "reward": "Reward",
    "tokens_per_s": "Tokens per second",
    "peak_memory_bytes": "Peak memory, GiB",
}
_ITEMS = {
    "weights": "Weights",
    "gradients": "Gradients",
    "optimizer": "Optimizer",
    "activations": "Activations",
    "loss_head": "Loss head",
}
_FURTHER_ITEMS = {
    "sampler": "Sampler and KV cache",
    "kv_cache": "Sampler and KV cache",
    "reference": "Other models",
    "reward_model": "Other models",
    "teacher": "Other models",
}
_SCORES = ("loss", "reward")  # One of them is shown, with its held-out values.
_AXIS = {
    "type": "value",
    "axisLabel": {"color": "#667085", "hideOverlap": True},
    "axisLine": {"show": False},
    "axisTick": {"show": False},
}
_LINES = {"splitLine": {"lineStyle": {"color": "#eceef3"}}}


def _points(history: History, key: str) -> list[list[float]]:
    """A long run's are the means of neighbouring steps."""
    unit = 2**30 if key.endswith("bytes") else 1
    pairs = [
        (step, value / unit)
        for step, value in history.series(key).items()
        if not isinstance(value, list)
    ]
    size = math.ceil(len(pairs) / _MOST_POINTS) or 1
    groups = (pairs[start : start + size] for start in range(0, len(pairs), size))
    return [
        [group[-1][0], round(statistics.fmean(value for _, value in group), 4)] for group in groups
    ]


class Curves:
    def __init__(self) -> None:
        self._charts: dict[str, ui.echart] = {}
        self._cards: dict[str, ui.element] = {}
        with box("curves"):
            for key, title in _CURVES.items():
                options = {
                    "animation": False,
                    "grid": {
                        "left": 4,
                        "right": 16,
                        "top": 12,
                        "bottom": 36 if key in _SCORES else 4,
                        "containLabel": True,
                    },
                    "tooltip": {"trigger": "axis", "renderMode": "richText", "confine": True},
                    "legend": {"show": key in _SCORES, "bottom": 0, "type": "scroll"},
                    "xAxis": _AXIS
                    | {"minInterval": 1, "max": "dataMax", "splitLine": {"show": False}},
                    "yAxis": _AXIS
                    | _LINES
                    | {"scale": key in _SCORES, "splitNumber": 5 if key in _SCORES else 2},
                    "series": [],
                }
                with card(tr(title)) as self._cards[key]:
                    self._charts[key] = ui.echart(options, renderer="svg").classes("curve")
        self._cards["reward"].visible = False

    def show(self, histories: Sequence[History]) -> None:
        has_rewards = all(history.series("reward") for history in histories)
        self._cards["reward"].visible, self._cards["loss"].visible = has_rewards, not has_rewards
        for key, chart in self._charts.items():
            series = []
            for index, history in enumerate(histories):
                is_alone, colour = len(histories) == 1, COLOURS[index % len(COLOURS)]
                name, points = tr("training") if is_alone else history.name, _points(history, key)
                series.append(
                    {
                        "type": "line",
                        "name": name,
                        "data": points,
                        "color": colour,
                        "showSymbol": len(points) < 3,
                    }
                )
                if key in _SCORES:
                    held_out = {"name": tr("held out"), "color": COLOURS[1]} if is_alone else {}
                    dots = {
                        "data": _points(history, f"val_{key}"),
                        "showSymbol": True,
                        "symbol": "circle",
                        "symbolSize": 8,
                    }
                    series.append(series[-1] | dots | {"lineStyle": {"type": "dashed"}} | held_out)
            chart.options["series"] = series
            chart.update()


def memory_chart(plan: dict[str, Any]) -> None:
    """The bar's track is the device's memory, unless the plan is larger."""
    sizes = {tr(label): plan["items"][key] for key, label in _ITEMS.items()}
    for key, label in _FURTHER_ITEMS.items():
        if size := plan["items"].get(key):
            sizes[tr(label)] = sizes.get(tr(label), 0) + size
    colours = [*COLOURS[: len(sizes)], COLOURS[-1]]
    sizes[tr("Runtime and buffers")] = plan["peak_bytes"] - sum(sizes.values())
    limit = plan["limit_bytes"] / 2**30
    series: list[dict[str, Any]] = [
        {
            "type": "bar",
            "stack": "all",
            "name": name,
            "data": [round(size / 2**30, 3)],
            "color": colour,
            "barWidth": 30,
        }
        for (name, size), colour in zip(sizes.items(), colours, strict=True)
    ]
    line = {"data": [{"xAxis": limit}], "lineStyle": {"color": "#c0392b"}, "label": {"show": False}}
    series[0] |= {"showBackground": True, "markLine": line | {"symbol": "none", "silent": True}}
    axis = {"max": math.ceil(max(limit, plan["peak_bytes"] / 2**30)), "splitLine": {"show": False}}
    labels = {"axisLabel": {"formatter": "{value} GiB", "hideOverlap": True, "color": "#667085"}}
    options = {
        "animation": False,
        "grid": {"left": 16, "right": 24, "top": 4, "bottom": 24},
        "xAxis": _AXIS | axis | labels,
        "yAxis": {"type": "category", "data": [""], "show": False},
        "series": series,
    }
    ui.echart(options, renderer="svg").classes("memory-bar")
    with box("legend"):
        for (name, size), colour in zip(sizes.items(), colours, strict=True):
            with box("legend-item"):
                box("swatch").style(f"background: {colour}")
                ui.label(name)
                ui.label(format_bytes(size)).classes("figure")
