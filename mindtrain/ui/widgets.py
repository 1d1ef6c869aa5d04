"""What the screens share. Users' text goes only into labels, which never read it as markup."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlencode

from nicegui import ui

from mindtrain.errors import MindtrainError
from mindtrain.ui.helper import Helper
from mindtrain.ui.language import COOKIE, language_of, tr

STYLE = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
COLOURS = ["#3d56d6", "#e8843c", "#17a08a", "#c2479b", "#8a63d2", "#c9a227", "#4aa3df", "#8b93a7"]
_SCREENS = {"/": "Runs", "/new": "New run", "/chat": "Chat"}


def box(classes: str) -> ui.element:
    return ui.element("div").classes(classes)


def address(path: str, **query: Any) -> str:
    return f"{path}?{urlencode(query, doseq=True)}"


@contextmanager
def screen(path: str) -> Iterator[None]:
    language = language_of(ui.context.client.request)
    ui.add_css(STYLE)
    ui.colors(primary=COLOURS[0], negative="#c0392b")
    ui.page_title(f"{tr(_SCREENS[path])} · mindtrain")
    ui.run_javascript(f"document.documentElement.lang = '{language}'")
    with ui.element("header").classes("top"), box("top-row"):
        ui.label("mindtrain").classes("brand")
        with ui.element("nav"):
            for target, name in _SCREENS.items():
                ui.link(tr(name), target).classes("current" if target == path else "")
        other, name = ("en", "English") if language == "zh" else ("zh", "中文")
        switch = (
            f"document.cookie = '{COOKIE}={other}; path=/; max-age=31536000'; location.reload()"
        )
        button(name, kind="flat").on("click", js_handler=f"() => {{ {switch} }}")
    with box("screen"):
        yield


def heading(text: str, level: int = 1) -> ui.label:
    return ui.label(text).classes(f"heading-{level}").props(f"role=heading aria-level={level}")


@contextmanager
def card(title: str) -> Iterator[ui.element]:
    with box("card") as element:
        heading(title, 2)
        yield element


def button(
    text: str, action: Any = None, kind: str = "outline", icon: str | None = None
) -> ui.button:
    return ui.button(text, on_click=action, icon=icon).props(f"no-caps no-wrap {kind}")


def field(element: Any) -> Any:
    return element.props("outlined dense stack-label hide-bottom-space")


def notice(text: str, kind: Literal["info", "good", "bad"] = "info") -> ui.label:
    return ui.label(text).classes(f"notice {kind}").props("role=alert" if kind == "bad" else "")


def busy(text: str) -> None:
    with box("busy").props("role=status"):
        ui.spinner(size="20px")
        ui.label(text)


@contextmanager
def empty(icon: str, title: str, advice: str) -> Iterator[None]:
    with box("card empty"):
        ui.icon(icon)
        heading(title, 2)
        ui.label(advice).classes("hint")
        yield


def explained(error: Exception) -> str:
    return f"{error.filename}: {error.strerror}." if isinstance(error, OSError) else tr(str(error))


@contextmanager
def notifying() -> Iterator[None]:
    """For what a button does. The user's mistakes are shown, and end it."""
    try:
        yield
    except (MindtrainError, OSError) as error:
        ui.notify(explained(error), type="negative", multi_line=True)


def page_helper() -> Helper:
    """Its process ends when the page is closed."""
    helper = Helper()
    ui.context.client.on_delete(helper.stop)
    return helper


def is_closed() -> bool:
    """Whether the page has gone, as it may while something is awaited."""
    return ui.context.client.is_deleted
