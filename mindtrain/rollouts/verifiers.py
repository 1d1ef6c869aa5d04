"""The built-in rewards. Each compares a reply's text with its prompt's answer, and gives 0 to 1."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any

_OPEN, _CLOSE = "<answer>", "</answer>"
# A minus is a sign only where no number stands before it. Commas must group by thousands.
_NUMBER = re.compile(
    r"(?:(?<![\d)])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.)])\.\d+)", re.ASCII
)
_FRACTION = re.compile(
    r"\\[dt]?frac\{(-?\d{1,15})\}\{([1-9]\d{0,14})\}"
    r"|(?<![\d.,/])(\d{1,15})/([1-9]\d{0,14})(?![\d/]|[.,]\d)",
    re.ASCII,
)
_MARKS = (_OPEN, "\\boxed{", "####")
_HEADING = re.compile(r"(?<!#)#{4,}+(?=[ \t*]*+[^\W\d])")  # Markdown's


def exact(reply: str, answer: Any) -> float:
    """The reply, or what it has in <answer> tags, is the answer, or one of a list."""
    text = _after_reasoning(reply)
    text = text.partition(_OPEN)[2].partition(_CLOSE)[0] if well_formed(reply, None) else text
    return float(text.strip() in _as_texts(answer))


def gsm8k(reply: str, answer: Any) -> float:
    """The reply's final number is that of the answer, which may be a whole worked solution."""
    found = final_number(_after_reasoning(reply))
    return float(found is not None and found in map(final_number, _as_texts(answer)))


def contains(reply: str, answer: Any) -> float:
    """The share of the answers that the reply has, in any case. A number must stand whole."""
    text = _plain(_after_reasoning(reply)).casefold()
    numbers, wanted = set(_numbers(text)), [_plain(one).casefold() for one in _as_texts(answer)]
    found = (
        _numbers(one)[0] in numbers if _NUMBER.fullmatch(one) else one in text for one in wanted
    )
    return sum(found) / max(1, len(wanted))


def well_formed(reply: str, answer: Any) -> float:
    """It has one <answer> block, which is not empty, after any reasoning has been closed."""
    text = _after_reasoning(reply)
    inner, is_closed, _ = text.partition(_OPEN)[2].partition(_CLOSE)
    is_single = text.count(_OPEN) == text.count(_CLOSE) == 1
    return float(bool(is_single and is_closed and inner.strip()))


def final_number(text: str) -> Decimal | None:
    """Returns the first after <answer>, \\boxed or ####, or else the text's last."""

    def as_decimal(fraction: re.Match[str]) -> str:
        numerator, denominator = (Decimal(part) for part in fraction.groups() if part)
        return format(numerator / denominator, "f")

    text = _FRACTION.sub(as_decimal, _HEADING.sub("", _plain(text)))
    for mark in _MARKS:
        if mark in text and (numbers := _numbers(text.rpartition(mark)[2].partition(_CLOSE)[0])):
            return numbers[0]
    return numbers[-1] if (numbers := _numbers(text)) else None


def _numbers(text: str) -> list[Decimal]:
    return [Decimal(re.sub("[$,]", "", number)) for number in _NUMBER.findall(text)]


def _plain(text: str) -> str:
    """Full-width digits become plain ones. A Chinese comma never groups them."""
    text = text.replace("，", " ").replace("{,}", ",").replace("−", "-")
    return unicodedata.normalize("NFKC", text)


def _after_reasoning(reply: str) -> str:
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def _as_texts(answer: Any) -> list[str]:
    def text(value: Any) -> str:
        if isinstance(value, float):  # A table makes 18 into 18.0.
            return str(int(value)) if value.is_integer() else format(Decimal(repr(value)), "f")
        return str(value).strip()

    return list(map(text, answer if isinstance(answer, list) else [answer]))


CHECKS: dict[str, Callable[[str, Any], float]] = {
    "exact": exact,
    "gsm8k": gsm8k,
    "contains": contains,
    "format": well_formed,
}
