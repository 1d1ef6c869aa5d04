"""One run, live, with all that can be done to it."""

import asyncio
from pathlib import Path
from typing import Any

from nicegui import ui

from mindtrain.checkpoint.folders import has_saved_config
from mindtrain.errors import ConfigError
from mindtrain.evaluation.config import TASKS
from mindtrain.interop.writing.export import FORMATS
from mindtrain.tracking.comparison import History
from mindtrain.ui import widgets
from mindtrain.ui.charts import Curves
from mindtrain.ui.figures import SECONDS_BETWEEN_LOOKS, figure_cells, show_figures, show_state
from mindtrain.ui.folders import Folders, as_argument
from mindtrain.ui.jobs import Job, error_in
from mindtrain.ui.language import tr
from mindtrain.ui.runs import ACTIVE, RunView
from mindtrain.ui.widgets import address, box, button, card, field, notice

_ADVICE = {
    "preparing": "It is reading the data and building the model. The log shows how far it is.",
    "stopping": "It is saving a checkpoint, and will then stop.",
    "stopped": "It has stopped. Resume goes on from its last checkpoint, as if it never had.",
    "killed": (
        "Its process ended without a word, as when memory runs out. Resume goes on from its last "
        "checkpoint."
    ),
    "failed": "It has failed. Mend the cause, and then resume it or start a new run.",
    "unbegun": "It ended before it began to train. Start a new run, which may have the same name.",
}
_FORMATS = {
    "hf": "Hugging Face, for transformers and vLLM",
    "gguf": "GGUF, for llama.cpp and Ollama",
    "minimind": "MiniMind",
    "peft": "PEFT, a LoRA run's adapter",
}
_SAMPLES = 4


async def show(folders: Folders, name: str) -> None:
    runs, data = await asyncio.to_thread(lambda: (folders.run_folders(), folders.data_choices()))
    with widgets.screen("/"):
        if name in runs:
            await RunPage(folders, name, runs[name], data).refresh()
            return
        with widgets.empty(
            "search_off", tr("There is no such run"), tr("It may have been moved or deleted.")
        ):
            button(tr("Back to the runs"), lambda: ui.navigate.to("/"), "unelevated")


