"""A training step on random tokens, with no data, run folder or callbacks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from mindtrain.backends.base import Backend, Job
from mindtrain.backends.config import BackendConfig
from mindtrain.backends.registry import make_backend, open_world
from mindtrain.data.loading.batch import Batch
from mindtrain.model.config import ModelConfig
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.objectives.base import Pretraining
from mindtrain.objectives.loss import Loss
from mindtrain.optim.base import optimizer_spec
from mindtrain.optim.config import OptimConfig
from mindtrain.training.metrics import StepResult
from mindtrain.training.trainer import accumulate_and_update


@contextmanager
def bare_step(
    config: BackendConfig, model: ModelConfig, rows: int, length: int
) -> Iterator[tuple[Backend, Callable[..., StepResult]]]:
    """Yields the backend with its model allocated, and a function that takes one step."""
    spec = gpt_spec(model)
    job = Job(spec, optimizer_spec(OptimConfig()), rows, length, accumulation=1)
    with open_world(config) as (settings, world):
        backend = make_backend(settings, world, job)
        backend.setup(spec.initial_weights(0))
        ids = torch.randint(model.vocab_size, (rows, length))
        batches = [Batch(ids, ids, torch.full((rows,), length))]
        yield (
            backend,
            partial(accumulate_and_update, backend, Loss(Pretraining(), spec), batches, 1e-4),
        )
