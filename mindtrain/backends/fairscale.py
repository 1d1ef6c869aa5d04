"""fairscale: each parameter's optimizer state and reduced gradient live on one rank."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindtrain.backends.footprint import Footprint, Sizes
from mindtrain.backends.process_group import norm_over_ranks, require_process_group
from mindtrain.backends.state import RankState
from mindtrain.backends.torch_backend import TorchBackend
from mindtrain.errors import require_extra
from mindtrain.optim.base import Groups


class FairscaleBackend(TorchBackend):
    def validate(self) -> None:
        super().validate()
        self._validate_distributed()
        require_extra("fairscale", "--backend fairscale")

    def native_options(self) -> dict[str, Any]:
        count, clip = self.job.accumulation, self.job.optimizer.config.grad_clip
        options = super().native_options()
        if self.config.grad_checkpointing != "none":
            options["checkpointing"] += ", as checkpoint_wrapper recomputes in the wrong dtype"
        return options | {
            "accumulation": f"no_sync() on {count - 1} of {count} micro-steps",
            "clipping": f"global norm over the ranks' shares, at {clip}" if clip else "off",
            "sharding": "OSS with ShardedDataParallel",
        }

    def footprint(self) -> Footprint:
        whole, sizes = super().footprint(), Sizes(self.job.model)
        shares = [0] * self.world.size
        for size in sizes.each_trained:  # as OSS deals them out
            shares[shares.index(min(shares))] += size
        reduced_at_once = self.job.accumulation == 1
        gradients = max(shares) + sizes.largest if reduced_at_once else sizes.trained
        return replace(
            whole,
            gradients=whole.gradients * min(gradients / sizes.trained, 1),
            optimizer=whole.optimizer * max(shares) / sizes.trained,
        )

    def _build_optimizer(self, groups: Groups) -> torch.optim.Optimizer:
        from fairscale.optim import OSS

        require_process_group(self.world)
        self._oss = OSS(groups, optim=super()._build_optimizer)
        self._owners = {
            parameter: rank
            for rank, share in enumerate(self._oss.partition_parameters())
            for group in share
            for parameter in group["params"]
        }
        return self._oss.optim

    def _wrap(self) -> Any:
        from fairscale.nn.data_parallel import ShardedDataParallel

        class Releasing(ShardedDataParallel):
            def _try_consume_work_handle(self) -> None:
                # Until a finished reduction is waited for, NCCL keeps its gradient alive.
                while self._work_handles and self._work_handles[0].handle.is_completed():
                    work = self._work_handles.popleft()
                    work.handle.wait()
                    if work.callback:
                        work.callback()

        # With reduce buffers, the gradients of other ranks' parameters would never be freed.
        return Releasing(
            self.model,
            self._oss,
            broadcast_buffers=False,
            sync_models_at_startup=False,
            reduce_buffer_size=0,
        )

    def _micro_step(self, last: bool) -> AbstractContextManager[Any]:
        # Without no_sync, accumulation is silently wrong.
        return nullcontext() if last else self.wrapped.no_sync()

    # OSS's own clip_grad_norm and step each make the host wait for the device.

    def _local_gradients(self) -> list[Tensor]:
        own = (p for p, rank in self._owners.items() if rank == self.world.rank)
        return [p.grad for p in own if p.grad is not None]

    def _global_norm(self, local_norm: Tensor) -> Tensor:
        return norm_over_ranks(local_norm.to(self.world.device))

    def _update(self, lr: float, skip: Tensor) -> None:
        super()._update(lr, skip)
        for rank, bucket in self._oss.buckets[self.world.device].items():
            dist.broadcast(bucket.buffer, rank)

    def _clear_gradients(self) -> None:
        self._oss.zero_grad()

    def _state(self) -> RankState:
        return replace(super()._state(), has_sole_optimizer=True)
