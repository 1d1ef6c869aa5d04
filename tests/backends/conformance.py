"""The cases that every backend must pass. As a program: runs one backend's, on each rank."""

import json
import random
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import torch

from mindtrain.backends.config import BackendConfig
from mindtrain.backends.contract import Blueprint
from mindtrain.backends.devices import DTYPES
from mindtrain.backends.registry import open_backend
from mindtrain.data.loading.batch import Batch
from mindtrain.errors import ConfigError
from mindtrain.model.presets import from_preset
from mindtrain.model.weights import initial_weight
from mindtrain.objectives.config import ObjectiveConfig
from mindtrain.objectives.contract import Start
from mindtrain.objectives.registry import make_objective
from mindtrain.optim.config import OptimConfig
from mindtrain.training.step import train_step
from tests.support import packed_batch

STEPS, ROWS, LENGTH, VOCABULARY, MICRO_BATCH = 10, 8, 12, 61, 2
OPTIM = OptimConfig(lr=2e-3, grad_clip=0.1, weight_decay=0.3)
SHAPE = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_layers": 4, "num_heads": 4}
MODELS = {
    "dense": from_preset("tiny", **SHAPE, ffn_size=48),
    "untied": from_preset("gpt-406m", **SHAPE, ffn_size=48, max_positions=LENGTH),
    "moe": from_preset("tiny-moe", **SHAPE, ffn_size=24, qk_norm=True),
    "lora": from_preset("tiny", **SHAPE, ffn_size=48, lora_rank=3, lora_targets=("q", "v", "down")),
}
BACKENDS = {
    "ddp": {"name": "ddp"},
    "fsdp": {"name": "fsdp"},
    "fsdp-offload": {"name": "fsdp", "offload": "all"},
    "fairscale": {"name": "fairscale"},
    "zero1": {"name": "deepspeed", "zero_stage": 1},
    "zero2": {"name": "deepspeed", "zero_stage": 2},
    "zero3": {"name": "deepspeed", "zero_stage": 3},
    "zero1-offload": {"name": "deepspeed", "zero_stage": 1, "offload": "optimizer"},
    "zero2-offload": {"name": "deepspeed", "zero_stage": 2, "offload": "optimizer"},
    "zero3-offload": {"name": "deepspeed", "zero_stage": 3, "offload": "all"},
}


@dataclass(frozen=True)
class Case:
    model: str
    precision: str = "fp32"
    mode: str = "none"
    compile: bool = False
    optimizer: str = "adamw"
    objective: str = "pretrain"

    def __str__(self):
        return (
            f"{self.model}-{self.precision}-{self.mode}-{self.optimizer}-{self.objective}"
            + "-compiled" * self.compile
        )


SUITES = {
    "eager": [
        Case("dense"),
        Case("dense", mode="block"),
        Case("untied"),
        Case("moe"),
        Case("moe", mode="block"),
        Case("dense", "bf16"),
        Case("untied", "bf16", "block"),
        Case("moe", "bf16", "block"),
        Case("dense", "fp16", "block"),
        Case("moe", "fp16"),
        Case("dense", "fp8"),
        Case("moe", optimizer="muon"),
    ],
    "modes": [
        *(Case("moe", mode=mode) for mode in ("selective", "ffn", "attention", "segments")),
        Case("untied", "bf16", "selective"),
        Case("dense", "bf16", "segments"),
    ],
    "objectives": [
        Case("moe", objective="sft"),
        Case("lora", objective="sft"),
        Case("lora", "bf16", "block", objective="dpo"),
        Case("untied", mode="selective", objective="dpo"),
        Case("dense", mode="ffn", objective="distill"),
        Case("moe", "bf16", objective="distill"),
    ],
    "compiled": [
        Case("dense", mode="selective", compile=True),
        Case("dense", mode="segments", compile=True),
        Case("dense", compile=True),
        Case("moe", mode="block", compile=True),
        Case("dense", "bf16", "block", compile=True),
    ],
}


def weights(name, shape):
    return initial_weight(0, name, shape)


def _rule(ids):
    return (ids * 3 + 1) % 11


