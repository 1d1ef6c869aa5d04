"""AdamW for weights in bf16 or moments in 8 bits. Only a piece of either is in fp32 at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mindtrain.kernels import adamw
from mindtrain.kernels.adamw import BLOCK, Coded, Moment, Step, codebook
from mindtrain.kernels.choice import Kernels
from mindtrain.kernels.rounding import Noise, pieces
from mindtrain.optim.config import OptimConfig
from mindtrain.optim.noise import ShareNoise
from mindtrain.optim.sharding import Sharding

MOMENTS = {"exp_avg": True, "exp_avg_sq": False}  # whether each is signed


def moment_pieces(state: dict[str, Tensor], slot: str, size: int) -> Iterator[tuple[slice, Moment]]:
    """Yields views of a moment, with the flat elements that each stands for.

    A plain moment is `state[slot]`. One in 8 bits is SLOT_codes and SLOT_scale for its whole
    blocks, and SLOT_rest in fp32 for the elements after those.
    """
    coded, plain = 0, state[slot if slot in state else f"{slot}_rest"].view(-1)
    if slot not in state:
        codes, scales = state[f"{slot}_codes"], state[f"{slot}_scale"]
        coded, book = codes.numel(), codebook(MOMENTS[slot], codes.device)
        for part in pieces(0, coded, size):
            blocks = slice(part.start // BLOCK, part.stop // BLOCK)
            yield part, Coded(codes[blocks], scales[blocks], book)
    for part in pieces(coded, coded + len(plain), size):
        yield part, plain[part.start - coded : part.stop - coded]


class PiecewiseAdamW(torch.optim.Optimizer):
    """Its spec makes its state. It rounds the weights of the groups that have `names`."""

    _step_supports_amp_scaling = True  # torch's name for an optimizer that reads `found_inf`

    def __init__(
        self,
        groups: list[dict[str, Any]],
        config: OptimConfig,
        kernels: Kernels,
        compiled: bool,
        sharding: Sharding,
    ) -> None:
        super().__init__(groups, {"lr": config.lr})
        self.found_inf = torch.zeros(())
        self.sharding, self.piece, self._config = sharding, kernels.piece, config
        needed = [kernels.adamw8bit] if config.name == "adamw8bit" else []
        needed += [kernels.rounding] if config.param_dtype == "bf16" else []
        self._in_triton = set(needed) == {"triton"}
        self._reference = torch.compile(adamw.update, dynamic=True) if compiled else adamw.update

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        counts = [self.state[p]["step"] for group in self.param_groups for p in group["params"]]
        # Only Triton's kernel can skip a step without this read from the device.
        if not counts or (not self._in_triton and self.found_inf):
            return
        config, skip = self._config, self.found_inf.to(counts[0].device)
        betas = config.beta1, config.beta2
        torch._foreach_add_(counts, [1 - skip] * len(counts))
        corrections = torch.stack([1 - torch.full_like(counts[0], b) ** counts[0] for b in betas])
        for group in self.param_groups:
            # As a tensor, a new rate needs no new compiled graph.
            lr = group["lr"] if self._in_triton else torch.full_like(skip, group["lr"])
            step = Step(skip, corrections, lr, group["weight_decay"], *betas, config.eps)
            for parameter in group["params"]:
                self._update(parameter, group, step)

    def _update(self, parameter: Tensor, group: dict[str, Any], step: Step) -> None:
        assert parameter.grad is not None
        weight, grad, noise = parameter.detach().view(-1), parameter.grad.view(-1), None
        if "names" in group:
            name = group["names"][parameter]
            noise = ShareNoise(parameter, name, group.get("seed", 0), self.sharding)
        both = (moment_pieces(self.state[parameter], slot, self.piece) for slot in MOMENTS)
        for (part, first), (_, second) in zip(*both, strict=True):
            own = noise.of(part) if noise else None
            self._update_piece(weight[part], grad[part], first, second, step, own)

    def _update_piece(
        self,
        weight: Tensor,
        grad: Tensor,
        first: Moment,
        second: Moment,
        step: Step,
        noise: Noise | None,
    ) -> None:
        if self._in_triton:
            from mindtrain.kernels.triton.adamw import update

            update(weight, grad, first, second, step, noise)
        else:  # Small plain pieces are not worth a graph.
            reference = self._reference if isinstance(first, Coded) else adamw.update
            reference(weight, grad, first, second, step, noise.draw(weight) if noise else None)
