"""The user's Python functions, as tools that a model can call."""

import inspect
import json
from collections.abc import Sequence
from typing import Any

from mindtrain.data.chat.messages import Message
from mindtrain.data.formats.document import valid_unicode
from mindtrain.errors import ConfigError
from mindtrain.user_code import TimedOut, call_within, load_functions

MAX_RESULT_CHARS = 4096


class Toolbox:
    """A model chooses a function by name, and gives it JSON that is checked against its types.

    Nothing that the model wrote is ever run as code.
    """

    def __init__(self, names: Sequence[str], timeout: float) -> None:
        self._timeout, self._validators = timeout, dict[str, Any]()
        self.schemas: list[dict[str, Any]] = []
        for source in names:
            for name, function in load_functions(source).items():
                if name in self._validators:
                    raise ConfigError(f"--tools has two functions named {name}. Rename one.")
                self._add(name, function, source)

    @property
    def names(self) -> list[str]:
        return list(self._validators)

    def _add(self, name: str, function: Any, source: str) -> None:
        from pydantic import PydanticUserError, TypeAdapter

        try:
            self._validators[name] = validator = TypeAdapter(function)
            parameters = validator.json_schema()
            if parameters.get("type") != "object":
                raise TypeError("its arguments have no names")
        except (PydanticUserError, TypeError, NameError) as error:
            raise ConfigError(
                f"{name} in {source} cannot be a tool: {str(error).splitlines()[0]:.200}. Give it "
                "named arguments of JSON's types, or begin its name with an underscore."
            ) from None
        parameters.pop("additionalProperties", None)
        for argument in parameters["properties"].values():
            argument.pop("title", None)
        described = {"description": inspect.getdoc(function) or "", "parameters": parameters}
        self.schemas.append({"type": "function", "function": {"name": name} | described})

    def answer(self, call: Message) -> Message:
        """A failure is a result too, since the model can learn to avoid it."""
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        text = valid_unicode(self._result(name, arguments)[:MAX_RESULT_CHARS])
        return {"role": "tool", "name": name, "content": text}

    def _result(self, name: str, arguments: dict[str, Any]) -> str:
        from pydantic import ValidationError

        if name not in self._validators:
            return f"error: there is no tool {name}"
        try:
            result = call_within(self._timeout, self._validators[name].validate_python, arguments)
            is_text = isinstance(result, str)
            return result if is_text else json.dumps(result, ensure_ascii=False, default=str)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return f"error: {'; '.join(problems)}"
        except TimedOut:
            return f"error: no result within {self._timeout:g} s"
        except (Exception, SystemExit) as error:
            return f"error: {type(error).__name__}: {error}"