def global_batch(step, objective="pretrain"):
    """Rows 0 to 3 go to the first of two ranks, two rows to a micro-batch."""
    if objective != "pretrain":
        rows = random.Random(step).choices([[3, 2, 4, 3], [5, 6], [2, 7]], k=ROWS)
        rows[6:] = [[], []] if step % 3 == 0 else rows[6:]
        batch = packed_batch(rows, LENGTH, VOCABULARY, step, first_number=4 * ROWS * step)
        return replace(
            batch, targets=batch.targets.where(batch.targets < 0, _rule(batch.input_ids))
        )
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(VOCABULARY, (ROWS, LENGTH), generator=generator)
    lengths = torch.randint(1, LENGTH + 1, (ROWS,), generator=generator)
    lengths[:2] = LENGTH
    if step % 2:  # one token throughout, so that on the second rank most experts get nothing
        ids[4:] = 7
    if step % 3 == 0:  # a micro-batch with no target, now a rank's first and now its last
        lengths[4 + step % 2 * 2 :][:2] = 0
    targets = _rule(ids).masked_fill(torch.arange(LENGTH) >= lengths[:, None], -100)
    return Batch(ids, targets, lengths)


def started_objective(case, inference, world, saved=None):
    def sweep(visit):
        with inference() as forward:
            for step in range(STEPS):
                for batch in share(global_batch(step, case.objective), world):
                    visit(forward, batch.to(world.device))

    config = ObjectiveConfig(
        case.objective, dpo_beta=0.5, teacher="t" if case.objective == "distill" else None
    )
    teacher = MODELS["untied"], lambda name, shape: initial_weight(1, name, shape, 0.3)
    objective = make_objective(config, MODELS[case.model], teacher)
    dtype = DTYPES[case.precision]
    objective.start(Start(world.device, dtype, saved or {}, 4 * ROWS * STEPS, sweep, world.sum))
    return objective


def share(batch, world):
    return batch.split(ROWS // world.size)[world.rank].split(MICRO_BATCH)


def build(backend, model, source=weights, optimizer="adamw"):
    accumulation = ROWS // MICRO_BATCH // backend.world.size
    optim = replace(OPTIM, name=optimizer)
    blueprint = Blueprint(model, source, optim, MICRO_BATCH, LENGTH, accumulation)
    backend.native_options(blueprint)  # may refuse
    backend.setup(blueprint)


def train(backend, objective, steps, kind="pretrain"):
    world = backend.world
    outcomes = (
        train_step(backend, objective, share(global_batch(s, kind), world), OPTIM.lr) for s in steps
    )
    return [outcome.metrics(objective, world) for outcome in outcomes]


def export(backend):
    return {key: tensor.clone() for key, tensor in backend.export_state()}


def poisoned(objective):
    def sums(model, batch):
        result = objective.sums(model, batch)
        return result | {"loss": result["loss"] * torch.nan}

    return SimpleNamespace(weights=objective.weights, counts=objective.counts, sums=sums)


def run_case(settings, case):
    config = BackendConfig(
        **settings,
        precision=case.precision,
        force_precision=True,
        grad_checkpointing=case.mode,
        compile=case.compile,
    )
    model, half = MODELS[case.model], STEPS // 2
    kind, counters = case.objective, torch._dynamo.utils.counters
    counters.clear()
    with open_backend(config) as backend:
        build(backend, model, optimizer=case.optimizer)
        objective = started_objective(case, backend.inference, backend.world)
        records = train(backend, objective, range(half), kind)
        with backend.inference() as forward:
            batch = global_batch(half, kind)
            nats = objective.sums(forward, batch.to(backend.world.device))["loss"].item()
        halfway = backend.world.gather(export(backend))[0]
        result = {"inference": nats / objective.counts(batch)["loss"]}
        if case.precision != "fp16":  # where it would halve the scale, and so change the rounding
            culprit = (
                poisoned(objective) if backend.world.rank == backend.world.size - 1 else objective
            )
            outcome = train_step(backend, culprit, share(batch, backend.world), OPTIM.lr)
            unchanged = all(value.equal(halfway[key]) for key, value in export(backend).items())
            result["nan_skipped"] = all(backend.world.gather(unchanged and not outcome.applied))
        records += train(backend, objective, range(half, STEPS), kind)
        final = export(backend)

    with open_backend(config) as backend:
        build(backend, model, lambda name, shape: halfway[f"model/{name}"].clone(), case.optimizer)
        backend.import_state(halfway)
        objective = started_objective(case, backend.inference, backend.world, objective.state())
        resumed = train(backend, objective, range(half, STEPS), kind)
        same_state = all(value.equal(final[key]) for key, value in export(backend).items())
    return result | {
        "records": records,
        "state": final,
        "resume_identical": same_state and resumed == records[half:],
        "graph_breaks": list(counters["graph_break"]),
    }


def main(folder, suite, names):
    for name in names:
        for case in SUITES[suite]:
            print(name, case, file=sys.stderr)
            torch.compiler.reset()
            try:
                result = run_case(BACKENDS[name], case)
            except ConfigError as error:
                result = {"refused": str(error)}
            if torch.distributed.get_rank() == 0:
                torch.save(result, Path(folder) / f"{name}-{case}.pt")


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
