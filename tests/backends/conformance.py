"""The cases that every backend must pass. As a program: runs the named ones, on each rank."""

import gc
import itertools
import json
import random
import sys
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import torch

from mindtrain.backends.base import Job
from mindtrain.backends.config import BackendConfig
from mindtrain.backends.devices import DTYPES
from mindtrain.backends.registry import make_backend, open_world
from mindtrain.checkpoint.tensors import SavedState
from mindtrain.data.loading.batch import Batch
from mindtrain.errors import ConfigError
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.model.presets import from_preset
from mindtrain.objectives.base import Context
from mindtrain.objectives.config import ObjectiveConfig, objective_factory
from mindtrain.objectives.language_model import LanguageModel
from mindtrain.objectives.loss import Loss
from mindtrain.optim.base import optimizer_spec
from mindtrain.optim.config import OptimConfig
from mindtrain.training.trainer import accumulate_and_update
from mindtrain.transforms.config import LoraConfig
from mindtrain.transforms.lora import with_lora, with_new_adapters
from tests.support import packed_batch, random_gpt

STEPS, ROWS, LENGTH, VOCABULARY, MICRO_BATCH = 10, 8, 12, 61, 2
OPTIM = OptimConfig(lr=2e-3, grad_clip=0.1, weight_decay=0.3)
SHAPE = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_layers": 4, "num_heads": 4}
GPTS = {
    "dense": from_preset("tiny", **SHAPE, ffn_size=48),
    "untied": from_preset("gpt-406m", **SHAPE, ffn_size=48, max_positions=LENGTH),
    "moe": from_preset("tiny-moe", **SHAPE, ffn_size=24, qk_norm=True),
}
MODELS = {name: gpt_spec(config) for name, config in GPTS.items()}
MODELS["lora"] = with_lora(MODELS["dense"], LoraConfig(3, lora_targets=("q", "v", "down")))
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
# Each has its number of ranks. With `hybrid_shard`, two of them make a node.
MESHES = {
    "context": (2, {"context_parallel": 2}),
    "tensor": (2, {"tensor_parallel": 2}),
    "expert": (2, {"expert_parallel": 2}),
    "context4": (4, {"context_parallel": 4}),
    "data+context": (4, {"context_parallel": 2}),
    "data+tensor": (4, {"tensor_parallel": 2}),
    "data+expert": (4, {"expert_parallel": 2}),
    "context+tensor": (4, {"context_parallel": 2, "tensor_parallel": 2}),
    "context+expert": (4, {"context_parallel": 2, "expert_parallel": 2}),
    "tensor+expert4": (4, {"tensor_parallel": 2, "expert_parallel": 4}),
    "all": (4, {"context_parallel": 2, "tensor_parallel": 2, "expert_parallel": 2}),
    "replicas": (4, {"hybrid_shard": True}),
    "replicas+context": (4, {"hybrid_shard": True, "context_parallel": 2}),
    "replicas+tensor": (4, {"hybrid_shard": True, "tensor_parallel": 2}),
    "replicas+expert": (4, {"hybrid_shard": True, "expert_parallel": 2}),
    "tensor+offload": (2, {"tensor_parallel": 2, "offload": "all"}),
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
    "optimizers": [
        Case("moe", optimizer="adamw8bit"),
        Case("untied", "bf16", optimizer="muon"),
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


def weights(spec):
    return with_new_adapters(spec.initial_weights(0, 0.02), spec, 0)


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
    @contextmanager
    def model():
        with inference() as forward:
            yield LanguageModel(forward)

    def batches():
        for step in range(STEPS):
            for batch in share(global_batch(step, case.objective), world):
                yield batch.to(world.device)

    config = ObjectiveConfig(case.objective, dpo_beta=0.5, teacher="t")
    teacher = random_gpt(GPTS["untied"], 1, 0.3).to(world.device, DTYPES[case.precision])
    objective, extras = objective_factory(config)(), {"teacher": LanguageModel(teacher.eval())}
    if saved:
        objective.load_state_dict(saved)
    objective.start(
        Context(world.device, None, model, extras, batches, 4 * ROWS * STEPS, world.data_sum)
    )
    return Loss(objective, MODELS[case.model])


def share(batch, world):
    return batch.split(ROWS // world.data_size)[world.data_rank].split(MICRO_BATCH)


@contextmanager
def built(config, model, source, optimizer):
    with open_world(config) as (config, world):
        world = replace(world, node_size=2) if config.hybrid_shard else world
        accumulation = ROWS // MICRO_BATCH // world.size * config.row_ranks
        optim = optimizer_spec(replace(OPTIM, name=optimizer))
        backend = make_backend(config, world, Job(model, optim, MICRO_BATCH, LENGTH, accumulation))
        backend.validate()
        backend.setup(source)
        yield backend


def train(backend, objective, steps, kind="pretrain"):
    world = backend.world
    outcomes = (
        accumulate_and_update(backend, objective, share(global_batch(s, kind), world), OPTIM.lr)
        for s in steps
    )
    return [outcome.metrics(objective, world) for outcome in outcomes]


class State(dict, SavedState):
    elements_read = 0

    def read(self, key, box):
        self.elements_read += box.numel
        return super().read(key, box)


def export(backend):
    return State(backend.gather_state())


def sharing(backend, whole):
    """How the ranks divide the saving of the state `whole`."""
    pieces = list(backend.export_state())
    boxes = backend.world.gather([(key, piece.box) for key, piece in pieces])
    times = {key: torch.zeros(value.shape) for key, value in whole.items()}
    for key, box in itertools.chain(*boxes):
        times[key][box.slices] += 1
    places = [piece.values.data_ptr() for _, piece in pieces if piece.values.numel() > 2]
    again = [p.values.data_ptr() for _, p in backend.export_state() if p.values.numel() > 2]
    total = sum(value.numel() for value in whole.values())
    return {
        "saved_once": all(count.eq(1).all() for count in times.values()),
        "largest_saved": max(sum(box.numel for _, box in own) for own in boxes) / total,
        "saves_views": all(backend.world.gather(places == again)),
    }


def poisoned(objective):
    def sums(model, batch):
        result = objective.sums(model, batch)
        return result | {"loss": result["loss"] * torch.nan}

    return SimpleNamespace(
        weighted_mean=objective.weighted_mean, counts=objective.counts, sums=sums
    )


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
    with built(config, model, weights(model), case.optimizer) as backend:
        objective = started_objective(case, backend.inference, backend.world)
        records = train(backend, objective, range(half), kind)
        with backend.inference() as forward:
            batch = global_batch(half, kind)
            held_out = objective.objective.held_out_sums
            nats = objective.sums(forward, batch.to(backend.world.device), held_out)["loss"].item()
        halfway = export(backend)
        result = {"inference": nats / objective.counts(batch)["loss"]}
        result |= sharing(backend, halfway)
        if case.precision != "fp16":  # where it would halve the scale, and so change the rounding
            culprit = (
                poisoned(objective) if backend.world.rank == backend.world.size - 1 else objective
            )
            outcome = accumulate_and_update(backend, culprit, share(batch, backend.world), OPTIM.lr)
            unchanged = all(value.equal(halfway[key]) for key, value in export(backend).items())
            result["nan_skipped"] = all(backend.world.gather(unchanged and not outcome.applied))
        records += train(backend, objective, range(half, STEPS), kind)
        final = export(backend)

    def saved(name, shape):
        return halfway[f"model/{name}"].clone()

    state = objective.objective.state_dict()
    with built(config, model, saved, case.optimizer) as backend:
        backend.import_state(halfway)
        moments = sum(value.numel() for key, value in halfway.items() if "optimizer/" in key)
        result["largest_read"] = max(backend.world.gather(halfway.elements_read)) / moments
        objective = started_objective(case, backend.inference, backend.world, state)
        resumed = train(backend, objective, range(half, STEPS), kind)
        same_state = all(value.equal(final[key]) for key, value in export(backend).items())
    return result | {
        "records": records,
        "state": dict(final),
        "resume_identical": same_state and resumed == records[half:],
        "graph_breaks": list(counters["graph_break"]),
    }


def main(folder, names):
    cases = {str(case): case for suite in SUITES.values() for case in suite}
    for backend, name in names:
        print(backend, name, file=sys.stderr)
        torch.compiler.reset()
        try:
            result = run_case(BACKENDS.get(backend) or MESHES[backend][1], cases[name])
        except ConfigError as error:
            result = {"refused": str(error)}
        if torch.distributed.get_rank() == 0:
            torch.save(result, Path(folder) / f"{backend}-{name}.pt")
        if not gc.get_freeze_count():  # or each later collection would walk all that is imported
            gc.collect()
            gc.freeze()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
