"""Tiles of width 3 × 2ⁿ. Triton's tile sides are powers of two, so such a tile is a tuple of three, without padding."""

import triton
import triton.language as tl


@triton.jit
def load_split(matrix: tl.tensor_descriptor, row_start: tl.tensor) -> tl.tuple:
    SPLIT_WIDTH: tl.constexpr = matrix.block_shape[1]
    return matrix.load([row_start, 0]), matrix.load([row_start, SPLIT_WIDTH]), matrix.load([row_start, 2 * SPLIT_WIDTH])


@triton.jit
def load_split_transposed(matrix: tl.tensor_descriptor, start: tl.tensor) -> tl.tuple:
    """Return the rows of `matrix.T` from `start` on."""
    SPLIT_WIDTH: tl.constexpr = matrix.block_shape[0]
    return matrix.load([0, start]).T, matrix.load([SPLIT_WIDTH, start]).T, matrix.load([2 * SPLIT_WIDTH, start]).T


@triton.jit
def store_split(matrix: tl.tensor_descriptor, row_start: tl.tensor, tiles: tl.tuple) -> None:
    for index in tl.static_range(3):
        matrix.store([row_start, index * matrix.block_shape[1]], tiles[index].to(matrix.dtype))


@triton.jit
def atomic_add_split(output: tl.tensor, row_start: tl.tensor, row_count: tl.tensor, tiles: tl.tuple) -> None:
    """Add `tiles` to the contiguous matrix `output`, which has `row_count` rows."""
    SPLIT_WIDTH: tl.constexpr = tiles[0].shape[1]
    rows = row_start + tl.arange(0, tiles[0].shape[0])[:, None]
    for index in tl.static_range(3):
        offsets = rows * 3 * SPLIT_WIDTH + index * SPLIT_WIDTH + tl.arange(0, SPLIT_WIDTH)[None, :]
        tl.atomic_add(output + offsets, tiles[index], mask=offsets < row_count * 3 * SPLIT_WIDTH, sem="relaxed")


@triton.jit
def zeros_split(BLOCK_M: tl.constexpr, SPLIT_WIDTH: tl.constexpr) -> tl.tuple:
    zeros = tl.zeros((BLOCK_M, SPLIT_WIDTH), tl.float32)
    return zeros, zeros, zeros


@triton.jit
def convert_split(tiles: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    return tiles[0].to(DTYPE), tiles[1].to(DTYPE), tiles[2].to(DTYPE)


@triton.jit
def add_split(tiles: tl.tuple, rows: tl.tensor, mask: tl.tensor = None) -> tl.tuple:
    """Add the values that start at the pointer, or column of pointers, `rows`, where `mask` is true."""
    SPLIT_WIDTH: tl.constexpr = tiles[0].shape[1]
    result_tiles: tl.tuple = ()
    for index in tl.static_range(3):
        pointers = rows + index * SPLIT_WIDTH + tl.arange(0, SPLIT_WIDTH)[None, :]
        result_tiles += (tiles[index] + (tl.load(pointers) if mask is None else tl.load(pointers, mask, 0.0)),)
    return result_tiles


@triton.jit
def dot_split(left: tl.tensor, right: tl.tuple, accumulator: tl.tuple) -> tl.tuple:
    """Return `accumulator + left @ right`, split by column."""
    return (
        tl.dot(left, right[0], accumulator[0]),
        tl.dot(left, right[1], accumulator[1]),
        tl.dot(left, right[2], accumulator[2]),
    )


@triton.jit
def dot_split_transposed(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """Return `left @ right.T`, reducing over the split dimension."""
    return tl.dot(left[2], right[2].T, tl.dot(left[1], right[1].T, tl.dot(left[0], right[0].T)))
