"""DistributedDataParallel: a whole model on each rank."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from mindtrain.backends.footprint import Footprint
from mindtrain.backends.matrices import Replicated
from mindtrain.backends.process_group import release_sent_tensors, require_process_group
from mindtrain.backends.torch_backend import TorchBackend
from mindtrain.kernels.loss import loss_head
from mindtrain.optim.sharding import Sharding


class DDPBackend(TorchBackend):
    def validate(self) -> None:
        super().validate()
        self._validate_distributed()

    def native_options(self) -> dict[str, Any]:
        count = self.job.accumulation
        return super().native_options() | {
            "accumulation": f"no_sync() on {count - 1} of {count} micro-steps",
            "sharding": "none: DistributedDataParallel(gradient_as_bucket_view=True)",
        }

    def footprint(self) -> Footprint:
        whole = super().footprint()
        return replace(whole, persistent_gradients=whole.gradients)

    def _sharding(self) -> Sharding:
        return Replicated(self.world)

    def _wrap(self) -> Any:
        require_process_group(self.world)
        self._dummy_pass(self.model)  # a user's model may have parameters that it does not use
        has_unused = any(p.requires_grad and p.grad is None for p in self.parameters.values())
        self.model.zero_grad()
        wrapped = DistributedDataParallel(
            self.model,
            gradient_as_bucket_view=True,
            init_sync=False,
            find_unused_parameters=has_unused,
        )
        # Otherwise DDP waits for the device every 100 steps, for timings that nobody reads.
        wrapped._set_ddp_runtime_logging_sample_rate(2**31 - 1)
        # DDP rebuilds its buckets after its first pass, which changes the order of the sums. These
        # two dummy passes make the first step after a resume round like any other.
        for _ in range(2):
            self._dummy_pass(wrapped)
        self._clear_gradients()
        release_sent_tensors(self.world.device)  # the first buckets, a second set of gradients
        return wrapped

    def _dummy_pass(self, model: Any) -> None:
        ids = torch.zeros(1, 1, dtype=torch.long, device=self.world.device)
        with self._eagerly():
            with self._precision():
                loss = model(ids, head=loss_head(ids))["loss"]
            loss.backward()

    def _micro_step(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self.wrapped.no_sync()

    def _clear_gradients(self) -> None:
        # The gradients are views of the buckets. Set to None, they would come back as copies.
        self.optimizer.zero_grad(set_to_none=False)
