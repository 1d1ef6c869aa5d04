import json
import shutil

import gguf
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

import mindtrain
from mindtrain.config.resolve import load_config
from mindtrain.interop.families import family_of
from mindtrain.interop.layouts import split_into_parts
from mindtrain.interop.sources import open_source
from mindtrain.kernels.attention import Documents
from mindtrain.kernels.choice import REFERENCES
from mindtrain.kernels.loss import loss_head
from tests.interop.families import GEMMA, MODELS, SHAPE, YARN, saved
from tests.interop.test_export import export, llama_server
from tests.kernels.support import logits_in_pieces
from tests.model.test_against_transformers import randomised
from tests.support import command, flags, last_checkpoint, series, write_records

TRAINING = {"train_steps": 3, "log_every": 1, "lr": 1e-2, "tracker": "none", "batch_size": 2}
TRAINING |= {"tracking.picture": False, "max_seq_len": 48}


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def load_theirs(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def edit_config(folder, without=(), file="config.json", **changes):
    content = json.loads((folder / file).read_text()) | changes
    (folder / file).write_text(json.dumps({k: v for k, v in content.items() if k not in without}))


def split_by(pattern, folder):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    last = json.loads((folder / "tokenizer.json").read_text())["pre_tokenizer"]
    steps = [split | {"invert": False}, last | {"use_regex": False}]
    splitting = {"type": "Sequence", "pretokenizers": steps}
    edit_config(folder, file="tokenizer.json", pre_tokenizer=splitting)


@pytest.mark.parametrize("name", MODELS)
def test_logits_gradients_cache_and_packing_are_those_of_transformers(name, tmp_path):
    theirs, ids = saved(name, tmp_path), torch.randint(320, (2, 80))
    source, expected = open_source(str(tmp_path)), theirs(ids, labels=ids)
    ours = source.model()
    assert_same_logits(ours(ids), expected.logits)
    assert_same_logits(source.model(kernels=REFERENCES)(ids), expected.logits)

    expected.loss.backward()
    (ours(ids[:, :-1], head=loss_head(ids[:, 1:]))["loss"] / (2 * 79)).backward()
    layout = {k: [p._replace(offset=0) for p in v] for k, v in source.layout.items()}
    gradients = split_into_parts(layout, ours.config, lambda k, _: ours.get_parameter(k).grad)
    their_gradients = {key: parameter.grad for key, parameter in theirs.named_parameters()}
    torch.testing.assert_close(dict(gradients), their_gradients, atol=1e-5, rtol=1e-4)

    with torch.no_grad():
        assert_same_logits(logits_in_pieces(ours, ids, [5, 1, 40, 1, 1, 32]), expected.logits)
        positions = torch.cat((torch.arange(30), torch.arange(50))).expand(2, -1)
        packed = ours(ids, documents=Documents.from_positions(positions))
        assert_same_logits(packed[:, 30:], theirs(ids[:, 30:]).logits)


@pytest.mark.parametrize(
    "name",
    [
        *("qwen2 window", "qwen2 yarn", "llama3 turns", "mistral", "mistral no window"),
        *("ministral", "smollm3 window", "gemma3 linear"),
    ],
)
def test_an_export_is_the_model_that_came_in(name, byte_level, tmp_path, capsys):
    theirs, ids = saved(name, tmp_path / "in", byte_level), torch.randint(320, (1, 80))
    split_by(PRETOKENIZE_REGEX, tmp_path / "in")
    assert "same logits" in export(capsys, tmp_path / "in", "hf", tmp_path / "out")["checked"]
    again = load_theirs(tmp_path / "out")
    assert type(again) is type(theirs)
    assert_same_logits(again(ids).logits, theirs(ids).logits)
    assert_same_logits(mindtrain.load(tmp_path / "out")[0](ids), theirs(ids).logits)


@pytest.mark.parametrize(
    ("name", "without", "changes"),
    [
        ("qwen2", ["layer_types"], {"sliding_window": 7, "max_window_layers": 0}),
        ("qwen2", ["rope_parameters"], {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("qwen2 window", ["layer_types"], {}),
        ("mistral", [], {"layer_types": ["full_attention", "sliding_attention"] * 2}),
        ("smollm3 window", ["layer_types", "no_rope_layers"], {"no_rope_layer_interval": 3}),
        ("smollm3", ["rope_parameters", "tie_word_embeddings"], {}),
        (
            "gemma3",
            ["layer_types", "rope_parameters", "_sliding_window_pattern", "tie_word_embeddings"],
            {"sliding_window_pattern": 3, "rope_local_base_freq": 20, "rope_theta": 900}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
            | {"cache_implementation": "hybrid"},
        ),
    ],
)
def test_older_spellings_mean_what_they_do_in_transformers(name, without, changes, tmp_path):
    saved(name, tmp_path)
    edit_config(tmp_path, without, **changes)
    ours, ids = open_source(str(tmp_path)).model(), torch.randint(320, (1, 80))
    assert_same_logits(ours(ids), load_theirs(tmp_path)(ids).logits)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"layer_types": ["full_attention"]}, "each of 6 layers"),
        ("gemma3", {"sliding_window_pattern": 0}, "every 0"),
        ("smollm3", {"no_rope_layers": [1, 1, "no", 0]}, "no_rope_layers = 'no'"),
        ("mistral", {"sliding_window": -1}, "at least 1"),
    ],
)
def test_what_would_be_another_model_is_refused(name, changes, message, tmp_path):
    saved(name, tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(mindtrain.MindtrainError, match=message):
        open_source(str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "smollm3 window"])
