"""The engine's updates as OpenAI's choices: chunk by chunk, and whole."""

import codecs
import functools
import secrets
from collections.abc import Sequence
from typing import Any

from mindtrain.generation.replies import ReplyParser
from mindtrain.generation.request import Score, Update
from mindtrain.tokenizer.base import Tokenizer

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@functools.lru_cache(maxsize=2**14)
def _spelled(tokenizer: Tokenizer, token: int) -> tuple[str, bytes]:
    """A token that is part of a character is spelled by its bytes, as OpenAI does."""
    if token >= tokenizer.vocab_size:  # The model's table is padded.
        return f"token_id:{token}", b""
    content = tokenizer.bytes_of(token)
    try:
        return content.decode() or tokenizer.spelling(token), content
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content), content


class ChatChoice:
    def __init__(
        self, tokenizer: Tokenizer, parser: ReplyParser, has_logprobs: bool, has_one_call: bool
    ) -> None:
        self.tokens = 0
        self._tokenizer, self._parser = tokenizer, parser
        self._has_logprobs, self._has_one_call = has_logprobs, has_one_call
        self._chunks: list[Json] = []
        self._calls: list[Json] = []

    def add(self, update: Update) -> Json | None:
        """Returns the chunk's choice, unless there is nothing to tell yet."""
        delta: Json = {} if self._chunks else {"role": "assistant", "content": ""}
        for part in self._parser.add(update.text, is_last=update.finish is not None):
            if part.kind != "call":
                key = "content" if part.kind == "content" else "reasoning_content"
                delta[key] = delta.get(key, "") + part.text
            elif not (self._has_one_call and self._calls):
                function = {"name": part.tool, "arguments": part.text}
                call = {
                    "id": f"call_{secrets.token_hex(12)}",
                    "type": "function",
                    "function": function,
                }
                delta.setdefault("tool_calls", []).append(call | {"index": len(self._calls)})
                self._calls.append(call)
        self.tokens += update.token is not None
        if not (delta or update.score or update.finish):
            return None
        finish = "tool_calls" if update.finish == "stop" and self._calls else update.finish
        logprobs = {"content": [self._entry(update.score)]} if update.score else None
        self._chunks.append({"delta": delta, "logprobs": logprobs, "finish_reason": finish})
        return self._chunks[-1]

    def whole(self) -> Json:
        content, reasoning = (
            "".join(chunk["delta"].get(key, "") for chunk in self._chunks)
            for key in ("content", "reasoning_content")
        )
        message: Json = {"role": "assistant", "content": content or (None if self._calls else "")}
        message |= {"reasoning_content": reasoning} if reasoning else {}
        message |= {"tool_calls": self._calls} if self._calls else {}
        entries = [chunk["logprobs"]["content"][0] for chunk in self._chunks if chunk["logprobs"]]
        logprobs = {"content": entries} if self._has_logprobs else None
        return {
            "message": message,
            "logprobs": logprobs,
            "finish_reason": self._chunks[-1]["finish_reason"],
        }

    def _entry(self, score: Score) -> Json:
        def described(token: int, logprob: float) -> Json:
            text, content = _spelled(self._tokenizer, token)
            return {"token": text, "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(content)}

        others = [described(*pair) for pair in score.others.items()]
        return described(score.token, score.logprob) | {"top_logprobs": others}


class TextChoice:
    def __init__(
        self, tokenizer: Tokenizer, echo: str | None, has_logprobs: bool, only_echoes: bool
    ) -> None:
        self.tokens = 0
        self._tokenizer, self._echo = tokenizer, echo
        self._has_logprobs, self._only_echoes = has_logprobs, only_echoes
        self._chunks: list[Json] = []
        self._offset, self._decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, update: Update) -> Json | None:
        if self._only_echoes:  # The engine always adds a token.
            update = update._replace(text="", token=None, score=None, finish="length")
        self.tokens += update.token is not None
        text, scores = update.text, list[Score | int]([update.score] if update.score else [])
        if self._echo is not None and not self._chunks:
            made = update.completion  # Nothing before the first token gives that a score.
            text, scores = self._echo + text, [made.tokens[0], *made.prompt_scores, *scores]
        if not (text or update.score or update.finish or not self._chunks):
            return None
        logprobs = self._logprobs(scores) if self._has_logprobs else None
        self._chunks.append({"text": text, "logprobs": logprobs, "finish_reason": update.finish})
        return self._chunks[-1]

    def whole(self) -> Json:
        chunks, last = self._chunks, self._chunks[-1]
        logprobs = last["logprobs"] and {
            key: [item for chunk in chunks for item in chunk["logprobs"][key]]
            for key in last["logprobs"]
        }
        return last | {"text": "".join(chunk["text"] for chunk in chunks), "logprobs": logprobs}

    def _logprobs(self, scores: Sequence[Score | int]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for score in scores:
            text, content = _spelled(
                self._tokenizer, score if isinstance(score, int) else score.token
            )
            logprob, top = None, None
            if isinstance(score, Score):
                logprob, top = max(score.logprob, _IMPOSSIBLE), Json()
                # Two tokens may be spelled alike, and then the likelier stands.
                for token, value in (score.others | {score.token: score.logprob}).items():
                    top.setdefault(_spelled(self._tokenizer, token)[0], max(value, _IMPOSSIBLE))
            for column, item in zip(
                columns.values(), (text, logprob, top, self._offset), strict=True
            ):
                column.append(item)
            self._offset += len(self._decoder.decode(content))
        return columns
