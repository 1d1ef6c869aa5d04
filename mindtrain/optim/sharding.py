"""What an optimizer may ask about the ranks that it shares its parameters with."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from mindtrain.model.layout import Layout

Matrices = Mapping[Tensor, list[int]]  # the rows of each whole matrix in each parameter
InPlace = Callable[[Sequence[Tensor]], None]

_BATCH = 2**24


class Sharding:
    """Here this rank has each of its parameters whole. The backends have the other kinds."""

    rank = 0

    def layouts(self, parameter: Tensor) -> list[Layout]:
        """The share of each rank, this one at index `rank`."""
        return [Layout.whole(parameter.shape)]

    def transform_gradients(self, matrices: Matrices, function: InPlace) -> None:
        """Lets `function` change each whole matrix of these gradients, on one rank or another."""
        function(split_gradients(matrices))


WHOLE = Sharding()


def split_gradients(matrices: Matrices) -> list[Tensor]:
    each: list[Tensor] = []
    for parameter, rows in matrices.items():
        assert parameter.grad is not None
        each += parameter.grad.flatten(0, -2).split(rows)
    return each


def batch_limit(largest_matrix: int) -> int:
    """The most elements that a rank gathers at a time."""
    return max(_BATCH, largest_matrix)
