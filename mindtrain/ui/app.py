"""The page's routes, on NiceGUI, behind the guard."""

from collections.abc import Collection

from fastapi import FastAPI, Request
from nicegui import ui

from mindtrain.ui import chat_page, new_run_page, run_page, runs_page
from mindtrain.ui.folders import Folders
from mindtrain.ui.guard import Guard

_ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 32 32"><rect width="32" height="32" '
    'rx="7" fill="#3d56d6"/><path d="M8 8c1 12 6 15 17 16" fill="none" stroke="#fff" '
    'stroke-width="3.5" stroke-linecap="round"/></svg>'
)
_SECONDS_TO_BUILD = 60  # A folder on a network may be slow to list.
_SECONDS_TO_RECONNECT = 15  # After that, a page counts as closed, and its models are freed.


def make_app(folders: Folders, password: str | None, hosts: Collection[str]) -> Guard:
    @ui.page("/", response_timeout=_SECONDS_TO_BUILD)
    async def runs() -> None:
        await runs_page.show(folders)

    @ui.page("/run", response_timeout=_SECONDS_TO_BUILD)
    async def run(name: str = "") -> None:
        await run_page.show(folders, name)

    @ui.page("/compare", response_timeout=_SECONDS_TO_BUILD)
    async def compare(request: Request) -> None:
        await runs_page.show_comparison(folders, request.query_params.getlist("run"))

    @ui.page("/new", response_timeout=_SECONDS_TO_BUILD)
    async def new_run() -> None:
        await new_run_page.show(folders)

    @ui.page("/chat", response_timeout=_SECONDS_TO_BUILD)
    async def chat(run: str = "") -> None:
        await chat_page.show(folders, run)

    app = FastAPI(docs_url=None, redoc_url=None, openapi_url=None)
    ui.run_with(
        app,
        title="mindtrain",
        favicon=_ICON,
        tailwind=False,
        reconnect_timeout=_SECONDS_TO_RECONNECT,
        show_welcome_message=False,
    )
    return Guard(app, password, hosts)
