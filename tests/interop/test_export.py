import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from urllib.request import Request, urlopen

import gguf
import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import transformers

import mindtrain
from mindtrain.generation.text import Continuation
from mindtrain.interop.families import FAMILIES
from mindtrain.interop.families.llama import Llama
from mindtrain.interop.writing.tokenizer_json import describe_tokenizer
from mindtrain.tokenizer.loading import load_tokenizer
from tests.launching import Job, free_port
from tests.support import SMALL, command, write_records

TEXT = "the cat  sees\t\t老师 <unk> 龘\u2581.\n\n 12345 a dog"


def export(capsys, run, form, out, *more):
    words = ["export", "--checkpoint", run, "--format", form, "--out", out, *more, "--json"]
    status, printed, said = command(capsys, *words)
    return json.loads(printed) if status == 0 else said


@pytest.mark.parametrize(
    ("name", "json_tokenizer"),
    [
        *((name, False) for name in ("biased", "qwen3-moe", "unshared moe", "gpt-406m")),
        ("tuned", False),
        ("tuned, deep", False),
        *((name, other) for name in ("llama", "qwen3", "moe", "gpt2") for other in (False, True)),
    ],
)
def test_transformers_gives_the_same_logits_and_ids(
    model_of, name, json_tokenizer, tmp_path, capsys
):
    run = model_of(name, json_tokenizer)
    assert "same logits" in export(capsys, run, "hf", tmp_path / "hf")["checked"]
    model, tokenizer = mindtrain.load(run)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    ids = their_tokenizer(TEXT, return_tensors="pt").input_ids
    assert ids[0].tolist() == tokenizer.encode(TEXT)
    assert their_tokenizer.decode(ids[0]) == TEXT
    torch.testing.assert_close(theirs(ids).logits, model(ids), atol=1e-4, rtol=0)
    torch.testing.assert_close(
        mindtrain.load(tmp_path / "hf")[0](ids), model(ids), atol=1e-4, rtol=0
    )
    turn = their_tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)
    assert turn == "<|im_start|>user\nhi<|im_end|>\n"
    assert theirs.generation_config.eos_token_id == [0, 2]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_users_sentencepiece_model_keeps_its_ids(kind, corpus, tmp_path):
    sentencepiece.SentencePieceTrainer.Train(
        input=corpus, model_prefix=tmp_path / "own", model_type=kind, vocab_size=50, minloglevel=2
    )
    own = load_tokenizer(tmp_path / "own.model")
    converted = tokenizers.Tokenizer.from_str(json.dumps(describe_tokenizer(own)))
    for text in (*corpus.read_text().splitlines()[:20], "  ｔhe   cat 龘龘 "):
        assert converted.encode(text).ids == own.encode(text)


def test_a_new_family_needs_only_its_class_and_its_registry_line(
    model_of, tmp_path, capsys, monkeypatch
):
    class Mistral(Llama):
        def write_config(self, config):
            return super().write_config(config) | {"sliding_window": None}

    run, ids = model_of("llama"), torch.arange(20)[None]
    monkeypatch.delitem(FAMILIES, "llama")
    monkeypatch.setitem(FAMILIES, "mistral", Mistral())
    assert "same logits" in export(capsys, run, "hf", tmp_path / "hf")["checked"]
    assert transformers.AutoConfig.from_pretrained(tmp_path / "hf").model_type == "mistral"
    assert mindtrain.load(tmp_path / "hf")[0](ids).equal(mindtrain.load(run)[0](ids))


