"""What a request may say, and OpenAI's shape of an error. Any other parameter is refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        """Clients send null for what is not set."""
        if isinstance(value, dict):
            return {key: item for key, item in value.items() if item is not None}
        return value


class _StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Parameters(_Strict):
    """Those of both kinds of completion. The last three are not OpenAI's, but vLLM's."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=128)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    seed: int | None = None
    stop: list[_Stop] = Field([], max_length=16)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str | None = None  # It only names the caller.
    top_k: int = Field(0, ge=-1)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    ignore_eos: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_a_stream_for_its_options(self) -> Self:
        if "stream_options" in self.model_fields_set and not self.stream:
            raise ValueError("stream_options needs stream to be true")
        return self

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate(
                from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
            )
        except ValidationError as failure:
            raise _described(failure.errors()[0]) from None
        except ValueError as error:
            raise ApiError(
                400, f"The body is not JSON in UTF-8, nested up to 200 deep: {error}."
            ) from None


def _described(error: Any) -> ApiError:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in error["loc"])
    param = "".join(parts).removeprefix(".") or None
    if error["type"] == "extra_forbidden":
        message = f"This server cannot honour {param}. Leave it out."
        return ApiError(400, message, param, "unsupported_parameter")
    if error["type"] == "literal_error":
        message = f"This server takes only {error['ctx']['expected']} as {param}."
        return ApiError(400, message, param, "unsupported_value")
    problem = "Input should be an object" if error["type"] == "model_type" else error["msg"]
    message = f"{param or 'The body'}: {problem.removeprefix('Value error, ')}."
    return ApiError(400, message, param, "invalid_value")


class CompletionParameters(Parameters):
    prompt: list[str | list[int]]
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @field_validator("prompt", mode="plain")
    @classmethod
    def _as_prompts(cls, value: Any) -> Any:
        def is_prompt(item: Any) -> bool:
            is_ids = isinstance(item, list) and item and all(type(i) is int for i in item)
            return isinstance(item, str) or bool(is_ids)

        if is_prompt(value):
            return [value]
        if isinstance(value, list) and value and all(map(is_prompt, value)):
            return value
        raise ValueError("Give a text, a list of token ids, or a list of either")


class _Text(_Strict):
    type: Literal["text"]
    text: str


class _Called(_Strict):
    name: str
    arguments: str


class _Call(_Strict):
    type: Literal["function"] = "function"
    id: str | None = None
    index: int | None = None  # A client that has joined a stream's chunks sends it back.
    function: _Called


class ChatMessage(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_Text] | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] = []
    tool_call_id: str | None = None
    name: str | None = None
    annotations: list[Any] = Field([], max_length=0)

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, value: Any) -> Any:
        if not isinstance(value, str | list):
            raise ValueError("Give a text, or a list of parts")
        return [{"type": "text", "text": value}] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and self.content is None:
            raise ValueError("It needs a content")
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content):
            raise ValueError("Only the assistant has tool_calls and reasoning_content")
        return self


class _Function(_Strict):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Literal[False] = False  # Nothing holds the arguments to their schema.


class _Tool(_Strict):
    type: Literal["function"]
    function: _Function


class _Format(_Strict):
    type: Literal["text"]


class _TemplateOptions(_Strict):
    enable_thinking: bool | None = None


class ChatParameters(Parameters):
    messages: list[ChatMessage] = Field(min_length=1, max_length=2048)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[_Tool] = Field([], max_length=128)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    response_format: _Format | None = None
    store: Literal[False] = False
    chat_template_kwargs: _TemplateOptions = _TemplateOptions()
    open_thinking: bool | None = None  # MiniMind's name for enable_thinking

    @property
    def offered_tools(self) -> list[_Tool]:
        return self.tools if self.tool_choice == "auto" else []
