"""Folds each LayerNorm's scale and shift into the linear layer that follows it, for all blocks in one launch.

The grid is (row blocks, depth). weight is (depth, OUT_FEATURES, WIDTH), bias is (depth, OUT_FEATURES), and scale and
shift are (depth, WIDTH). BLOCK_M divides OUT_FEATURES, and BLOCK_N is at least WIDTH.
"""

import triton
import triton.language as tl


@triton.jit
def _compute_offsets(
    OUT_FEATURES: tl.constexpr, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """Return this program's offsets in weight, bias and scale, and the mask of their columns."""
    rows = tl.program_id(1) * OUT_FEATURES + tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.arange(0, BLOCK_N)
    return rows[:, None] * WIDTH + columns, rows, tl.program_id(1) * WIDTH + columns, columns < WIDTH


@triton.jit
def fold_forward_kernel(
    weight: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    bias: tl.tensor,
    folded_weight: tl.tensor,
    folded_bias: tl.tensor,
    OUT_FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    offsets, rows, columns, mask = _compute_offsets(OUT_FEATURES, WIDTH, BLOCK_M, BLOCK_N)
    tile = tl.load(weight + offsets, mask, 0.0)
    tl.store(folded_weight + offsets, tile * tl.load(scale + columns, mask, 0.0), mask)
    tl.store(folded_bias + rows, tl.load(bias + rows) + tl.sum(tile * tl.load(shift + columns, mask, 0.0), 1))


@triton.jit
def fold_backward_kernel(
    weight: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    grad_bias: tl.tensor,  # of both bias and folded_bias
    grad_weight: tl.tensor,  # of folded_weight, replaced by that of weight
    grad_scale: tl.tensor,  # accumulated
    grad_shift: tl.tensor,  # accumulated
    OUT_FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    offsets, rows, columns, mask = _compute_offsets(OUT_FEATURES, WIDTH, BLOCK_M, BLOCK_N)
    tile, grad_tile = tl.load(weight + offsets, mask, 0.0), tl.load(grad_weight + offsets, mask, 0.0)
    grad_rows = tl.load(grad_bias + rows)[:, None]
    tl.atomic_add(grad_scale + columns, tl.sum(grad_tile * tile, 0), mask, sem="relaxed")
    tl.atomic_add(grad_shift + columns, tl.sum(grad_rows * tile, 0), mask, sem="relaxed")
    grad_tile = grad_tile * tl.load(scale + columns, mask, 0.0) + grad_rows * tl.load(shift + columns, mask, 0.0)
    tl.store(grad_weight + offsets, grad_tile, mask)
