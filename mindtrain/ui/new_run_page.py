"""New run: the form, beside the memory plan and the command that follow it."""

import asyncio
import re
import shlex
from typing import Any

from nicegui import ui

from mindtrain.console import format_bytes, format_count
from mindtrain.errors import MindtrainError
from mindtrain.ui import widgets
from mindtrain.ui.charts import memory_chart
from mindtrain.ui.folders import Folders
from mindtrain.ui.form import RunForm
from mindtrain.ui.jobs import Job
from mindtrain.ui.language import tr
from mindtrain.ui.widgets import box, busy, button, card, explained, notice

_ROWS = 2


async def show(folders: Folders) -> None:
    data, models = await asyncio.to_thread(
        lambda: (folders.data_choices(), folders.model_choices())
    )
    with widgets.screen("/new"):
        NewRun(folders, data, models)


class NewRun:
    def __init__(self, folders: Folders, data: dict[str, str], models: dict[str, str]) -> None:
        self._folders = folders
        self._planner, self._reader = widgets.page_helper(), widgets.page_helper()
        self._wanted = self._planned = self._previewed = list[str]()
        self._is_starting, self._command_text = False, ""
        widgets.heading(tr("New run"))
        with box("two-columns"):
            with box("stack"):
                self._form = RunForm(folders, data, models, self._changed)
            with box("stack"):
                with card(tr("Memory plan")):
                    self._plan = box("stack plan")
                with card(tr("Command")):
                    self._command = box("code command")
                    self._problem = notice("", "bad")
                    with box("buttons"):
                        self._start_button = button(
                            tr("Start"), self._start, "unelevated", "play_arrow"
                        )
                        button(tr("Copy"), self._copy, icon="content_copy")
                    ui.label(
                        tr("It runs on this machine, and goes on when the page is closed.")
                    ).classes("hint")
                with card(tr("Rows and their loss mask")):
                    self._rows = box("stack")
        with self._plan:
            busy(tr("Planning. The first plan takes a few seconds."))
        self._offer_rows()
        self._changed()
        ui.timer(0.3, self._follow_the_form)

    def _changed(self) -> None:
        problem = ""
        try:
            card_flag = ["--card", self._form.card.value] if self._form.card.value else []
            self._wanted = [*self._form.flags(), *card_flag]
            if self._previewed and self._previewed != self._form.flags(only_data=True):
                self._offer_rows()
            folder = self._folders.new_run(self._form.name.value.strip())
            self._command_text = shlex.join(["mindtrain", *self._form.command(folder)])
            with self._command.clear():  # In one piece, a line could break at a flag's dashes.
                for part in re.split(r"(?<= )(?=--)", self._command_text):
                    ui.label(part)
        except (MindtrainError, OSError) as error:
            problem = explained(error)
        self._problem.text, self._problem.visible = problem, bool(problem)
        self._command.visible = self._start_button.enabled = not problem
        self._plan.classes(**{"remove" if self._wanted == self._planned else "add": "stale"})

    async def _follow_the_form(self) -> None:
        """The timer waits for it, so only the latest of several changes is planned."""
        if self._wanted == self._planned or self._is_starting:
            return
        flags, outcome = self._wanted, await _outcome(self._planner.run("plan", *self._wanted))
        if widgets.is_closed() or self._is_starting or flags != self._wanted:
            return
        self._planned = flags
        with self._plan.clear().classes(remove="stale"):
            if isinstance(outcome, str):
                notice(outcome, "bad")
                return
            sizes = {
                "peak": format_bytes(outcome["peak_bytes"]),
                "limit": format_bytes(outcome["limit_bytes"]),
            }
            if outcome["fits"]:
                notice(tr("It fits: {peak} of {limit}.", **sizes), "good")
            else:
                notice(
                    tr(
                        "It does not fit: {peak} of {limit}. Turn on “Choose settings that "
                        "fit”, or choose a smaller model.",
                        **sizes,
                    ),
                    "bad",
                )
            memory_chart(outcome)
            facts = {
                key: outcome[key]
                for key in ("precision", "batch_size", "grad_accum", "max_seq_len")
            }
            text = (
                "Predicted for {count} parameters in {precision}, with {batch_size} × {grad_accum} "
                "rows of {max_seq_len} tokens in a step."
            )
            ui.label(tr(text, count=format_count(outcome["parameters"]), **facts)).classes("hint")

    def _offer_rows(self) -> None:
        self._previewed = []
        self._reader.stop()
        with self._rows.clear():
            ui.label(tr("See what the model will read, and which of it is learned.")).classes(
                "hint"
            )
            with box("buttons"):
                button(tr("Show rows"), self._show_rows, icon="visibility")

    async def _show_rows(self) -> None:
        with self._rows, widgets.notifying():
            self._previewed = flags = self._form.flags(only_data=True)
            self._rows.clear()
            busy(tr("Tokenizing. A large corpus takes minutes, and the run then reuses the work."))
            with box("buttons"):
                button(tr("Cancel"), self._offer_rows)
            outcome = await _outcome(self._reader.run("prepare", *flags, "--show", str(_ROWS)))
            if widgets.is_closed() or self._previewed is not flags:
                return
            self._reader.stop()
            self._rows.clear()
            if isinstance(outcome, str):
                notice(outcome, "bad")
                with box("buttons"):
                    button(tr("Try again"), self._show_rows)
            else:
                _draw_rows(outcome)

    def _copy(self) -> None:
        ui.clipboard.write(self._command_text)
        ui.notify(tr("Copied."))

    def _start(self) -> None:
        with widgets.notifying():
            folder = self._folders.new_run(self._form.name.value.strip())
            Job(folder, "fit").start(*self._form.command(folder)[1:])
            self._is_starting = True
            self._start_button.disable()
            self._planner.stop()  # It may hold some of the card's memory.
            self._reader.stop()
            ui.navigate.to(widgets.address("/run", name=folder.name))


async def _outcome(command: Any) -> dict[str, Any] | str:
    try:
        return await command
    except MindtrainError as error:
        return str(error)


def _draw_rows(prepared: dict[str, Any]) -> None:
    counts = {key: f"{prepared[key]:,}" for key in ("documents", "tokens", "skipped")}
    ui.label(tr("{documents} documents and {tokens} tokens; {skipped} records skipped.", **counts))
    with box("buttons"):
        ui.label(tr("learned")).classes("piece learned")
        ui.label(tr("only read")).classes("piece given")
    for row in prepared["rows"]:
        with box("code row-text"):
            for piece in row:
                ui.label(piece["text"]).classes(
                    f"piece {'learned' if piece['learned'] else 'given'}"
                )
