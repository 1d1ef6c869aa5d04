import json
import random

import pytest

from mindtrain.tokenizer.training import train_tokenizer


@pytest.fixture(scope="session")
def documents():
    """Made-up English, Chinese and code."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 7))) for _ in range(300)]
    hanzi = [chr(0x4E00 + i) for i in range(1500)]

    def document():
        prose = " ".join(rng.choices(words, k=rng.randint(3, 40)))
        chinese = "".join(rng.choices(hanzi, k=rng.randint(0, 20)))
        return f"{prose}.\n\n{chinese}。\ndef {rng.choice(words)}():\n        return 1"

    return [document() for _ in range(200)]


@pytest.fixture(scope="session")
def tokenizer(documents):
    return train_tokenizer(documents, 600)


@pytest.fixture
def jsonl(tmp_path):
    def write(name, texts):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return str(path)

    return write


@pytest.fixture
def reference_stream(tokenizer):
    return lambda texts: [i for text in texts for i in [*tokenizer.encode(text), tokenizer.eos_id]]
