"""What the backends that step a torch optimizer on .grad have in common."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from mindtrain.backends.accumulation import RoundedSums
from mindtrain.backends.base import Backend, Update, evaluating
from mindtrain.backends.footprint import Footprint
from mindtrain.backends.norm import total_norm
from mindtrain.backends.state import RankState
from mindtrain.checkpoint.tensors import SavedState
from mindtrain.model.layout import Layout, Piece
from mindtrain.model.weights import WeightSource, materialize
from mindtrain.objectives.language_model import Forward
from mindtrain.optim.base import Groups, fill_missing_gradients, parameters_of, update_unless
from mindtrain.optim.sharding import WHOLE, Sharding
from mindtrain.transforms.working_copies import WorkingCopies


class TorchBackend(Backend):
    """It keeps whole weights under autocast. A subclass overrides what it distributes."""

    def native_options(self) -> dict[str, Any]:
        precision, clip = self.config.precision, self.job.optimizer.config.grad_clip
        recomputing = self.config.grad_checkpointing != "none"
        return {
            "accumulation": f"{self.job.accumulation} × backward() into .grad",
            "precision": "float32" if precision == "fp32" else f"autocast({self.dtype})",
            "clipping": f"global norm, at {clip}" if clip else "off",
            "checkpointing": "torch's checkpoint(use_reentrant=False)" if recomputing else "off",
        }

    def footprint(self) -> Footprint:
        spec = self.job.model
        state, temporaries = self.job.optimizer.state_bytes(spec, self.kernels)
        copies = 2 * sum(spec.parameters[name].shape.numel() for name in self._copied_weights())
        return Footprint(
            weights=spec.count_bytes() + copies,
            gradients=spec.count_bytes(trained_only=True),
            optimizer=state,
            late_buffers=temporaries,
            keeps_copies=copies > 0,
            sums_in_place=self.job.optimizer.rounds and self.job.accumulation > 1,
        )

    def _copied_weights(self) -> list[str]:
        """Returns the weights to cast to 16 bits once a step, and not in every micro-step.

        That costs no memory unless blocks are recomputed, as the backward pass keeps the casts.
        """
        spec = self.job.model
        reused = self.job.accumulation > 1 and self.config.precision != "fp32"
        reused = reused and spec.storage == "fp32"
        free = self.config.grad_checkpointing == "none" and not self.config.cuda_graphs
        return (
            spec.names_with_role("hidden") if reused and free and spec.reads_working_copies else []
        )

    def _allocate(self, weights: WeightSource) -> None:
        self._load_weights(weights)
        self.parameters = dict(self.model.named_parameters())
        self._shares = {name: self._share_of(p) for name, p in self.parameters.items()}
        groups = self.job.optimizer.groups_of(self.job.model, self._shares)
        self.optimizer = self._build_optimizer(groups)
        copied = self._copied_weights()
        self._copies = WorkingCopies(self.model, copied, self.dtype) if copied else None
        self._sums = RoundedSums(self.kernels, self.world.rank)
        self.wrapped = self._wrap()
        if self.job.optimizer.rounds:
            self._round_sums()
        self._allocate_state()

    def _round_sums(self) -> None:
        self._sums.take_over(self.parameters, self.footprint().sums_in_place)

    def _allocate_state(self) -> None:
        self.job.optimizer.allocate_state(self.optimizer, parameters_of(self.optimizer))

    def _load_weights(self, weights: WeightSource) -> None:
        materialize(self.model, weights, self.world.device)

    def _share_of(self, parameter: nn.Parameter) -> nn.Parameter:
        """What the optimizer updates: a plain tensor with this rank's elements, and no copy."""
        return parameter

    def _layout(self, name: str, rank: int) -> Layout:
        """The part of this parameter that that rank holds."""
        return Layout.whole(self.job.model.parameters[name].shape)

    @property
    def _shard_ranks(self) -> range:
        """The ranks, this one among them, that hold each parameter exactly once between them."""
        return range(self.world.rank, self.world.rank + 1)

    def _build_optimizer(self, groups: Groups) -> torch.optim.Optimizer:
        options = self.kernels, self.config.compile, self.dtype, self._sharding()
        return self.job.optimizer.build(groups, *options)

    def _sharding(self) -> Sharding:
        return WHOLE

    def _wrap(self) -> Any:
        return self.model

    def begin_step(self, seed: int) -> None:
        super().begin_step(seed)
        self._sums.begin_step(seed)

    def accumulate(self, loss_fn: Callable[[Forward], Tensor], last: bool) -> None:
        with self._micro_step(last):
            with self._precision(), self._sums.paused():
                # The libraries average over the ranks, and on a mesh several have the same loss.
                loss = loss_fn(self.wrapped) * self.world.data_size
            scaled = loss * self._loss_scale.scale if self._loss_scale else loss
            # A chain's passes may come to parts of this graph again. The rest goes with `loss`.
            scaled.backward(retain_graph=self.block_passes > 0)

    def _micro_step(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def _precision(self) -> AbstractContextManager[Any]:
        if self.config.precision == "fp32":
            return nullcontext()
        return torch.autocast(self.world.device.type, self.dtype, cache_enabled=False)

    def step(self, lr: float) -> Update:
        fill_missing_gradients(self.optimizer)
        if self._loss_scale:
            self._loss_scale.unscale(self._local_gradients())
        norm = self._clip()
        finite = norm.isfinite()
        self._update(lr, skip=~finite)
        self._clear_gradients()
        if self._copies:
            self._copies.refresh()
        if self._loss_scale:
            self._loss_scale.update(finite)
        return Update(norm, finite)

    def _local_gradients(self) -> list[Tensor]:
        return [p.grad for p in self.parameters.values() if p.grad is not None]

    def _clip(self) -> Tensor:
        """Returns the norm, which may span ranks."""
        gradients = self._local_gradients()
        norm = self._global_norm(total_norm(gradients))
        self._clip_to_limit(gradients, norm)
        return norm

    def _clip_to_limit(self, gradients: list[Tensor], norm: Tensor) -> None:
        """This is clip_grad_norm_'s formula."""
        if limit := self.job.optimizer.config.grad_clip:
            scale = (limit / (norm + 1e-6)).clamp(max=1.0)
            torch._foreach_mul_(gradients, scale.to(gradients[0].device))

    def _global_norm(self, local_norm: Tensor) -> Tensor:
        return local_norm

    def _update(self, lr: float, skip: Tensor) -> None:
        update_unless(skip, self.optimizer, lr)

    def _clear_gradients(self) -> None:
        self.optimizer.zero_grad()

    @contextmanager
    def inference(self) -> Iterator[Forward]:
        with evaluating(self.model), self._eagerly(), self._precision():
            yield self.model

    @property
    def has_whole_weights(self) -> bool:
        return self.config.offload != "all"

    def export_state(self) -> Iterator[tuple[str, Piece]]:
        return self._state().export()

    def import_state(self, state: SavedState) -> None:
        self._state().restore(state)

    def _state(self) -> RankState:
        world, shards = self.world, len(self._shard_ranks)
        weights = {name: (p, self._layout(name, world.rank)) for name, p in self._shares.items()}
        optimizer = self.job.optimizer, self.optimizer
        return RankState(world, weights, *optimizer, self._loss_scale, shards)
