"""Accuracy, beside what guessing would give."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from mindtrain.evaluation.questions import Question

_Z = statistics.NormalDist().inv_cdf(0.975)
Scored = tuple[Question, list[float]]


def grade(questions: Sequence[Question], scores: Sequence[list[float]]) -> dict[str, Any]:
    """The overall score is a mean over questions, not over subjects."""
    scored, subjects = list(zip(questions, scores, strict=True)), defaultdict(list)
    for pair in scored:
        subjects[pair[0].subject].append(pair)
    by_subject = {name: _summary(some) for name, some in subjects.items() if name}
    return _summary(scored) | {"subjects": by_subject}


def _summary(scored: list[Scored]) -> dict[str, Any]:
    count = len(scored)
    chance = statistics.fmean(1 / len(question.choices) for question, _ in scored)
    summary: dict[str, Any] = {"n": count, "chance": chance}
    for name, by_length in (("acc", False), ("acc_norm", True)):
        share = sum(_choice(*pair, by_length) == pair[0].answer for pair in scored) / count
        low, high = wilson_interval(share, count)
        summary |= {name: share, f"{name}_interval": [low, high]}
        summary[f"{name}_like_guessing"] = low <= chance <= high
    right = statistics.fmean(scores[question.answer] for question, scores in scored)
    return summary | {"answer_log_likelihood": right}


def _choice(question: Question, scores: list[float], by_length: bool) -> int:
    if by_length:  # The length is in characters, as in lm-evaluation-harness.
        scores = [s / max(1, len(text)) for s, text in zip(scores, question.choices, strict=True)]
    return scores.index(max(scores))


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """Returns the 95% interval. Unlike two standard errors, it also holds for few questions."""
    spread = _Z * math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2)
    centre, scale = share + _Z**2 / (2 * count), 1 + _Z**2 / count
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def describe(result: dict[str, Any]) -> str:
    rows = (result["subjects"] if len(result["subjects"]) > 1 else {}) | {result["task"]: result}
    width = max(map(len, rows))
    lines = [f"{'':<{width}}{'n':>7}  {'acc (95% interval)':<24}{'acc_norm':<24}chance"]
    for name, row in rows.items():
        scores = "".join(f"{with_interval(row, key):<24}" for key in ("acc", "acc_norm"))
        lines.append(f"{name:<{width}}{row['n']:>7,}  {scores}{row['chance']:.1%}")
    if unclear := [key for key in ("acc", "acc_norm") if result[f"{key}_like_guessing"]]:
        lines.append(
            f"With {result['n']:,} questions, this {' and '.join(unclear)} cannot be told from "
            "guessing: chance lies inside the interval."
        )
    return "\n".join(lines)


def with_interval(row: dict[str, Any], key: str) -> str:
    low, high = row[f"{key}_interval"]
    return f"{row[key]:.1%} ({100 * low:.1f} to {100 * high:.1f})"
