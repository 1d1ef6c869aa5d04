"""Tiny random models of each family, made and saved by transformers."""

import shutil
from copy import deepcopy

import transformers

from tests.model.test_against_transformers import randomised

SHAPE = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
STRETCH = {"rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 32}
YARN = STRETCH | {"rope_type": "yarn"}
LLAMA3 = STRETCH | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MIXED = ["sliding_attention", "full_attention"] * 2
WINDOW = {"sliding_window": 7}
GEMMA = WINDOW | {"layer_types": MIXED, "query_pre_attn_scalar": 24}


def gemma_rope(full):
    local = {"rope_type": "default", "rope_theta": 50.0}
    return GEMMA | {"rope_parameters": {"full_attention": full, "sliding_attention": local}}


MODELS = {
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2 window": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen2 yarn": ("qwen2", {"head_dim": 8, "rope_parameters": YARN | {"attention_factor": 1.3}}),
    "qwen3 window": ("qwen3", WINDOW | {"use_sliding_window": True, "layer_types": MIXED}),
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "llama3 turns": ("llama", {"rope_parameters": LLAMA3 | {"low_freq_factor": 0.25}}),
    "llama betas": ("llama", {"rope_parameters": YARN | {"beta_fast": 2.0, "beta_slow": 0.2}}),
    "mistral": ("mistral", WINDOW),
    "mistral no window": ("mistral", {"sliding_window": None}),
    "ministral": ("ministral", WINDOW | {"layer_types": MIXED}),
    "smollm3": ("smollm3", {}),
    "smollm3 yarn": ("smollm3", {"rope_parameters": YARN}),
    "smollm3 window": (
        "smollm3",
        WINDOW | {"use_sliding_window": True, "no_rope_layers": [0, 1, 1, 0]},
    ),
    "gemma3": ("gemma3_text", WINDOW | {"num_hidden_layers": 6}),
    "gemma3 linear": ("gemma3_text", gemma_rope({"rope_type": "linear", "factor": 8.0})),
    "gemma3 yarn": ("gemma3_text", gemma_rope(YARN)),
}


def saved(name, folder, tokenizer=None, **changes):
    model_type, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **deepcopy(SHAPE | settings | changes))
    model = randomised(config)
    model.save_pretrained(folder)
    if tokenizer:
        shutil.copy(tokenizer, folder)
    return model
