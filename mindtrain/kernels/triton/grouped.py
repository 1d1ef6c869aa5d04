"""Grouped matrix products that read the groups' sizes on the device, so the host never waits."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def grouped_mm(a: Tensor, b: Tensor, ends: Tensor, out: Tensor) -> None:
    """With a 3-D b, `ends` divides a's rows. With a 2-D b, it divides the inner dimension."""
    (rows, inner), columns, groups = a.shape, b.shape[-1], len(ends)
    # These tiles fit the 99 KB of shared memory that a consumer card has.
    tile, stages = (64, 2) if a.dtype == torch.float32 else (128, 4)
    precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    options = {"TILE": tile, "STEP": 32, "PRECISION": precision, "num_stages": stages}
    row_tiles, column_tiles = triton.cdiv(rows, tile), triton.cdiv(columns, tile)
    if b.dim() == 3:
        # Each group may end in a partial tile, so this many is always enough.
        grid = ((row_tiles + groups) * column_tiles,)
        _grouped_rows[grid](
            *(a, b, out, ends, groups, inner, columns, *a.stride(), *b.stride()),
            GROUPS=triton.next_power_of_2(groups),
            **options,
        )
    else:
        _grouped_inner[(row_tiles * column_tiles, groups)](
            a, b, out, ends, rows, columns, *a.stride(), *b.stride(), **options
        )


@triton.jit
def _tile_product(
    a: tl.tensor,
    b: tl.tensor,
    has_row: tl.tensor,
    has_column: tl.tensor,
    inner: tl.tensor,
    a_inner_stride: tl.tensor,
    b_inner_stride: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """a: [TILE, 1] pointers to the starts of rows; b: [1, TILE] to the starts of columns."""
    offsets = tl.arange(0, STEP)
    a += offsets[None, :] * a_inner_stride
    b += offsets[:, None] * b_inner_stride
    total = tl.zeros((TILE, TILE), tl.float32)
    for done in range(0, inner, STEP):
        inside = offsets < inner - done
        left = tl.load(a, has_row & inside[None, :], other=0.0)
        right = tl.load(b, inside[:, None] & has_column, other=0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
        a += STEP * a_inner_stride
        b += STEP * b_inner_stride
    return total


@triton.jit
def _grouped_rows(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    groups: tl.tensor,
    inner: tl.tensor,
    columns: tl.tensor,
    a_row_stride: tl.tensor,
    a_inner_stride: tl.tensor,
    b_group_stride: tl.tensor,
    b_inner_stride: tl.tensor,
    b_column_stride: tl.tensor,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """out[start:end] = a[start:end] @ b[group]"""
    column_tiles = tl.cdiv(columns, TILE)
    row_tile, column_tile = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles

    # The groups' tiles lie end to end. Find the group that this one belongs to.
    each = tl.arange(0, GROUPS)
    all_ends = tl.load(ends + each, each < groups, other=0)
    all_starts = tl.load(ends + each - 1, (each > 0) & (each < groups), other=0)
    tiles = tl.cdiv(all_ends - all_starts, TILE)
    is_before = tl.cumsum(tiles, 0) <= row_tile
    group = tl.sum(is_before.to(tl.int32), 0)
    if group < groups:
        start = tl.sum(tl.where(each == group, all_starts, 0), 0)
        start += (row_tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * TILE
        row = start.to(tl.int64) + tl.arange(0, TILE)[:, None]
        column = column_tile * TILE + tl.arange(0, TILE)[None, :]
        has_row, has_column = row < tl.load(ends + group), column < columns
        a_rows = a + row * a_row_stride
        b_columns = b + group.to(tl.int64) * b_group_stride + column * b_column_stride
        total = _tile_product(
            a_rows, b_columns, has_row, has_column, inner, a_inner_stride, b_inner_stride,
            TILE, STEP, PRECISION,
        )  # fmt: skip
        tl.store(out + row * columns + column, total, has_row & has_column)


@triton.jit
def _grouped_inner(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    a_row_stride: tl.tensor,
    a_inner_stride: tl.tensor,
    b_inner_stride: tl.tensor,
    b_column_stride: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """out[group] = a[:, start:end] @ b[start:end], which is zero for an empty group."""
    column_tiles, group = tl.cdiv(columns, TILE), tl.program_id(1)
    row = tl.program_id(0) // column_tiles * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(0) % column_tiles * TILE + tl.arange(0, TILE)[None, :]
    has_row, has_column = row < rows, column < columns
    start = tl.load(ends + group - 1, group > 0, other=0)
    inner = tl.load(ends + group) - start
    a_rows = a + start.to(tl.int64) * a_inner_stride + row * a_row_stride
    b_columns = b + start.to(tl.int64) * b_inner_stride + column * b_column_stride
    total = _tile_product(
        a_rows, b_columns, has_row, has_column, inner, a_inner_stride, b_inner_stride,
        TILE, STEP, PRECISION,
    )  # fmt: skip
    tl.store(
        out + (group.to(tl.int64) * rows + row) * columns + column, total, has_row & has_column
    )
