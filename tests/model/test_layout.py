import pytest
import torch

from mindtrain.model.layout import Box, Layout, assemble


@pytest.mark.parametrize("shape", [(), (5,), (4, 3), (3, 2, 4)])
def test_every_flat_range_is_covered_in_order(shape):
    whole = torch.arange(torch.Size(shape).numel()).view(shape)
    for start in range(whole.numel() + 1):
        for stop in range(start, whole.numel() + 2):
            layout = Layout.whole(shape).part(start, stop)
            local = torch.full((layout.numel + 1,), -1)
            layout.fill(local, lambda box: whole[box.slices])
            assert local.tolist() == [*whole.flatten()[start:stop].tolist(), -1]
            assert len(layout.boxes) <= max(1, 2 * len(shape) - 1)


def test_parts_of_columns_and_rows_assemble_to_the_whole():
    whole, pieces = torch.arange(24.0).view(4, 6), []
    for column in (0, 3):
        held = Layout(whole.shape, (Box((2, column), (2, 3)), Box((0, column), (2, 3))))
        local = whole[[2, 3, 0, 1], column : column + 3].flatten()
        pieces += held.part(0, 7).pieces(local[:7]) + held.part(7, 12).pieces(local[7:])
    assert assemble(pieces).equal(whole)
