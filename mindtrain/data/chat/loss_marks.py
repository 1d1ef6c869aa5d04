"""The ways in which tools mark a turn, or a stretch of one, as not to be learned."""

from typing import Any

from mindtrain.data.chat.cells import as_flag, as_list, as_number, parsed_or_text
from mindtrain.data.formats.document import RecordError

Segment = tuple[str, bool]  # This is a stretch of a turn, and whether it is learned.

_WEIGHTS = frozenset(
    (
        *("loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "compute_loss"),
        *("calc_loss", "calculate_loss", "has_loss", "use_loss", "weight", "train", "training"),
        *("trainable", "train_on", "train_on_turn", "learn"),
    )
)
_OPPOSITES = frozenset(("masked", "mask", "ignore", "ignore_loss", "no_loss", "skip_loss", "skip"))
RECORD_MARKS = _WEIGHTS | _OPPOSITES
_LOOSE = frozenset(("label", "is_target", "skip", "train_on"))  # They can be of another kind.
_MARKS = RECORD_MARKS | _LOOSE
_NESTS = ("metadata", "meta")
_DETAILS = ("train_detail", "train_details", "training_detail")


def masked_remark(key: str) -> str:
    return f"What {key!r} marks in replies is given, not learned"


def unread_remark(key: str) -> str:
    return f"{key!r:.40} is not read as a loss mark, so its replies are learned"


def take_weight(fields: dict[str, Any], remarks: set[str] | None = None) -> float | None:
    """Removes the marks from a message or a part, and returns the lowest weight that they give."""
    weights = {}
    for key in _MARKS.intersection(fields):
        if (number := (as_flag if key == "label" else as_number)(fields[key])) is None:
            if key in _LOOSE or fields[key] == "":
                continue
            raise RecordError("broken", f"{key} is {fields[key]!r:.40}. Make it true or false.")
        if key == "mask" and not isinstance(fields[key], bool):
            raise RecordError(
                "broken",
                "tools disagree on whether a mask of 0 or of 1 is learned. Rename it to loss "
                "(1 is learned) or masked (0 is learned).",
            )
        del fields[key]
        weights[key] = float(not number if key in _OPPOSITES else number)
    flags = []
    for name, key, value in _with_nested(fields):
        if name != key and key in RECORD_MARKS - {"mask"} and as_number(value) is not None:
            number = as_number(value) or 0.0
            weights[name] = float(not number) if key in _OPPOSITES else number
        elif key not in ("id", "index") and as_flag(value) is not None:
            flags.append(name)
    if remarks is not None:
        masking = [masked_remark(key) for key, weight in weights.items() if weight == 0]
        remarks.update(masking or map(unread_remark, flags))
    return min(weights.values(), default=None)


def _with_nested(fields: dict[str, Any]) -> list[tuple[str, str, Any]]:
    """Returns each value's path, its key and itself, also for those in a message's metadata."""
    nests = [nest for nest in _NESTS if isinstance(fields.get(nest), dict)]
    nested = [(f"{nest}.{k}", k, value) for nest in nests for k, value in fields[nest].items()]
    return [(key, key, value) for key, value in fields.items()] + nested


def record_weights(key: str, value: Any, roles: list[str]) -> dict[int, float] | None:
    """Returns the weight that a record's mark gives each reply, or None if that is not clear."""
    replies = [i for i, role in enumerate(roles) if role == "assistant"]
    value = parsed_or_text(value)
    values = value if isinstance(value, list) else [value] * len(replies)
    numbers = [number for number in map(as_number, values) if number is not None]
    if len(numbers) < len(values):
        return None
    if len(numbers) not in (len(replies), len(roles)):
        if key in _OPPOSITES:
            return None
        raise RecordError("broken", f"{key} needs one value for each message. Repair it.")
    # Tools disagree on a mask of numbers, and one that picks out just the replies is for learning.
    is_boolean = all(str(item).lower() in ("true", "false") for item in values)
    if key == "mask" and (not is_boolean or numbers == [role == "assistant" for role in roles]):
        return None
    turns = replies if len(numbers) == len(replies) else range(len(roles))
    weights = [float(not number) for number in numbers] if key in _OPPOSITES else numbers
    return {i: weight for i, weight in zip(turns, weights, strict=True) if i in replies}


def take_segments(fields: dict[str, Any], content: str) -> list[Segment]:
    """Cuts `content` by axolotl's character offsets, in which the last character counts too."""
    details = next((fields.pop(key) for key in _DETAILS if key in fields), None)
    segments: list[Segment] = []
    done = 0
    try:
        for detail in sorted(as_list(details, "train_detail"), key=lambda d: d["begin_offset"]):
            start, stop = max(done, detail["begin_offset"]), detail["end_offset"] + 1
            is_learned = take_weight(dict(detail)) != 0
            segments += [(content[done:start], False), (content[start:stop], is_learned)]
            done = max(done, stop)
    except (KeyError, TypeError):
        raise RecordError(
            "broken", "train_detail needs begin_offset, end_offset and train. Repair it."
        ) from None
    return [*segments, (content[done:], False)] if segments else []
