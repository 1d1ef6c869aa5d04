"""Our log-likelihoods beside lm-eval's: python -m benchmarks.harness_agreement MODEL TASK PATH N

It needs `pip install "lm-eval[api]"`. All get the same prompts, in fp32. The harness scores them
with transformers, and again through `mindtrain serve`.
"""

import sys
import time

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI

from benchmarks.harness import listening
from mindtrain.data.config import DataConfig
from mindtrain.evaluation.exams import read_exam
from mindtrain.evaluation.grading import grade
from mindtrain.evaluation.multiple_choice import log_likelihoods_on
from mindtrain.generation.config import EngineConfig
from mindtrain.generation.engine import Engine
from mindtrain.generation.loading import Loader
from mindtrain.interop.sources import open_source


def main(name: str, task: str, path: str, limit: str) -> None:
    questions = read_exam(task, DataConfig(paths=(path,)), limit=int(limit))
    source = open_source(name)
    engine = Engine(Loader("cpu").load(source), source.tokenizer(), EngineConfig())
    began, ours = time.perf_counter(), log_likelihoods_on(engine, questions, engine.context - 1)
    print(f"mindtrain, {time.perf_counter() - began:.0f} s: {grade(questions, ours)}")

    pairs = [
        (question.prompt, f" {choice}") for question in questions for choice in question.choices
    ]
    instances = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    flat = [score for scores in ours for score in scores]
    with listening(
        sys.executable, "-m", "mindtrain", "serve", "--checkpoint", name, "--device", "cpu"
    ) as client:
        url = str(client.base_url.join("/v1/completions"))
        harnesses = {
            "transformers": HFLM(name, dtype="float32", device="cpu", batch_size=16),
            "the server": LocalCompletionsAPI(base_url=url, model=name, batch_size=16),
        }
        for place, harness in harnesses.items():
            theirs = [score for score, _ in harness.loglikelihood(instances, disable_tqdm=True)]
            worst = max(abs(a - b) for a, b in zip(flat, theirs, strict=True))
            print(f"largest difference from lm-eval on {place}, of {len(pairs)}: {worst:.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
