"""What the backends that step a torch optimizer on .grad have in common."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mindtrain.backends.contract import Backend, Blueprint, StepResult
from mindtrain.backends.devices import DTYPES
from mindtrain.backends.footprint import Footprint, Sizes
from mindtrain.backends.transforms import evaluating, recompute_and_compile
from mindtrain.checkpoint import keys
from mindtrain.errors import require_extra
from mindtrain.model.gpt import GPT
from mindtrain.model.matrices import hidden_matrices
from mindtrain.model.weights import load_model
from mindtrain.objectives.contract import Forward
from mindtrain.optim.eight_bit import AdamW8bit
from mindtrain.optim.optimizers import (
    Groups,
    allocate_state,
    make_optimizer,
    parameter_groups,
    state_bytes,
    update_unless,
)
from mindtrain.transforms.working_copies import WorkingCopies


class TorchBackend(Backend):
    """Whole fp32 weights under autocast. A subclass overrides the steps that it distributes."""

    def native_options(self, blueprint: Blueprint) -> dict[str, Any]:
        if blueprint.optim.name == "adamw8bit":
            require_extra("torchao", "--optimizer adamw8bit", extra="adamw8bit")
        self._refuse_unfit_for_fp8(blueprint)
        precision, clip = self.config.precision, blueprint.optim.grad_clip
        recomputing = self.config.grad_checkpointing != "none"
        return {
            "accumulation": f"{blueprint.accumulation} × backward() into .grad",
            "precision": "float32" if precision == "fp32" else f"autocast({DTYPES[precision]})",
            "clipping": f"global norm, at {clip}" if clip else "off",
            "checkpointing": "torch's checkpoint(use_reentrant=False)" if recomputing else "off",
        }

    def footprint(self, blueprint: Blueprint) -> Footprint:
        sizes = Sizes.of(blueprint.model)
        state, temporaries = state_bytes(
            blueprint.optim,
            sizes.each_trained,
            hidden_matrices(blueprint.model),
            self.kernels(blueprint),
        )
        copies = 2 * sum(sizes.each[name] for name in self._copied_weights(blueprint))
        return Footprint(
            4 * sizes.total + copies,
            4 * sizes.trained,
            state,
            late_buffers=temporaries,
            keeps_copies=copies > 0,
        )

    def _copied_weights(self, blueprint: Blueprint) -> list[str]:
        """Cast once a step where that is free: a backward pass keeps the casts anyway, unless
        it recomputes them."""
        reused = blueprint.accumulation > 1 and self.config.precision != "fp32"
        free = self.config.grad_checkpointing == "none" and not self.config.cuda_graphs
        return list(hidden_matrices(blueprint.model)) if reused and free else []

    def setup(self, blueprint: Blueprint) -> None:
        self.model = self._build_model(blueprint)
        self.parameters = dict(self.model.named_parameters())
        matrices = hidden_matrices(blueprint.model)
        groups = parameter_groups(blueprint.optim, self.parameters.items(), matrices)
        self.optimizer = self._build_optimizer(blueprint, groups)
        self._grad_clip = blueprint.optim.grad_clip
        self._loss_scale = self._make_loss_scale(blueprint)
        copied, dtype = self._copied_weights(blueprint), DTYPES[self.config.precision]
        self._copies = WorkingCopies(self.model, copied, dtype) if copied else None
        self.wrapped = self._wrap()
        allocate_state(self.optimizer)

    def _build_model(self, blueprint: Blueprint) -> GPT:
        model = load_model(
            blueprint.model, blueprint.weights, self.world.device, self.kernels(blueprint)
        )
        recompute_and_compile(model, self.config, self.compiler)
        return model

    def _build_optimizer(self, blueprint: Blueprint, groups: Groups) -> torch.optim.Optimizer:
        dtype, kernels = DTYPES[self.config.precision], self.kernels(blueprint)
        return make_optimizer(blueprint.optim, groups, kernels, self.config.compile, dtype)

    def _wrap(self) -> Any:
        return self.model

    def accumulate(self, loss_fn: Callable[[Forward], Tensor], last: bool) -> None:
        with self._micro_step(last):
            with self._precision():
                loss = loss_fn(self.wrapped) * self.world.size  # the libraries average over ranks
            (loss * self._loss_scale.scale if self._loss_scale else loss).backward()

    def _micro_step(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def _precision(self) -> AbstractContextManager[Any]:
        if self.config.precision == "fp32":
            return nullcontext()
        dtype = DTYPES[self.config.precision]
        return torch.autocast(self.world.device.type, dtype, cache_enabled=False)

    def step(self, lr: float) -> StepResult:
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
        return StepResult(norm, finite)

    def _local_gradients(self) -> list[Tensor]:
        return [p.grad for p in self.parameters.values() if p.grad is not None]

    def _clip(self) -> Tensor:
        gradients = self._local_gradients()
        norm = self._global_norm(nn.utils.get_total_norm(gradients))
        if self._grad_clip:  # clip_grad_norm_'s own formula, on a norm that may span ranks
            scale = (self._grad_clip / (norm + 1e-6)).clamp(max=1.0)
            torch._foreach_mul_(gradients, scale.to(gradients[0].device))
        return norm

    def _global_norm(self, local_norm: Tensor) -> Tensor:
        return local_norm

    def _update(self, lr: float, skip: Tensor) -> None:
        update_unless(skip, self.optimizer, lr)

    def _clear_gradients(self) -> None:
        self.optimizer.zero_grad()

    @contextmanager
    def inference(self) -> Iterator[Forward]:
        with evaluating(self.model, self.config), self._precision():
            yield self.model

    def export_state(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self.parameters.items():
            yield keys.weight(name), self._whole(parameter.detach())
            for slot, value in self._whole_state(parameter) if parameter.requires_grad else ():
                yield keys.optimizer(name, slot), value
        if self._loss_scale:
            yield keys.LOSS_SCALE, self._loss_scale.state()

    def _whole_state(self, parameter: nn.Parameter) -> Iterator[tuple[str, Tensor]]:
        if isinstance(self.optimizer, AdamW8bit):
            return iter(self.optimizer.export(parameter).items())
        state = self.optimizer.state[parameter]
        return ((slot, self._whole(value)) for slot, value in state.items())

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor.cpu()

    def import_state(self, state: Mapping[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            if isinstance(self.optimizer, AdamW8bit) and parameter.requires_grad:
                self.optimizer.restore(parameter, partial(_read_slot, state, name))
            for slot, value in self.optimizer.state.get(parameter, {}).items():
                self._fill(value, state[keys.optimizer(name, slot)])
        if self._loss_scale and keys.LOSS_SCALE in state:
            self._loss_scale.restore(state[keys.LOSS_SCALE])

    def _fill(self, tensor: Tensor, whole: Tensor) -> None:
        tensor.copy_(whole)


def _read_slot(state: Mapping[str, Tensor], name: str, slot: str) -> Tensor | None:
    return state.get(keys.optimizer(name, slot))
