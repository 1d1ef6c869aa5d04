"""A real Chromium, and the real page. Set SCREENSHOTS to a folder to see each screen."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from mindtrain.tracking.status import find_process, read_status
from tests.launching import listening

LAPTOP, PHONE = {"width": 1366, "height": 768}, {"width": 390, "height": 844}


@pytest.fixture(scope="session")
def browser():
    program = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if not program:
        (pytest.fail if os.environ.get("REQUIRE_CHROMIUM") else pytest.skip)(
            "needs Chromium on PATH"
        )
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens an address. The test fails on a script's error, a dialog, or a fetch from elsewhere."""
    contexts, problems = [], []

    def open_page(address, locale="en-US"):
        contexts.append(context := browser.new_context(viewport=LAPTOP, locale=locale))
        context.set_default_timeout(120_000)
        page, own = context.new_page(), ("http://127.0.0.1:", "data:", "blob:")
        page.on("pageerror", problems.append)
        page.on("dialog", lambda dialog: problems.append(dialog.message) or dialog.dismiss())
        page.on("request", lambda r: None if r.url.startswith(own) else problems.append(r.url))
        page.on(
            "console", lambda m: problems.append(m.text) if "Content Security" in m.text else None
        )
        page.goto(address)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert problems == []


@pytest.fixture
def look():
    """Checks that a screen fits a phone's width and a laptop's."""

    def at(page, name):
        for device, size in (("phone", PHONE), ("laptop", LAPTOP)):
            page.set_viewport_size(size)
            page.wait_for_function(
                "() => document.documentElement.scrollWidth <= innerWidth", timeout=9000
            )
            if folder := os.environ.get("SCREENSHOTS"):
                page.wait_for_timeout(600)
                page.screenshot(path=Path(folder, f"{name}-{device}.png"), full_page=True)

    return at


@pytest.fixture
def serve_page(tmp_path):
    """Starts the page in an empty folder. What it starts there is ended with the test."""
    yield lambda *words: listening("ui", *words, cwd=tmp_path, env={"PYTEST_CURRENT_TEST": ""})
    for file in tmp_path.glob("runs/*/.ui/*.json"):
        with suppress(psutil.Error):
            if process := find_process(read_status(file)):
                process.kill()
