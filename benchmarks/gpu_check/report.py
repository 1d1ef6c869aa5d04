"""The report, in Markdown."""

import re
from collections import Counter
from collections.abc import Mapping

from benchmarks.gpu_check import results
from benchmarks.gpu_check.stages import Stage
from benchmarks.gpu_check.supervision import Outcome
from benchmarks.gpu_check.survey import Survey

_FIRST_LINES, _LAST_LINES, _LINE_WIDTH = 100, 100, 400
_ERROR = re.compile(r"[\w.]*(Error|Exception)\b")
_SHOWN_WITH_OUTPUT = (results.CRASHED, results.FAILED, results.OUT_OF_TIME)


def render(survey: Survey, is_simulated: bool, outcomes: Mapping[Stage, Outcome]) -> str:
    facts = {"Present": survey.present, "Absent": survey.absent}
    parts = [
        "# GPU check",
        headline(survey, is_simulated),
        "\n".join(f"- {label}: {'; '.join(items)}." for label, items in facts.items() if items),
        _table(
            ("stage", "verdict", "cases", "seconds"),
            [(s.name, o.verdict, tally(o), f"{o.seconds:.0f}") for s, o in outcomes.items()],
        ),
    ]
    late = [s.name for s, o in outcomes.items() if _needs_more_time(o)]
    if late and not survey.obstacle:
        flags = " ".join(f"--stage {name}" for name in late)
        parts.append(f"For what was not finished, run again with `{flags}`, or more `--minutes`.")
    for stage, outcome in outcomes.items():
        parts += _section(stage, outcome)
    return "\n\n".join(filter(None, parts)) + "\n"


def headline(survey: Survey, is_simulated: bool) -> str:
    if survey.obstacle:
        return f"**Nothing was checked, and no GPU took part.** {survey.obstacle}"
    if not survey.cards:
        return (
            "**No GPU took part.** This is a rehearsal on the CPU, at small sizes. It shows "
            "nothing about a card."
        )
    cards = ", ".join(f"{count} × {name}" for name, count in Counter(survey.cards).items())
    if is_simulated:
        return (
            f"**Simulated: no GPU took part.** This is a null card that stands for {cards}. Its "
            "kernels do nothing, so the numbers and times below mean nothing, and are not judged."
        )
    return f"On {cards}."


def tally(outcome: Outcome) -> str:
    counts = Counter(result.verdict for result in outcome.cases.values())
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.items())


def _needs_more_time(outcome: Outcome) -> bool:
    late = (results.OUT_OF_TIME, results.NOT_REACHED)
    return any(result.verdict in late for result in outcome.cases.values())


def _section(stage: Stage, outcome: Outcome) -> list[str]:
    rows, blocks = [], []
    for name, result in outcome.cases.items():
        line, _, more = result.detail.partition("\n")
        rows.append((name, result.verdict, line))
        text = more + (_shortened(result.output) if result.verdict in _SHOWN_WITH_OUTPUT else "")
        if text.strip():
            blocks.append(f"### {name}\n\n````text\n{text.rstrip()}\n````")
    title = f"## {stage.name}: {outcome.verdict}"
    return [title, f"Checks {stage.purpose}.", _table(("case", "verdict", "found"), rows), *blocks]


def _shortened(output: str) -> str:
    lines = [line[:_LINE_WIDTH] for line in output.splitlines()]
    if (omitted := len(lines) - _FIRST_LINES - _LAST_LINES) > 0:
        # Under a launcher, the error that caused the others is in the middle.
        errors = [line for line in lines[_FIRST_LINES:-_LAST_LINES] if _ERROR.match(line)]
        lines[_FIRST_LINES:-_LAST_LINES] = [
            f"[of {omitted:,} more lines, the errors:]",
            *errors[:9],
        ]
    return "\n".join(lines)


def _table(titles: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = (titles, ["---"] * len(titles), *rows)
    return "\n".join(f"| {' | '.join(c.replace('|', '/') for c in line)} |" for line in lines)
