"""Trains transformers' Llama on any backend. Run it again to resume.

python examples/own_model.py [CONFIG]
torchrun --nproc_per_node 2 examples/own_model.py [CONFIG]
"""

import sys

from transformers import LlamaConfig, LlamaForCausalLM

import mindtrain


def make_model(vocab_size):
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, num_hidden_layers=2, **sizes))


class Watch(mindtrain.Callback):
    def on_step(self, trainer, record):
        if trainer.rank == 0:
            print(record["step"], record["loss"])


spec = mindtrain.ModelSpec(build=make_model, blocks="model.layers")

if __name__ == "__main__":
    config = {"config": sys.argv[1] if sys.argv[1:] else "quickstart.yaml", "resume": True}
    mindtrain.fit(config | {"checkpoint.run_name": "llama"}, model=spec, callbacks=[Watch()])
