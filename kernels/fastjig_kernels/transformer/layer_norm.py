"""LayerNorms, fused with the residual additions and linear layers next to them. Each program holds whole rows."""

import triton
import triton.language as tl

from fastjig_kernels.transformer.mlp import compute_gelu
from fastjig_kernels.transformer.split_tiles import (
    add_split,
    atomic_add_split,
    convert_split,
    dot_split,
    dot_split_transposed,
    load_split,
    load_split_transposed,
    store_split,
    zeros_split,
)


@triton.jit
def _compute_row_mean(tile_sum: tl.tensor) -> tl.tensor:
    """`tile_sum` is the elementwise sum of the three tiles of a row block."""
    return tl.sum(tile_sum, 1)[:, None] * (1 / (3 * tile_sum.shape[1]))


@triton.jit
def _store_layer_norm(
    tiles: tl.tuple, normalized: tl.tensor_descriptor, rstd: tl.tensor, row_count: tl.tensor, EPS: tl.constexpr
) -> tl.tuple:
    """Store the LayerNorm of this program's rows and its reciprocal standard deviation, and return the former."""
    BLOCK_M: tl.constexpr = normalized.block_shape[0]
    mean = _compute_row_mean(tiles[0] + tiles[1] + tiles[2])
    x0, x1, x2 = tiles[0] - mean, tiles[1] - mean, tiles[2] - mean
    row_rstd = tl.rsqrt(_compute_row_mean(x0 * x0 + x1 * x1 + x2 * x2) + EPS)
    result = convert_split((x0 * row_rstd, x1 * row_rstd, x2 * row_rstd), normalized.dtype)
    store_split(normalized, tl.program_id(0) * BLOCK_M, result)
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    tl.store(rstd + rows, row_rstd, mask=rows < row_count)
    return result


@triton.jit
def _add_linear(
    residual: tl.tensor_descriptor,
    inputs: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    IN_FEATURES: tl.constexpr,
) -> tl.tuple:
    """Return this program's rows of `residual + inputs @ weight.T + bias`."""
    row_start = tl.program_id(0) * residual.block_shape[0]
    accumulator = load_split(residual, row_start)
    for k in range(0, IN_FEATURES, inputs.block_shape[1]):
        accumulator = dot_split(inputs.load([row_start, k]), load_split_transposed(weight, k), accumulator)
    return add_split(accumulator, bias)


