"""Cutting a model's graph between its blocks, so that their backward passes can run in any order.

A forward pass keeps only each block's inputs. `loss.backward()` then stops at the last block's
output, and `BlockChain.backward` recomputes one block for all the forward passes so far.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from mindtrain.backends.parking import Parked, Parking
from mindtrain.errors import ConfigError

OTHER_BACKENDS = "Leave out --step-in-backward, and offload with --backend fsdp or deepspeed."
_OUT_OF_ORDER = (
    "Training a block at a time needs a model that runs each block once, and in their order. "
    + OTHER_BACKENDS
)


@dataclass
class _Gradient:
    """Of a block's output. A second backward pass reuses the first part, and redoes the other."""

    block: int
    from_root: Tensor | None = None
    from_blocks: Tensor | None = None
    is_spent: bool = False

    def take_from(self, output: Tensor) -> None:
        if self.is_spent:
            raise ConfigError(_OUT_OF_ORDER)
        self.from_root, output.grad = _sum(self.from_root, output.grad), None

    def pop(self) -> Tensor | None:
        self.is_spent = True
        total, self.from_blocks = _sum(self.from_root, self.from_blocks), None
        return total


class _Input(NamedTuple):
    """An argument that needs a gradient, and where that goes."""

    value: Tensor | Parked
    origin: _Gradient | GradientEdge | None


class _Call(NamedTuple):
    arguments: list[Any]
    structure: TreeSpec
    outputs: list[_Gradient]
    random_state: list[Tensor]


class BlockChain:
    def __init__(
        self,
        blocks: nn.ModuleList,
        device: torch.device,
        precision: Callable[[], AbstractContextManager[Any]],
        parking: Parking | None,
        copies_outputs: bool = False,
    ) -> None:
        """`copies_outputs` is for a model that may change a block's output in place."""
        self._copies_outputs = copies_outputs
        self._device, self._precision, self._parking = device, precision, parking
        self._forwards = [block.forward for block in blocks]
        self._calls: list[list[_Call]] = [[] for _ in blocks]
        self._gradient_of: Any = WeakIdKeyDictionary()
        self._for_root: list[tuple[GradientEdge, Tensor]] = []
        for index, block in enumerate(blocks):
            block.forward = partial(self._record, index)

    def __len__(self) -> int:
        return len(self._calls)

    @property
    def is_unbroken(self) -> bool:
        """Whether, after the first block, all gradients go straight from one block to another."""
        inputs = (x for calls in self._calls[1:] for call in calls for x in _inputs_of(call))
        return not any(isinstance(x.origin, GradientEdge) for x in inputs)

    def _record(self, index: int, /, *inputs: Any, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._forwards[index](*inputs, **options)
        leaves, structure = tree_flatten((inputs, options))
        arguments = [self._input(x, index) if _needs_gradient(x) else x for x in leaves]
        call = _Call(arguments, structure, [], self._random_state())
        # The graph is made and dropped, so that this pass has the kernels of the one to come.
        leaves, structure = tree_flatten(self._forwards[index](*inputs, **options))
        results = [self._cut(x, call, index) if _needs_gradient(x) else x for x in leaves]
        self._calls[index].append(call)
        return tree_unflatten(results, structure)

    def _input(self, x: Tensor, index: int) -> _Input:
        origin, version = self._gradient_of.get(x, (None, None))
        origin = origin if version == x._version else None
        if origin and origin.block >= index:
            raise ConfigError(_OUT_OF_ORDER)
        if origin is None and (x.grad_fn or isinstance(x, nn.Parameter)):
            origin = get_gradient_edge(x)
        return _Input(self._parking.park(x) if self._parking else x.detach(), origin)

    def _cut(self, output: Tensor, call: _Call, index: int) -> Tensor:
        output, gradient = output.detach().requires_grad_(), _Gradient(index)
        output.register_post_accumulate_grad_hook(gradient.take_from)
        output = output.clone() if self._copies_outputs else output
        self._gradient_of[output] = gradient, output._version
        call.outputs.append(gradient)
        return output

    def backward(self, index: int, *, keep: bool = False, to_root: bool = True) -> None:
        """Adds to the block's `.grad`s. With `keep`, the same pass can be made once more."""
        calls = self._calls[index]
        self._calls[index] = list(calls) if keep else []
        while calls:
            following = calls[1:2] or self._calls[index - 1][: 1 if index else 0]
            for origin, gradient in self._replay(index, calls.pop(0), following):
                if isinstance(origin, _Gradient):
                    origin.from_blocks = _sum(origin.from_blocks, gradient)
                elif origin and to_root:
                    self._for_root.append((origin, gradient))

    def backward_to_root(self) -> None:
        """Passes on what `backward` found for the inputs that no block made."""
        while self._for_root:  # Several blocks may have been given the same tensor.
            origin, gradient = self._for_root.pop(0)
            torch.autograd.backward([origin], [gradient], retain_graph=True)

    def _replay(self, index: int, call: _Call, following: list[_Call]) -> list[tuple[Any, Tensor]]:
        """Returns the gradient of each input, with its origin."""
        values = [_fetched(x) if isinstance(x, _Input) else x for x in call.arguments]
        for later in (x.value for other in following for x in _inputs_of(other)):
            if isinstance(later, Parked):
                later.prefetch()
        inputs, options = tree_unflatten(values, call.structure)
        with self._drawing_as(call.random_state), self._precision():
            outputs = tree_leaves(self._forwards[index](*inputs, **options))
        pairs = zip(filter(_needs_gradient, outputs), call.outputs, strict=True)
        roots = [(get_gradient_edge(x), g) for x, own in pairs if (g := own.pop()) is not None]
        del outputs, pairs
        if roots:
            torch.autograd.backward([edge for edge, _ in roots], [grad for _, grad in roots])
        given = zip(call.arguments, values, strict=True)
        return [(x.origin, v.grad) for x, v in given if type(x) is _Input and v.grad is not None]

    def _random_state(self) -> list[Tensor]:
        if self._device.type == "cpu":
            return [torch.get_rng_state()]
        own = torch.get_device_module(self._device).get_rng_state(self._device)
        return [torch.get_rng_state(), own]

    @contextmanager
    def _drawing_as(self, state: list[Tensor]) -> Iterator[None]:
        def restore(state: list[Tensor]) -> None:
            torch.set_rng_state(state[0])
            for own in state[1:]:
                torch.get_device_module(self._device).set_rng_state(own, self._device)

        now = self._random_state()
        restore(state)
        try:
            yield
        finally:
            restore(now)


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _inputs_of(call: _Call) -> Iterator[_Input]:
    return (x for x in call.arguments if isinstance(x, _Input))


def _fetched(x: _Input) -> Tensor:
    return (x.value.fetch() if isinstance(x.value, Parked) else x.value.detach()).requires_grad_()


def _sum(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b
