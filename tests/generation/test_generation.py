import json

import pytest
import tokenizers
import torch

import mindtrain
from mindtrain.generation.config import SamplingConfig
from mindtrain.generation.sampling import choose_tokens, last_logits
from mindtrain.generation.text import Continuation
from mindtrain.kernels.choice import Kernels
from mindtrain.kernels.loss import HeadInputs
from mindtrain.tokenizer.loading import load_tokenizer
from tests.support import command, last_checkpoint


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
    config = SamplingConfig(**{"temperature": 1} | settings)
    logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log().expand(3000, -1)
    draws = choose_tokens(logits, [config] * 3000, torch.rand(3000).tolist())
    assert (draws.bincount(minlength=4) / 3000).tolist() == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.97), (300, 1.0), (700, 0.5), (0, 0.01)])
def test_a_wide_nucleus_is_that_of_transformers(top_k, top_p):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits, count = torch.randn(1, 1000) / 2, 8000
    kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 1000)(None, logits / 0.7))
    # Other rows' settings must not matter, and the draws cover [0, 1] evenly.
    others = [SamplingConfig(top_k=900), SamplingConfig(temperature=0), SamplingConfig(top_p=1)]
    configs = [SamplingConfig(temperature=0.7, top_k=top_k, top_p=top_p)] * count + others[
        top_k == 0 :
    ]
    draws = torch.linspace(0, 1, count).tolist() + [0.5] * (len(configs) - count)
    chosen = choose_tokens(logits.expand(len(configs), -1), configs, draws)[:count]
    shares = chosen.bincount(minlength=1000) / count
    assert (shares > 0).equal(kept[0].isfinite())
    torch.testing.assert_close(shares, kept[0].softmax(0), atol=2 / count, rtol=0)


@pytest.mark.parametrize("name", ["ours", "HuggingFaceTB/SmolLM2-135M"])
def test_streamed_text_is_the_whole_text_at_a_steady_cost(name, trained, hub, monkeypatch):
    tokenizer = load_tokenizer(
        last_checkpoint(trained) if name == "ours" else hub(name, "tokenizer*")
    )
    text, decode, sizes = " the cat  龘🙂 看见\n老师。\ufffd a" * 60, tokenizer.decode, []
    ids = tokenizer.encode(text)
    assert b"".join(map(tokenizer.bytes_of, ids)) == text.encode()
    monkeypatch.setattr(tokenizer, "decode", lambda ids: sizes.append(len(ids)) or decode(ids))
    stream = Continuation(tokenizer, tokenizer.encode("饕餮"))
    assert "".join(map(stream.add, ids)) == text
    assert max(sizes) < 30
    for _ in range(500):  # These bytes never make a character.
        stream.add(tokenizer.encode("龘")[-1])
    assert max(sizes) <= 64


def test_streaming_never_splits_a_character(trained):
    _, tokenizer = mindtrain.load(trained)
    ids = tokenizer.encode("龘🙂")
    assert len(ids) == 7
    text = Continuation(tokenizer, tokenizer.encode("饕餮盛宴"))
    assert [piece for piece in map(text.add, ids) if piece] == ["龘", "🙂"]


def test_text_that_is_not_streamed_is_the_same_and_is_decoded_at_once(trained, monkeypatch):
    _, tokenizer = mindtrain.load(trained)
    half = tokenizer.encode(" the cat  龘🙂 看见\n" * 20)
    ids, decode, calls = [*half, 1, *half], tokenizer.decode, []
    monkeypatch.setattr(tokenizer, "decode", lambda ids: calls.append(ids) or decode(ids))
    for streams in (True, False):
        calls.clear()
        text = Continuation(tokenizer, half, markers={1: "<call>"}, streams=streams)
        pieces = [*map(text.add, ids), text.finish()]
        assert "".join(pieces) == text.text == "<call>".join([" the cat  龘🙂 看见\n" * 20] * 2)
    assert len(calls) < 10


def test_one_bad_byte_does_not_garble_text_that_is_not_streamed(tmp_path):
    """Llama 2's decoder replaces a whole run of bytes if one of them is wrong."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"</s>": 256}
    own = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    own.decoder = tokenizers.decoders.ByteFallback()
    own.add_special_tokens(["</s>"])
    own.save(str(tmp_path / "tokenizer.json"))
    text = Continuation(load_tokenizer(tmp_path / "tokenizer.json"), [], streams=False)
    for byte in "看见\n🙂".encode()[:-1]:
        text.add(byte)
    assert text.finish() == "看见\n"


def test_a_stop_string_is_never_shown_even_in_part(trained):
    _, tokenizer = mindtrain.load(trained)
    text = Continuation(tokenizer, [], ["QXZ"])
    assert [text.add(token) for token in tokenizer.encode("QXQXZ")] == ["", "", "QX", "", ""]
    assert (text.stopped, text.finish(), text.text) == (True, "", "QX")


def generated(capsys, run, *words):
    status, out, said = command(capsys, "generate", "--checkpoint", run, *words, "--json")
    return (json.loads(out) if status == 0 else None), said


@pytest.mark.parametrize("model", ["tiny-moe", "gpt2-124m"])
def test_each_prompt_of_a_batch_gets_the_text_that_it_gets_alone(fit, model, capsys, tmp_path):
    run = fit(**{"model": model, "num_layers": 2, "model.num_heads": 4, "train_steps": 20})
    prompts, options = (
        ["the old sailor sees a dog. 老师", "", "小猫"],
        ["--seed", 3, "--stop", "follows"],
    )
    options += ["--max-new-tokens", 20]
    (tmp_path / "more.txt").write_text("小猫\r\n", "utf-16")
    together = ["--prompt", prompts[0], "--prompt", "", "--prompts-file", tmp_path / "more.txt"]
    alone = [{"prompt": p} | generated(capsys, run, "--prompt", p, *options)[0] for p in prompts]
    assert generated(capsys, run, *together, *options)[0]["results"] == alone
    assert all("follows" not in result["text"] for result in alone)


def test_penalty_and_yarn_give_transformers_text(trained, tmp_path, capsys):
    import transformers

    command(capsys, "export", "--checkpoint", trained, "--out", tmp_path / "hf")
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "hf", rope_parameters=yarn | {"rope_theta": 1e4}, max_position_embeddings=128
    )
    prompt = "the cat sees a dog. 老师 follows the old sailor. " * 4 + "my"
    ids = torch.tensor([mindtrain.load(trained)[1].encode(prompt)])
    expected = theirs.generate(ids, max_new_tokens=9, repetition_penalty=1.4, do_sample=False)
    words = ["--prompt", prompt, "--temperature", 0, "--max-new-tokens", 9]
    result, said = generated(
        capsys, trained, *words, "--repetition-penalty", 1.4, "--rope-scaling", 4
    )
    assert result["token_ids"] == [token for token in expected[0, ids.shape[1] :].tolist() if token]
    assert "--rope-scaling" not in said
    assert "went past the 32 tokens" in generated(capsys, trained, *words)[1]


def test_the_limit_of_positions_is_said(fit, capsys):
    run = fit(**{"model.max_positions": 32})
    assert "limit of 32 positions" in generated(capsys, run, "--prompt", "龘" * 10, "--seed", 0)[1]
    assert "33 tokens; this model takes 32" in generated(capsys, run, "--prompt", "龘" * 11)[1]


@torch.inference_mode()
def test_the_last_logits_of_a_model_that_gives_only_logits():
    logits = torch.randn(2, 5, 7)
    assert last_logits(HeadInputs(logits, None, None, Kernels()))["logits"].equal(logits[:, -1])