def test_an_export_that_is_wrong_is_not_kept(model_of, tmp_path, capsys, monkeypatch):
    content = Llama.write_config
    monkeypatch.setattr(Llama, "write_config", lambda *a: content(*a) | {"rope_theta": 9.0})
    assert "logits are off" in export(capsys, model_of("llama"), "hf", tmp_path / "hf")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "form", "message"),
    [
        ("gpt-406m", "gguf", "no ReLU. Use --format hf."),
        ("llama", "minimind", "num_heads 8, not 4. Use --format hf or gguf."),
        ("qwen3-moe", "minimind", "routing_is_normalized True, not False"),
        ("llama", "peft", "no LoRA adapters"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(model_of, name, form, message, tmp_path, capsys):
    assert message in export(capsys, model_of(name), form, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_overwritten(model_of, tmp_path, capsys):
    (tmp_path / "Modelfile").write_text("mine")
    assert "already exists" in export(capsys, model_of("llama"), "hf", tmp_path)
    files = export(capsys, model_of("llama"), "gguf", tmp_path / "a.gguf")["files"]
    assert files == [str(tmp_path / "a.Modelfile"), str(tmp_path / "a.gguf")]
    assert (tmp_path / "Modelfile").read_text() == "mine"
    assert (tmp_path / "a.Modelfile").read_text().startswith('FROM "./a.gguf"\n')


@pytest.mark.parametrize("file", ["pretrain_64.pth", "pretrain_64_moe.pth"])
@pytest.mark.parametrize("generation", ["minimind2", "minimind3"])
def test_a_minimind_file_comes_out_as_it_went_in(shared, generation, file, tmp_path, capsys):
    original = shared / "checkpoints" / generation / file
    assert export(capsys, original, "minimind", tmp_path / file)["checked"]
    torch.testing.assert_close(torch.load(tmp_path / file), torch.load(original), atol=0, rtol=0)


def test_a_model_trained_here_becomes_a_minimind_folder(model_of, tmp_path, capsys):
    run, ids = model_of("minimind2"), torch.arange(20)[None]
    export(capsys, run, "minimind", tmp_path / "out", "--dtype", "fp32")
    assert mindtrain.load(tmp_path / "out/pretrain_64.pth")[0](ids).equal(
        mindtrain.load(run)[0](ids)
    )


@pytest.mark.parametrize(("dtype", "error", "size"), [("q8_0", 0.01, 0.45), ("q4_0", 0.12, 0.35)])
def test_a_quantized_gguf_is_small_and_close(model_of, dtype, error, size, tmp_path, capsys):
    run, files = model_of("moe"), (tmp_path / "whole.gguf", tmp_path / "small.gguf")
    export(capsys, run, "gguf", files[0])
    export(capsys, run, "gguf", files[1], "--dtype", dtype)
    whole, small = (gguf.GGUFReader(file).tensors for file in files)
    assert files[1].stat().st_size < size * files[0].stat().st_size
    assert dtype.upper() in {tensor.tensor_type.name for tensor in small}
    for exact, rounded in zip(whole, small, strict=True):
        difference = gguf.dequantize(rounded.data, rounded.tensor_type) - exact.data
        assert np.linalg.norm(difference) <= error * np.linalg.norm(exact.data), exact.name
    assert "--format gguf" in export(capsys, run, "hf", tmp_path / "hf", "--dtype", dtype)


def test_a_card_names_the_base_and_its_code_runs(assistant, trained, tmp_path, capsys):
    for run, origin in ((assistant, "by `pretrain`, then `sft`"), (trained, "from scratch")):
        export(capsys, run, "hf", folder := tmp_path / run.name)
        card = (folder / "README.md").read_text()
        code = re.search(r"```python\n(.*?)```", card, re.S)[1]
        assert origin in card and ('"role"' in code) == (run == assistant)
        exec(code.replace('"PATH_OF_THIS_FOLDER"', f"{str(folder)!r}, max_new_tokens=4"), {})
    data = write_records(tmp_path / "a.jsonl", [{"prompt": "a", "response": "the cat"}] * 3)
    tuning = {"objective": "sft", "lora_rank": 2, "init_from": folder, "data": data}
    mindtrain.fit(tuning | {"train_steps": 1, "tracker": "none", "out_dir": tmp_path / "lora"})
    for form in ("hf", "peft"):
        export(capsys, tmp_path / "lora", form, tmp_path / form)
        card = (tmp_path / form / "README.md").read_text()
        assert "It is run, trained further by `sft` with LoRA" in card and str(tmp_path) not in card


@pytest.mark.slow
def test_ollama_answers_as_we_do(assistant, trained, tmp_path, capsys):
    if not shutil.which("ollama"):
        assert not os.environ.get("REQUIRE_LLAMA_CPP"), "CI must have Ollama on PATH"
        pytest.skip("needs Ollama on PATH")
    address = f"127.0.0.1:{free_port()}"
    env = {"OLLAMA_HOST": address, "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}

    def ask(path, **request):
        request |= {
            "stream": False,
            "options": {"temperature": 0, "repeat_penalty": 1, "num_predict": 40},
        }
        with urlopen(
            Request(f"http://{address}/api/{path}", json.dumps(request).encode()), timeout=120
        ) as answer:
            return json.load(answer)

    with Job("ollama", "serve", env=env) as server:
        server.wait_until_healthy(f"http://{address}", path="/api/version")
        cases = [(assistant, dtype) for dtype in ("fp32", "q8_0", "q4_0")] + [(trained, "fp32")]
        for run, dtype in cases:
            export(
                capsys, run, "gguf", tmp_path / (name := f"{run.name}-{dtype}"), "--dtype", dtype
            )
            Job("ollama", "create", name, "-f", tmp_path / name / "Modelfile", env=env).finish()
            if run == assistant:
                for question in ("你好", "Count."):
                    ours = mindtrain.chat(*mindtrain.load(run), question, temperature=0)
                    asked = [{"role": "user", "content": question}]
                    assert ask("chat", model=name, messages=asked)["message"]["content"] == ours
            else:
                ours = mindtrain.generate(
                    *mindtrain.load(run), "the cat", temperature=0, max_new_tokens=8
                )
                assert ours and ask("generate", model=name, prompt="the cat")[
                    "response"
                ].startswith(ours)


def llama_cpp(program, model, *words):
    words = [program, "--model", model, "--no-escape", *words]
    done = subprocess.run(words, capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.decode(errors="replace")


@contextmanager
def llama_server(model):
    """What llama-completion prints is no reference: when busy, it drops or repeats last tokens."""
    address = f"http://127.0.0.1:{(port := free_port())}"
    place = ["--host", "127.0.0.1", "--port", port, "--offline", "--parallel", 1, "--threads", 1]
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--ctx-size", 256]

    def complete(**request):
        body, kind = json.dumps(request).encode(), {"Content-Type": "application/json"}
        with urlopen(Request(f"{address}/completion", body, kind), timeout=120) as answer:
            return json.load(answer)

    with Job("llama-server", "--model", model, *place, *exact) as server:
        server.wait_until_healthy(address)
        yield complete


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "json_tokenizer"),
    [
        *((name, False) for name in ("biased", "qwen3", "qwen3-moe", "qwen3-moe top 2", "gpt2")),
        ("tuned", False),
        ("tuned, deep", False),
        *((name, other) for name in ("llama", "moe", "unshared moe") for other in (False, True)),
    ],
)
def test_llama_cpp_gives_the_same_greedy_text(
    has_llama_cpp, model_of, name, json_tokenizer, tmp_path, capsys
):
    if not has_llama_cpp:
        pytest.skip("needs llama.cpp's programs on PATH")
    run, file = model_of(name, json_tokenizer), tmp_path / "m.gguf"
    assert "same ids" in export(capsys, run, "gguf", file)["checked"]
    with llama_server(file) as complete:
        for prompt in (
            "the old sailor sees 小猫. my friend",
            "老师 喜欢 a dog. the cat paints the",
        ):
            words = ["generate", "--checkpoint", run, "--prompt", prompt, "--temperature", 0]
            ours = json.loads(command(capsys, *words, "--max-new-tokens", 24, "--json")[1])
            theirs = complete(prompt=prompt, temperature=0, n_predict=24, return_tokens=True)
            if theirs["stop_type"] == "eos":  # llama.cpp lists the end token, and we do not.
                theirs["tokens"].pop()
            assert ours["text"]
            assert theirs["tokens"] == ours["token_ids"]
            assert theirs["content"].rstrip("\ufffd") == ours["text"]


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", [None, "minimind2", "minimind3"])
def test_every_real_document_gets_the_same_ids(shared, has_llama_cpp, tokenizer, tmp_path, capsys):
    data, run = shared / "data/pretrain", tmp_path / "run"
    given = {"tokenizer": shared / "checkpoints" / tokenizer} if tokenizer else {}
    mindtrain.fit(
        SMALL | given | {"data": data, "out_dir": run, "vocab_size": 6400, "train.eval_rows": 1}
    )
    export(capsys, run, "hf", tmp_path / "hf")
    texts = [(data / "en/tinyshakespeare.txt").read_text()]
    texts += [json.loads(line)["text"] for file in data.rglob("*.jsonl") for line in file.open()]
    ours = mindtrain.load(run)[1]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(texts).input_ids
    pairs = zip(texts, ours.encode_batch(texts), theirs, strict=True)
    assert [text[:80] for text, a, b in pairs if a != b] == []
    if has_llama_cpp:
        export(capsys, run, "gguf", tmp_path / "m.gguf")
        (tmp_path / "text").write_text(text := "\n".join(t[:3000] for t in texts[::40]) + ".")
        flags = ["--ids", "--log-disable", "--file", tmp_path / "text"]
        assert json.loads(llama_cpp("llama-tokenize", tmp_path / "m.gguf", *flags)) == ours.encode(
            text
        )


def test_an_export_streams_rare_characters_and_keeps_its_trained_length(model_of, tmp_path, capsys):
    export(capsys, model_of("llama"), "hf", tmp_path / "hf")
    model, tokenizer = mindtrain.load(tmp_path / "hf")
    text = Continuation(tokenizer, tokenizer.encode("床前明月"))
    assert [piece for piece in map(text.add, tokenizer.encode("疑是a")) if piece] == list("疑是a")
    assert model.config.reach == SMALL["max_seq_len"]
    bare = shutil.copy(tmp_path / "hf/model.safetensors", tmp_path / "hf/other.safetensors")
    with pytest.raises(mindtrain.MindtrainError, match=r"not MiniMind's.*config\.json"):
        mindtrain.load(bare)
