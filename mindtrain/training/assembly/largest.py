"""A plan in reverse: the largest model, or the longest row, that fits."""

import bisect
import math
from collections.abc import Callable, Sequence

from mindtrain.config.schema import Config
from mindtrain.console import format_bytes
from mindtrain.errors import ConfigError
from mindtrain.model.config import pad_to_tile
from mindtrain.planning.plan import Plan
from mindtrain.planning.search import cheapest_way, usable_budget

_WIDTH_STEP, _WIDEST, _MOST_LAYERS = 128, 2**14, 128
_LENGTH_STEP = 256
Choice = tuple[Config, str]  # with the flags that make it


def largest_that_fits(
    what: str, config: Config, plan_of: Callable[[Config], Plan], free: int, free_host: float
) -> Choice:
    """With a budget, that may choose the settings that leave the result alone. Else all stay."""
    if what not in ("model", "row"):
        raise ConfigError(f"largest must be model or row, not {what!r}.")
    hardware = plan_of(config).world.hardware
    budget = usable_budget(config.memory, config.backend.deterministic, free, hardware)

    def is_too_large(choice: Choice) -> bool:
        plan = plan_of(choice[0])
        if budget is None:
            return not plan.fits(free)
        return cheapest_way(plan, budget, config.backend.name == "auto", free_host) is None

    choices = _models(config) if what == "model" else _rows(config)
    if config.backend.mesh or config.backend.precision == "fp8":  # These need sizes that divide.
        choices = [choice for choice in choices if plan_of(choice[0]).is_possible]
    if not (count := bisect.bisect_left(choices, True, key=is_too_large)):
        raise ConfigError(
            f"No {what} fits {format_bytes(budget or free)} with these settings. Leave out "
            "--largest and add --memory-budget auto, to see what would."
        )
    return choices[count - 1]


def _rows(config: Config) -> Sequence[Choice]:
    """The last is the model's own limit."""
    limit = config.model.max_positions
    lengths = (*range(_LENGTH_STEP, limit, _LENGTH_STEP), limit)
    return [(config.changed("data", max_seq_len=n), f"--max-seq-len {n}") for n in lengths]


def _models(config: Config) -> Sequence[Choice]:
    """Depth and heads grow in proportion to the width."""
    model, choices = config.model, []
    step = math.lcm(_WIDTH_STEP, model.head_width) if model.head_size is None else _WIDTH_STEP
    for width in range(step, _WIDEST + 1, step):
        scale = width / model.hidden_size
        heads, layers = (max(1, round(n * scale)) for n in (model.num_heads, model.num_layers))
        wanted = model.kv_heads * scale
        divisors = (count for count in range(1, heads + 1) if heads % count == 0)
        sizes = {
            "hidden_size": width,
            "num_layers": min(layers, _MOST_LAYERS),
            "num_heads": heads,
            "num_kv_heads": min(divisors, key=lambda count: abs(count - wanted)),
            **({"ffn_size": pad_to_tile(round(model.ffn_size * scale))} if model.ffn_size else {}),
        }
        if max((*model.global_layers, *model.no_rope_layers), default=0) < sizes["num_layers"]:
            flags = " ".join(f"--model.{name} {value}" for name, value in sizes.items())
            choices.append((config.changed("model", **sizes), flags))
    return choices
