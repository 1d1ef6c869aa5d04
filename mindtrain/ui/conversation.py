"""A conversation with one checkpoint, through a `mindtrain serve` of its own."""

import asyncio
import json
import re
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import httpx

from mindtrain.errors import MindtrainError
from mindtrain.ui.helper import Helper

Json = dict[str, Any]
_ADDRESS = re.compile(r"^Serving .* at (http://127\.0\.0\.1:\d+/v1)$", re.M)
_CONTINUED_TOKENS = 200


class Conversation:
    def __init__(self) -> None:
        self.messages: list[Json] = []
        self.model: Json = {}  # as /v1/models describes it, once it is loaded
        self._key, self._url = secrets.token_urlsafe(), ""
        self._serving: asyncio.Task[Json] | None = None

    @property
    def awaited_call(self) -> Json | None:
        """The first tool call that has no result yet."""
        answered = {message.get("tool_call_id") for message in self.messages}
        calls = (call for message in self.messages for call in message.get("tool_calls", ()))
        return next((call for call in calls if call["id"] not in answered), None)

    async def load(self, checkpoint: str) -> bool:
        """Returns false if it was closed, or given another checkpoint, meanwhile."""
        self.close()
        helper = Helper(MINDTRAIN_API_KEY=self._key)
        words = ["serve", "--checkpoint", checkpoint, "--port", "0", "--max-batch", "1"]
        self._serving = serving = asyncio.create_task(helper.run(*words))
        while not (found := _ADDRESS.search(helper.said)):
            await asyncio.wait([serving], timeout=0.1)
            if serving is not self._serving:
                return False
            if serving.done():
                serving.result()  # It raises the server's error.
        self._url = found[1]
        async with self._client() as client:
            model = (await client.get("/models")).json()["data"][0]
        self.model = model if serving is self._serving else self.model
        return serving is self._serving

    def close(self) -> None:
        if self._serving:
            self._serving.cancel()
        self._serving, self.model, self.messages = None, {}, []

    def add(self, text: str) -> Json:
        """After a tool call, the text is its result."""
        call = self.awaited_call
        role = {"role": "tool", "tool_call_id": call["id"]} if call else {"role": "user"}
        self.messages.append(role | {"content": text})
        return self.messages[-1]

    async def reply(self, system: str, options: Json) -> AsyncGenerator[tuple[Json, str | None]]:
        """Yields the reply so far, and why it has ended. One that is cut short is kept too."""
        messages, reply = self.messages, Json(role="assistant", content="")
        if self.model["has_chat_template"]:
            opening = [{"role": "system", "content": system}] if system else []
            path, body = "/chat/completions", options | {"messages": opening + messages}
        else:
            most = min(_CONTINUED_TOKENS, self.model["max_model_len"] // 2)
            path, body = (
                "/completions",
                {
                    "prompt": messages[-1]["content"],
                    "max_tokens": most,
                    "temperature": options["temperature"],
                },
            )
        try:
            async for choice in self._stream(path, body):
                delta = choice.get("delta") or {"content": choice.get("text", "")}
                for key in delta.keys() - {"role"}:
                    reply[key] = reply[key] + delta[key] if key in reply else delta[key]
                yield reply, choice["finish_reason"]
        except MindtrainError:
            del messages[-1:]  # The user can then send something else in its place.
            raise
        finally:
            if messages and messages[-1]["role"] != "assistant":
                messages.append(reply)

    async def _stream(self, path: str, body: Json) -> AsyncIterator[Json]:
        try:
            async with (
                self._client() as client,
                client.stream("POST", path, json=body | {"stream": True}) as answer,
            ):
                async for line in answer.aiter_lines():
                    if (text := line.removeprefix("data: ")).startswith("{"):
                        yield _choice_in(json.loads(text))
        except httpx.TransportError:
            raise MindtrainError(
                "The model's process has ended. Reload the page to start it again."
            ) from None

    def _client(self) -> httpx.AsyncClient:
        headers = {"Authorization": f"Bearer {self._key}"}
        return httpx.AsyncClient(base_url=self._url, headers=headers, timeout=None, trust_env=False)


def _choice_in(chunk: Json) -> Json:
    if error := chunk.get("error"):
        is_long = error["code"] == "context_length_exceeded"
        raise MindtrainError(
            "That is more than this model's context holds. Shorten it, or start a new chat."
            if is_long
            else error["message"]
        )
    return chunk["choices"][0]
