"""AdamW with both moments in 8 bits, in torchao's format.

Each rank cuts its own share of a parameter into blocks, so no block spans two ranks.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from mindtrain.errors import require_extra
from mindtrain.kernels.choice import Kernels
from mindtrain.model.layout import Box, Piece
from mindtrain.model.spec import ModelSpec
from mindtrain.optim.base import Groups, OptimizerSpec, parameters_of
from mindtrain.optim.config import OptimConfig
from mindtrain.optim.sharding import WHOLE, Sharding
from mindtrain.optim.shares import ReadSlot, Share, Slots

BLOCK = 256  # values that share a scale
PIECE = 2**20  # values updated at a time, which bounds the temporaries of an uncompiled update
SMALLEST = 4096  # a smaller parameter keeps fp32 moments
TEMPORARY_BYTES = 48  # per value of a piece
_MOMENTS = {"exp_avg": True, "exp_avg_sq": False}  # whether each is signed


def piece_sizes(count: int, whole: int) -> list[int]:
    """For a share of `count` values, of a parameter with `whole`. The last few stay in fp32."""
    in_blocks = _blocks(count, whole) * BLOCK
    sizes = [PIECE] * (in_blocks // PIECE) + [in_blocks % PIECE, count - in_blocks]
    return [size for size in sizes if size] or [0]


def _blocks(count: int, whole: int) -> int:
    return count // BLOCK if whole >= SMALLEST else 0


class AdamW8bitSpec(OptimizerSpec):
    has_8bit_state = True

    def validate(self, spec: ModelSpec) -> None:
        require_extra("torchao", "--optimizer adamw8bit", extra="adamw8bit")

    def build(
        self,
        groups: Groups,
        kernels: Kernels,
        compiled: bool,
        dtype: torch.dtype,
        sharding: Sharding = WHOLE,
    ) -> "AdamW8bit":
        return AdamW8bit(groups, self.config, kernels, compiled, sharding)

    def state_bytes(self, spec: ModelSpec, kernels: Kernels, shards: int = 1) -> tuple[int, int]:
        sizes = [info.shape.numel() for info in spec.parameters.values() if info.is_trained]
        blocks = sum(shards * _blocks(size // shards, size) for size in sizes)
        state = 8 * sum(sizes) - blocks * (6 * BLOCK - 8)
        piece = min(PIECE, max(sizes) // shards)
        return state, 0 if kernels.adamw8bit == "triton" else TEMPORARY_BYTES * piece

    def allocate_state(self, optimizer: Any, parameters: Iterable[Tensor]) -> None:
        """The optimizer has made its own already."""
        optimizer.follow_parameters()

    def export(self, optimizer: Any, share: Share) -> Slots:
        first, total = optimizer.place_of_scales(share.tensor)
        for slot, value in optimizer.export(share.tensor, share.span).items():
            if slot in _MOMENTS:
                yield from ((slot, piece) for piece in share.pieces_of_span(value))
            elif value.dim() and share.replica == 0:
                yield slot, Piece(torch.Size([total]), (first,), value)
            elif share.is_first:
                yield slot, Piece.whole(value)

    def restore(self, optimizer: Any, share: Share, read: ReadSlot) -> None:
        first, total = optimizer.place_of_scales(share.tensor)
        count = _blocks(share.layout.numel, share.layout.shape.numel())

        def own(slot: str) -> Tensor | None:
            if (saved := read(slot)) is None:
                return None
            if slot in _MOMENTS:
                return saved.fill(torch.empty(share.layout.numel), share.layout)
            if slot == "step":
                return saved.whole()
            is_of_use = count and saved.shape == (total,)
            return saved.read(Box((first,), (count,))) if is_of_use else None

        optimizer.restore(share.tensor, own)


class AdamW8bit(torch.optim.Optimizer):
    _step_supports_amp_scaling = True  # torch's name for an optimizer that reads `found_inf`

    def __init__(
        self,
        groups: Groups,
        config: OptimConfig,
        kernels: Kernels,
        compiled: bool,
        sharding: Sharding,
    ) -> None:
        import torchao.optim

        super().__init__(groups, {"lr": config.lr})
        device = parameters_of(self)[0].device
        self.found_inf = torch.zeros((), device=device)
        self._config, self._compiled, self._sharding = config, compiled, sharding
        self._in_triton = kernels.adamw8bit == "triton"
        self._pieces: dict[Tensor, list[Tensor]] = {}
        levels = _levels(device)
        states: dict[Tensor, dict[str, Any]] = {}
        for parameter in parameters_of(self):
            whole = sharding.layouts(parameter)[0].shape.numel()
            pieces = _split(parameter, piece_sizes(parameter.numel(), whole))
            self._pieces[parameter] = pieces
            states |= {piece: _zero_state(piece, whole, levels) for piece in pieces}
            if self._in_triton:  # one count for all its pieces, where a step may be skipped
                count = torch.zeros((), device=device)
                states |= {piece: states[piece] | {"step": count} for piece in pieces}
        inner_groups = [
            {
                "params": [piece for p in group["params"] for piece in self._pieces[p]],
                "weight_decay": group["weight_decay"],
            }
            for group in groups
        ]
        betas = (config.beta1, config.beta2)
        self._inner = torchao.optim.AdamW8bit(inner_groups, config.lr, betas, config.eps)
        self._inner.state.update(states)
        self._group_pairs = list(zip(self.param_groups, self._inner.param_groups, strict=True))

    def follow_parameters(self) -> None:
        """The pieces are views, and fairscale moves the parameters into buckets of its own."""
        for parameter in parameters_of(self):
            pieces = self._pieces[parameter]
            if pieces[0].data_ptr() != parameter.data_ptr():
                views = self._split_alike(parameter, parameter)
                for piece, view in zip(pieces, views, strict=True):
                    piece.data = view

    def _split_alike(self, parameter: Tensor, tensor: Tensor | None) -> list[Tensor]:
        return _split(tensor, [len(piece) for piece in self._pieces[parameter]])

    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        self.follow_parameters()
        if self._in_triton:
            self._step_in_triton()
        else:
            self._step_in_torchao()

    def _with_gradients(self, parameters: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        for parameter in filter(Tensor.numel, parameters):
            gradients = self._split_alike(parameter, parameter.grad)
            yield from zip(self._pieces[parameter], gradients, strict=True)

    def _step_in_triton(self) -> None:
        from mindtrain.kernels.triton.adamw8bit import Step, update

        betas, eps = (self._config.beta1, self._config.beta2), self._config.eps
        counts = [self._states(parameter)[0]["step"] for parameter in parameters_of(self)]
        torch._foreach_add_(counts, [1 - self.found_inf] * len(counts))
        corrections = torch.stack([1 - torch.full_like(counts[0], b) ** counts[0] for b in betas])
        for group in self.param_groups:
            step = Step(
                self.found_inf, corrections, group["lr"], group["weight_decay"], *betas, eps
            )
            for piece, gradient in self._with_gradients(group["params"]):
                state = self._inner.state[piece]
                update(piece, gradient, state["exp_avg"], state["exp_avg_sq"], step, BLOCK)

    def _step_in_torchao(self) -> None:
        if self.found_inf:  # a read from the device: torchao cannot skip by itself
            return
        for outer, inner in self._group_pairs:
            inner["lr"].fill_(outer["lr"])
        gradients = dict(self._with_gradients(parameters_of(self)))
        for piece, gradient in gradients.items():
            piece.grad = gradient
        with nullcontext() if self._compiled else torch.compiler.set_stance("force_eager"):
            self._inner.step()
        self._inner.zero_grad()
        _keep_second_moments_above_zero(self._inner.state[piece] for piece in gradients)

    def _states(self, parameter: Tensor) -> list[dict[str, Any]]:
        return [self._inner.state[piece] for piece in self._pieces[parameter]]

    def place_of_scales(self, parameter: Tensor) -> tuple[int, int]:
        """All ranks' scales are saved end to end. Returns where this one's start, and the total."""
        layouts = self._sharding.layouts(parameter)
        counts = [_blocks(layout.numel, layout.shape.numel()) for layout in layouts]
        return sum(counts[: self._sharding.rank]), sum(counts)

    def export(self, parameter: Tensor, span: slice = slice(None)) -> dict[str, Tensor]:
        """Flat fp32 moments that any AdamW can take, and the scales that give the same codes."""
        states = self._states(parameter)
        exported = {"step": states[0]["step"].cpu()}
        for slot in _MOMENTS:
            moments = [state[slot] for state in states]
            exported[slot] = _on_the_host(moments, *span.indices(parameter.numel())[:2])
            if scales := [moment.scale.cpu() for moment in moments if hasattr(moment, "codes")]:
                exported[f"{slot}_scale"] = torch.cat(scales)
        return exported

    def restore(self, parameter: Tensor, read: Callable[[str], Tensor | None]) -> None:
        """`read` gives this rank's share of each saved slot."""
        states, step = self._states(parameter), read("step")
        for slot in _MOMENTS:
            scales, at = read(f"{slot}_scale"), 0
            for state, part in zip(states, self._split_alike(parameter, read(slot)), strict=True):
                moment, part = state[slot], part.to(parameter.device)
                state["step"].copy_(step)
                if (
                    scales is None
                    or not hasattr(moment, "codes")
                    or not _recover_codes(moment, part, scales[at:])
                ):
                    moment.copy_(part)
                at += len(part) // BLOCK
        _keep_second_moments_above_zero(states)


