"""One completion request, from its body to its last byte."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from mindtrain.console import say
from mindtrain.server.choices import ChatChoice, Json, TextChoice
from mindtrain.server.metrics import Metrics
from mindtrain.server.models import ServedModel
from mindtrain.server.protocol import ApiError, ChatParameters, CompletionParameters, Parameters
from mindtrain.server.worker import Job, Worker

_CLIENT_LEFT = 499
_PATIENCE_SECONDS = 30  # for a client that stops sending its body, or reading its reply
# Some clients take these for the end of a line.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def as_json(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.translate(_LINE_BREAKS).encode(errors="backslashreplace")


def error_response(error: ApiError) -> Response:
    headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(error.status)
    return Response(as_json(error.body), error.status, headers, "application/json")


@dataclass
class Service:
    """What the requests share. Only the event loop changes it."""

    worker: Worker
    models: dict[str, ServedModel]  # by every name that they answer to; the first is the default
    metrics: Metrics
    max_body_bytes: int
    max_sequences: int  # in the batch and the queue together
    sequences: int = 0

    @property
    def listed(self) -> list[ServedModel]:
        """Each model once, however many names it answers to."""
        return list(dict.fromkeys(self.models.values()))

    def give_up(self) -> None:
        say("Ending the replies that are still under way. --drain-seconds would give them longer.")
        self.worker.abort(ApiError(503, "The server is shutting down. Try again."))

    def model(self, name: str | None) -> ServedModel:
        if name is not None and name not in self.models:
            names = ", ".join(model.name for model in self.listed)
            message = f"There is no model {name[:200]}. This server has {names}."
            raise ApiError(404, message, "model", "model_not_found")
        return self.models[name] if name else next(iter(self.models.values()))


class Exchange(Response):
    """It does its work as the response, so that one `finally` frees its place however it ends."""

    def __init__(self, service: Service, kind: type[ChatParameters | CompletionParameters]) -> None:
        super().__init__()
        self._service = service
        self._parse: Callable[[bytes], ChatParameters | CompletionParameters] = kind.parse
        self._began, self._created = time.monotonic(), int(time.time())
        self._is_chat, self._places = kind is ChatParameters, 0
        self._id = ("chatcmpl-" if self._is_chat else "cmpl-") + secrets.token_hex(12)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._take_places(1)
            await self._answer(await self._read_body(Request(scope, receive)), scope, receive, send)
        except (ClientDisconnect, TimeoutError):
            self.status_code = _CLIENT_LEFT
        except ApiError as error:
            self.status_code = error.status
            await error_response(error)(scope, receive, send)
        except Exception:
            self.status_code = 500
            raise
        finally:
            self._take_places(0)
            self._service.metrics.requests.labels(self.status_code).inc()

    def _take_places(self, count: int) -> None:
        service = self._service
        if count > service.max_sequences:
            message = f"That makes {count} choices, and the limit is {service.max_sequences}."
            raise ApiError(400, message, "n", "invalid_value")
        if service.sequences + count - self._places > service.max_sequences:
            message = f"The queue is full, with {service.max_sequences} sequences. Try again soon."
            raise ApiError(429, message, code="rate_limit_exceeded")
        service.sequences += count - self._places
        self._places = count

    async def _read_body(self, request: Request) -> bytes:
        limit, body = self._service.max_body_bytes, bytearray()
        too_large = partial(
            ApiError, 413, f"The body may have up to {limit:,} bytes.", code="request_too_large"
        )
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large()
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limit:
                        raise too_large()
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {_PATIENCE_SECONDS} s.") from None
        return bytes(body)

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        asked = await asyncio.to_thread(self._parse, body)
        self._model = self._service.model(asked.model)
        self._take_places(asked.n * len(getattr(asked, "prompt", [None])))
        job = await self._prepare(asked)
        self._service.worker.submit(job)
        watcher = asyncio.create_task(_notice_leaving(receive, job))
        try:
            if asked.stream:
                events = StreamingResponse(self._events(job, asked), media_type="text/event-stream")
                events.headers.update({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
                await events.stream_response(partial(_send_in_time, send))
            else:
                async for _ in self._chunks(job, asked):
                    pass
                choices = [{"index": i} | choice.whole() for i, choice in enumerate(self._choices)]
                whole = self._envelope(job, choices, is_chunk=False) | self._usage(job, asked)
                await Response(as_json(whole), media_type="application/json")(scope, receive, send)
        except ApiError as error:
            if error.status != _CLIENT_LEFT:
                raise
            self.status_code = _CLIENT_LEFT
        finally:
            watcher.cancel()
            self._service.worker.cancel(job)

    async def _prepare(self, asked: ChatParameters | CompletionParameters) -> Job:
        """Tokenizing is left to another thread, since a long prompt would hold up every stream."""
        model, tokenizer = self._model, self._model.tokenizer
        self._choices: list[ChatChoice | TextChoice] = []
        if isinstance(asked, ChatParameters):
            requests = await asyncio.to_thread(model.chat_requests, asked)
            for request in requests:
                options = asked.logprobs, not asked.parallel_tool_calls
                self._choices.append(ChatChoice(tokenizer, model.parser(asked, request), *options))
            return Job(requests)
        requests = await asyncio.to_thread(model.text_requests, asked)
        for prompt in asked.prompt:
            echo = None
            if asked.echo:
                echo = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
            options = asked.logprobs is not None, asked.max_tokens == 0
            self._choices += [TextChoice(tokenizer, echo, *options) for _ in range(asked.n)]
        return Job(requests)

    async def _chunks(self, job: Job, asked: Parameters) -> AsyncIterator[Json]:
        metrics, unfinished, is_first = self._service.metrics, len(job.requests), True
        while unfinished:
            if isinstance(item := await job.updates.get(), ApiError):
                raise item
            index, update = item
            if is_first:
                metrics.first_token.observe(time.monotonic() - self._began)
            is_first = False
            metrics.new_tokens.inc(update.token is not None)
            unfinished -= update.finish is not None
            choice = self._choices[index]
            # A prompt's scores come all at once, and describing them would hold up every stream.
            is_slow = update.completion.prompt_scores and not choice.tokens
            chunk = await asyncio.to_thread(choice.add, update) if is_slow else choice.add(update)
            if chunk:
                yield {"index": index} | chunk
        metrics.duration.observe(time.monotonic() - self._began)
        prompt, cached = _prompt_tokens(job, asked)
        metrics.prompt_tokens.inc(prompt)
        metrics.cached_tokens.inc(cached)

    async def _events(self, job: Job, asked: Parameters) -> AsyncIterator[bytes]:
        def event(value: Json) -> bytes:
            return b"data: " + as_json(value) + b"\n\n"

        usage: Json = {"usage": None} if asked.stream_options.include_usage else {}
        try:
            async for chunk in self._chunks(job, asked):
                yield event(self._envelope(job, [chunk], is_chunk=True) | usage)
            if usage:
                yield event(self._envelope(job, [], is_chunk=True) | self._usage(job, asked))
        except ApiError as error:  # The status has been sent, so the stream itself says it.
            self.status_code = error.status
            yield event(error.body)
        yield b"data: [DONE]\n\n"

    def _envelope(self, job: Job, choices: list[Json], is_chunk: bool) -> Json:
        kind = "chat.completion.chunk" if is_chunk else "chat.completion"
        return {
            "id": self._id,
            "object": kind if self._is_chat else "text_completion",
            "created": self._created,
            "model": self._model.name,
            "system_fingerprint": job.fingerprint,
            "choices": choices,
        }

    def _usage(self, job: Job, asked: Parameters) -> Json:
        (prompt, cached), new = _prompt_tokens(job, asked), sum(c.tokens for c in self._choices)
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}


def _prompt_tokens(job: Job, asked: Parameters) -> tuple[int, int]:
    """Returns all, and those that were cached. A prompt counts once, whatever `n` is."""
    firsts = job.completions[:: asked.n]
    return sum(made.prompt_length for made in firsts), sum(made.reused or 0 for made in firsts)


async def _notice_leaving(receive: Receive, job: Job) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.updates.put_nowait(ApiError(_CLIENT_LEFT, "The client has left."))


async def _send_in_time(send: Send, message: Message) -> None:
    async with asyncio.timeout(_PATIENCE_SECONDS):
        await send(message)