@triton.jit(do_not_specialize=["row_count"])
def embedding_kernel(
    tokens: tl.tensor,  # (batch_size, SEQUENCE_LENGTH - PREFIX_LENGTH, width)
    positions: tl.tensor,  # (SEQUENCE_LENGTH, width), or None
    residual_output: tl.tensor_descriptor,  # (row_count, width), receives the padded tokens + positions
    normalized: tl.tensor_descriptor,  # receives the LayerNorm of residual_output
    rstd: tl.tensor,  # (row_count,)
    row_count: tl.tensor,
    SEQUENCE_LENGTH: tl.constexpr,
    PREFIX_LENGTH: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    BLOCK_M: tl.constexpr = normalized.block_shape[0]
    SPLIT_WIDTH: tl.constexpr = normalized.block_shape[1]
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    token_rows = (rows - (rows // SEQUENCE_LENGTH + 1) * PREFIX_LENGTH).to(tl.int64)
    mask = (rows < row_count) & (rows % SEQUENCE_LENGTH >= PREFIX_LENGTH)
    tiles = add_split(zeros_split(BLOCK_M, SPLIT_WIDTH), tokens + token_rows * 3 * SPLIT_WIDTH, mask)
    if positions is not None:
        tiles = add_split(tiles, positions + rows % SEQUENCE_LENGTH * 3 * SPLIT_WIDTH)
    store_split(residual_output, tl.program_id(0) * BLOCK_M, tiles)
    _store_layer_norm(tiles, normalized, rstd, row_count, EPS)


@triton.jit(do_not_specialize=["row_count"])
def layer_norm_forward_kernel(
    inputs: tl.tensor_descriptor,  # (row_count, IN_FEATURES)
    weight: tl.tensor_descriptor,  # (width, IN_FEATURES)
    bias: tl.tensor,  # (width,)
    residual: tl.tensor_descriptor,  # (row_count, width), float32
    residual_output: tl.tensor_descriptor,  # receives residual + inputs @ weight.T + bias
    normalized: tl.tensor_descriptor,  # receives the LayerNorm of residual_output
    rstd: tl.tensor,  # (row_count,), receives the reciprocal standard deviation
    row_count: tl.tensor,
    IN_FEATURES: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    tiles = _add_linear(residual, inputs, weight, bias, IN_FEATURES)
    store_split(residual_output, tl.program_id(0) * residual.block_shape[0], tiles)
    _store_layer_norm(tiles, normalized, rstd, row_count, EPS)


@triton.jit(do_not_specialize=["row_count"])
def feed_forward_kernel(
    residual: tl.tensor_descriptor,  # (row_count, width), float32, updated in place
    attention_output: tl.tensor_descriptor,  # (row_count, width)
    proj_weight: tl.tensor_descriptor,
    proj_bias: tl.tensor,
    mlp_input: tl.tensor_descriptor,  # receives the LayerNorm before the MLP
    mlp_rstd: tl.tensor,
    fc1_weight: tl.tensor_descriptor,
    fc1_bias: tl.tensor,
    fc2_weight: tl.tensor_descriptor,
    fc2_bias: tl.tensor,
    normalized: tl.tensor_descriptor,  # receives the next block's first LayerNorm
    rstd: tl.tensor,
    qkv_weight: tl.tensor_descriptor,  # the next block's, or None
    qkv_bias: tl.tensor,
    qkv: tl.tensor_descriptor,  # (row_count, 3 × width), receives the input of the next block's attention
    row_count: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """Everything between two attention layers. The residual and the hidden activations stay in registers."""
    SPLIT_WIDTH: tl.constexpr = residual.block_shape[1]
    BLOCK_N: tl.constexpr = fc1_weight.block_shape[0]
    row_start = tl.program_id(0) * residual.block_shape[0]
    tiles = _add_linear(residual, attention_output, proj_weight, proj_bias, 3 * SPLIT_WIDTH)
    inputs = _store_layer_norm(tiles, mlp_input, mlp_rstd, row_count, EPS)
    for start in range(0, HIDDEN_SIZE, BLOCK_N):
        hidden = dot_split_transposed(inputs, load_split(fc1_weight, start))
        activation, _ = compute_gelu(hidden + tl.load(fc1_bias + start + tl.arange(0, BLOCK_N)))
        tiles = dot_split(activation.to(mlp_input.dtype), load_split_transposed(fc2_weight, start), tiles)
        # Reading a result awaits these dots. If they ran into the next iteration, ptxas would serialize every dot.
        tiles = tiles[0], tiles[1], tiles[2] + 0.0
    tiles = add_split(tiles, fc2_bias)
    store_split(residual, row_start, tiles)
    if qkv_weight is not None:
        inputs = _store_layer_norm(tiles, normalized, rstd, row_count, EPS)
        for start in range(0, 9 * SPLIT_WIDTH, SPLIT_WIDTH):
            bias = tl.load(qkv_bias + start + tl.arange(0, SPLIT_WIDTH))
            tile = dot_split_transposed(inputs, load_split(qkv_weight, start)) + bias
            qkv.store([row_start, start], tile.to(qkv.dtype))


@triton.jit(do_not_specialize=["row_count"])
def layer_norm_backward_kernel(
    grad_output: tl.tensor_descriptor,  # (row_count, OUT_FEATURES), of the linear layer after the LayerNorm
    weight: tl.tensor_descriptor,  # (OUT_FEATURES, width)
    normalized: tl.tensor_descriptor,  # (row_count, width)
    grad_residual: tl.tensor_descriptor,  # (row_count, width), float32, updated in place
    grad_residual_half: tl.tensor_descriptor,  # receives a 16-bit copy of grad_residual
    rstd: tl.tensor,  # (row_count,)
    grad_bias: tl.tensor,  # (width,), accumulates the column sums of grad_residual
    input_weight: tl.tensor_descriptor,  # (width, width), of the linear layer that adds to the residual; or None
    grad_input: tl.tensor_descriptor,  # (row_count, width), receives grad_residual @ input_weight
    row_count: tl.tensor,
    OUT_FEATURES: tl.constexpr,
) -> None:
    BLOCK_M: tl.constexpr = grad_residual.block_shape[0]
    row_start = tl.program_id(0) * BLOCK_M
    rows = row_start + tl.arange(0, BLOCK_M)[:, None]
    row_rstd = tl.load(rstd + rows, mask=rows < row_count, other=0.0)
    accumulator = zeros_split(BLOCK_M, grad_residual.block_shape[1])
    for k in range(0, OUT_FEATURES, grad_output.block_shape[1]):
        accumulator = dot_split(grad_output.load([row_start, k]), load_split(weight, k), accumulator)

    dy0, dy1, dy2 = accumulator
    y0, y1, y2 = load_split(normalized, row_start)
    mean_dy_y, mean_dy = _compute_row_mean(dy0 * y0 + dy1 * y1 + dy2 * y2), _compute_row_mean(dy0 + dy1 + dy2)
    dx0 = (dy0 - mean_dy - y0 * mean_dy_y) * row_rstd
    dx1 = (dy1 - mean_dy - y1 * mean_dy_y) * row_rstd
    dx2 = (dy2 - mean_dy - y2 * mean_dy_y) * row_rstd
    previous = load_split(grad_residual, row_start)
    dx0, dx1, dx2 = dx0 + previous[0], dx1 + previous[1], dx2 + previous[2]
    store_split(grad_residual, row_start, (dx0, dx1, dx2))
    half_tiles = convert_split((dx0, dx1, dx2), grad_residual_half.dtype)
    store_split(grad_residual_half, row_start, half_tiles)
    atomic_add_split(grad_bias, 0, 1, (tl.sum(dx0, 0)[None, :], tl.sum(dx1, 0)[None, :], tl.sum(dx2, 0)[None, :]))
    if input_weight is not None:
        for start in range(0, 3 * input_weight.block_shape[1], input_weight.block_shape[1]):
            tile = dot_split_transposed(half_tiles, load_split_transposed(input_weight, start))
            grad_input.store([row_start, start], tile.to(grad_input.dtype))
