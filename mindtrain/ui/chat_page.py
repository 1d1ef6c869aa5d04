"""Chat: one checkpoint, or two side by side, which get the same messages."""

import asyncio
import json
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

import httpx
from nicegui import ui

from mindtrain.errors import ConfigError, MindtrainError
from mindtrain.generation.config import SamplingConfig
from mindtrain.ui import widgets
from mindtrain.ui.conversation import Conversation, Json
from mindtrain.ui.folders import Folders
from mindtrain.ui.language import tr
from mindtrain.ui.widgets import box, button, field, notice

# Enter sends, unless it comes with Shift, or confirms a word in a Chinese input method.
_ON_ENTER = (
    "(e) => { if (!e.shiftKey && !e.isComposing && e.keyCode !== 229) { e.preventDefault(); "
    "emit(); } }"
)


async def show(folders: Folders, run: str) -> None:
    models, runs = await asyncio.to_thread(lambda: (folders.model_choices(), folders.run_folders()))
    with widgets.screen("/chat"):
        if models:
            ChatPage(folders, models, str(runs.get(run)))
            return
        with widgets.empty(
            "chat",
            tr("No model to talk to yet"),
            tr("A run appears here once it has saved a checkpoint."),
        ):
            button(tr("Start your first run"), lambda: ui.navigate.to("/new"), "unelevated")


class Pane:
    def __init__(
        self, folders: Folders, models: dict[str, str], label: str, on_change: Callable[[], None]
    ) -> None:
        self._folders, self._on_change, self.conversation = folders, on_change, Conversation()
        self.is_loading = False
        ui.context.client.on_delete(self.conversation.close)
        with box("card pane") as self.card:
            self.choice = field(ui.select(models, label=label, on_change=self._load))
            with box("transcript"):
                self._turns = box("turns")
        self.clear()

    def clear(self) -> None:
        self.conversation.messages, model = [], self.conversation.model
        with self._turns.clear():
            if self.is_loading:
                widgets.busy(tr("Loading the model. A large one takes a minute."))
            elif not model:
                ui.label(tr("Choose a model above.")).classes("hint")
            elif model["has_chat_template"]:
                ui.label(tr("Ready. Write a message below.")).classes("hint")
            else:
                notice(
                    tr(
                        "This model has not learned to chat, so it continues your text. "
                        "Fine-tune it on conversations to change that."
                    )
                )

    async def _load(self) -> None:
        self.conversation.close()
        self.is_loading, problem = bool(self.choice.value), None
        self.clear()
        self._on_change()
        try:
            if not (
                self.is_loading
                and await self.conversation.load(self._folders.checked(self.choice.value))
            ):
                return
        except (MindtrainError, httpx.TransportError) as error:
            problem = str(error)
        if widgets.is_closed():
            return
        self.is_loading = False
        self.clear()
        if problem is not None:
            with self._turns:
                notice(tr(problem), "bad")
        self._on_change()

    async def answer(self, text: str, system: str, options: Json) -> None:
        if not self.conversation.messages:
            self._turns.clear()
        with self._turns:
            with box("turn user"):
                if self.conversation.add(text)["role"] == "tool":
                    ui.label(tr("Tool result")).classes("hint")
                ui.label(text)
            try:
                if not self.conversation.awaited_call:
                    await self._stream(system, options)
            except MindtrainError as error:
                notice(tr(str(error)), "bad")
            if call := self.conversation.awaited_call:
                advice = tr(
                    "The page runs no tools. Your next message is the result of {name}.",
                    name=call["function"]["name"],
                )
                ui.label(advice).classes("hint")

    async def _stream(self, system: str, options: Json) -> None:
        with box("turn assistant") as turn:
            with box("reasoning") as reasoning:
                ui.label(tr("Reasoning")).classes("hint")
                thought = ui.label()
            content, dots = ui.label().classes("content"), ui.spinner("dots", size="24px")
        reasoning.visible, reply, finish, calls = False, Json(), None, 0
        try:
            async with aclosing(self.conversation.reply(system, options)) as updates:
                async for reply, finish in updates:  # noqa: B007
                    thought.text, content.text = (
                        reply.get("reasoning_content", ""),
                        reply["content"],
                    )
                    reasoning.visible = bool(thought.text)
                    for call in reply.get("tool_calls", [])[calls:]:
                        calls += 1
                        with turn, box("call"):
                            ui.label(tr("Tool call")).classes("hint")
                            ui.label(
                                f"{call['function']['name']}({call['function']['arguments']})"
                            ).classes("code")
        finally:
            if not turn.is_deleted:
                dots.delete()
                turn.visible = bool(reply)
                if finish == "length":
                    ui.label(tr("Cut off at the length limit.")).classes("hint")


