import pytest
import torch
import transformers

from mindtrain.kernels.loss import loss_head
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.model.presets import from_preset

SHAPE = {"vocab_size": 96, "hidden_size": 32, "num_layers": 2, "num_heads": 4}


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [
        ("minimind2-small", 25_829_888),
        ("minimind2", 104_030_976),
        ("minimind2-moe", 145_029_760),
        ("minimind3", 63_912_192),
        ("minimind3-moe", 198_416_640),
        ("gpt-406m", 406_359_168),
        ("gpt2-124m", 124_439_808),
        ("llama-1b", 1_100_048_384),
        ("llama-8b", 8_030_261_248),
        ("llama-70b", 70_553_706_496),
    ],
)
def test_presets_have_the_published_sizes(preset, parameters):
    assert gpt_spec(from_preset(preset)).count_parameters() == parameters


def llama_like(kind, config, **extra):
    return getattr(transformers, f"{kind}Config")(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.ffn_width,
        num_hidden_layers=config.num_layers,
        num_attention_heads=config.num_heads,
        num_key_value_heads=config.kv_heads,
        head_dim=config.head_width,
        rms_norm_eps=config.norm_eps,
        rope_parameters={"rope_type": "default", "rope_theta": config.rope_base},
        tie_word_embeddings=config.tie_head,
        **extra,
    )


def in_our_layout(theirs, config):
    """`theirs` maps their names to weights or to gradients."""
    if config.positions == "learned":
        return gpt2_in_our_layout(theirs)
    ours = {"embedding": theirs["model.embed_tokens.weight"]}
    ours["norm.weight"] = theirs["model.norm.weight"]
    if not config.tie_head:
        ours["head"] = theirs["lm_head.weight"]
    parts = {
        "attention.norm.weight": ["input_layernorm.weight"],
        "attention.qkv.weight": [f"self_attn.{x}_proj.weight" for x in "qkv"],
        "attention.out.weight": ["self_attn.o_proj.weight"],
        "attention.q_norm.weight": ["self_attn.q_norm.weight"],
        "attention.k_norm.weight": ["self_attn.k_norm.weight"],
        "ffn.norm.weight": ["post_attention_layernorm.weight"],
        "ffn.mlp.up.weight": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
        "ffn.mlp.down.weight": ["mlp.down_proj.weight"],
        "ffn.router": ["mlp.gate.weight"],
        "ffn.up": ["mlp.experts.gate_up_proj"],
        "ffn.down": ["mlp.experts.down_proj"],
    }
    for layer in range(config.num_layers):
        for name, sources in parts.items():
            keys = [f"model.layers.{layer}.{source}" for source in sources]
            if keys[0] in theirs:
                ours[f"blocks.{layer}.{name}"] = torch.cat([theirs[key] for key in keys])
    return ours


def gpt2_in_our_layout(theirs):
    renames = {
        "transformer.": "",
        "wte.weight": "embedding",
        "wpe.weight": "positions",
        "ln_f": "norm",
        "h.": "blocks.",
        "ln_1": "attention.norm",
        "ln_2": "ffn.norm",
        "attn.c_attn": "attention.qkv",
        "attn.c_proj": "attention.out",
        "mlp.c_fc": "ffn.mlp.up",
        "mlp.c_proj": "ffn.mlp.down",
    }
    ours = {}
    for name, value in theirs.items():
        transposed = ".c_" in name and name.endswith("weight")
        for old, new in renames.items():
            name = name.replace(old, new)
        ours[name] = value.T if transposed else value
    return ours


def qwen3_moe(config):
    return llama_like(
        "Qwen3Moe",
        config,
        num_experts=config.num_experts,
        num_experts_per_tok=config.experts_per_token,
        moe_intermediate_size=config.ffn_width,
        norm_topk_prob=config.experts_per_token > 1,
    )


def gpt2(config):
    return transformers.GPT2Config(
        vocab_size=96, n_embd=32, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0,
        activation_function={"gelu": "gelu_new", "relu": "relu"}[config.activation],
    )  # fmt: skip


CASES = {
    "llama": ("minimind2-small", {}, lambda c: llama_like("Llama", c)),
    "llama untied": ("llama-1b", {}, lambda c: llama_like("Llama", c)),
    "qwen3": ("minimind3", {"num_kv_heads": 2, "head_size": 16}, lambda c: llama_like("Qwen3", c)),
    "qwen3-moe top 1": ("minimind3-moe", {}, qwen3_moe),
    "qwen3-moe top 2": ("minimind3-moe", {"experts_per_token": 2}, qwen3_moe),
    "qwen3-moe unaligned": ("minimind3-moe", {"ffn_size": 37}, qwen3_moe),
    "gpt2": ("gpt2-124m", {"ffn_size": 128}, gpt2),
    "gpt2 relu": ("gpt2-124m", {"ffn_size": 128, "activation": "relu"}, gpt2),
}


def randomised(config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():  # large, so that every part matters
        is_gain = ("norm" in name or "ln_" in name) and name.endswith("weight")
        parameter.data.normal_(mean=float(is_gain), std=0.2)
    return model.eval()


@pytest.mark.parametrize("case", CASES)
def test_logits_and_gradients_match(case):
    preset, overrides, their_config = CASES[case]
    config = from_preset(preset, **SHAPE, **overrides)
    theirs = randomised(their_config(config))
    weights = in_our_layout({n: p.detach() for n, p in theirs.named_parameters()}, config)
    ours = gpt_spec(config).load(lambda name, shape: weights[name].clone().contiguous())
    ids = torch.randint(96, (3, 25))

    expected = theirs(ids, labels=ids)
    expected.loss.backward()
    loss = ours(ids[:, :-1], head=loss_head(ids[:, 1:]))["loss"] / (3 * 24)
    loss.backward()

    torch.testing.assert_close(ours(ids), expected.logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(loss, expected.loss, atol=1e-5, rtol=0)
    gradients = in_our_layout({n: p.grad for n, p in theirs.named_parameters()}, config)
    actual = {name: parameter.grad for name, parameter in ours.named_parameters()}
    torch.testing.assert_close(actual, gradients, atol=1e-5, rtol=1e-4)
