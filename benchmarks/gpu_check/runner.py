"""Checks mindtrain on this machine's GPU, in stages, and writes a report. It installs nothing."""

import argparse
import json
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu_check import report, results
from benchmarks.gpu_check.processes import CHECKOUT, run_limited
from benchmarks.gpu_check.stages import STAGES, Stage
from benchmarks.gpu_check.supervision import Outcome, run_stage
from benchmarks.gpu_check.survey import REHEARSING, Survey

_SECONDS_TO_FINISH = 5  # to end the last stage's processes, and remove its files
_SHORTEST_SECOND_TURN = 15  # seconds; with less, it would only start torch
_LONGEST_SURVEY = 120  # seconds; the first import of torch from a network disk is slow
# These would point a stage at the job or the tracker of whoever started the check.
_NOT_INHERITED = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MLFLOW_TRACKING_URI")


def main(argv: Sequence[str] | None = None, stages: Sequence[Stage] = STAGES) -> int:
    options = _parse(argv, stages)
    deadline = time.monotonic() + 60 * options.minutes - _SECONDS_TO_FINISH
    stages = [stage for stage in stages if not options.stage or stage.name in options.stage]
    for number in (signal.SIGTERM, signal.SIGHUP):  # a stage is in no terminal's process group
        signal.signal(number, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
            verdicts = _check(stages, options.device, options.out, Path(folder), deadline)
    except KeyboardInterrupt:
        print(f"Interrupted. {options.out} has the stages that ended.", file=sys.stderr)
        return 130
    if verdicts == {results.SKIPPED}:
        print("Nothing was checked: every stage was skipped, and the report says why.")
    print(f"Wrote {options.out}.")
    return int(not verdicts.isdisjoint(results.BAD) or verdicts == {results.SKIPPED})


def _parse(argv: Sequence[str] | None, stages: Sequence[Stage]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("launch/gpu-check.sh", description=__doc__)
    add, names = parser.add_argument, [stage.name for stage in stages]
    add("--minutes", type=float, default=9, help="the whole check ends within these; default: 9")
    add("--stage", action="append", choices=names, help="only this one; repeat it for several")
    add("--out", type=Path, default=Path("gpu-report.md"), help="default: gpu-report.md")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses, at small sizes")
    options = parser.parse_args(argv)
    if not 0 < options.minutes < math.inf:
        parser.error("--minutes must be above 0.")
    try:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text("# GPU check\n\nNo stage has ended.\n", encoding="utf-8")
    except OSError as error:
        parser.error(f"cannot write {options.out}: {error.strerror}. Name another file by --out.")
    return options


def _check(stages: list[Stage], device: str, out: Path, folder: Path, deadline: float) -> set[str]:
    """The stages' verdicts."""
    env, is_simulated = _environment(device, folder), bool(os.environ.get("NULL_CARD"))
    survey = _survey(device, env, folder, min(deadline - time.monotonic(), _LONGEST_SURVEY))
    print(report.headline(survey, is_simulated).replace("**", ""), flush=True)
    if survey.cards:  # NCCL takes one rank for each card
        stages = [replace(stage, ranks=min(stage.ranks, len(survey.cards))) for stage in stages]
    waiting = (results.SKIPPED, "see above") if survey.obstacle else (results.NOT_REACHED, "")
    outcomes = dict.fromkeys(stages, Outcome.without_running(*waiting))
    to_run = [] if survey.obstacle else stages
    out.write_text(report.render(survey, is_simulated, outcomes), encoding="utf-8")

    def take_turn(stage: Stage, seconds: float) -> None:
        outcome = run_stage(stage, device, env, folder, seconds)
        outcomes[stage] = replace(outcome, seconds=outcomes[stage].seconds + outcome.seconds)
        out.write_text(report.render(survey, is_simulated, outcomes), encoding="utf-8")
        print(f"{stage.name}: {outcome.verdict} ({report.tally(outcome)})", flush=True)

    for index, stage in enumerate(to_run):
        share = stage.share / sum(later.share for later in to_run[index:])
        take_turn(stage, share * (deadline - time.monotonic()))
    # The shares are guesses, so a stage that was cut off gets as long again from what is left.
    for stage in to_run:
        left = deadline - time.monotonic()
        if outcomes[stage].was_cut_off and left >= _SHORTEST_SECOND_TURN:
            take_turn(stage, min(outcomes[stage].seconds, left))
    return {outcome.verdict for outcome in outcomes.values()}


def _environment(device: str, folder: Path) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    env.setdefault("MINDTRAIN_CACHE", str(folder / "cache"))
    if device == "cpu":  # at these sizes threads gain nothing, and on busy cores they spin
        env.setdefault("OMP_NUM_THREADS", "1")
    return env | {
        # The checkout is what is checked, whatever is installed.
        "PYTHONPATH": os.pathsep.join(filter(None, (str(CHECKOUT), env.get("PYTHONPATH")))),
        # DeepSpeed and the compiler look for the environment's own tools here.
        "PATH": os.pathsep.join((str(Path(sys.executable).parent), env.get("PATH", os.defpath))),
        "GPU_CHECK_FOLDER": str(folder),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
    }


def _survey(device: str, env: dict[str, str], folder: Path, seconds: float) -> Survey:
    file, log = folder / "survey.json", folder / "survey.log"
    words = [sys.executable, "-m", "benchmarks.gpu_check.survey", device, str(file)]
    status = run_limited(words, env, log, seconds)
    if status == 0:
        return Survey(**json.loads(file.read_text(encoding="utf-8")))
    ending = "ran out of time" if status is None else f"ended with status {status}"
    said = " ".join(log.read_text(encoding="utf-8", errors="replace").splitlines()[-3:])
    cure = "" if device == "cpu" else REHEARSING
    return Survey(f"Starting torch {ending}. {said} {cure}".strip())
