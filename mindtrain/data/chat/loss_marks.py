"""The ways in which tools mark a turn, or a stretch of one, as not to be learned."""

from typing import Any

from mindtrain.data.chat.cells import as_list, as_number
from mindtrain.data.formats.document import RecordError

Segment = tuple[str, bool]  # This is a stretch of a turn, and whether it is learned.

WEIGHTS = frozenset(
    (
        *("loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "compute_loss"),
        *("weight", "train", "training", "trainable", "train_on_turn", "learn"),
    )
)
_OPPOSITES = frozenset(("masked", "mask", "ignore", "ignore_loss", "no_loss", "skip_loss"))
_MARKS = WEIGHTS | _OPPOSITES | {"label"}
_DETAILS = ("train_detail", "train_details", "training_detail")


def take_weight(fields: dict[str, Any]) -> float | None:
    """Removes the marks from a message or a part, and returns the lowest weight that they give."""
    weights = []
    for key in _MARKS.intersection(fields):
        if (number := as_number(fields[key])) is None:
            if key == "label" or fields[key] == "":  # A label can be of another kind.
                continue
            raise RecordError("broken", f"{key} is {fields[key]!r:.40}. Make it true or false.")
        if key == "mask" and not isinstance(fields[key], bool):
            raise RecordError(
                "broken",
                "tools disagree on whether a mask of 0 or of 1 is learned. Rename it to loss "
                "(1 is learned) or masked (0 is learned).",
            )
        del fields[key]
        weights.append(float(not number) if key in _OPPOSITES else number)
    return min(weights, default=None)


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
