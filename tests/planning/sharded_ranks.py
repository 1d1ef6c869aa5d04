"""As a program: two steps of each case on every rank, with its live tensors counted."""

import json
import os
import sys
from unittest.mock import patch

import torch

from benchmarks.live_tensors import start_counting
from mindtrain.backends.config import BackendConfig
from mindtrain.backends.registry import make_backend, open_world
from mindtrain.data.loading.batch import Batch
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.model.presets import from_preset
from mindtrain.model.weights import StoredWeights
from mindtrain.objectives.base import Pretraining
from mindtrain.objectives.loss import Loss
from mindtrain.optim.base import optimizer_spec
from mindtrain.optim.config import OptimConfig
from mindtrain.planning.plan import Plan
from mindtrain.training.trainer import accumulate_and_update

LENGTH = 16
SHAPE = {"hidden_size": 128, "num_heads": 4, "num_kv_heads": 2, "ffn_size": 352}
MODELS = {
    "deep": from_preset("tiny", **SHAPE, num_layers=7, vocab_size=512),
    "untied": from_preset("llama-1b", **SHAPE, num_layers=3, vocab_size=4096),
    "moe": from_preset("tiny-moe", **SHAPE, num_layers=2, vocab_size=512),
}


class Constants(StoredWeights):
    elements_read = 0

    def read(self, name, shape, box):
        self.elements_read += box.numel
        return torch.full((), 0.01).expand(box.size)


def measure(model, accumulation, settings):
    spec = gpt_spec(MODELS[model])
    ids = torch.arange(LENGTH)[None]
    batches = [Batch(ids, ids, torch.tensor([LENGTH]))] * accumulation
    with open_world(BackendConfig(**settings, force_precision=True)) as (config, world):
        optimizer = optimizer_spec(OptimConfig())
        plan = Plan(spec, optimizer, config, world, LENGTH, accumulation * world.size, 1)
        backend, read_peak = make_backend(config, world, plan.job), start_counting()
        backend.setup(weights := Constants())
        sent, all_reduce = [], torch.distributed.all_reduce

        def counted(tensor, *arguments, **options):
            sent.append(tensor.nbytes)
            return all_reduce(tensor, *arguments, **options)

        with patch("torch.distributed.all_reduce", counted):
            for _ in range(2):
                accumulate_and_update(backend, Loss(Pretraining(), spec), batches, 1e-4)
        peaks = world.gather(read_peak())
        backend.close()
        count = spec.count_parameters()
        return {
            "planned": plan.tensor_bytes if world.rank == 0 else 0,
            "measured": max(peaks),
            "share_read": max(world.gather(weights.elements_read)) / count,
            "all_reduced": sum(sent) / 2 / count,
        }


if __name__ == "__main__":
    # gloo's thread frees a message after it has woken the trainer, which on a busy machine would
    # preempt it. A thread with this policy preempts none.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    cases = json.loads(sys.argv[1])
    measure(*cases[0])  # some kernels keep what they allocate on their first call
    results = [measure(*case) for case in cases]
    if torch.distributed.get_rank() == 0:
        print(json.dumps(results))
