"""One device, with no process group."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mindtrain.backends.contract import Backend, Blueprint, StepResult
from mindtrain.backends.devices import DTYPES
from mindtrain.backends.loss_scale import LossScale
from mindtrain.backends.transforms import evaluating, recompute_and_compile
from mindtrain.checkpoint import keys
from mindtrain.model.weights import load_model
from mindtrain.objectives.contract import Forward
from mindtrain.optim.optimizers import make_optimizer, parameter_groups


class SingleBackend(Backend):
    def native_options(self, blueprint: Blueprint) -> dict[str, Any]:
        precision, clip = self.config.precision, blueprint.optim.grad_clip
        recomputing = self.config.grad_checkpointing != "none"
        return {
            "accumulation": f"{blueprint.accumulation} × backward() into .grad",
            "precision": "float32" if precision == "fp32" else f"autocast({DTYPES[precision]})",
            "clipping": f"clip_grad_norm_({clip})" if clip else "off",
            "checkpointing": "checkpoint(use_reentrant=False)" if recomputing else "off",
        }

    def setup(self, blueprint: Blueprint) -> None:
        self.model = load_model(blueprint.model, blueprint.weights, self.world.device)
        recompute_and_compile(self.model, self.config)
        groups = parameter_groups(blueprint.optim, self.model.named_parameters())
        self.optimizer = make_optimizer(blueprint.optim, groups)
        self._grad_clip = blueprint.optim.grad_clip
        fp16 = self.config.precision == "fp16"
        self._loss_scale = LossScale(self.world.device) if fp16 else None

    def _autocast(self) -> torch.autocast:
        reduced = self.config.precision != "fp32"
        dtype = DTYPES[self.config.precision] if reduced else None
        return torch.autocast(self.world.device.type, dtype, enabled=reduced, cache_enabled=False)

    def accumulate(self, loss_fn: Callable[[Forward], Tensor], last: bool) -> None:
        with self._autocast():
            loss = loss_fn(self.model)
        (loss * self._loss_scale.scale if self._loss_scale else loss).backward()

    def step(self, lr: float) -> StepResult:
        parameters = list(self.model.parameters())
        gradients = [p.grad for p in parameters if p.grad is not None]
        if self._loss_scale:
            torch._foreach_div_(gradients, self._loss_scale.scale)
        norm = nn.utils.get_total_norm(gradients)
        if self._grad_clip:
            nn.utils.clip_grads_with_norm_(parameters, self._grad_clip, norm)
        finite = norm.isfinite()
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        # A fused optimizer reads this on the device, and skips the update without a host sync.
        self.optimizer.found_inf = (~finite).float()  # type: ignore[attr-defined]
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self._loss_scale:
            self._loss_scale.update(finite)
        return StepResult(norm, finite)

    @contextmanager
    def inference(self) -> Iterator[Forward]:
        with evaluating(self.model, self.config), self._autocast():
            yield self.model

    def export_state(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self.model.named_parameters():
            yield keys.weight(name), parameter.detach().cpu()
            for slot, value in self.optimizer.state[parameter].items():
                yield keys.optimizer(name, slot), value.cpu()
        if self._loss_scale:
            yield keys.LOSS_SCALE, self._loss_scale.state()

    def import_state(self, state: Mapping[str, Tensor]) -> None:
        for name, parameter in self.model.named_parameters():
            self.optimizer.state[parameter] = {
                slot: state[keys.optimizer(name, slot)].to(parameter.device)
                for slot in keys.ADAM_SLOTS
            }
        if self._loss_scale and keys.LOSS_SCALE in state:
            self._loss_scale.restore(state[keys.LOSS_SCALE])