def test_a_family_trains_resumes_and_exports(name, byte_level, corpus, tmp_path, capsys):
    theirs, ids = saved(name, tmp_path / "in", byte_level), torch.randint(320, (1, 80))
    run = tmp_path / "run"
    given = {"init_from": tmp_path / "in", "data": corpus, "out_dir": run, "stop_after": 2}
    mindtrain.fit(TRAINING | given)
    assert command(capsys, "fit", "--resume", run)[0] == 0
    assert series(run, "loss")[2] < series(run, "loss")[0]
    export(capsys, run, "hf", tmp_path / "out")
    again = load_theirs(tmp_path / "out")
    assert type(again) is type(theirs)
    assert_same_logits(again(ids).logits, mindtrain.load(run)[0](ids))


@pytest.mark.parametrize("name", ["qwen2", "qwen2 window"])
def test_a_qwen2_with_another_tokenizer_keeps_its_ids(name, trained, tmp_path, capsys):
    theirs = saved(name, tmp_path / "in", last_checkpoint(trained) / "tokenizer.model")
    assert "and ids" in export(capsys, tmp_path / "in", "hf", tmp_path / "out")["checked"]
    ids = torch.randint(320, (1, 80))
    assert_same_logits(load_theirs(tmp_path / "out")(ids).logits, theirs(ids).logits)


def test_the_text_model_of_a_gemma_with_images(tmp_path, capsys):
    images = {"hidden_size": 12, "intermediate_size": 4, "num_hidden_layers": 1, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=SHAPE | GEMMA, vision_config=images, mm_tokens_per_image=4
    )
    (theirs := randomised(config)).save_pretrained(tmp_path)
    ours, ids = open_source(str(tmp_path)).model(), torch.randint(320, (1, 80))
    assert_same_logits(ours(ids), theirs(ids).logits)
    assert "only the text model" in capsys.readouterr().err
    assert family_of(ours.config)[0] == "gemma3_text"


def test_yarn_extends_a_context_in_training(byte_level, corpus, tmp_path, capsys):
    short = {"max_position_embeddings": 32, "rope_parameters": {"rope_theta": 1e3}}
    saved("smollm3", tmp_path / "in", byte_level, **short)
    run, ids = tmp_path / "run", torch.randint(320, (1, 128))
    given = {"init_from": tmp_path / "in", "data": corpus, "out_dir": run, "lr": 1e-9}
    words = ["fit", *flags(**TRAINING | given)]
    assert "--model.rope_scaling 4" in command(capsys, *words)[2]
    status, _, said = command(capsys, *words, "--model.rope_scaling", 4, "--stop-after", 1)
    assert (status, "The context changes, by yarn" in said) == (0, True)
    assert command(capsys, "fit", "--resume", run)[0] == 0
    assert load_config(run / "config.yaml").model.stretched_length == 128
    export(capsys, run, "hf", tmp_path / "out")
    expected = saved("smollm3", tmp_path / "long", rope_parameters=YARN)(ids).logits
    assert_same_logits(mindtrain.load(run)[0](ids), expected)
    assert_same_logits(load_theirs(tmp_path / "out")(ids).logits, expected)


