"""DistributedDataParallel: a whole model on each rank."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from mindtrain.backends.contract import Blueprint
from mindtrain.backends.footprint import Footprint
from mindtrain.backends.native import TorchBackend
from mindtrain.backends.process_group import release_sent_tensors, require_process_group
from mindtrain.backends.transforms import eagerly
from mindtrain.kernels.loss import loss_head


class DDPBackend(TorchBackend):
    def check(self) -> None:
        self._refuse_sharding_switches()
        self._refuse_mps()

    def native_options(self, blueprint: Blueprint) -> dict[str, Any]:
        count = blueprint.accumulation
        return super().native_options(blueprint) | {
            "accumulation": f"no_sync() on {count - 1} of {count} micro-steps",
            "sharding": "none: DistributedDataParallel(gradient_as_bucket_view=True)",
        }

    def footprint(self, blueprint: Blueprint) -> Footprint:
        whole = super().footprint(blueprint)
        return replace(whole, persistent_gradients=whole.gradients)

    def _wrap(self) -> Any:
        require_process_group(self.world)
        wrapped = DistributedDataParallel(self.model, gradient_as_bucket_view=True, init_sync=False)
        # For statistics that nobody reads, it would wait for the device in every hundredth step.
        wrapped._set_ddp_runtime_logging_sample_rate(2**31 - 1)
        # DDP lays its buckets out anew after its first pass, which changes the order of the
        # sums. Getting that over with makes the first step after a resume like any other.
        ids = torch.zeros(1, 1, dtype=torch.long, device=self.world.device)
        for _ in range(2):
            with eagerly(self.config):
                with self._precision():
                    loss = wrapped(ids, head=loss_head(ids))["loss"]
                loss.backward()
        self._clear_gradients()
        release_sent_tensors(self.world.device)  # the first buckets, a second set of gradients
        return wrapped

    def _micro_step(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self.wrapped.no_sync()

    def _clear_gradients(self) -> None:
        # The gradients are the buckets. Dropped, they would come back as a second copy.
        self.optimizer.zero_grad(set_to_none=False)
