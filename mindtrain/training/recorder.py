"""A run's training and evaluation records. Every call is collective."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mindtrain.backends.devices import card_name
from mindtrain.backends.memory import peak_memory
from mindtrain.checkpoint.manifest import Position
from mindtrain.console import say
from mindtrain.evaluation.grading import describe, grade
from mindtrain.evaluation.held_out import held_out_scores
from mindtrain.evaluation.multiple_choice import log_likelihoods
from mindtrain.model.matrices import flops_per_token
from mindtrain.objectives.contract import Forward
from mindtrain.planning.cards import recognise_card
from mindtrain.planning.plan import Plan
from mindtrain.tracking import lines
from mindtrain.tracking.metrics_file import Record, append_record
from mindtrain.tracking.trackers import Tracker
from mindtrain.training.keeping_track import write_native_options
from mindtrain.training.run import Run
from mindtrain.training.samples import sample_text
from mindtrain.training.step import Outcome

_HELD_OUT = ("loss", "perplexity", "bpb", "accuracy", "margin")


class Recorder:
    def __init__(self, run: Run, folder: Path, tracker: Tracker) -> None:
        self.latest: Record = {}
        self.note = ""  # for the progress bar
        self._run, self._folder, self._tracker = run, folder, tracker
        self._world = run.backend.world
        self._logged_position, self._logged_time = run.start, time.perf_counter()

    def log(self, position: Position, outcome: Outcome, lr: float) -> None:
        metrics = outcome.metrics(self._run.objective, self._world)
        before, now = self._logged_position, time.perf_counter()
        seconds = now - self._logged_time
        self._logged_position, self._logged_time = position, now
        record = {
            "step": position.step,
            **metrics,
            "lr": lr,
            "tokens": position.tokens,
            "tokens_per_s": (position.tokens - before.tokens) / seconds,
            **self._utilisation((position.cursor - before.cursor) / seconds),
            "skipped_steps": position.skipped_steps,
            **self._peak_memory(),
        }
        left = (self._run.last_step - position.step) * seconds / (position.step - before.step)
        self.note = lines.progress_note(record, left)
        self._write(record, lines.training_line(record, self._run.total_steps, left))

    def _utilisation(self, rows_per_second: float) -> dict[str, float]:
        """Of the cards' peak rate, where that is known for this precision."""
        card, settings = recognise_card(card_name(self._world.device)), self._run.backend.config
        if card is None or (settings.precision == "fp32" and settings.tf32):
            return {}
        model, length = self._run.config.model, self._run.blueprint.length
        flops = rows_per_second * length * flops_per_token(model, length)
        return {"mfu": flops / (card.flops(settings.precision) * self._world.size)}

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """For work that is not to count against tokens per second."""
        began = time.perf_counter()
        yield
        self._logged_time += time.perf_counter() - began

    def compare_memory(self, plan: Plan) -> None:
        """After the first step, which has all that later ones do."""
        if self._world.rank == 0:
            say(lines.memory_line(self.latest, plan.tensor_bytes, plan.peak_bytes))

    def note_failed_compilation(self) -> None:
        if self._world.rank == 0 and self._run.backend.compiler.failed:
            write_native_options(self._run, self._folder)

    def evaluate(self, position: Position, micro_batch: int) -> bool:
        """Whether the held-out perplexity is finite."""
        run, rows = self._run, self._run.config.train.eval_rows
        with run.backend.inference() as model:
            scores = held_out_scores(
                model, run.objective, run.data.val, run.tokenizer, self._world, micro_batch, rows
            )
            marks = self._sit_exams(model, micro_batch)
            if run.config.tracking.tracker != "none":
                name = f"samples/step-{position.step:08d}.txt"
                self._tracker.log_text(name, sample_text(run, model), position.step)
        record = {f"val_{name}": scores[name] for name in _HELD_OUT if name in scores}
        record = {"step": position.step, **record, **marks, **self._peak_memory()}
        self._write(record, lines.evaluation_line(record))
        return math.isfinite(scores["perplexity"])

    def _sit_exams(self, model: Forward, micro_batch: int) -> Record:
        run, marks = self._run, Record()
        sizes = run.config.model.max_positions, micro_batch * run.blueprint.length
        for task, questions in run.exams.items():
            scores = log_likelihoods(model, run.tokenizer, questions, self._world, *sizes)
            result = grade(questions, scores)
            marks |= {f"{task}_{key}": result[key] for key in ("acc", "acc_norm", "chance")}
            say(describe({"task": task} | result | {"subjects": {}}))
        return marks

    def _peak_memory(self) -> dict[str, int]:
        peaks = self._world.gather(peak_memory(self._world.device))
        return {key: max(peak[key] for peak in peaks) for key in peaks[0]}

    def _write(self, record: Record, line: str) -> None:
        self.latest |= record
        if self._world.rank == 0:
            append_record(self._folder, record)
            self._tracker.log(record)
            say(line)
