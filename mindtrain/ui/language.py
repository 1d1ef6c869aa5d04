"""The page in English or Chinese. English texts are the keys of `chinese.py`."""

from nicegui import ui
from starlette.requests import HTTPConnection

from mindtrain.ui.chinese import CHINESE

COOKIE = "mindtrain_language"


def language_of(request: HTTPConnection) -> str:
    """The visitor's choice, or else the browser's first language."""
    wanted = request.cookies.get(COOKIE) or request.headers.get("accept-language", "")
    return "zh" if wanted.lower().startswith("zh") else "en"


def translate(text: str, language: str) -> str:
    return CHINESE.get(text, text) if language == "zh" else text


def tr(text: str, **values: object) -> str:
    """In the language of the page that is being built or updated."""
    translated = translate(text, language_of(ui.context.client.request))
    return translated.format(**values) if values else translated