def test_a_model_that_no_family_holds_is_refused(fit, tmp_path, capsys):
    run = fit(**{"model.post_norm": True, "train_steps": 1})
    for form in ("hf", "gguf", "minimind"):
        assert "No format can" in export(capsys, run, form, tmp_path / "out")


SECOND = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "seq_aux": True}
SECOND |= {"scoring_func": "softmax", "aux_loss_alpha": 0.1, "rms_norm_eps": 1e-5}
THIRD = {"num_experts": 4, "num_experts_per_tok": 1, "router_aux_loss_coef": 5e-4, "head_dim": 8}
THIRD |= {"rms_norm_eps": 1e-6, "intermediate_size": 256, "moe_intermediate_size": 256}


@pytest.mark.parametrize("file", ["pretrain_64.pth", "pretrain_64_moe.pth"])
@pytest.mark.parametrize("generation", [2, 3])
def test_a_minimind_folder_gives_their_logits(generation, file, shared, tmp_path, capsys):
    original = shared / f"checkpoints/minimind{generation}" / file
    shutil.copy(original, tmp_path / "pytorch_model.bin")
    shutil.copy(original.with_name("tokenizer.json"), tmp_path)
    content = (SECOND if generation == 2 else THIRD) | {
        "model_type": "minimind",
        "auto_map": {"AutoConfig": "model_minimind.MiniMindConfig"},
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2 if generation == 2 else 4,
        "use_moe": "moe" in file,
        "flash_attn": True,
        "norm_topk_prob": True,
        "inference_rope_scaling": False,
    }
    (tmp_path / "config.json").write_text(json.dumps(content))
    expected = load_file(original.with_suffix(".expected.safetensors"))
    logits = mindtrain.load(tmp_path)[0](expected["input_ids"])
    assert_same_logits(logits[..., :256], expected["logits"])
    assert "same logits" in export(capsys, tmp_path, "hf", tmp_path / "out")["checked"]


def test_a_minimind_folder_with_yarn_and_only_its_head(tmp_path):
    rope = YARN | {"factor": 16, "original_max_position_embeddings": 2048, "attention_factor": 1.0}
    theirs = saved("llama3", tmp_path, rope_parameters=rope, tie_word_embeddings=True)
    changes = {"model_type": "minimind", "inference_rope_scaling": True, "rope_theta": 1e3}
    edit_config(tmp_path, ["rope_parameters"], **changes)
    tensors = load_file(file := tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, file)
    ours, ids = open_source(str(tmp_path)).model(), torch.randint(320, (1, 80))
    assert_same_logits(ours(ids), theirs(ids).logits)
    assert family_of(ours.config)[0] == "llama"


def test_only_a_chat_models_gguf_has_a_template(fit, byte_level, tmp_path, capsys):
    def template_in(model):
        out = tmp_path / f"{model.name}-gguf"
        export(capsys, model, "gguf", out)
        has_one = "tokenizer.chat_template" in gguf.GGUFReader(out / "model.gguf").fields
        assert has_one != ('TEMPLATE """{{ .Prompt }}"""' in (out / "Modelfile").read_text())
        return has_one

    export(capsys, base := fit("base", train_steps=1), "hf", tmp_path / "hf")
    # The folder's tokenizer now has a template, as MiniMind's has.
    other = fit("other", tokenizer=tmp_path / "hf", train_steps=1)
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    chats = write_records(tmp_path / "chats.jsonl", [{"messages": turns}] * 40)
    chat = fit("chat", init_from=other, objective="sft", data=chats, train_steps=1)
    later = [fit(f"{run.name}2", init_from=run, train_steps=1) for run in (other, chat)]
    models = base, tmp_path / "hf", other, chat, *later
    assert list(map(template_in, models)) == [False, False, False, True, False, True]


