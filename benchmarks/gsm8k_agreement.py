"""Our GSM8K answers beside lm-eval's: python -m benchmarks.gsm8k_agreement MODEL FILE N SHOTS

It needs `pip install lm-eval`. The harness runs its own task on transformers, in fp32. The first N
questions of FILE are the test split, and the others the train split that examples are drawn from.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import lm_eval
import yaml
from lm_eval.api.model import LM

from mindtrain.evaluation.gsm8k import is_right

FILTERS = {"flexible-extract": "acc", "strict-match": "acc_strict"}


class Reciting(LM):
    """It gives the solutions, often spoiled, so that there are right and wrong answers to score."""

    loglikelihood = loglikelihood_rolling = None

    def generate_until(self, requests):
        rng, texts = random.Random(0), []
        for solution in (request.doc["answer"] for request in requests):
            work, _, number = solution.rpartition("#### ")
            cut = solution[: rng.randrange(len(solution))]
            ends = ".", ".0", " or 7", "0"
            worded = f"{work}It is ${number}{rng.choice(ends)}"
            texts.append(rng.choice((solution + rng.choice(("", *ends)), work, cut, worded)))
        return texts


def harness(model: str | LM, files: dict, shots: int, **options) -> list[dict]:
    task = yaml.safe_load((Path(lm_eval.__file__).parent / "tasks/gsm8k/gsm8k.yaml").read_text())
    task |= {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": files}}
    results = lm_eval.simple_evaluate(model, tasks=[task], num_fewshot=shots, **options)
    return results["samples"]["gsm8k"]


def compare_scoring(file: str) -> None:
    rows = harness(Reciting(), {"test": file, "train": file}, 0)
    ours = [is_right(r["resps"][0][0], r["target"], r["filter"] == "strict-match") for r in rows]
    equal = sum(own == row["exact_match"] for own, row in zip(ours, rows, strict=True))
    print(f"{equal} of {len(rows)} verdicts on altered solutions are equal; {sum(ours)} say right")


def compare_answers(model: str, file: str, limit: int, shots: int) -> None:
    lines = Path(file).read_text().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as folder:
        files = {split: f"{folder}/{split}.jsonl" for split in ("test", "train")}
        Path(files["test"]).write_text("".join(lines[:limit]))
        Path(files["train"]).write_text("".join(lines[limit:]))
        words = ["eval", "--task", "gsm8k", "--checkpoint", model, "--data", files["test"]]
        words = [sys.executable, "-m", "mindtrain", *words, "--shots", str(shots), "--json"]
        ours = json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)
        weights = {"pretrained": model, "dtype": "float32"}
        rows = harness("hf", files, shots, model_args=weights, batch_size=10, device="cpu")
    texts = {row["doc_id"]: row["resps"][0] for row in rows}
    equal = sum(texts[number] == answers for number, answers in enumerate(ours["answers"]))
    print(f"{equal} of {ours['n']} answers are equal, character for character")
    for name, key in FILTERS.items():
        right = sum(row["exact_match"] for row in rows if row["filter"] == name)
        print(f"{name}: ours {ours[key]}, lm-eval {right / ours['n']}")


def main(model: str, file: str, limit: str, shots: str) -> None:
    compare_scoring(file)
    compare_answers(model, file, int(limit), int(shots))


if __name__ == "__main__":
    main(*sys.argv[1:])