class ChatPage:
    def __init__(self, folders: Folders, models: dict[str, str], first: str) -> None:
        self._answers: list[asyncio.Task[None]] = []
        with box("title-row"):
            widgets.heading(tr("Chat"))
            self._side_by_side = ui.switch(tr("Side by side"), on_change=self._arrange).props(
                "dense"
            )
            button(tr("New chat"), self._clear, icon="refresh")
        with box("panes"):
            self._panes = [
                Pane(folders, models, tr(label), self._model_changed)
                for label in ("Model", "Second model")
            ]
        with box("card"):
            with box("composer"):
                self._text = field(ui.textarea(tr("Message"))).props("autogrow")
                self._text.on("keydown.enter", self._send, js_handler=_ON_ENTER)
                self._send_button = button(tr("Send"), self._send, "unelevated", "send")
                self._stop_button = button(tr("Stop"), self._stop, icon="stop").props(
                    "color=negative"
                )
            with ui.expansion(tr("Settings")).props("dense").classes("settings"), box("stack"):
                with box("fields"):
                    self._temperature = field(
                        ui.number(
                            tr("Temperature"),
                            value=SamplingConfig.temperature,
                            min=0,
                            max=2,
                            step=0.1,
                        )
                    )
                    choices = {"": tr("As the model has it"), "on": tr("on"), "off": tr("off")}
                    self._thinking = field(ui.select(choices, label=tr("Reasoning"), value=""))
                self._system = field(ui.textarea(tr("System message"))).props("autogrow")
                example = '[{"type": "function", "function": {"name": "weather"}}]'
                self._tools = field(ui.textarea(tr("Tools, as JSON"), placeholder=example)).props(
                    "autogrow"
                )
        self._arrange()
        if first in models or len(models) == 1:
            choice = first if first in models else next(iter(models))
            ui.timer(0, lambda: self._panes[0].choice.set_value(choice), once=True)

    def _arrange(self) -> None:
        second = self._panes[1]
        second.card.visible = self._side_by_side.value
        if not second.card.visible:
            second.choice.value = None  # which frees its memory
        self._show_buttons()

    def _model_changed(self) -> None:
        self._stop()
        if any(pane.is_loading for pane in self._panes):  # Both must have had the same messages.
            self._clear()
        self._show_buttons()

    def _ready(self) -> list[Pane]:
        is_loading = any(pane.is_loading for pane in self._panes)
        return [] if is_loading else [pane for pane in self._panes if pane.conversation.model]

    def _show_buttons(self) -> None:
        self._send_button.enabled = bool(self._ready())
        self._send_button.visible, self._stop_button.visible = (
            not self._answers,
            bool(self._answers),
        )

    def _options(self) -> Json:
        options: Json = {"temperature": self._temperature.value or 0, "top_p": SamplingConfig.top_p}
        if self._thinking.value:
            options["chat_template_kwargs"] = {"enable_thinking": self._thinking.value == "on"}
        try:
            tools: Any = json.loads(self._tools.value.strip() or "[]")
        except (ValueError, RecursionError):
            raise ConfigError(
                "The tools in the settings are not valid JSON. Mend them, or remove them."
            ) from None
        return options | {"tools": tools if isinstance(tools, list) else [tools]}

    async def _send(self) -> None:
        if self._answers or not (self._ready() and self._text.value.strip()):
            return
        with widgets.notifying():
            options, text, self._text.value = self._options(), self._text.value.strip(), ""
            self._answers = [
                asyncio.create_task(p.answer(text, self._system.value, options))
                for p in self._ready()
            ]
            self._show_buttons()
            await asyncio.wait(self._answers)
            self._answers = []
            if not widgets.is_closed():
                self._show_buttons()

    def _stop(self) -> None:
        for answer in self._answers:
            answer.cancel()

    def _clear(self) -> None:
        self._stop()
        for pane in self._panes:
            pane.clear()