@pytest.mark.parametrize(
    ("name", "message"), [("smollm3 window", "every fourth layer"), ("llama betas", "beta_fast")]
)
def test_what_llama_cpp_would_run_otherwise_is_refused(name, message, byte_level, tmp_path, capsys):
    saved(name, tmp_path / "in", byte_level)
    assert message in export(capsys, tmp_path / "in", "gguf", tmp_path / "m.gguf")


def test_a_ggufs_context_ends_at_a_window_that_llama_cpp_lacks(byte_level, tmp_path, capsys):
    saved("mistral", tmp_path / "in", byte_level, sliding_window=64)
    words = ["export", "--checkpoint", tmp_path / "in", "--out", tmp_path / "m.gguf"]
    assert "the window's 64 tokens" in command(capsys, *words)[2]
    assert gguf.GGUFReader(tmp_path / "m.gguf").fields["llama.context_length"].contents() == 64


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["qwen2 yarn", "llama3", "smollm3 yarn", "gemma3", "gemma3 linear", "gemma3 yarn"]
)
def test_llama_cpp_gives_transformers_probabilities(
    has_llama_cpp, name, byte_level, tmp_path, capsys
):
    if not has_llama_cpp:
        pytest.skip("needs llama.cpp's programs on PATH")
    theirs, ids = saved(name, tmp_path / "in", byte_level), torch.randint(3, 300, (1, 80))
    assert "same ids" in export(capsys, tmp_path / "in", "gguf", tmp_path / "m.gguf")["checked"]
    with llama_server(tmp_path / "m.gguf") as complete:
        answer = complete(prompt=ids[0].tolist(), n_predict=1, n_probs=20, grammar='root ::= "a"')
    likeliest = answer["completion_probabilities"][0]["top_logprobs"]
    expected = theirs(ids).logits[0, -1].log_softmax(0)[[token["id"] for token in likeliest]]
    actual = torch.tensor([token["logprob"] for token in likeliest])
    tolerance = 2e-2 if "gemma" in name else 1e-3  # Its GELU is a table in fp16.
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def test_mistrals_newer_tokenizer_has_a_name_in_llama_cpp(byte_level, tmp_path, capsys):
    pattern = (
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
        r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    saved("mistral no window", folder := tmp_path / "in", byte_level)
    split_by(pattern, folder)
    file = export(capsys, folder, "gguf", tmp_path / "out")["files"][1]
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.pre"].contents() == "tekken"


def test_gemmas_kind_of_tokenizer(corpus, tmp_path, capsys):
    """It has runs of spaces as added tokens, and one token more than the model."""
    tokenizer = tokenizers.SentencePieceBPETokenizer(add_prefix_space=False)
    first = ["<pad>", "<eos>", "<bos>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer.train([str(corpus)], 310, special_tokens=first, show_progress=False)
    content, spaces = json.loads(tokenizer.to_str()), "\u2581" * 2
    model, added = content["model"], content["added_tokens"]
    model["vocab"][spaces], model["byte_fallback"] = (size := len(model["vocab"])), True
    model["merges"].insert(0, list(spaces))
    added[4:] = [
        added[0] | {"id": size, "content": spaces, "special": False},
        added[0] | {"id": size + 1, "content": "<image_soft_token>"},
    ]
    space = {"pattern": {"String": " "}}
    content["normalizer"] = space | {"type": "Replace", "content": spaces[0]}
    content["pre_tokenizer"] = space | {"type": "Split", "behavior": "MergedWithPrevious"}
    content["pre_tokenizer"]["invert"] = False
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    saved("gemma3", tmp_path / "in", tmp_path / "tokenizer.json", vocab_size=size + 1)
    file = export(capsys, tmp_path / "in", "gguf", tmp_path / "out")["files"][1]
    kinds = gguf.GGUFReader(file).fields["tokenizer.ggml.token_type"].contents()
    assert kinds[size:] == [gguf.TokenType.NORMAL]
