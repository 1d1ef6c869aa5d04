"""The training loop, and the step that it repeats.

A step is one optimizer update on the global batch. The ranks (one process for each device) divide
that batch, and each runs its share as several micro-batches. Three parts do the work:

- The objective says what the loss is (`objectives/base.py`).
- The backend owns the model and the optimizer, on one device or sharded (`backends/base.py`).
- Callbacks do all else: logging, saving, evaluating and stopping (`callbacks/`).

`assembly/` builds these parts from the config. Every rank runs the code of this file.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mindtrain.backends.base import Backend
from mindtrain.backends.memory import is_out_of_memory, release_cached_memory
from mindtrain.console import progress, say
from mindtrain.data.loading.batch import Batch
from mindtrain.errors import ConfigError
from mindtrain.model.spec import ModelSpec
from mindtrain.objectives.base import Objective
from mindtrain.objectives.language_model import Forward
from mindtrain.objectives.loss import Loss
from mindtrain.optim.custom import OptimizerFactory
from mindtrain.seeds import derive_seed
from mindtrain.training.assembly.inputs import ConfigSource, Inputs
from mindtrain.training.assembly.runs import open_run
from mindtrain.training.callbacks.base import Callback, CallbackList
from mindtrain.training.metrics import Meter, StepResult
from mindtrain.training.run import Run


def train_step(
    backend: Backend,
    loss: Loss,
    batches: Sequence[Batch],
    lr: float,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> StepResult:
    """Takes one optimizer step on this rank's micro-batches, without waiting for the device."""
    world = backend.world

    # 1. Count what each loss term is a mean over (usually the target tokens), on all ranks.
    local_counts = Counter(micro_batches=len(batches))
    for batch in batches:
        local_counts.update(loss.counts(batch))
    counts = world.sum_counts(local_counts)
    if not batches or counts["micro_batches"] != len(batches) * world.size:
        raise ConfigError("Objective.batches must return as many rows on every rank, and not none.")

    # 2. Backpropagate each micro-batch's summed loss, divided by the global count. The backend
    # adds up the gradients of all micro-batches and ranks, which gives the gradient of the mean
    # over the global batch, however that batch was divided.
    local_sums: dict[str, Tensor] = {}  # for the log

    def micro_batch_loss(batch: Batch, model: Forward) -> Tensor:
        sums = loss.sums(model, batch.to(world.device))  # this runs the model's forward pass
        for name, value in sums.items():
            local_sums[name] = local_sums.get(name, 0) + value.detach()
        return loss.weighted_mean(sums, counts)

    for number, batch in enumerate(batches, 1):
        # The backend calls this function under its autocast, and then backward(). `last` lets it
        # put off the gradients' all-reduce until the last micro-batch.
        backend.accumulate(partial(micro_batch_loss, batch), last=number == len(batches))
        on_progress(number / len(batches))

    # 3. Clip, update the weights and clear the gradients. A gradient that is not finite is skipped.
    grad_norm, applied = backend.step(lr)
    return StepResult(counts, local_sums, lr, grad_norm, applied)


class Trainer:
    """Trains as `config` says: a YAML file, the name of a shipped one, or a mapping of its keys.

    `model`, `objective`, `optimizer` and `data` replace those that the config names. Ctrl-C saves
    and then returns, or with `raise_on_interrupt`, saves and then raises KeyboardInterrupt.

    Callbacks may read `step`, `total_steps`, `rank`, `out_dir`, `model` and `tokenizer`, and may
    set `should_stop`.
    """

    def __init__(
        self,
        config: ConfigSource,
        *,
        model: ModelSpec | None = None,
        objective: Objective | None = None,
        optimizer: OptimizerFactory | None = None,
        data: Iterable[Any] | None = None,
        callbacks: Iterable[Callback] = (),
        raise_on_interrupt: bool = False,
    ) -> None:
        self._inputs = Inputs(config, model, objective, optimizer, data, callbacks)
        self._raise_on_interrupt = raise_on_interrupt
        self.should_stop = False  # set on any rank, it stops all ranks after this step
        self.stop_reason = ""  # stays empty unless a signal or the time limit stops the run
        self.interrupted = False  # by a signal

    def fit(self) -> dict[str, Any]:
        """Returns `out_dir`, `finished` and the latest value of each metric."""
        # Callbacks put into `resources` what must be closed even after an error.
        with open_run(self._inputs) as (run, callbacks), ExitStack() as self.resources:
            if run.is_already_done:
                return run.earlier_result()
            self._set_up(run, callbacks)

            self.callbacks.on_start(self)
            while self.step < run.last_step and not run.world.any(self.should_stop):
                # Dropout depends on the step alone, so a resume needs no saved random state.
                torch.manual_seed(derive_seed(run.seed, "dropout", self.step + 1, self.rank))
                batches = run.loss.objective.batches(next(self._loader))
                result = self._train_step_within_memory(batches, run.learning_rate(self.step + 1))
                self._advance(result)
                self.callbacks.on_step(self, self.meter.record(self.position, result))
            self.callbacks.on_end(self)

        say(run.closing_message(self.step, self.stop_reason))
        if self.interrupted and self._raise_on_interrupt:
            raise KeyboardInterrupt
        finished = self.step == self.total_steps
        return {"out_dir": str(self.out_dir), **self.latest_metrics, "finished": finished}

    @property
    def step(self) -> int:
        """The number of optimizer steps completed, counting those before a resume."""
        return self.position.step

    def _set_up(self, run: Run, callbacks: list[Callback]) -> None:
        self.run, self.callbacks = run, CallbackList(callbacks)
        self.model, self.tokenizer = run.backend.model, run.tokenizer
        self.rank, self.out_dir, self.total_steps = run.world.rank, run.out_dir, run.total_steps
        self.position, self.should_stop = run.start, False
        self.meter, self.latest_metrics = Meter(run), dict[str, Any]()
        # The loader yields this rank's share of each step's rows, as a list of micro-batches.
        self._loader = self.resources.enter_context(closing(run.loader()))
        self._progress = self.resources.enter_context(
            progress("training", run.last_step, self.step)
        )

    def _advance(self, result: StepResult) -> None:
        self.position = replace(
            self.position,
            step=self.step + 1,
            cursor=self.position.cursor + self.run.plan.global_batch,  # the rows consumed so far
            tokens=self.position.tokens + result.counts["targets"],
        )
        self.meter.count_skipped(result.applied)

    def _train_step_within_memory(self, batches: list[Batch], lr: float) -> StepResult:
        """If memory runs out and the backend can redo the step, this halves the micro-batch."""
        run, backend = self.run, self.run.backend

        def show_progress(fraction: float) -> None:
            self._progress(self.step + fraction, self.meter.progress_note)

        while True:
            rows = run.plan.micro_batch
            micro_batches = [part for batch in batches for part in batch.split(rows)]
            try:
                return train_step(backend, run.loss, micro_batches, lr, show_progress)
            except RuntimeError as error:
                # Another micro-batch size rounds differently, which --deterministic forbids.
                may_halve = rows > 1 and not backend.config.deterministic
                if not (is_out_of_memory(error) and may_halve and backend.abandon_step()):
                    raise
            release_cached_memory()  # only here, with the exception gone, are its tensors free
            run.plan = run.plan.with_micro_batch(math.ceil(rows / 2))
            say(
                f"Out of memory in step {self.step + 1}: redoing it, and going on, with "
                f"{run.plan.micro_batch} row(s) at a time and the same global batch."
            )
