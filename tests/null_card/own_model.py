"""A model of a user's own, for --model.class_path."""

from transformers import LlamaConfig, LlamaForCausalLM

import mindtrain


def _build(vocab_size):
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, **sizes, **heads))


LLAMA = mindtrain.ModelSpec(_build, "model.layers", backbone="model", head="lm_head")
