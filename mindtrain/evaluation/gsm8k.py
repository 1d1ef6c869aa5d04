"""GSM8K, where the model writes its answers. It is asked and scored as in lm-evaluation-harness."""

import math
import random
import re
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mindtrain.console import progress, say
from mindtrain.data.config import DataConfig
from mindtrain.data.formats.document import BadRecord
from mindtrain.data.formats.readers import read_records
from mindtrain.errors import DataError
from mindtrain.evaluation.exams import example_file, scored_files
from mindtrain.evaluation.grading import wilson_interval, with_interval
from mindtrain.generation.config import SamplingConfig
from mindtrain.seeds import derive_seed

if TYPE_CHECKING:
    from mindtrain.generation.engine import Engine

STOPS = ("Question:", "</s>", "<|im_end|>")
_STRICT = re.compile(r"#### (-?[0-9.,]+)")
_FLEXIBLE = re.compile(r"-?[$0-9.,]{2,}|-?[0-9]+")
_EXAMPLES_SEED = 1234  # the harness's


class Problem(NamedTuple):
    question: str
    solution: str
    examples: Sequence["Problem"] = ()

    @property
    def prompt(self) -> str:
        solved = "".join(f"{example.prompt} {example.solution}\n\n" for example in self.examples)
        return f"{solved}Question: {self.question}\nAnswer:"

    @property
    def messages(self) -> list[dict[str, str]]:
        texts = [text for example in self.examples for text in example[:2]] + [self.question]
        return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def read_problems(config: DataConfig, shots: int, limit: int | None) -> list[Problem]:
    problems, draw = list[Problem](), random.Random(_EXAMPLES_SEED)
    for file in scored_files("gsm8k", config):
        own = _read(file, config)
        train = example_file("gsm8k", file) if shots else None
        if shots and not train:
            say(f"There is no train split for {file.name}: its other questions are the examples.")
        pool, count = (_read(train, config), shots) if train else (own, shots + 1)
        if shots and len(pool) < count:
            raise DataError(f"There are too few examples for {file}. Lower --shots.")
        for problem in own[: limit and limit - len(problems)]:
            drawn = [e for e in draw.sample(pool, count if shots else 0) if train or e != problem]
            problems.append(problem._replace(examples=drawn[:shots]))
    if not problems:
        raise DataError(f"There is no question in {', '.join(config.paths)}. Name GSM8K's files.")
    return problems


def _read(file: Path, config: DataConfig) -> list[Problem]:
    problems = []
    for record in read_records(file, config, ("question", "prompt")):
        if isinstance(record, BadRecord):
            say(f"Skipped {file} line {record.line}: {record.message}")
            continue
        question, answer = (
            next((record.fields[key] for key in keys if record.fields.get(key) is not None), None)
            for keys in (("question", "prompt"), ("answer", "gold"))
        )
        if not isinstance(question, str) or not isinstance(answer, str | int | float):
            raise DataError(
                f"{file}, line {record.line}: a question of GSM8K's has `question` and `answer`, "
                "or `prompt` and `gold`. Check --task."
            )
        problems.append(
            Problem(question, str(answer) if isinstance(answer, str) else f"#### {answer:.15g}")
        )
    return problems


def write_answers(
    engine: "Engine",
    prompts: list[list[int]],
    sampling: SamplingConfig,
    samples: int,
    ends: Sequence[int],
) -> list[list[str]]:
    from mindtrain.generation.request import Request

    requests = (
        Request(ids, replace(sampling, seed=derive_seed(sampling.seed or 0, number, index)), ends)
        for number, ids in enumerate(prompts)
        for index in range(samples)
    )
    texts, cut = [], 0
    with progress("answering", len(prompts) * samples) as report:
        for completion in engine.run(requests):
            texts.append(completion.text)
            cut += completion.finish == "length"
            report(len(texts))
    if cut:
        say(f"{cut:,} of {len(texts):,} answers were cut off. See --max-new-tokens.")
    return [texts[start : start + samples] for start in range(0, len(texts), samples)]


def is_right(text: str, solution: str, strict: bool) -> bool:
    """Strictly, the answer is the number after `####`. Otherwise it is the last number."""
    found = _STRICT.findall(text)[:1] if strict else _FLEXIBLE.findall(text)[-1:]
    return bool(found) and _bare(found[0]) == _bare(solution)


def _bare(answer: str) -> str:
    return re.sub(r"\.$", "", re.sub("[,$]", "", answer).rpartition("#### ")[2]).lower()


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of the samples include a right one, which is unbiased (Chen et al.)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def grade_answers(problems: list[Problem], answers: list[list[str]]) -> dict[str, Any]:
    """The intervals count questions, since the samples of one are not independent."""
    count, samples = len(problems), len(answers[0])
    right, strictly = (
        [
            sum(is_right(t, p.solution, strict) for t in texts)
            for p, texts in zip(problems, answers, strict=True)
        ]
        for strict in (False, True)
    )
    sizes = sorted({samples, *(2**n for n in range(samples.bit_length()))})
    passes = {f"pass@{k}": statistics.fmean(pass_at(k, c, samples) for c in right) for k in sizes}
    scores = {"acc": passes["pass@1"], "acc_strict": statistics.fmean(strictly) / samples} | passes
    intervals = {f"{k}_interval": list(wilson_interval(v, count)) for k, v in scores.items()}
    # Scripts read these two of every task.
    usual = {"acc_norm": scores["acc"], "chance": 0.0}
    return {"n": count, "samples": samples, **scores, **intervals, **usual, "answers": answers}


def describe(result: dict[str, Any]) -> str:
    labels = {"acc": "acc, by the last number", "acc_strict": "acc_strict, after ####"}
    if result["samples"] > 1:
        labels |= {key: key for key in result if re.fullmatch(r"pass@\d+", key)}
    lines = [f"gsm8k: {result['n']:,} questions, {result['samples']} sample(s) each; 95% intervals"]
    for key, label in labels.items():
        lines.append(f"  {label:<26}{with_interval(result, key)}")
    return "\n".join(lines)
