"""What a stage tells the runner: a file of records, which outlives a crash."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

OK, SKIPPED, NOT_JUDGED = "ok", "skipped", "not judged"
FAILED, CRASHED, OUT_OF_TIME, NOT_REACHED = "FAILED", "CRASHED", "OUT OF TIME", "not reached"
RUNNING = "running"
BAD = (CRASHED, FAILED, OUT_OF_TIME, NOT_REACHED)  # the worst first


class Verdict(Exception):
    """Ends a case with another verdict than ok. The message is its detail."""

    verdict = FAILED


class Failed(Verdict):
    pass


class WrongNumbers(Failed):
    """A failure that means nothing on a simulated card."""


class Skipped(Verdict):
    verdict = SKIPPED


@dataclass(frozen=True)
class Result:
    verdict: str
    detail: str = ""  # a line for the table, and then any more for a block of its own
    output: str = ""  # added by the runner


def record(file: Path, case: str, result: Result) -> None:
    with file.open("a", encoding="utf-8") as records:
        records.write(json.dumps([case, result.verdict, result.detail]) + "\n")


def read_results(file: Path) -> dict[str, Result]:
    """The latest for each case, in the order of their first mention."""
    results = {}
    for line in file.read_text(encoding="utf-8").splitlines() if file.exists() else ():
        with suppress(ValueError):  # a kill can cut a line short
            case, *rest = json.loads(line)
            results[case] = Result(*rest)
    return results


def heading(case: str) -> str:
    """Starts a case's part of the stage's output."""
    return f"=== {case} ===\n"
