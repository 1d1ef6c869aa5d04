"""The largest model that the planner fits on one card: python -m benchmarks.largest"""

import bisect

import torch

from mindtrain.backends.config import BackendConfig
from mindtrain.backends.world import World
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.model.presets import from_preset
from mindtrain.optim.base import optimizer_spec
from mindtrain.optim.config import OptimConfig
from mindtrain.planning.cards import find_card
from mindtrain.planning.plan import Plan
from mindtrain.transforms.storage import with_storage

# llama-1b, made narrower and shallower or wider and deeper.
FAMILY = [
    from_preset("llama-1b", hidden_size=width, num_heads=width // 64, num_layers=round(width / 93))
    for width in range(1024, 8193, 256)
]
LEAN = {"name": "adamw8bit", "param_dtype": "bf16"}
# Each has the optimizer's settings, and the backend's.
WAYS = {
    "AdamW": ({}, {}),
    "`--optimizer adamw8bit`": ({"name": "adamw8bit"}, {}),
    "that and `--param-dtype bf16`": (LEAN, {}),
    "those and `--offload optimizer`": (LEAN, {"offload": "optimizer"}),
}


def largest(card: str, optimizer: dict, switches: dict) -> str:
    settings = BackendConfig(precision="bf16", compile=True, grad_checkpointing="block", **switches)
    world = World(torch.device("cuda"), hardware=find_card(card).hardware)
    optim = optimizer_spec(OptimConfig(**optimizer))
    models = (with_storage(gpt_spec(model), optim.config.param_dtype) for model in FAMILY)
    plans = [Plan(model, optim, settings, world, 2048, 64, 1) for model in models]
    plan = plans[bisect.bisect(plans, False, key=lambda p: not p.fits(find_card(card).memory)) - 1]
    host = f", {plan.footprint.host / 2**30:.0f} GiB of host memory" if plan.footprint.host else ""
    shape = f"{plan.model.config.hidden_size} × {plan.model.num_blocks}"
    return f"{plan.model.count_parameters() / 1e9:.2f}B ({shape}){host}"


if __name__ == "__main__":
    print("| with | 12 GB | 24 GB | 80 GB |\n| --- | --- | --- | --- |")
    for name, way in WAYS.items():
        print(
            f"| {name} | {' | '.join(largest(card, *way) for card in ('3060', '3090', 'h100'))} |"
        )
