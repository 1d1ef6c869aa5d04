import json
import os
import random
from pathlib import Path

import pytest
import torch

import mindtrain
from tests.null_card.cases import Case, run_all
from tests.support import write_records

VOCABULARIES = (2048, 6400, 32000, 50304)
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def write_tokenizer(folder, size):
    """Of whole words, because no small text could train a vocabulary of a real model's size."""
    words = [*CONTROL_TOKENS, "<unk>", "user", "assistant"]
    words += [f"w{number}" for number in range(size - len(words))]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    description = {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": token, "special": True, **flags}
            for number, token in enumerate(CONTROL_TOKENS)
        ],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "vocab": {word: number for number, word in enumerate(words)},
            "unk_token": "<unk>",
        },
    }
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return folder


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("inputs"), random.Random(0)

    def text(most):
        return " ".join(f"w{rng.randrange(2000)}" for _ in range(rng.randint(1, most)))

    records = {
        "text": [{"text": text(900)} for _ in range(300)],
        "chats": [{"prompt": text(60), "response": text(300)} for _ in range(400)],
        "short_chats": [{"prompt": text(5), "response": text(5)} for _ in range(3000)],
        "pairs": [dict(prompt=text(60), chosen=text(300), rejected=text(300)) for _ in range(200)],  # noqa: C408
        "prompts": [{"prompt": [{"role": "user", "content": f"w{n} " * 90}]} for n in range(99)],
        "labelled": [
            {"prompt": text(60), "completion": text(300), "label": n % 2} for n in range(99)
        ],
        "gsm8k": [{"question": "w1 " * 40, "answer": "#### 1"}] * 3,
        "exam": [{"goal": "w1 " * 40, "sol1": "w2 w3", "sol2": "w4 w5 w6", "label": 0}] * 3,
    }
    made = {name: write_records(folder / f"{name}.jsonl", rows) for name, rows in records.items()}
    made |= {f"v{size}": write_tokenizer(folder / str(size), size) for size in VOCABULARIES}
    small = {"batch_size": 1, "max_seq_len": 16, "train_steps": 1, "train.eval_rows": 1}
    small |= {"tracker": "none", "tracking.picture": False, "device": "cpu"}
    small |= {"data": made["text"], "tokenizer": made["v6400"]}
    others = {"experts": {"model": "tiny-moe"}, "adapted": {"model": "tiny", "lora_rank": 4}}
    for name, settings in {"trained": {}, **others}.items():
        made[name] = folder / name
        mindtrain.fit(small | settings | {"out_dir": made[name]})
    pairs = {"objective": "reward", "data": made["pairs"], "max_seq_len": 128, "model": "tiny"}
    mindtrain.fit(small | pairs | {"out_dir": folder / "judge"})
    # A null card's samples are all alike, and a group of equal rewards would be skipped.
    (folder / "reward.py").write_text("def f(prompts): return list(range(len(prompts)))")
    return made | {"folder": folder, "judge": folder / "judge", "reward": folder / "reward.py"}


@pytest.fixture(scope="session")
def results(request, inputs, tmp_path_factory):
    """Of the cases of all selected tests, which share a few processes to save their start-up."""
    assert torch.version.cuda, "These tests need torch's CUDA build. Run launch/test-cuda.sh."
    parameters = (getattr(item, "callspec", None) for item in request.session.items)
    values = (value for spec in parameters if spec for value in spec.params.values())
    cases = list(dict.fromkeys(value for value in values if isinstance(value, Case)))
    found = run_all(cases, inputs, tmp_path_factory.mktemp("results"))
    if table := os.environ.get("NULL_CARD_RESULTS"):  # for the figures in the docs
        Path(table).write_text(json.dumps({str(case): seen for case, seen in found.items()}))
    return found


@pytest.fixture
def seen(results, case):
    assert "crashed" not in results[case], results[case]["crashed"]
    return results[case]
