"""Writes a small task for reinforcement learning: python sorting.py FOLDER

`3142=` is to be answered with `1234`. sort.jsonl has prompts and answers, for SFT and for rewards,
and sort-pairs.jsonl has a right and a wrong answer to each, for a reward model.
"""

import json
import random
import sys
from pathlib import Path


def write(folder: Path, count: int = 5000) -> None:
    rng = random.Random(0)
    prompts, pairs = [], []
    for number in rng.sample(range(10_000), count):
        digits = f"{number:04d}"
        wrong = list(answer := "".join(sorted(digits)))
        place = rng.randrange(4)
        wrong[place] = rng.choice([digit for digit in "0123456789" if digit != answer[place]])
        prompts.append({"prompt": f"{digits}=", "answer": answer})
        pairs.append({"prompt": f"{digits}=", "chosen": answer, "rejected": "".join(wrong)})
    folder.mkdir(parents=True, exist_ok=True)
    for name, records in (("sort", prompts), ("sort-pairs", pairs)):
        lines = (json.dumps(record) + "\n" for record in records)
        (folder / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    write(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
