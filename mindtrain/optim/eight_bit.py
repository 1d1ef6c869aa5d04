"""AdamW with both moments in 8 bits, in torchao's format."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from mindtrain.errors import require_extra
from mindtrain.kernels.choice import REFERENCE, Kernels
from mindtrain.model.layout import Piece
from mindtrain.model.spec import ModelSpec
from mindtrain.optim.base import Groups, OptimizerSpec
from mindtrain.optim.config import OptimConfig
from mindtrain.optim.shares import ReadSlot, Share, Slots

BLOCK = 256  # values that share a scale
PIECE = 2**20  # values updated at a time, which bounds the temporaries of an uncompiled update
SMALLEST = 4096  # a smaller tensor keeps fp32 moments
TEMPORARY_BYTES = 48  # per value of a piece
_MOMENTS = {"exp_avg": True, "exp_avg_sq": False}  # whether each is signed


def piece_sizes(count: int) -> list[int]:
    whole = count - count % BLOCK if count >= SMALLEST else 0
    sizes = [PIECE] * (whole // PIECE) + [whole % PIECE, count - whole]
    return [size for size in sizes if size]


class AdamW8bitSpec(OptimizerSpec):
    can_shard_state, has_8bit_state = False, True

    def validate(self, spec: ModelSpec) -> None:
        require_extra("torchao", "--optimizer adamw8bit", extra="adamw8bit")

    def build(
        self, groups: Groups, kernels: Kernels, compiled: bool, dtype: torch.dtype
    ) -> "AdamW8bit":
        return AdamW8bit(groups, self.config, kernels, compiled)

    def state_bytes(self, spec: ModelSpec, kernels: Kernels) -> tuple[int, int]:
        trained = (info.shape.numel() for info in spec.parameters.values() if info.is_trained)
        pieces = [piece for size in trained for piece in piece_sizes(size)]
        state = sum(8 * n if n < SMALLEST else 2 * n + 8 * n // BLOCK for n in pieces)
        return state, TEMPORARY_BYTES * max(pieces) if kernels.adamw8bit == REFERENCE else 0

    def allocate_state(self, optimizer: Any, parameters: Iterable[Tensor]) -> None:
        """The optimizer has made its own already."""

    def export(self, optimizer: Any, share: Share) -> Slots:
        for slot, value in optimizer.export(share.tensor, share.span).items():
            if slot in _MOMENTS:
                yield from ((slot, piece) for piece in share.pieces_of_span(value))
            elif share.is_first:
                yield slot, Piece.whole(value)

    def restore(self, optimizer: Any, share: Share, read: ReadSlot) -> None:
        optimizer.restore(share.tensor, lambda slot: (saved := read(slot)) and saved.whole())


class AdamW8bit(torch.optim.Optimizer):
    _step_supports_amp_scaling = True  # torch's name for an optimizer that reads `found_inf`

    def __init__(
        self, groups: list[dict[str, Any]], config: OptimConfig, kernels: Kernels, compiled: bool
    ) -> None:
        import torchao.optim

        super().__init__(groups, {"lr": config.lr})
        self.found_inf = torch.tensor(0.0)
        self._config, self._compiled = config, compiled
        self._in_triton = kernels.adamw8bit == "triton"
        self._pieces = {p: _split(p.detach()) for group in groups for p in group["params"]}
        inner_groups = [
            {
                "params": [piece for p in group["params"] for piece in self._pieces[p]],
                "weight_decay": group["weight_decay"],
            }
            for group in groups
        ]
        betas = (config.beta1, config.beta2)
        self._inner = torchao.optim.AdamW8bit(inner_groups, config.lr, betas, config.eps)
        for pieces in self._pieces.values():
            self._inner.state.update({piece: _zero_state(piece) for piece in pieces})
        if self._in_triton:  # one count for all, on the device, where a step may be skipped
            self._steps = torch.zeros((), device=next(iter(self._pieces)).device)
            for state in self._inner.state.values():
                state["step"] = self._steps

    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        if self._in_triton:
            self._step_in_triton()
        else:
            self._step_in_torchao()

    def _step_in_triton(self) -> None:
        from mindtrain.kernels.triton.adamw8bit import Step, update

        betas, eps = (self._config.beta1, self._config.beta2), self._config.eps
        self._steps += 1 - self.found_inf
        corrections = torch.stack(
            [1 - torch.full_like(self._steps, b) ** self._steps for b in betas]
        )
        for group in self.param_groups:
            step = Step(
                self.found_inf, corrections, group["lr"], group["weight_decay"], *betas, eps
            )
            for parameter in group["params"]:
                pairs = zip(self._pieces[parameter], _split(parameter.grad), strict=True)
                for piece, gradient in pairs:
                    state = self._inner.state[piece]
                    update(piece, gradient, state["exp_avg"], state["exp_avg_sq"], step, BLOCK)

    def _step_in_torchao(self) -> None:
        if self.found_inf:  # a read from the device: torchao cannot skip by itself
            return
        for outer, inner in zip(self.param_groups, self._inner.param_groups, strict=True):
            inner["lr"].fill_(outer["lr"])
        for parameter, pieces in self._pieces.items():
            for piece, gradient in zip(pieces, _split(parameter.grad), strict=True):
                piece.grad = gradient
        with nullcontext() if self._compiled else torch.compiler.set_stance("force_eager"):
            self._inner.step()
        self._inner.zero_grad()
        _keep_second_moments_above_zero(self._inner.state.values())

    def export(self, parameter: Tensor, span: slice = slice(None)) -> dict[str, Tensor]:
        """Flat fp32 moments that any AdamW can take, and the scales that give the same codes."""
        states = [self._inner.state[piece] for piece in self._pieces[parameter]]
        exported = {"step": states[0]["step"].cpu()}
        for slot in _MOMENTS:
            moments = [state[slot] for state in states]
            exported[slot] = _on_the_host(moments, *span.indices(parameter.numel())[:2])
            if scales := [moment.scale.cpu() for moment in moments if hasattr(moment, "codes")]:
                exported[f"{slot}_scale"] = torch.cat(scales)
        return exported

    def restore(self, parameter: Tensor, read: Callable[[str], Tensor | None]) -> None:
        from torchao.optim.quant_utils import quantize_8bit_with_qmap

        states = [self._inner.state[piece] for piece in self._pieces[parameter]]
        step = read("step")
        for slot in _MOMENTS:
            scales = read(f"{slot}_scale")
            for index, (state, part) in enumerate(zip(states, _split(read(slot)), strict=True)):
                moment, part = state[slot], part.to(parameter.device)
                state["step"].copy_(step)
                if scales is None or not hasattr(moment, "codes"):
                    moment.copy_(part)
                    continue
                first = index * PIECE // BLOCK
                moment.scale.copy_(scales[first : first + len(moment.scale)])
                unit = part.view(-1, BLOCK) / moment.scale.clamp(min=1e-12)[:, None]
                moment.codes.copy_(quantize_8bit_with_qmap(unit.flatten(), moment.qmap))
        _keep_second_moments_above_zero(states)


def _on_the_host(moments: list[Any], start: int, stop: int) -> Tensor:
    """Elements [start, stop) of these pieces in fp32, for which the device may have no room."""
    values, at = torch.empty(stop - start), 0
    for moment in moments:
        first, last = max(start, at), min(stop, at + len(moment))
        if first < last:
            plain = moment.dequantize() if hasattr(moment, "codes") else moment
            values[first - start : last - start] = plain[first - at : last - at]
        at += len(moment)
    return values


def _keep_second_moments_above_zero(states: Iterable[dict[str, Any]]) -> None:
    """A small gradient's square rounds to zero long before the gradient does.

    The next update would then divide by almost nothing, and be hundreds of times too large.
    """
    for state in states:
        if hasattr(state["exp_avg_sq"], "codes"):
            state["exp_avg_sq"].codes.clamp_(min=1)


def _split(tensor: Tensor | None) -> tuple[Tensor, ...]:
    assert tensor is not None
    return tuple(part.detach() for part in tensor.view(-1).split(piece_sizes(tensor.numel())))


def _zero_state(piece: Tensor) -> dict[str, Tensor]:
    from torchao.optim.subclass_8bit import OptimState8bit

    def zeros(signed: bool) -> Tensor:
        if len(piece) < SMALLEST:
            return torch.zeros_like(piece)
        return OptimState8bit.zeros(piece.shape, signed, BLOCK, piece.device, dtype=piece.dtype)

    return {"step": torch.tensor(0.0)} | {slot: zeros(signed) for slot, signed in _MOMENTS.items()}
