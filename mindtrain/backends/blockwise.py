"""Training a block at a time, for --offload and --step-in-backward, with no other library.

Every block is recomputed, and only one of them has gradients on the device. With offload, they add
up on the host, and the update then takes each block to the device once more.

With the step in the backward pass, all micro-batches go through a block before the next begins.
Clipping needs the global norm before the first update, so a first backward pass only measures it.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindtrain.backends.base import Update
from mindtrain.backends.blockwise_footprint import blockwise_footprint
from mindtrain.backends.chain import OTHER_BACKENDS, BlockChain
from mindtrain.backends.footprint import Footprint
from mindtrain.backends.matrices import Replicated
from mindtrain.backends.norm import total_norm
from mindtrain.backends.offloading import GRADIENT, STATE, WEIGHT, Offloader, Unit
from mindtrain.backends.parking import Parking
from mindtrain.backends.process_group import require_process_group
from mindtrain.backends.single import refuse_several_ranks
from mindtrain.backends.torch_backend import TorchBackend
from mindtrain.backends.transfers import Transfers
from mindtrain.checkpoint.tensors import SavedState
from mindtrain.errors import ConfigError
from mindtrain.model.weights import WeightSource, materialize
from mindtrain.objectives.language_model import Forward
from mindtrain.optim.base import restricted_to, update_unless
from mindtrain.optim.sharding import WHOLE, Sharding

_EVERYTHING = WEIGHT, GRADIENT, STATE


class BlockwiseBackend(TorchBackend):
    """It stands in for `single` and for `ddp`, whose ranks sum each block's gradients."""

    def validate(self) -> None:
        if self.config.name == "single":
            refuse_several_ranks(self.world)
            self._refuse_sharding_switches(but=("offload",))
        else:
            self._validate_distributed("offload", "step_in_backward")
        super().validate()
        if self.config.cuda_graphs:
            raise ConfigError(f"CUDA graphs cannot replay {self._flag}. Leave out --cuda-graphs.")
        if self.config.step_in_backward and (shared := self.job.model.shared_with_blocks):
            raise ConfigError(
                f"--step-in-backward would update {min(shared)} before all its users are done, "
                f"since a block shares it. {OTHER_BACKENDS}"
            )

    @property
    def _flag(self) -> str:
        return "--step-in-backward" if self.config.step_in_backward else "--offload"

    @property
    def updates_on_host(self) -> bool:
        return False

    @property
    def block_passes(self) -> int:
        """fp16 often overflows, and must then skip the whole update, so it needs the norm too."""
        needs_norm = self.job.optimizer.config.grad_clip or self.config.precision == "fp16"
        return 2 if self.config.step_in_backward and needs_norm else 1

    def native_options(self) -> dict[str, Any]:
        config, count, options = self.config, self.job.accumulation, super().native_options()
        options["checkpointing"] = f"every block is recomputed, which {self._flag} needs"
        options["accumulation"] = f"{count} × backward(), added up on the host"
        if config.step_in_backward:
            options["accumulation"] = (
                f"all {count} micro-batch(es) through a block, then its update"
            )
            if self.block_passes == 2:
                options["clipping"] += "; a first backward pass measures the norm"
            else:
                options["clipping"] += "; a gradient that is not finite ends the update there"
        moved = ["optimizer state", *([] if config.step_in_backward else ["gradients"])]
        moved += ["blocks' weights"] if config.offload == "all" else []
        if config.offload != "none":
            options["offload"] = f"{', '.join(moved)} on the host; the update runs on the device"
        if config.name == "ddp":
            options["sharding"] = "none: each block's gradients are all-reduced"
        return options

    def footprint(self) -> Footprint:
        state = self.job.optimizer.state_bytes(self.job.model, self.kernels)
        inputs = self.job.input_bytes(self.stream_dtype)
        return blockwise_footprint(self.job, self.config, state, inputs, self.block_passes)

    def _copied_weights(self) -> list[str]:
        return []

    def _sharding(self) -> Sharding:
        return Replicated(self.world) if self.world.size > 1 else WHOLE

    def _load_weights(self, weights: WeightSource) -> None:
        self._transfers, streams = Transfers(self.world.device), self.config.offload == "all"

        def placed(name: str, shape: torch.Size) -> Tensor:
            weight = weights(name, shape)
            if streams and self._block_of(name) is not None:
                return self._transfers.host_buffer(weight).copy_(weight)
            return weight.to(self.world.device).contiguous()  # as its state is on the host

        materialize(self.model, placed, None)

    def _block_of(self, name: str) -> int | None:
        spec = self.job.model
        return None if name in spec.shared_with_blocks else spec.parameters[name].block

    def _wrap(self) -> Any:
        config, named = self.config, self.parameters.items()
        if self.world.size > 1:
            require_process_group(self.world)
        self._units: list[Unit] = [
            [p for name, p in named if self._block_of(name) == index]
            for index in range(len(self.blocks))
        ]
        # The root's weights and gradients stay on the device, as its passes begin and end a step.
        self._root: list[Unit] = [
            [p] for name, p in named if self._block_of(name) is None and p.requires_grad
        ]
        self._offloader = Offloader(self._transfers, self.optimizer)
        if config.offload != "none":
            for unit in self._root:
                self._offloader.manage(unit, [STATE])
            for unit in self._units:
                self._offloader.manage(unit, _EVERYTHING[config.offload != "all" :])
        parking = Parking(self._transfers) if config.offload_activations else None
        copies = not self.job.model.has_chained_blocks
        self._chain = BlockChain(self.blocks, self.world.device, self._precision, parking, copies)
        for index, block in enumerate(self.blocks if config.offload == "all" else ()):
            block.forward = partial(self._with_weights, index, block.forward)
        self._norms: list[Tensor] = []
        return self.model

    def _with_weights(self, index: int, forward: Forward, /, *inputs: Any, **options: Any) -> Any:
        following = self._units[index + 1] if index + 1 < len(self._units) else ()
        with self._offloader.visiting(self._units[index], (WEIGHT,), following=following):
            return forward(*inputs, **options)

    def _allocate_state(self) -> None:
        for unit in self._in_turn([*self._root, *self._units], (WEIGHT, STATE), (STATE,)):
            self.job.optimizer.allocate_state(self.optimizer, _trained(unit))
        self._transfers.wait()

    def import_state(self, state: SavedState) -> None:
        whole = self._state()
        for unit in self._in_turn([*self._root, *self._units], (WEIGHT, STATE), (STATE,)):
            own = set(unit)
            weights = {name: share for name, share in whole.weights.items() if share[0] in own}
            replace(whole, weights=weights).restore(state)
        self._transfers.wait()

    def _in_turn(
        self, units: list[Unit], kinds: Collection[str], changed: Collection[str] = ()
    ) -> Iterator[Unit]:
        """Yields each unit while it is on the device."""
        for unit, following in zip(units, [*units[1:], ()], strict=False):
            with self._offloader.visiting(unit, kinds, changed, following):
                yield unit

    def _backward(
        self, kinds: Collection[str], changed: Collection[str] = (), **options: bool
    ) -> Iterator[Unit]:
        """Yields each block's parameters, from the last, as its backward pass ends."""
        for done, unit in enumerate(self._in_turn(self._units[::-1], kinds, changed), 1):
            self._chain.backward(len(self._units) - done, **options)
            if not self.config.step_in_backward:
                self._chain.backward_to_root()
            yield unit
        # Only now, so that the embedding's gradient and the first block's never exist together.
        self._chain.backward_to_root()
        self._refuse_stray_gradients()

    def _refuse_stray_gradients(self) -> None:
        if any(parameter.grad is not None for unit in self._units for parameter in unit):
            raise ConfigError(
                "Training a block at a time needs blocks that reach the loss only through the "
                f"tensors that they return, bare or in a tuple, list or dict. {OTHER_BACKENDS}"
            )

    def accumulate(self, loss_fn: Callable[[Forward], Tensor], last: bool) -> None:
        super().accumulate(loss_fn, last)
        self._refuse_stray_gradients()
        if not self.config.step_in_backward:
            for unit in self._backward((WEIGHT, GRADIENT), changed=(GRADIENT,)):
                if last:
                    self._norms.append(self._complete(unit))
            self._transfers.free_downloaded()  # or it would last through the next loss head

    def step(self, lr: float) -> Update:
        norms, self._norms, updated = self._norms, [], (WEIGHT, STATE)
        if self.config.step_in_backward and not self._chain.is_unbroken:
            raise ConfigError(
                f"--step-in-backward needs each block to take the last one's output as it is, and "
                f"{self.job.model.name} computes between them. Use --offload optimizer."
            )
        if self.block_passes == 2:
            for unit in self._backward((WEIGHT,), keep=True):
                norms.append(self._complete(unit))
                _clear(unit)
        elif self.config.step_in_backward:
            for unit in self._backward(updated, changed=updated):
                norms.append(self._complete(unit))
                self._update_unit(unit, _joined(norms), lr)
        norm = _joined([*norms, *map(self._complete, self._root)])
        on_the_host = [] if self.config.step_in_backward else self._units
        for unit in self._in_turn([*self._root, *on_the_host], _EVERYTHING, changed=updated):
            self._update_unit(unit, norm, lr)
        if self.block_passes == 2:
            for unit in self._backward(updated, changed=updated, to_root=False):
                self._complete(unit)
                self._update_unit(unit, norm, lr)
        if self.config.offload != "none":  # A callback or a save may read the host's tensors next.
            self._transfers.wait()
        if self._loss_scale:
            self._loss_scale.update(norm.isfinite())
        return Update(norm, norm.isfinite())

    def _complete(self, unit: Unit) -> Tensor:
        """Makes the unit's gradients those of the global batch, and returns their norm."""
        gradients = []
        for parameter in _trained(unit):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        if not gradients:
            return torch.zeros((), device=self.world.device)
        if self.world.size > 1:
            torch._foreach_div_(gradients, self.world.size)
            for work in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
                work.wait()
        if self._loss_scale:
            self._loss_scale.unscale(gradients)
        return total_norm(gradients)

    def _update_unit(self, unit: Unit, norm: Tensor, lr: float) -> None:
        if trained := _trained(unit):
            self._clip_to_limit([p.grad for p in trained if p.grad is not None], norm)
            with restricted_to(self.optimizer, set(trained)):
                update_unless(~norm.isfinite(), self.optimizer, lr)
            _clear(unit)


def _trained(unit: Unit) -> list[Tensor]:
    return [parameter for parameter in unit if parameter.requires_grad]


def _clear(unit: Unit) -> None:
    for parameter in unit:
        parameter.grad = None


def _joined(norms: list[Tensor]) -> Tensor:
    return torch.stack(norms).norm()
