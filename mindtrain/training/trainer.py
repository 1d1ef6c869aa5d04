"""The training loop, and the step that it repeats.

A step is one optimizer update on the global batch, or in reinforcement learning, a few on its
samples. The ranks (one process for each device) divide that batch, and each runs its share as
several micro-batches. Three parts do the work:

- The objective computes the loss, by default the next token's cross-entropy (`objectives/base.py`).
  `Loss` adds the model's own terms to it, such as the experts' balance loss.
- The backend owns the model and the optimizer, on one device or sharded (`backends/base.py`).
- Callbacks do all else in `on_step`: they log, save, evaluate, and stop the run on a signal or
  when it diverges (`callbacks/`). After an error other than a reward's,
  nothing more is saved.

`assembly/` builds these parts from the config, and `Run` holds them. Every rank runs this file.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mindtrain.backends.base import Backend
from mindtrain.backends.memory import is_out_of_memory, release_cached_memory
from mindtrain.backends.schedulers import adopt_scheduler_variables
from mindtrain.backends.watchdog import keeping_up
from mindtrain.console import progress, say
from mindtrain.data.loading.batch import Batch
from mindtrain.errors import ConfigError, RewardError
from mindtrain.model.spec import ModelSpec
from mindtrain.objectives.base import Objective
from mindtrain.objectives.language_model import Forward
from mindtrain.objectives.loss import Loss
from mindtrain.optim.custom import OptimizerFactory
from mindtrain.seeds import derive_seed
from mindtrain.streams import surviving_lost_output
from mindtrain.tracking.health import Health
from mindtrain.training.assembly.inputs import ConfigSource, Inputs
from mindtrain.training.assembly.runs import open_run
from mindtrain.training.callbacks.base import Callback, CallbackList
from mindtrain.training.callbacks.stopping import Abandoned
from mindtrain.training.ending import finished_message, stopped_message
from mindtrain.training.metrics import Meter, StepResult
from mindtrain.training.run import Run


def accumulate_and_update(
    backend: Backend,
    loss: Loss,
    batches: Sequence[Batch],
    lr: float,
    on_progress: Callable[[float], None] = lambda fraction: None,
    seed: int = 0,  # for rounding to bf16
) -> StepResult:
    """Takes one optimizer step on this rank's micro-batches.

    It never waits for the device: the counts stay on the CPUs, and the results are tensors.
    """
    world = backend.world  # the ranks, and collectives between their CPUs

    # 1. Count each loss term's denominator, such as `targets` (tokens to predict), over all ranks.
    local_counts = Counter(micro_batches=len(batches))
    for batch in batches:
        local_counts.update(loss.counts(batch))
    global_counts = world.data_counts(local_counts)
    if not batches or global_counts["micro_batches"] != len(batches) * world.data_size:
        raise ConfigError("Every rank needs the same number of micro-batches, and at least one.")

    # 2. Backpropagate each micro-batch's summed loss, divided by the global count. The backend
    # sums the gradients over micro-batches and over ranks (it undoes DDP's averaging), which gives
    # the gradient of the mean over the global batch, however that batch was divided.
    local_sums: dict[str, Tensor] = {}  # for the log

    def micro_batch_loss(batch: Batch, model: Forward) -> Tensor:
        sums = loss.sums(model, batch.to(world.device))  # this runs the model's forward pass
        for name, value in sums.items():
            local_sums[name] = local_sums.get(name, 0) + value.detach()
        return loss.weighted_mean(sums, global_counts)  # Σ over terms of weight × sum / count

    backend.begin_step(seed)
    for number, batch in enumerate(batches, 1):
        # The backend calls this function with its wrapped model, under autocast, and then calls
        # backward(). `last` lets it put off the gradients' all-reduce until the last micro-batch.
        backend.accumulate(partial(micro_batch_loss, batch), last=number == len(batches))
        on_progress(number / len(batches))

    # 3. Clip, update the weights and clear the gradients. If the global gradient norm is not
    # finite, all ranks skip the whole update, and `applied` (a tensor on the device) is false.
    grad_norm, applied = backend.step(lr)
    return StepResult(global_counts, local_sums, lr, grad_norm, applied)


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
        self._make_inputs = partial(Inputs, config, model, objective, optimizer, data, callbacks)
        self._raise_on_interrupt = raise_on_interrupt

    @surviving_lost_output()
    def fit(self) -> dict[str, Any]:
        """Returns `out_dir`, `finished` and the latest value of each metric."""
        adopt_scheduler_variables()  # what a resume keeps depends on the number of ranks
        self.resources = ExitStack()  # callbacks add what must be closed even after an error
        with (
            open_run(self._make_inputs(), accumulate_and_update) as (run, callbacks),
            self.resources,
        ):
            if run.is_already_done:
                return run.earlier_result()
            if run.scoring_stopped:
                say(stopped_message(run, 0, ""))
                return self._result(
                    run, {"step": 0, "finished": False}, run.scoring_stopped.is_signalled
                )
            self._set_up(run, callbacks)

            try:
                with suppress(Abandoned):  # a signal does not wait for a long step or evaluation
                    self.callbacks.on_start(self)
                    self._take_steps()
            except RewardError as error:  # it comes between two steps, so the state is whole
                self.was_abandoned = True
                self.callbacks.on_end(self)
                raise RewardError(f"{error}\n{stopped_message(run, self.step, '')}") from None
            self.callbacks.on_end(self)

        if self.is_finished:
            say(finished_message(run, self.step))
        else:
            say(self.divergence or stopped_message(run, self.step, self.stop_reason))
        earlier = run.earlier_result() if self.has_converged and not self.latest_metrics else {}
        outcome = {"finished": self.is_finished} | ({"diverged": True} if self.divergence else {})
        return self._result(run, earlier | self.latest_metrics | outcome, self.interrupted)

    def _result(self, run: Run, values: dict[str, Any], interrupted: bool) -> dict[str, Any]:
        if interrupted and self._raise_on_interrupt:
            raise KeyboardInterrupt
        return values | {"out_dir": str(run.out_dir)}

    @keeping_up()  # here, a rank that keeps the others waiting for long is taken to hang
    def _take_steps(self) -> None:
        # `stop_at_step` is `total_steps`, unless --stop-after ends the run earlier.
        while self.step < self.run.stop_at_step and not self.run.world.any(self.should_stop):
            self._seed_step()
            # An objective may replace the loader's batches, as GRPO does by the model's samples.
            updates = self.objective.updates(next(self._loader), self.step + 1)
            result = StepResult.of_updates([self.train_step(b, n) for n, b in enumerate(updates)])
            self._advance(result)
            self.callbacks.on_step(self, self.meter.record(self.position, result))

    def train_step(self, batches: list[Batch], earlier_updates: int = 0) -> StepResult:
        """Runs `accumulate_and_update`, and recovers from running out of memory.

        A single-device run halves the micro-batch and retries the step. With several ranks the
        error ends the run, since the other ranks would be left waiting in a collective.
        """
        run, backend, lr = self.run, self.run.backend, self.run.learning_rate(self.step + 1)
        seed = run.rounding_seed(self.step + 1, earlier_updates)
        if not self.model.training:  # a callback has left it so
            self.model.train()

        def show_progress(fraction: float) -> None:
            if earlier_updates:  # the weights have changed, so the step cannot be abandoned
                return
            self._show_progress(fraction)
            if fraction < 1:
                self.between_micro_batches()

        while True:
            rows = run.plan.micro_batch
            # This splits nothing, unless the size was halved or the objective made larger batches.
            micro_batches = [part for batch in batches for part in batch.split(rows)]
            try:
                return accumulate_and_update(
                    backend, run.loss, micro_batches, lr, show_progress, seed
                )
            except RuntimeError as error:
                # Another micro-batch size rounds differently, which --deterministic forbids.
                may_halve = rows > 1 and not backend.config.deterministic
                if not (is_out_of_memory(error) and may_halve and backend.can_redo_step):
                    raise
                backend.discard_gradients()
            release_cached_memory()  # only here, with the exception gone, are its tensors free
            self._seed_step()
            run.plan = run.plan.with_micro_batch(math.ceil(rows / 2))
            say(
                f"Out of memory in step {self.step + 1}: redoing it, and going on, with "
                f"{run.plan.micro_batch} row(s) at a time and the same global batch."
            )

    @property
    def step(self) -> int:
        """The steps completed, counting those before a resume and those that skipped the update."""
        return self.position.step

    @property
    def total_steps(self) -> int:
        return self.run.total_steps

    @property
    def is_finished(self) -> bool:
        is_at_the_end = self.step == self.total_steps or self.has_converged
        return is_at_the_end and not (self.was_abandoned or self.divergence)

    @property
    def is_healthy(self) -> bool:
        """Whether the weights are worth a checkpoint. This waits for the device."""
        return self.health.is_sound and not self.meter.skipped_in_a_row

    def _set_up(self, run: Run, callbacks: list[Callback]) -> None:
        self.run, self.callbacks = run, CallbackList(callbacks)
        self.model, self.objective = run.backend.model, run.loss.objective
        self.tokenizer = run.tokenizer
        self.rank, self.out_dir = run.world.rank, run.out_dir
        self.position = run.start
        self.should_stop = False  # set on any rank, it stops all ranks after this step
        # The GracefulStop callback sets these, to the same values on every rank.
        self.is_last_step, self.stop_reason, self.interrupted = False, "", False
        self.was_abandoned = False
        self.has_converged = False  # --early-stopping has ended the run
        self.health, self.divergence = Health(None), ""  # DivergenceGuard sets these
        self.between_micro_batches: Callable[[], None] = lambda: None
        self.meter = Meter(run)  # it makes each step's record
        self.latest_metrics: dict[str, Any] = {}  # the Logger callback fills it
        # The loader yields this rank's share of each step's rows, as a list of micro-batches.
        self._loader = self.resources.enter_context(closing(run.loader()))
        self._first_length = run.total_steps  # the bar's; --train-for may change the run's
        self._progress = self.resources.enter_context(
            progress("training", run.total_steps, self.step, percent=False)
        )

    def _seed_step(self) -> None:
        """Dropout depends on the step and the rank alone, so a resume needs no saved RNG state."""
        world = self.run.world
        seed = derive_seed(self.run.seed, "dropout", self.step + 1, world.data_rank)
        torch.manual_seed(seed)
        if world.row_ranks > 1:  # an objective must draw alike on the ranks that share its rows
            random.seed(seed)
            np.random.seed(seed % 2**32)

    def _advance(self, result: StepResult) -> None:
        self.position = replace(
            self.position,
            step=self.step + 1,
            cursor=self.position.cursor + self.run.plan.global_batch,  # the rows consumed so far
            tokens=self.position.tokens + result.counts["targets"],
        )
        self.meter.count_update(applied=result.applied)
        self._show_progress()

    def _show_progress(self, of_next_step: float = 0) -> None:
        done = (self.step + of_next_step) * self._first_length / self.total_steps
        self._progress(done, f"step {self.step}/{self.total_steps}  {self.meter.time_left}")
