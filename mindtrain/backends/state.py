"""Saving and restoring a rank's share of the state, in the same way on every backend."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mindtrain.backends.loss_scale import LossScale
from mindtrain.backends.world import World
from mindtrain.checkpoint.tensors import LOSS_SCALE, SavedState, optimizer_key, weight_key
from mindtrain.model.layout import Layout, Piece
from mindtrain.optim.base import OptimizerSpec, parameters_of
from mindtrain.optim.eight_bit import decoded
from mindtrain.optim.piecewise import MOMENTS
from mindtrain.optim.shares import Saved, Share


@dataclass(frozen=True)
class RankState:
    world: World
    weights: Mapping[str, tuple[Tensor, Layout]]  # this rank's share of each, as it is updated
    spec: OptimizerSpec
    optimizer: torch.optim.Optimizer
    loss_scale: LossScale | None
    shards: int  # so many ranks in a row hold the weights once
    has_sole_optimizer: bool = False  # no other rank has the state that this one's optimizer has

    def export(self) -> Iterator[tuple[str, Piece]]:
        for name in self.weights:
            share = self._share(name)
            yield from ((weight_key(name), piece) for piece in share.pieces(share.tensor))
        for name, share in self._optimized():
            for slot, piece in self.spec.export(self.optimizer, share):
                yield optimizer_key(name, slot), piece
        if self.loss_scale and self.world.rank == 0:
            yield LOSS_SCALE, Piece.whole(self.loss_scale.state())

    def restore(self, state: SavedState) -> None:
        def saved(name: str, slot: str) -> Saved | None:
            key = optimizer_key(name, slot)
            if key in state:
                return Saved(state.shape(key), partial(state.read, key))
            shape = self.weights[name][1].shape
            return decoded(partial(saved, name), slot, shape) if slot in MOMENTS else None

        for name, share in self._optimized():
            self.spec.restore(self.optimizer, share, partial(saved, name))
        if self.loss_scale and LOSS_SCALE in state:
            self.loss_scale.restore(state[LOSS_SCALE])

    def _share(self, name: str) -> Share:
        tensor, layout = self.weights[name]
        shards = self.shards if layout.shape.numel() else 1  # every rank has all of an empty one
        return Share(tensor, layout, self.world.rank // shards, self.world.size // shards)

    def _optimized(self) -> Iterator[tuple[str, Share]]:
        own = set(parameters_of(self.optimizer))
        for name, (tensor, layout) in self.weights.items():
            if tensor in own:
                yield name, Share(tensor, layout) if self.has_sole_optimizer else self._share(name)
