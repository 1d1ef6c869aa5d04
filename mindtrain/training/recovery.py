"""Running out of memory all the same."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from mindtrain.backends.memory import is_out_of_memory, release_cached_memory
from mindtrain.console import say
from mindtrain.data.loading.batch import Batch
from mindtrain.errors import MindtrainError
from mindtrain.planning import report
from mindtrain.planning.plan import Plan
from mindtrain.seeds import derive_seed
from mindtrain.training.run import Run
from mindtrain.training.step import Outcome, accumulate_step


class Stepper:
    """Takes the run's steps. Where the backend can redo one, it halves the micro-batch to fit."""

    def __init__(self, run: Run) -> None:
        self.micro_batch = run.blueprint.micro_batch
        self._run = run

    @property
    def plan(self) -> Plan:
        return self._run.plan.with_micro_batch(self.micro_batch)

    def take(
        self, step: int, batches: Sequence[Batch], lr: float, show: Callable[[float], None]
    ) -> Outcome:
        run, backend = self._run, self._run.backend
        # Dropout is a function of the step, so a resume needs no generator state.
        seed = derive_seed(run.config.train.seed, "dropout", step, backend.world.rank)
        while True:
            torch.manual_seed(seed)
            parts = [part for batch in batches for part in batch.split(self.micro_batch)]
            try:
                counts, sums = accumulate_step(backend, run.objective, parts, show)
            except RuntimeError as error:
                # Another micro-batch rounds differently, so a resume could not repeat this run.
                may_halve = self.micro_batch > 1 and not backend.config.deterministic
                if not (is_out_of_memory(error) and may_halve and backend.abandon_step()):
                    with explaining_out_of_memory(self.plan):
                        raise
            else:
                return Outcome(counts, sums, *backend.step(lr))
            release_cached_memory()  # only now, with the exception gone, are its tensors free
            self.micro_batch = math.ceil(self.micro_batch / 2)
            say(
                f"Out of memory in step {step}: redoing it, and going on, with {self.micro_batch} "
                "row(s) at a time and the same global batch."
            )


@contextmanager
def explaining_out_of_memory(plan: Plan) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        cause = ". ".join(str(error).split(". ")[:3])
        raise MindtrainError(
            f"Out of memory: {cause}\n{report.itemised(plan)}\nTry {_cures(plan)}."
        ) from None


def _cures(plan: Plan) -> str:
    settings, sharded = plan.backend.config, plan.with_settings(name="fsdp")
    cures = {
        "--memory-budget with less than the device has free": True,
        f"--batch-size {plan.micro_batch // 2} --global-batch {plan.global_batch}": plan.micro_batch
        > 1,
        "--grad-checkpointing block": settings.grad_checkpointing != "block"
        or settings.recompute_layers,
        "--amp": settings.precision == "fp32",
        "--backend fsdp": plan.world.size > 1
        and sharded.is_possible
        and sharded.floor_bytes < plan.floor_bytes,
        "--optimizer adamw8bit": plan.optim.name == "adamw" and not plan.footprint.sharded,
        "--backend auto --offload all": settings.offload != "all",
    }
    return "; or ".join(cure for cure, helps in cures.items() if helps)
