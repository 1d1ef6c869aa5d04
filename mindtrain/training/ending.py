"""What a run says at its end: how it went, and what to do next."""

import shlex
import statistics
from collections.abc import Iterator

from mindtrain.backends.launcher import Launch
from mindtrain.console import format_quantity
from mindtrain.data.chat.packing import PackedRows
from mindtrain.planning.length import FEWEST_STEPS, too_few_steps
from mindtrain.tracking.comparison import History
from mindtrain.training.run import Run

_FEW_EXAMPLES = 10  # A held-out score on fewer is mostly chance.
_CLEAR_CHANGE = 0.02  # of a loss
_WORSE = "the model has got worse on the held-out data. Lower --lr"


def stopped_message(run: Run, step: int, reason: str) -> str:
    stopped, where = f"Stopped after step {step} {reason}".rstrip(), shlex.quote(str(run.out_dir))
    if run.scoring_stopped:
        stopped = f"Stopped while scoring the data {run.scoring_stopped.how}"
    elif step == run.start.step:  # nothing new was saved
        if not run.resumed:
            return f"{stopped}. To start again, add --resume --out-dir {where}"
        where = shlex.quote(str(run.resumed.folder))
    if run.components:
        return f"{stopped}. To go on, run it again with `resume` set to {where}"
    return f"{stopped}. To go on: {Launch.detect().program} fit --resume {where}"


def finished_message(run: Run, steps: int) -> str:
    history = History.read(run.out_dir, "", {})
    lines, problem = (
        list(_before_and_after(run, history)),
        _why_nothing_learned(run, history, steps),
    )
    if problem:
        return "\n".join((*lines, f"Finished, but {problem}.", f"To look at it: {_use(run)}"))
    return "\n".join((*lines, f"Done. {_next_step(run)}"))


def _before_and_after(run: Run, history: History) -> Iterator[str]:
    key = "reward" if run.reinforcement else "loss"
    held_out, training = history.series(f"val_{key}"), history.series(key)
    if 0 not in held_out or len(held_out) < 2:
        return
    if len(training) > 1:
        last = statistics.fmean(history.latest(key))
        yield f"Training {key}: {training[min(training)]:.4f} at first, {last:.4f} at the end."
    line = f"Held-out {key}: {held_out[0]:.4f} before, {held_out[max(held_out)]:.4f} after"
    if len(accuracy := history.series("val_accuracy")) > 1 and 0 in accuracy:
        line += f" (accuracy {accuracy[max(accuracy)]:.0%})"
    val = run.data.val
    if isinstance(val, PackedRows) and val.count < _FEW_EXAMPLES:
        line += (
            f", on only {format_quantity(val.count, val.noun)}. For a surer figure, give --val-data"
        )
    yield f"{line}."
    is_worse = held_out[max(held_out)] > (1 + _CLEAR_CHANGE) * held_out[0]
    if key == "loss" and is_worse and len(training) > 1 and last < training[min(training)] / 2:
        yield (
            "The model has learned its data by heart, and does worse on other data. That suits "
            "facts. To teach a style or a skill, give fewer --epochs, or more data."
        )


def _why_nothing_learned(run: Run, history: History, steps: int) -> str:
    problem = _of_rewards(history) if run.reinforcement else _of_losses(run, history)
    return too_few_steps(steps) if steps < FEWEST_STEPS and problem != _WORSE else problem


def _of_rewards(history: History) -> str:
    held_out = history.series("val_reward")
    if len(held_out) > 1 and 0 in held_out and held_out[max(held_out)] <= held_out[0]:
        return (
            "the held-out reward has not risen. Look at the samples in samples.jsonl, train for "
            "longer, or if it fell, lower --lr or raise --kl-coef"
        )
    return ""


def _of_losses(run: Run, history: History) -> str:
    training, held_out = history.series("loss"), history.series("val_loss")
    if not (training and held_out) or "objective" in run.components:  # Its loss may be anything.
        return ""
    first, last = training[min(training)], statistics.fmean(history.latest("loss"))
    before, after = held_out.get(0, first), held_out[max(held_out)]
    # Held-out data may be unlike the rest, so a fall of the training loss counts too. A new
    # model's first batch is as bad as any other, and a trained one's may be so by chance.
    clear_fall = 0.5 if 0 in held_out else 0.9
    if last < clear_fall * first or after < (1 - _CLEAR_CHANGE / 2) * before:
        return ""
    if after > (1 + _CLEAR_CHANGE) * before and (0 in held_out or last > first):
        return _WORSE
    higher = f"--lr {3 * run.plan.optimizer.config.lr:.1g}"
    better = ", or start from a better model" if 0 in held_out else ""
    return f"the loss has hardly fallen. Train for longer, try {higher}{better}"


def _next_step(run: Run) -> str:
    if "model" in run.components:
        return f"Open it with {_use(run)}"
    if run.settings["objective"]["name"] == "reward" and "objective" not in run.components:
        where = shlex.quote(str(run.out_dir))
        return f"To train against it, give --objective grpo or ppo, and --reward {where}"
    return f"Try it: {_use(run)}"


def _use(run: Run) -> str:
    where = shlex.quote(str(run.out_dir))
    if "model" in run.components:
        return f"mindtrain.load({str(run.out_dir)!r}, model=YOUR_SPEC)"
    if run.settings["objective"]["name"] == "reward":
        return f"mindtrain report {where}"
    if run.data.train.is_packed and run.tokenizer.chat_template:
        return f"mindtrain chat --checkpoint {where}"
    return f'mindtrain generate --checkpoint {where} --prompt "The"'
