"""A model that is served: from a request's parameters to the engine's requests."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from mindtrain.data.chat.messages import Message
from mindtrain.errors import DataError
from mindtrain.generation import replies
from mindtrain.generation.config import SamplingConfig
from mindtrain.generation.replies import ChatFormat, ReplyParser
from mindtrain.generation.request import Request
from mindtrain.seeds import derive_seed
from mindtrain.server.protocol import (
    ApiError,
    ChatMessage,
    ChatParameters,
    CompletionParameters,
    Parameters,
)
from mindtrain.tokenizer.base import Tokenizer

_MOST_PROMPT_SCORES = 2**19
_LEAST_TOP_P = 1e-30  # OpenAI's 0 keeps just the likeliest token.


class ServedModel:
    def __init__(self, name: str, tokenizer: Tokenizer, context: int, adapter: str | None) -> None:
        self.name, self.tokenizer, self.context, self.adapter = name, tokenizer, context, adapter
        self._format = ChatFormat(tokenizer)
        self._template = self._format.template

    def text_requests(self, asked: CompletionParameters) -> list[Request]:
        if not (asked.max_tokens or asked.echo):
            raise ApiError(400, "max_tokens may be 0 only with echo.", "max_tokens")
        score_from = 1 if asked.echo and asked.logprobs is not None else None
        requests = []
        for prompt in asked.prompt:
            if isinstance(prompt, str):
                prompt = self.tokenizer.start_ids + self.tokenizer.encode(prompt)
            self._check_ids(prompt, "prompt")
            request = Request(
                prompt or [self.tokenizer.eos_id], logprobs=asked.logprobs, score_from=score_from
            )
            requests += self._choices(request, asked, max(1, asked.max_tokens), "prompt")
        scores = sum(len(request.prompt) for request in requests) * (1 + (asked.logprobs or 0))
        if score_from and scores > _MOST_PROMPT_SCORES:
            message = (
                f"That echoes {scores:,} log-probabilities, and the limit is "
                f"{_MOST_PROMPT_SCORES:,}. Send fewer prompts at a time, or lower logprobs or n."
            )
            raise ApiError(400, message, "logprobs", "invalid_value")
        return requests

    def chat_requests(self, asked: ChatParameters) -> list[Request]:
        if asked.top_logprobs and not asked.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        if len({asked.max_tokens, asked.max_completion_tokens} - {None}) > 1:
            raise ApiError(400, "Give max_completion_tokens or max_tokens, not both.", "max_tokens")
        tools = [tool.model_dump(exclude_unset=True) for tool in asked.offered_tools]
        messages = list(map(_for_template, asked.messages))
        try:
            prompt = self._template.prompt(messages, self._thinking(asked), tools or None)
        except DataError as error:
            raise ApiError(400, str(error), "messages") from None
        if tools and not asked.parallel_tool_calls:
            asked = asked.model_copy(update={"stop": [*asked.stop, replies.END_CALL]})
        logprobs = asked.top_logprobs if asked.logprobs else None
        request = Request(prompt, logprobs=logprobs, markers=self._format.markers)
        return self._choices(
            request, asked, asked.max_completion_tokens or asked.max_tokens, "messages"
        )

    def parser(self, asked: ChatParameters, request: Request) -> ReplyParser:
        tools = {tool.function.name for tool in asked.offered_tools}
        return self._format.parser(request.prompt, tools)

    def _thinking(self, asked: ChatParameters) -> bool | None:
        think = asked.chat_template_kwargs.enable_thinking
        param = "open_thinking" if think is None else "chat_template_kwargs.enable_thinking"
        think = asked.open_thinking if think is None else think
        if think is not None and "_thinking" not in self._template.source:
            raise ApiError(
                400,
                "This model's chat template has no switch for reasoning.",
                param,
                "unsupported_parameter",
            )
        return think

    def _choices(
        self, request: Request, asked: Parameters, most: int | None, param: str
    ) -> list[Request]:
        length = len(request.prompt)
        if length + (most or 1) > self.context:
            message = (
                f"This model's maximum context length is {self.context} tokens. The prompt has "
                f"{length}, and the reply needs {most or 'at least 1'}. Shorten either."
            )
            raise ApiError(400, message, param, "context_length_exceeded")
        sampling = SamplingConfig(
            max_new_tokens=most or self.context - length,
            temperature=asked.temperature,
            top_k=max(0, asked.top_k),
            top_p=max(asked.top_p, _LEAST_TOP_P),
            repetition_penalty=asked.repetition_penalty,
            presence_penalty=asked.presence_penalty,
            frequency_penalty=asked.frequency_penalty,
            stop=tuple(asked.stop),
            ignore_eos=asked.ignore_eos,
        )
        bias = {
            int(key) if key.isdecimal() and len(key) < 10 else -1: value
            for key, value in asked.logit_bias.items()
        }
        self._check_ids(list(bias), "logit_bias")
        request = replace(request, ends=self._format.ends, adapter=self.adapter, logit_bias=bias)
        # The first choice is what `generate` gives for that seed.
        seeds = [
            asked.seed,
            *(
                None if asked.seed is None else derive_seed(asked.seed, i)
                for i in range(1, asked.n)
            ),
        ]
        return [replace(request, sampling=replace(sampling, seed=seed)) for seed in seeds]

    def _check_ids(self, ids: list[int], param: str) -> None:
        if not all(0 <= token < self.tokenizer.vocab_size for token in ids):
            message = f"{param} takes token ids from 0 to {self.tokenizer.vocab_size - 1}."
            raise ApiError(400, message, param, "invalid_value")


def _for_template(given: ChatMessage) -> Message:
    message = given.model_dump(
        include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True
    )
    message["role"] = "system" if given.role == "developer" else given.role
    message["content"] = "".join(part.text for part in given.content or ())
    for call in given.tool_calls:
        written: dict[str, Any] = call.model_dump(exclude={"index"}, exclude_none=True)
        with suppress(ValueError):  # Templates take arguments as an object, as training gives them.
            written["function"]["arguments"] = from_json(call.function.arguments)
        message.setdefault("tool_calls", []).append(written)
    return message
