"""Writes a small task for reinforcement learning: python sorting.py FOLDER

`3142=` is to be answered with `1234`. sort.jsonl has prompts and answers, for SFT and for rewards,
and sort-pairs.jsonl has a right and a wrong answer to each, for a reward model.
"""

import json
import random
import sys
from pathlib import Path


def spoiled(answer: str, rng: random.Random) -> str:
    """Most have one wrong digit.

    A policy exploits whatever its reward model has never seen, so the rest are of any length, and
    some are not numbers.
    """
    wrong, is_wild = answer, rng.random() < 0.15
    while wrong == answer:
        if is_wild:
            letters = rng.choice([answer, answer, "0123456789abc="])
            wrong = "".join(rng.choices(letters, k=rng.randint(1, 7)))
        else:
            place = rng.randrange(4)
            wrong = answer[:place] + rng.choice("0123456789") + answer[place + 1 :]
    return wrong


def write(folder: Path, count: int = 5000) -> None:
    rng = random.Random(0)
    prompts, pairs = [], []
    for number in rng.sample(range(10_000), count):
        digits = f"{number:04d}"
        answer = "".join(sorted(digits))
        prompts.append({"prompt": f"{digits}=", "answer": answer})
        pairs.append({"prompt": f"{digits}=", "chosen": answer, "rejected": spoiled(answer, rng)})
    folder.mkdir(parents=True, exist_ok=True)
    for name, records in (("sort", prompts), ("sort-pairs", pairs)):
        lines = (json.dumps(record) + "\n" for record in records)
        (folder / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    write(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
