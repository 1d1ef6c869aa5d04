"""Who may use the page. It starts processes, so each request and web socket passes through here."""

import asyncio
import hmac
import html
import ipaddress
import secrets
from collections.abc import Collection
from urllib.parse import parse_qs

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection, Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mindtrain.server.network import host_name, is_cross_origin, is_loopback
from mindtrain.ui.language import language_of, translate
from mindtrain.ui.widgets import STYLE

_COOKIE, _LONGEST_FORM = "mindtrain_session", 4096
_HEADERS = {
    # The browser itself then refuses to fetch from, or be framed by, any other site.
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; "
    "frame-ancestors 'none'; form-action 'self'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}
_SIGN_IN = """<!doctype html><html lang="{language}"><meta charset="utf-8"><title>mindtrain</title>
<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">
<style>{style}</style><form class="card sign-in" method="post" action="/sign-in">
<div class="brand">mindtrain</div><label for="password">{label}</label>
<input id="password" name="password" type="password" autofocus required>
<div class="{kind}">{hint}</div><button>{button}</button></form></html>"""


class Guard:
    def __init__(self, app: ASGIApp, password: str | None, hosts: Collection[str]) -> None:
        self._app, self._password, self._hosts = app, password, set(map(host_name, hosts)) - {None}
        self._session, self._one_guess = secrets.token_urlsafe(32), asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = None if scope["type"] == "lifespan" else await self._refusal(scope, receive)
        if refusal and scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            await (refusal or self._app)(scope, receive, send_with_headers)

    async def _refusal(self, scope: Scope, receive: Receive) -> Response | None:
        request = HTTPConnection(scope)
        if not self._is_our_name(host_name(request.headers.get("host", ""))):
            return PlainTextResponse(
                "To use this host name, start `mindtrain ui` with --allow-host.", 403
            )
        # Another site may link to the page. It may not fetch from it, with or without an Origin.
        is_fetched = request.headers.get("sec-fetch-mode", "navigate") != "navigate"
        is_foreign = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if is_cross_origin(request.headers) or (is_fetched and is_foreign):
            return PlainTextResponse("Requests from other sites are refused.", 403)
        if not self._password:
            return None
        if scope.get("method") == "POST" and scope["path"] == "/sign-in":
            return await self._sign_in(Request(scope, receive), self._password)
        session = request.cookies.get(_COOKIE, "").encode(errors="replace")
        return (
            None if hmac.compare_digest(session, self._session.encode()) else _form(request, False)
        )

    def _is_our_name(self, name: str | None) -> bool:
        """Another site can point its own name at this machine, but it cannot own an address."""
        try:
            is_address = bool(ipaddress.ip_address(name or ""))
        except ValueError:
            is_address = False
        return is_loopback(name) or name in self._hosts or (is_address and bool(self._password))

    async def _sign_in(self, request: Request, password: str) -> Response:
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > _LONGEST_FORM:
                return PlainTextResponse("That form is too large.", 413)
        given = parse_qs(body.decode(errors="replace")).get("password", [""])[0]
        async with self._one_guess:  # All guessers together get one try a second.
            if not hmac.compare_digest(given.encode(), password.encode()):
                await asyncio.sleep(1)
                return _form(request, True)
        response = RedirectResponse("/", 303)
        response.set_cookie(_COOKIE, self._session, httponly=True, samesite="lax")
        return response


def _form(request: HTTPConnection, was_wrong: bool) -> Response:
    language = language_of(request)
    texts = {
        "label": "Password",
        "hint": "That password is wrong. Try again."
        if was_wrong
        else "It is the one that `mindtrain ui` was started with.",
        "button": "Sign in",
    }
    texts = {key: html.escape(translate(text, language)) for key, text in texts.items()}
    kind = "notice bad" if was_wrong else "hint"
    return HTMLResponse(_SIGN_IN.format(language=language, style=STYLE, kind=kind, **texts), 401)
