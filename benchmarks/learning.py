"""Whether reinforcement learning learns, with its defaults: python -m benchmarks.learning [SEEDS]

The tasks have four digits, to be sorted or reversed. Each start is a few steps of SFT, and the
accuracy is that of greedy answers to 200 held-out prompts.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import mindtrain
from benchmarks.harness import machine
from mindtrain.console import quietly
from tests.sorting import QUIET, weak_start, write_task
from tests.support import series, write_records

STEPS = {"grpo": 600, "ppo": 400}


def start_below(accuracy: float, data: Path, folder: Path, seed: int) -> Path:
    """Returns the longest of some SFT runs that stays below this accuracy."""
    best = None
    for steps in range(14, 100, 3):
        start = weak_start(data, folder / f"sft-{steps}", steps, seed=seed)
        if reinforce(data, start, folder / f"probe-{steps}", train_steps=1)[0] >= accuracy:
            break
        best = start
    return best


def reinforce(data: Path, start: Path, out: Path, **settings) -> list[float]:
    recipe = {"objective": "grpo", "reward": "exact", "max_new_tokens": 8, "batch_size": 16}
    files = {"data": data, "init_from": start, "out_dir": out, "eval_every": 0, "log_every": 50}
    mindtrain.fit(QUIET | recipe | files | settings)
    return series(out, "val_reward/exact")


def report(label: str, *arguments, **settings) -> None:
    began = time.perf_counter()
    first, *_, last = reinforce(*arguments, **settings)
    print(f"{label}: {first:.3f} to {last:.3f} in {time.perf_counter() - began:.0f} s", flush=True)


def against_a_reward_model(data: Path, pairs: Path, start: Path, folder: Path, seed: int) -> None:
    recipe = {"objective": "reward", "max_seq_len": 32, "batch_size": 32, "train_steps": 1200}
    files = {"data": pairs, "init_from": start, "out_dir": folder / "judge"}
    result = mindtrain.fit(QUIET | recipe | files | {"data.val_fraction": 0.1, "seed": seed})
    label = f"a reward model of accuracy {result['val_accuracy']:.3f}, and PPO against it"
    settings = {"objective": "ppo", "train_steps": 200, "seed": seed}
    report(label, data, start, folder / "judged", reward=[folder / "judge", "exact=0"], **settings)


def main(seeds: str = "3") -> None:
    print(machine("cpu"))
    with tempfile.TemporaryDirectory() as scratch, quietly():
        sort, pairs = write_task(Path(scratch), 5000)
        prompts = [json.loads(line)["prompt"] for line in sort.read_text().splitlines()]
        reverse = [{"prompt": prompt, "answer": prompt[-2::-1]} for prompt in prompts]
        tasks = {"sort": sort, "reverse": write_records(Path(scratch, "reverse.jsonl"), reverse)}
        for task, data in tasks.items():
            for seed in range(int(seeds)):
                folder = Path(scratch, f"{task}-{seed}")
                start = start_below(0.3, data, folder, seed)
                for name, steps in STEPS.items():
                    settings = {"objective": name, "train_steps": steps, "seed": seed}
                    report(f"{task}, seed {seed}, {name}", data, start, folder / name, **settings)
                if task == "sort":
                    against_a_reward_model(data, pairs, start, folder, seed)


if __name__ == "__main__":
    main(*sys.argv[1:])
