import json

import pytest
import torch

import mindtrain
from mindtrain.generation.config import SamplingConfig
from mindtrain.generation.sampling import choose_token
from mindtrain.generation.streaming import stream_text
from tests.support import command


def test_greedy_text_is_the_argmax_of_whole_passes(trained, capsys):
    model, tokenizer = mindtrain.load(trained)
    ids, expected = tokenizer.encode("the cat"), []
    while len(expected) < 12:
        token = int(model(torch.tensor([ids + expected]))[0, -1].argmax())
        if token == tokenizer.eos_id:
            break
        expected.append(token)
    words = ["generate", "--checkpoint", trained, "--prompt", "the cat", "--temperature", 0]
    result = json.loads(command(capsys, *words, "--max-new-tokens", 12, "--json")[1])
    assert expected
    assert result == {"token_ids": expected, "text": tokenizer.decode(expected)}
    assert command(capsys, *words, "--max_new_tokens", 12)[1] == f"the cat{result['text']}\n"


def test_a_seed_fixes_the_text(trained, capsys):
    words = ["generate", "--checkpoint", trained, "--temperature", 2, "--prompt", "--x", "--seed"]
    first, again, other = (command(capsys, *words, seed)[1] for seed in (1, 1, 2))
    assert first == again != other
    assert first.startswith("--x")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"top_p": 1}, [0.15, 0.5, 0.05, 0.3]),
        ({"top_p": 0.7}, [0, 0.625, 0, 0.375]),
        ({"top_p": 1, "top_k": 3}, [0.158, 0.526, 0, 0.316]),
        ({"top_p": 1, "temperature": 0.5}, [0.062, 0.685, 0.007, 0.247]),
    ],
)
def test_sampling_follows_the_filtered_distribution(settings, expected):
    config, generator = SamplingConfig(**{"temperature": 1} | settings), torch.Generator()
    logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log()
    draws = torch.tensor([choose_token(logits, config, generator) for _ in range(3000)])
    assert (draws.bincount(minlength=4) / 3000).tolist() == pytest.approx(expected, abs=0.03)


def test_streaming_never_splits_a_character(trained):
    _, tokenizer = mindtrain.load(trained)
    ids = tokenizer.encode("龘🙂")
    assert len(ids) == 7
    assert list(stream_text(tokenizer, tokenizer.encode("饕餮盛宴"), ids)) == ["龘", "🙂"]
