"""Runs: all that the folder holds, and some of them side by side."""

import asyncio
import time
from typing import Any

from nicegui import ui

from mindtrain.errors import MindtrainError
from mindtrain.tracking.comparison import History, table
from mindtrain.ui import widgets
from mindtrain.ui.charts import Curves
from mindtrain.ui.figures import SECONDS_BETWEEN_LOOKS, figure_cells, show_figures, show_state
from mindtrain.ui.folders import Folders, as_argument
from mindtrain.ui.language import tr
from mindtrain.ui.runs import RunView
from mindtrain.ui.widgets import address, box, button, card

_MOST_COMPARED = 8


async def show(folders: Folders) -> None:
    with widgets.screen("/"):
        await RunList(folders).refresh()


class RunList:
    def __init__(self, folders: Folders) -> None:
        self._folders, self._chosen = folders, list[str]()
        self._cells: dict[str, dict[str, ui.label]] | None = None  # by run, and by figure
        with box("title-row"):
            widgets.heading(tr("Runs"))
            self._compare = button(
                tr("Compare"),
                lambda: ui.navigate.to(address("/compare", run=self._chosen)),
                icon="stacked_line_chart",
            )
            self._compare.disable()
            button(tr("New run"), lambda: ui.navigate.to("/new"), "unelevated", "add")
        self._list = box("stack")
        ui.timer(SECONDS_BETWEEN_LOOKS, self.refresh, immediate=False)

    def _look(self) -> list[tuple[RunView, dict[str, Any], str]]:
        """It reads the files, which each view then keeps."""
        runs = [RunView(*entry) for entry in self._folders.run_folders().items()]
        runs.sort(key=lambda run: -(run.changed or time.time()))
        return [(run, run.numbers, run.state) for run in runs]

    async def refresh(self) -> None:
        runs = await asyncio.to_thread(self._look)
        if widgets.is_closed():
            return
        names = [run.name for run, _, _ in runs]
        if self._cells is None or self._cells.keys() != set(
            names
        ):  # Rows keep their place otherwise.
            self._chosen = [name for name in self._chosen if name in names]
            with self._list.clear():
                self._cells = self._draw(names)
        for run, _, state in runs:
            show_state(self._cells[run.name]["state"], state)
            show_figures(self._cells[run.name], run)

    def _draw(self, names: list[str]) -> dict[str, dict[str, ui.label]]:
        self._compare.visible = len(names) > 1
        if not names:
            advice = tr(
                "Start one here, or with `mindtrain fit --out-dir {folder}/NAME`.",
                folder=as_argument(self._folders.runs),
            )
            with widgets.empty("model_training", tr("No runs yet"), advice):
                button(tr("Start your first run"), lambda: ui.navigate.to("/new"), "unelevated")
            return {}
        cells: dict[str, dict[str, ui.label]] = {name: {} for name in names}
        with box("card run-list"):
            for name in names:
                with box("run-row"):
                    with box("run-name"):
                        tick = ui.checkbox(
                            value=name in self._chosen,
                            on_change=lambda e, name=name: self._choose(name, e.value),
                        )
                        tick.props("dense").props["aria-label"] = tr("Compare {name}", name=name)
                        ui.link(name, address("/run", name=name))
                        cells[name]["state"] = ui.label()
                    cells[name] |= figure_cells()
        ui.label(tr("Open a run by its name. Tick two or more to compare them.")).classes("hint")
        return cells

    def _choose(self, name: str, is_chosen: bool) -> None:
        self._chosen = [other for other in self._chosen if other != name] + (
            [name] if is_chosen else []
        )
        self._compare.enabled = len(self._chosen) > 1


async def show_comparison(folders: Folders, names: list[str]) -> None:
    known = await asyncio.to_thread(folders.run_folders)
    runs = {name: known[name] for name in names if name in known}
    with widgets.screen("/"):
        widgets.heading(tr("Compare runs"))
        if not 2 <= len(runs) <= _MOST_COMPARED:
            with widgets.empty(
                "stacked_line_chart",
                tr("Nothing to compare"),
                tr("Tick two to eight runs in the list."),
            ):
                button(tr("Back to the runs"), lambda: ui.navigate.to("/"), "unelevated")
            return
        curves, helper = Curves(), widgets.page_helper()
        with card(tr("What differs")), box("scrolling") as place:
            widgets.busy(tr("Comparing their settings."))

        async def draw() -> None:
            histories = await asyncio.to_thread(
                lambda: [History.read(f, name, {}) for name, f in runs.items()]
            )
            if not widgets.is_closed():
                curves.show(histories)

        async def compare() -> None:
            words = [*map(str, runs.values()), "--out", str(helper.folder / "report.svg")]
            try:
                rows, problem = table(await helper.run("report", *words)), ""
            except MindtrainError as error:
                rows, problem = [], str(error)
            helper.stop()
            if widgets.is_closed():
                return
            with place.clear():
                widgets.notice(problem, "bad").set_visibility(bool(problem))
                with box("table").style(f"grid-template-columns: repeat({len(runs) + 1}, auto)"):
                    for number, row in enumerate([["", *runs], *rows[1:]] if rows else ()):
                        for column, text in enumerate(row):
                            ui.label(text if column else tr(text)).classes(
                                "figure" if column and number else "head"
                            )

        ui.timer(4 * SECONDS_BETWEEN_LOOKS, draw)
        ui.timer(0, compare, once=True)
