"""Our log-likelihoods beside lm-eval's: python -m benchmarks.harness_agreement MODEL TASK PATH N

It needs `pip install lm-eval`. Both get the same prompts, in fp32.
"""

import sys
import time

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import mindtrain
from mindtrain.backends.world import World
from mindtrain.data.config import DataConfig
from mindtrain.evaluation.exams import read_exam
from mindtrain.evaluation.grading import grade
from mindtrain.evaluation.multiple_choice import log_likelihoods


@torch.no_grad()
def main(name: str, task: str, path: str, limit: str) -> None:
    questions = read_exam(task, DataConfig(paths=(path,)), limit=int(limit))
    model, tokenizer = mindtrain.load(name)
    began, world = time.perf_counter(), World(torch.device("cpu"))
    ours = log_likelihoods(model, tokenizer, questions, world, model.config.max_positions, 4096)
    print(f"mindtrain, {time.perf_counter() - began:.0f} s: {grade(questions, ours)}")

    pairs = [
        (question.prompt, f" {choice}") for question in questions for choice in question.choices
    ]
    harness = HFLM(name, dtype="float32", device="cpu", batch_size=16)
    theirs = harness.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs], True)
    flat = [score for scores in ours for score in scores]
    worst = max(abs(a - b) for a, (b, _) in zip(flat, theirs, strict=True))
    print(f"largest difference from lm-eval in {len(pairs)} log-likelihoods: {worst:.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
