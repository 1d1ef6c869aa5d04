"""Weights, gradients and optimizer state that live on the host, and visit the device in turn.

While they are away, a parameter's `.data` and the optimizer's state are the host's tensors, so a
checkpoint is written straight from those. A `.grad` that is away is None.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mindtrain.backends.transfers import Transfer, Transfers

WEIGHT, GRADIENT, STATE = "weight", "gradient", "state"
Unit = Sequence[Tensor]  # parameters that visit together
_Place = tuple[Tensor, str, str]  # a parameter, one of the three kinds, and a slot of its state


class Offloader:
    """It moves only those kinds that it was told of, for each parameter."""

    def __init__(self, transfers: Transfers, optimizer: torch.optim.Optimizer) -> None:
        self._transfers, self._optimizer = transfers, optimizer
        self._kinds: dict[Tensor, Collection[str]] = {}
        self._homes: dict[_Place, Tensor] = {}
        self._have_gradients: set[Tensor] = set()
        self._ahead: tuple[Unit, Collection[str], list[_Place], Transfer] | None = None

    def manage(self, unit: Unit, kinds: Collection[str]) -> None:
        """Weights must be on the host already."""
        self._kinds |= dict.fromkeys(unit, kinds)
        if WEIGHT in kinds:
            self._homes |= {(p, WEIGHT, ""): p.data for p in unit}

    @contextmanager
    def visiting(
        self,
        unit: Unit,
        kinds: Collection[str],
        changed: Collection[str] = (),
        following: Unit = (),
    ) -> Iterator[None]:
        """The unit is on the device meanwhile, and the following one is on its way there."""
        ahead, self._ahead = self._ahead, None
        if not (ahead and ahead[0] is unit and ahead[1] == kinds):
            ahead = None
            ahead = self._upload(unit, kinds)
        for place, tensor in zip(ahead[2], ahead[3].finish(), strict=True):
            self._put(place, tensor)
        ahead = tensor = None  # type: ignore[assignment]
        self._ahead = self._upload(following, kinds) if following else None
        try:
            yield
        finally:
            self._send_home(unit, kinds, changed)

    def _upload(
        self, unit: Unit, kinds: Collection[str]
    ) -> tuple[Unit, Collection[str], list[_Place], Transfer]:
        places = [
            place
            for place in self._places(unit, kinds)
            if place in self._homes and (place[1] != GRADIENT or place[0] in self._have_gradients)
        ]
        return unit, kinds, places, self._transfers.upload([self._homes[at] for at in places])

    def _send_home(self, unit: Unit, kinds: Collection[str], changed: Collection[str]) -> None:
        present = {at: t for at in self._places(unit, kinds) if (t := self._get(at)) is not None}
        if GRADIENT in kinds:
            self._have_gradients -= set(unit)
            self._have_gradients |= {p for p, kind, _ in present if kind == GRADIENT}
        sent = {
            at: tensor
            for at, tensor in present.items()
            if at[1] in changed and at[0].requires_grad  # Frozen weights never change.
        }
        for place in sent.keys() - self._homes.keys():
            self._homes[place] = self._transfers.host_buffer(sent[place])
        if sent:
            self._transfers.download(list(sent.values()), [self._homes[at] for at in sent])
        for place in reversed(present):  # A gradient must go before its weight.
            self._put(place, None if place[1] == GRADIENT else self._homes[place])

    def _places(self, unit: Unit, kinds: Collection[str]) -> Iterator[_Place]:
        for p in unit:
            own = [kind for kind in self._kinds.get(p, ()) if kind in kinds]
            yield from ((p, kind, "") for kind in (WEIGHT, GRADIENT) if kind in own)
            for slot, value in self._optimizer.state.get(p, {}).items() if STATE in own else ():
                if isinstance(value, Tensor) and value.dim() and value.numel():
                    yield p, STATE, slot

    def _get(self, place: _Place) -> Tensor | None:
        p, kind, slot = place
        if kind == STATE:
            return self._optimizer.state[p][slot]
        return p.data if kind == WEIGHT else p.grad

    def _put(self, place: _Place, tensor: Any) -> None:
        p, kind, slot = place
        if kind == STATE:
            self._optimizer.state[p][slot] = tensor
        elif kind == WEIGHT:
            p.data = tensor
        else:
            p.grad = tensor