class RunPage:
    def __init__(self, folders: Folders, name: str, folder: Path, data: dict[str, str]) -> None:
        self._folders, self._name, self._folder = folders, name, folder
        self._is_stopping, self._drawn = False, dict[str, Any]()
        with box("title-row"):
            with box("run-name"):
                widgets.heading(name)
                self._badge = ui.label()
            self._stop = button(tr("Stop"), self._stop_it, icon="stop").props("color=negative")
            self._resume = button(tr("Resume"), self._resume_it, "unelevated", "play_arrow")
            self._chat = button(
                tr("Chat"), lambda: ui.navigate.to(address("/chat", run=name)), icon="chat"
            )
        self._advice, self._error = notice(""), notice("", "bad")
        with box("card"):
            with box("tiles"):
                self._figures = figure_cells()
            self._progress = ui.linear_progress(show_value=False, size="6px").props(
                "rounded instant-feedback"
            )
        with box("stack") as self._charts:
            self._curves = Curves()
        with box("two-columns"):
            with card(tr("Samples")):
                self._samples = box("stack")
            with card(tr("Log")), box("code log"):
                self._log = ui.label()
        with box("two-columns"):
            with card(tr("Evaluate")):
                self._data = field(ui.select(data, label=tr("Text or exam"), with_input=True))
                with box("pair"):
                    self._task = field(
                        ui.select(
                            {"text": tr("Loss on a text")} | {t: t for t in (*TASKS, "gsm8k")},
                            label=tr("Task"),
                            value="text",
                        )
                    )
                    self._buttons = {"eval": button(tr("Evaluate"), self._evaluate)}
                self._outcomes = {"eval": box("stack")}
            with card(tr("Export")):
                with box("pair"):
                    self._format = field(
                        ui.select(
                            {f: tr(_FORMATS.get(f, f)) for f in FORMATS},
                            label=tr("Format"),
                            value="hf",
                        )
                    )
                    self._buttons["export"] = button(tr("Export"), self._export)
                self._outcomes["export"] = box("stack")
        ui.timer(SECONDS_BETWEEN_LOOKS, self.refresh, immediate=False)

    def _look(self) -> RunView:
        return RunView(self._name, self._folder)

    def _is_new(self, part: str, content: Any) -> bool:
        """Drawing a part again that has not changed would take away the user's selection."""
        is_new, self._drawn[part] = self._drawn.get(part, ()) != content, content
        return is_new

    async def refresh(self) -> None:
        run = self._look()
        self._show_state(run)
        show_figures(self._figures, run)
        self._progress.value = run.numbers.get("step", 0) / (
            run.numbers.get("total_steps") or float("inf")
        )
        self._log.text = run.log.rstrip() or tr("Nothing has been logged yet.")
        if self._is_new("samples", samples := run.samples[:_SAMPLES]):
            with self._samples.clear():
                _draw_samples(samples)
        for command in self._outcomes:
            self._show_job(command, run.saved_step is not None)
        self._charts.visible = "loss" in run.numbers
        if self._is_new("curves", run.changed):
            history = await asyncio.to_thread(History.read, self._folder, self._name, {})
            if not widgets.is_closed():
                self._curves.show([history])

    def _show_state(self, run: RunView) -> None:
        is_active, has_begun = run.state in ACTIVE, has_saved_config(self._folder)
        self._is_stopping &= is_active
        show_state(self._badge, run.state)
        topic = (
            "stopping" if self._is_stopping else run.state if is_active or has_begun else "unbegun"
        )
        self._advice.text, self._advice.visible = tr(_ADVICE.get(topic, "")), topic in _ADVICE
        self._error.text, self._error.visible = run.error, run.state == "failed"
        self._stop.visible, self._stop.enabled = is_active, not self._is_stopping
        self._resume.visible = has_begun and not is_active and run.state != "finished"
        self._chat.visible = run.saved_step is not None

    def _show_job(self, command: str, has_checkpoint: bool) -> None:
        job = Job(self._folder, command)
        is_running = bool(job.process)
        self._buttons[command].enabled = has_checkpoint and not is_running
        if not self._is_new(
            command, (has_checkpoint, is_running, job.result, log := job.log.strip())
        ):
            return
        with self._outcomes[command].clear():
            if is_running:
                widgets.busy(tr("Working. It goes on when the page is closed."))
            elif job.result:
                ui.label(job.result).classes("code result")
                with ui.expansion(tr("Messages")).props("dense").classes("settings") as messages:
                    ui.label(log).classes("code")
                messages.visible = bool(log)
            elif job.file.exists():
                notice(
                    error_in(log) or tr("It was ended before it had a result. Try again."), "bad"
                )
            else:
                ui.label(
                    tr(
                        "It uses the newest checkpoint."
                        if has_checkpoint
                        else "Wait for the first checkpoint, or stop the run to save one."
                    )
                ).classes("hint")

    async def _stop_it(self) -> None:
        with widgets.notifying():
            self._look().stop()
            self._is_stopping = True
        await self.refresh()

    async def _resume_it(self) -> None:
        await self._start("fit", "--out-dir", as_argument(self._folder), "--resume")

    async def _evaluate(self) -> None:
        with widgets.notifying():
            if not self._data.value:
                raise ConfigError("Choose the text or the exam first.")
            words = ["--data", self._folders.checked(self._data.value), "--task", self._task.value]
            await self._start("eval", "--checkpoint", as_argument(self._folder), *words)

    async def _export(self) -> None:
        form = self._format.value
        out = (
            self._folder
            / "exports"
            / f"step-{self._look().saved_step}-{form}{FORMATS[form].file_ending or ''}"
        )
        if out.exists():
            ui.notify(tr("This checkpoint is already exported: {path}", path=as_argument(out)))
            return
        await self._start(
            "export",
            "--checkpoint",
            as_argument(self._folder),
            "--format",
            form,
            "--out",
            as_argument(out),
        )

    async def _start(self, command: str, *words: str) -> None:
        with widgets.notifying():
            self._folders.checked(str(self._folder))
            Job(self._folder, command).start(*words)
        await self.refresh()


def _draw_samples(samples: list[dict[str, Any]]) -> None:
    if not samples:
        ui.label(tr("One appears at each evaluation, unless the run has --tracker none.")).classes(
            "hint"
        )
    for sample in samples:
        with box("sample"):
            ui.label(tr("Step {step}", step=f"{sample['step']:,}")).classes("hint")
            ui.label(str(sample.get("prompt", ""))).classes("piece given")
            ui.label(str(sample.get("text", ""))).classes("piece")