def _recover_codes(moment: Any, values: Tensor, scales: Tensor) -> bool:
    """Returns whether it got these values back exactly. Another layout's scales do not fit."""
    from torchao.optim.quant_utils import quantize_8bit_with_qmap

    moment.scale.copy_(scales[: len(moment.scale)])
    unit = values.view(-1, BLOCK) / moment.scale.clamp(min=1e-12)[:, None]
    moment.codes.copy_(quantize_8bit_with_qmap(unit.flatten(), moment.qmap))
    return moment.dequantize().equal(values)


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


def _split(tensor: Tensor | None, sizes: list[int]) -> list[Tensor]:
    assert tensor is not None
    return [part.detach() for part in tensor.detach().view(-1).split(sizes)]


def _levels(device: torch.device) -> dict[bool, Tensor]:
    """The value of each code, signed and not. torchao would give every piece its own copy."""
    from torchao.optim.subclass_8bit import OptimState8bit

    return {s: OptimState8bit.zeros((BLOCK,), s, BLOCK, device).qmap for s in _MOMENTS.values()}


def _zero_state(piece: Tensor, whole: int, levels: dict[bool, Tensor]) -> dict[str, Tensor]:
    from torchao.optim.subclass_8bit import OptimState8bit

    def zeros(signed: bool) -> Tensor:
        if not (blocks := _blocks(len(piece), whole)):
            return torch.zeros_like(piece)
        codes, scales = torch.zeros_like(piece, dtype=torch.uint8), piece.new_zeros(blocks)
        return OptimState8bit(codes, scales, levels[signed], signed, dtype=piece.dtype)

    return {"step": torch.tensor(0.0)} | {slot: zeros(signed) for slot, signed in _MOMENTS.items()}
