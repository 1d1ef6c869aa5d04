"""Muon on each hidden matrix, and AdamW on the rest."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mindtrain.errors import ConfigError
from mindtrain.kernels.choice import Kernels
from mindtrain.kernels.newton_schulz import orthogonalise, workspace_bytes
from mindtrain.kernels.rounding import pieces, rounded
from mindtrain.model.spec import ModelSpec
from mindtrain.optim.base import Groups, OptimizerSpec, parameters_of
from mindtrain.optim.config import OptimConfig
from mindtrain.optim.noise import ShareNoise
from mindtrain.optim.sharding import WHOLE, Sharding, batch_limit

MOMENTUM = "momentum_buffer"


class MuonSpec(OptimizerSpec):
    gathers_matrices = True

    def validate(self, spec: ModelSpec) -> None:
        if not _matrices(spec):
            raise ConfigError("Muon trains the matrices that LoRA freezes. Use --optimizer adamw.")

    def groups_of(self, spec: ModelSpec, parameters: Mapping[str, Tensor]) -> Groups:
        rows = {parameters[name]: rows for name, rows in _matrices(spec).items()}
        groups = sorted(super().groups_of(spec, parameters), key=lambda group: "matrices" in group)
        groups[-1]["matrices"] = rows
        return groups

    def _group_options(self, role: str) -> dict[str, Any]:
        return super()._group_options(role) | ({"matrices": None} if role == "hidden" else {})

    def build(
        self,
        groups: Groups,
        kernels: Kernels,
        compiled: bool,
        dtype: torch.dtype,
        sharding: Sharding = WHOLE,
    ) -> "Muon":
        rest = [group for group in groups if "matrices" not in group]
        adam = super().build(rest, kernels, compiled, dtype, sharding)
        return Muon(groups, adam, self.config, dtype == torch.bfloat16, sharding, kernels)

    def state_bytes(self, spec: ModelSpec, kernels: Kernels, shards: int = 1) -> tuple[int, int]:
        """A hidden matrix keeps one moment in place of Adam's two."""
        shapes = [
            (rows, spec.parameters[name].shape[-1])
            for name, all_rows in _matrices(spec).items()
            for rows in all_rows
        ]
        sizes = [rows * columns for rows, columns in shapes]
        temporaries = workspace_bytes(shapes, kernels)
        if shards > 1:  # a gathered batch, beside either that or the batch that this rank has lent
            batch = 4 * min(batch_limit(max(sizes)), max(sum(sizes) // shards, *sizes))
            temporaries = batch + max(temporaries, batch)
        state, in_adam = super().state_bytes(spec, kernels)
        return state - self.moment_dtype.itemsize * sum(sizes), max(temporaries, in_adam)

    def allocate_state(
        self, optimizer: torch.optim.Optimizer, parameters: Iterable[Tensor]
    ) -> None:
        matrices = optimizer.param_groups[-1]["matrices"]
        for p in parameters:
            if p in matrices:
                optimizer.state[p] = {MOMENTUM: torch.zeros_like(p, dtype=self.moment_dtype)}
            else:
                super().allocate_state(optimizer, [p])


def _matrices(spec: ModelSpec) -> dict[str, list[int]]:
    trained = (name for name in spec.names_with_role("hidden") if spec.parameters[name].is_trained)
    return {name: spec.matrix_rows(name) for name in trained}


class Muon(torch.optim.Optimizer):
    """Muon updates the group that has `matrices`: the rows of each matrix in each parameter."""

    _step_supports_amp_scaling = True  # torch's name for an optimizer that reads `found_inf`

    def __init__(
        self,
        groups: Groups,
        adam: torch.optim.Optimizer,
        config: OptimConfig,
        in_bf16: bool,
        sharding: Sharding,
        kernels: Kernels,
    ) -> None:
        """`adam` has the other groups."""
        super().__init__(groups, {"lr": config.lr})
        self.found_inf = torch.zeros((), device=parameters_of(self)[0].device)
        self._config, self._sharding, self._kernels = config, sharding, kernels
        self._adam, self._in_bf16 = adam, in_bf16
        self._adam.state = self.state

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        self._adam.found_inf = self.found_inf  # type: ignore[attr-defined]
        self._adam.step()
        for group in self.param_groups:
            if "matrices" in group and group["params"]:
                self._update_matrices(group)

    def _update_matrices(self, group: dict[str, Any]) -> None:
        """The gradient turns into the update, in place. Only one stage needs whole matrices."""
        skip, beta = self.found_inf.bool(), self._config.muon_momentum
        for momentum, gradient in self._in_fp32(group, lambda p: self.state[p][MOMENTUM]):
            # To skip a step without reading from the device, the momentum is averaged with
            # itself, and the rate is zero.
            torch.where(skip, momentum, gradient, out=gradient)
            gradient.lerp_(momentum.lerp_(gradient, 1 - beta), beta)  # Nesterov's
        matrices = {parameter: group["matrices"][parameter] for parameter in group["params"]}
        self._sharding.transform_gradients(matrices, self._orthogonalise)
        rate = ~skip * (group["lr"] * self._config.muon_lr_scale)
        kept = 1 - rate * group["weight_decay"]
        for weight, update in self._in_fp32(group, lambda p: p):
            weight.mul_(kept).addcmul_(update, rate)

    def _in_fp32(
        self, group: dict[str, Any], stored_of: Callable[[Tensor], Tensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields a tensor of each parameter and its gradient, for the caller to change in place.

        Those in bf16 come as pieces in fp32, which are then rounded back.
        """
        for parameter in group["params"]:
            if "names" not in group:
                yield stored_of(parameter), parameter.grad
                continue
            stored, gradient = stored_of(parameter).view(-1), parameter.grad.view(-1)
            name = group["names"][parameter]
            noise = ShareNoise(parameter, name, group.get("seed", 0), self._sharding)
            for part in pieces(0, len(stored), self._kernels.piece):
                values, own = stored[part].float(), gradient[part].float()
                yield values, own
                stored[part], gradient[part] = rounded(values, noise.of(part).draw(values)), own

    def _orthogonalise(self, matrices: Sequence[Tensor]) -> None:
        orthogonalise(matrices, self._config.muon_steps, self._in_bf16, self._kernels)
