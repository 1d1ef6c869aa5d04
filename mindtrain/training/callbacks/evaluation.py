"""Held-out scores, exams and text samples during a run."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mindtrain.console import say
from mindtrain.constants import IGNORED
from mindtrain.evaluation.grading import describe, grade
from mindtrain.evaluation.held_out import held_out_scores
from mindtrain.evaluation.multiple_choice import log_likelihoods
from mindtrain.generation.config import SamplingConfig
from mindtrain.generation.sampling import choose_tokens, last_logits
from mindtrain.objectives.episodes import summarise
from mindtrain.objectives.language_model import Forward
from mindtrain.rollouts.collector import Collector
from mindtrain.tracking.metrics_file import Record
from mindtrain.training.callbacks.base import Callback, is_due
from mindtrain.training.metrics import LazyRecord
from mindtrain.training.run import Run

if TYPE_CHECKING:
    from mindtrain.training.trainer import Trainer

_NOT_LOGGED = ("tokens", "balance_loss", "expert_load", "expert_load_max")
_SAMPLE_TOKENS, _SHORTEST_PROMPT = 32, 8


class Evaluator(Callback):
    """It runs after the step's checkpoint is saved, because an evaluation can take long."""

    takes_lazy_records = True

    def __init__(self, every: int, rows: int | None) -> None:
        self._every, self._rows = every, rows
        self._evaluated_step = -1
        self._resumes_after_evaluation = self._has_evaluated = False

    def on_start(self, trainer: Trainer) -> None:
        run = trainer.run
        is_trained = run.source or run.collector  # so that its ending can show what it has gained
        if run.owes_evaluation or (is_trained and not trainer.step):
            self._evaluate(trainer)
        elif run.resumed and run.start_evaluation and not self._resumes_after_evaluation:
            # The callbacks' states were saved before this evaluation, so they get it again.
            for name, callback in trainer.callbacks.by_name().items():
                if run.resumed.state_of(name):
                    callback.on_evaluate(trainer, dict(run.start_evaluation))

    def on_step(self, trainer: Trainer, record: LazyRecord) -> None:
        is_cut_short = trainer.step < trainer.run.stop_at_step or trainer.divergence
        is_hurried = trainer.stop_reason and is_cut_short
        if (trainer.is_last_step or is_due(trainer.step, self._every)) and not is_hurried:
            self._evaluate(trainer)

    def on_end(self, trainer: Trainer) -> None:
        self._has_evaluated = self._evaluated_step == trainer.step

    def state_dict(self) -> dict[str, Any]:
        """A step is saved after its evaluation if it is the best, or if that has ended the run."""
        return {"has_evaluated": True} if self._has_evaluated else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._resumes_after_evaluation = state["has_evaluated"]

    def _evaluate(self, trainer: Trainer) -> None:
        run, record = trainer.run, Record(step=trainer.step)
        self._evaluated_step = trainer.step
        with trainer.meter.pause_timer():
            if run.collector:
                record |= _held_out_rewards(run, run.collector, trainer.step, self._rows)
            else:
                record |= _held_out_losses(run, self._rows)
            if run.exams:
                with run.backend.inference() as model:
                    record |= _exam_scores(run, model)
            self._has_evaluated = True
            trainer.callbacks.on_evaluate(trainer, record | trainer.meter.peak_memory())
            self._has_evaluated = False


def _held_out_losses(run: Run, limit: int | None) -> Record:
    with run.backend.inference() as model:
        rest = run.tokenizer, run.world, run.plan.micro_batch, limit
        scores = held_out_scores(model, run.loss, run.data.val, *rest)
        record = {f"val_{k}": score for k, score in scores.items() if k not in _NOT_LOGGED}
        for source, rows in run.data.val_by_source.items():
            scores = held_out_scores(model, run.loss, rows, *rest)
            record |= {f"val_{key}/{source}": scores[key] for key in ("loss", "bpb")}
    return record


def _held_out_rewards(run: Run, collector: Collector, step: int, limit: int | None) -> Record:
    rows = itertools.islice(run.data.val, limit)
    prompts = [int(row.sequences[0]) for row in rows if row.sequences is not None]
    scores = summarise(collector.held_out(prompts, step)) | {"prompts": len(prompts)}
    return {f"val_{key}": score for key, score in scores.items()}


def _exam_scores(run: Run, model: Forward) -> Record:
    scores, sizes = Record(), (run.plan.model.max_positions, run.plan.micro_batch * run.plan.length)
    for task, questions in run.exams.items():
        result = grade(
            questions, log_likelihoods(model, run.tokenizer, questions, run.world, *sizes)
        )
        scores |= {f"{task}_{key}": result[key] for key in ("acc", "acc_norm", "chance")}
        say(describe({"task": task} | result | {"subjects": {}}))
    return scores


class Sampler(Callback):
    """At each evaluation, it continues the start of a held-out row, for those who watch."""

    def __init__(self, log_sample: Callable[[str, str, int], None], context: int) -> None:
        self._log_sample, self._context = log_sample, context

    def on_evaluate(self, trainer: Trainer, record: dict[str, Any]) -> None:
        run, tokenizer, row = trainer.run, trainer.tokenizer, trainer.run.data.val[0]
        first_target = int(np.argmax(row.targets != IGNORED))
        prompt = row.input_ids[: max(_SHORTEST_PROMPT, first_target + 1)].tolist()
        ids, generator = list(prompt), random.Random(0)
        with run.backend.inference() as model:
            for _ in range(_SAMPLE_TOKENS):  # each pass is collective, so none stops early
                window = torch.tensor([ids[-self._context :]], device=run.world.device)
                logits = model(window, head=last_logits)["logits"][:, : tokenizer.vocab_size]
                logits = logits.float().cpu().nan_to_num()
                ids += choose_tokens(logits, [SamplingConfig()], [generator.random()]).tolist()
        self._log_sample(
            tokenizer.decode(prompt), tokenizer.decode(ids[len(prompt) :]), trainer.step
        )
