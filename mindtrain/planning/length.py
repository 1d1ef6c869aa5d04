"""How long a run is, and whether that makes sense. `plan` and `fit` say the same of it."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mindtrain.console import format_count, format_quantity
from mindtrain.optim.config import warmup_steps

if TYPE_CHECKING:  # `prepare` counts steps too, and imports no torch.
    from mindtrain.planning.plan import Plan

FEWEST_STEPS = 20  # Fewer teach a model little.
MANY_PASSES = 4.5
_MOST_STEP_TOKENS = 2**24  # Llama 3's 405B model took this many.
_FEWEST_TOKENS_PER_PARAMETER = 0.1


def steps_of(epochs: float, rows: int, global_batch: int) -> int:
    return math.ceil(math.ceil(epochs * rows) / global_batch)


def too_few_steps(steps: int) -> str:
    return f"{format_quantity(steps, 'step')} {'is' if steps == 1 else 'are'} too few to learn much"


def memorising(name: str, passes: float) -> str:
    return (
        f"this run repeats {name} {passes:,.0f} times, and the model will memorise it. Add data, "
        "or shorten the run."
    )


def length_warnings(
    plan: "Plan", steps: int | None, rows: int | None, is_new: bool
) -> Iterator[str]:
    """`rows` are those of the data. `is_new` says that the weights start from nothing."""
    tokens = plan.global_batch * plan.length
    if rows and plan.global_batch > rows and not plan.samples:
        yield (
            f"a step takes {plan.global_batch:,} rows, and the data has only {rows:,}. Make the "
            "batch smaller, lower --max-seq-len, or add data."
        )
    elif tokens > _MOST_STEP_TOKENS:
        yield (
            f"a step takes {format_count(tokens)} tokens, which is more than any model gains from. "
            "Make the batch smaller."
        )
    if not steps:
        return
    parameters = plan.model.count_parameters()
    if steps < FEWEST_STEPS:
        yield f"{too_few_steps(steps)}. Raise --epochs or --train-steps, or make the batch smaller."
    elif is_new and steps * tokens < _FEWEST_TOKENS_PER_PARAMETER * parameters:
        yield (
            f"{format_count(steps * tokens)} tokens are too few for a new model of "
            f"{format_count(parameters)} parameters. Train for longer, or choose a smaller --model."
        )
    if (warmup := warmup_steps(plan.optimizer.config, steps)) > steps:
        yield (
            f"the warm-up takes {warmup:,} steps, so the run never reaches its rate. Lower "
            "--warmup-steps."
        )
