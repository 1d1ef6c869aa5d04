"""A run's state and its latest figures, as the list and the run's own page show them."""

from collections.abc import Callable
from typing import Any

from nicegui import ui

from mindtrain.console import format_bytes, format_duration
from mindtrain.ui.language import tr
from mindtrain.ui.runs import RunView
from mindtrain.ui.widgets import box

SECONDS_BETWEEN_LOOKS = 1.5
_STATES = {
    "preparing": "Preparing",
    "running": "Running",
    "finished": "Finished",
    "stopped": "Stopped",
    "failed": "Failed",
    "killed": "Killed",
    "idle": "Not running",
}
_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "step": ("Step", "{:,}".format),
    "loss": ("Loss", "{:.4f}".format),
    "val_loss": ("Held-out loss", "{:.4f}".format),
    "tokens_per_s": ("Tokens/s", "{:,.0f}".format),
    "peak_memory_bytes": ("Peak memory", format_bytes),
    "seconds_left": ("Time left", format_duration),
}

# A policy's loss says nothing about its progress, so these take the losses' places.
_REWARDS = {"loss": ("reward", "Reward"), "val_loss": ("val_reward", "Held-out reward")}


def figure_cells() -> dict[str, ui.label]:
    """Draws them, and returns their labels for `show_figures`."""
    cells = {}
    for key, (label, _) in _FIGURES.items():
        with box("cell"):
            cells[f"{key} label"] = ui.label(tr(label)).classes("hint")
            cells[key] = ui.label().classes("figure")
    return cells


def show_figures(cells: dict[str, ui.label], run: RunView) -> None:
    for key, text in _figures(run).items():
        cells[key].text = text
    for key, (_, label) in _REWARDS.items() if run.has_rewards else ():
        cells[f"{key} label"].text = tr(label)


def _figures(run: RunView) -> dict[str, str]:
    known = {k: v for k, v in run.numbers.items() if k != "seconds_left" or run.state == "running"}
    known |= {key: known[own] for key, (own, _) in _REWARDS.items() if own in known}
    shown = {key: show(known[key]) if key in known else "–" for key, (_, show) in _FIGURES.items()}
    return shown | (
        {"step": f"{shown['step']} / {known['total_steps']:,}"} if "total_steps" in known else {}
    )


def show_state(badge: ui.label, state: str) -> None:
    state = state if state in _STATES else "idle"
    badge.classes(replace=f"badge {state}").set_text(tr(_STATES[state]))
