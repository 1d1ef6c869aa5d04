import random

import pytest

from tests.support import write_records


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """For SFT too, which takes the chosen side."""
    rng = random.Random(0)
    records = [
        {
            "prompt": " ".join(rng.choices(["the cat", "a dog", "老师"], k=rng.randint(1, 4))),
            "chosen": "my friend sees " + rng.choice(["小猫", "a dog"]),
            "rejected": "the old sailor " * rng.randint(1, 3),
        }
        for _ in range(24)
    ]
    return write_records(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", records)
