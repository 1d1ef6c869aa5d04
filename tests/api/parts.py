"""A user's own models, losses and callbacks. As a program: trains the cases on each rank."""

import json
import sys
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mindtrain


def llama(vocab_size, tied=False):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=vocab_size, num_hidden_layers=2, tie_word_embeddings=tied, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def tied_llama(vocab_size):
    return llama(vocab_size, tied=True)


class Mixer(nn.Module):
    """Plain torch, with dropout, a tied head, and a buffer that training changes."""

    def __init__(self, vocab_size, width=16, dropout=0.1):
        super().__init__()
        self.table, self.out = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size)
        self.out.weight = self.table.weight
        layers = (nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width)) for _ in range(2))
        self.layers, self.dropout = nn.ModuleList(layers), nn.Dropout(dropout)
        self.unused = nn.Linear(2, 2)
        self.register_buffer("wave", torch.arange(width).sin())
        self.register_buffer("passes", torch.zeros((), dtype=torch.long))

    def forward(self, input_ids):
        x = self.table(input_ids) + self.wave
        if self.training and self.dropout.p:
            self.passes += 1
        for layer in self.layers:
            x = x + self.dropout(layer(x).tanh()) / (1 + self.passes)
        return self.out(x) / 4


SPECS = {
    "llama": mindtrain.ModelSpec(llama, "model.layers"),
    "tied": mindtrain.ModelSpec(
        tied_llama, "model.layers", backbone="model", head="lm_head", packing=True
    ),
    "mixer": mindtrain.ModelSpec(Mixer, "layers"),
    "steady": mindtrain.ModelSpec(lambda size: Mixer(size, dropout=0), "layers"),
}


def sgd(groups):
    for group in groups:
        group["lr"] *= 3 if group["role"] == "embedding" else 1
    return torch.optim.SGD(groups, momentum=0.9)


OPTIMIZERS = {
    None: None,
    "sgd": sgd,
    "nadam": torch.optim.NAdam,
    "adafactor": torch.optim.Adafactor,
}


@dataclass(frozen=True, kw_only=True)
class WeightedBatch(mindtrain.Batch):
    row_weights: Tensor


class Reweighted(mindtrain.Objective):
    """It makes its own batches, and its state decides their weights."""

    steps = 0

    def batches(self, batches):
        self.steps += 1
        return [
            WeightedBatch(**vars(batch), row_weights=1 + batch.input_ids[:, 0] % 3 / self.steps)
            for batch in batches
        ]

    def sums(self, model, batch):
        losses = F.cross_entropy(model.logits(batch).mT, batch.targets, reduction="none")
        return {"loss": (losses.sum(dim=1) * getattr(batch, "row_weights", 1)).sum()}

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Tally(mindtrain.Callback):
    """It logs what it has seen so far, and reads the record on the first rank alone."""

    def __init__(self, stop_at: int | None = None):
        self.total, self.evaluations, self.stop_at = (
            torch.zeros((), dtype=torch.float64),
            [],
            stop_at,
        )

    def on_step(self, trainer, record):
        if trainer.rank == 0:
            self.total += record["loss"]
            record["tally"] = [self.total.item(), len(self.evaluations)]
        if trainer.step == self.stop_at and trainer.rank == trainer.run.world.size - 1:
            trainer.should_stop = True

    def on_evaluate(self, trainer, record):
        self.evaluations += [record["step"]] if record["step"] % 2 == 0 else []

    def state_dict(self):
        return {"total": self.total, "evaluations": self.evaluations}

    def load_state_dict(self, state):
        self.total, self.evaluations = state["total"], state["evaluations"]


def train(settings, model=None, optimizer=None, own_batches=False, stop_at=None):
    return mindtrain.fit(
        settings,
        model=SPECS.get(model),
        optimizer=OPTIMIZERS[optimizer],
        objective=Reweighted() if own_batches else None,
        callbacks=[Tally(stop_at)],
    )


if __name__ == "__main__":
    for settings, parts in json.loads(sys.argv[1]):
        train(settings, **parts)
