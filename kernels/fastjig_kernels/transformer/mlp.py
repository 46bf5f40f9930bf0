"""The MLP's first linear layer fused with the GELU, its backward pass, and the gradients of linear weights."""

import triton
import triton.language as tl

from fastjig_kernels.transformer.split_tiles import (
    atomic_add_split,
    convert_split,
    dot_split,
    dot_split_transposed,
    load_split,
    zeros_split,
)


@triton.jit
def compute_gelu(x: tl.tensor) -> tl.tuple:
    """Return GELU(x) and its derivative, both within 10⁻⁶ of the exact values.

    The polynomial is a minimax fit to log₂ Φ(−|x|); erf would cost as much as the preceding matrix multiplication.
    """
    u = tl.abs(x)
    exponent = ((-0.00050028116 * u + 0.00728250387) * u - 0.0523434938) * u - 0.459413865
    tail = tl.exp2((exponent * u - 1.15105212) * u - 1.00000185)
    density = tl.exp2(-0.7213475204444817 * x * x - 1.3257480647361592)
    return tl.maximum(x, 0.0) - u * tail, tl.where(x < 0, tail, 1 - tail) + x * density


@triton.jit
def _compute_hidden_tile(
    inputs: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    tile_index: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
) -> tl.tuple:
    """Return the first row, first column and values of one tile of `inputs @ weight.T`. Rows run last to first."""
    BLOCK_M: tl.constexpr = inputs.block_shape[0]
    BLOCK_N: tl.constexpr = weight.block_shape[0]
    TILES_PER_ROW: tl.constexpr = HIDDEN_SIZE // BLOCK_N
    row_start = (tl.cdiv(row_count, BLOCK_M) - 1 - tile_index // TILES_PER_ROW) * BLOCK_M
    column_start = tile_index % TILES_PER_ROW * BLOCK_N
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, WIDTH, inputs.block_shape[1]):
        accumulator = tl.dot(inputs.load([row_start, k]), weight.load([column_start, k]).T, accumulator)
    return row_start, column_start, accumulator


@triton.jit(do_not_specialize=["row_count"])
def gelu_forward_kernel(
    inputs: tl.tensor_descriptor,  # (row_count, WIDTH)
    weight: tl.tensor_descriptor,  # (HIDDEN_SIZE, WIDTH)
    bias: tl.tensor,  # (HIDDEN_SIZE,)
    output: tl.tensor_descriptor,  # (row_count, HIDDEN_SIZE), receives GELU(inputs @ weight.T + bias)
    gelu_derivative: tl.tensor_descriptor,  # like output, or None
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
) -> None:
    BLOCK_N: tl.constexpr = output.block_shape[1]
    tile_count = tl.cdiv(row_count, output.block_shape[0]) * (HIDDEN_SIZE // BLOCK_N)
    for tile_index in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), flatten=True):
        row_start, column_start, tile = _compute_hidden_tile(inputs, weight, tile_index, row_count, WIDTH, HIDDEN_SIZE)
        activation, derivative = compute_gelu(tile + tl.load(bias + column_start + tl.arange(0, BLOCK_N))[None, :])
        if gelu_derivative is not None:
            gelu_derivative.store([row_start, column_start], derivative.to(gelu_derivative.dtype))
        output.store([row_start, column_start], activation.to(output.dtype))


@triton.jit(do_not_specialize=["row_count"])
def gelu_backward_kernel(
    inputs: tl.tensor_descriptor,  # (row_count, WIDTH), the gradient of the MLP's output
    weight: tl.tensor_descriptor,  # (HIDDEN_SIZE, WIDTH), the second linear layer's, transposed
    output: tl.tensor_descriptor,  # (row_count, HIDDEN_SIZE), receives (inputs @ weight.T) * gelu_derivative
    gelu_derivative: tl.tensor_descriptor,  # like output
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
) -> None:
    tile_count = tl.cdiv(row_count, output.block_shape[0]) * (HIDDEN_SIZE // output.block_shape[1])
    for tile_index in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), flatten=True):
        row_start, column_start, tile = _compute_hidden_tile(inputs, weight, tile_index, row_count, WIDTH, HIDDEN_SIZE)
        tile *= gelu_derivative.load([row_start, column_start])
        output.store([row_start, column_start], tile.to(output.dtype))


@triton.jit
def _copy_to_registers(tiles: tl.tuple) -> tl.tuple:
    """Triton keeps the left operand of a dot in registers only if another dot computed it."""
    indices = tl.arange(0, tiles[0].shape[1])
    identity = (indices[:, None] == indices[None, :]).to(tl.float32).to(tiles[0].dtype)
    copies = tl.dot(tiles[0], identity), tl.dot(tiles[1], identity), tl.dot(tiles[2], identity)
    return convert_split(copies, identity.dtype)


@triton.jit(do_not_specialize=["row_count"])
def gelu_recompute_backward_kernel(
    grad_output: tl.tensor_descriptor,  # (row_count, width), the gradient of the MLP's output
    normalized: tl.tensor_descriptor,  # (row_count, width), the MLP's input
    fc1_weight: tl.tensor_descriptor,  # (HIDDEN_SIZE, width)
    fc1_bias: tl.tensor,  # (HIDDEN_SIZE,)
    fc2_weight: tl.tensor_descriptor,  # (HIDDEN_SIZE, width), transposed
    grad_hidden: tl.tensor_descriptor,  # (row_count, HIDDEN_SIZE), receives the gradient of the GELU's input
    grad_fc2_weight: tl.tensor,  # (HIDDEN_SIZE, width), accumulated
    row_count: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
) -> None:
    """Each program holds the weights of BLOCK_N hidden units, and recomputes their activations in registers."""
    BLOCK_M: tl.constexpr = grad_hidden.block_shape[0]
    BLOCK_N: tl.constexpr = grad_hidden.block_shape[1]
    column_start = tl.program_id(0) * BLOCK_N
    fc1_tiles, fc2_tiles = load_split(fc1_weight, column_start), load_split(fc2_weight, column_start)
    fc1_tiles = _copy_to_registers(fc1_tiles)  # leaves shared memory for a third pipeline stage
    bias = tl.load(fc1_bias + column_start + tl.arange(0, BLOCK_N))[:, None]
    accumulator = zeros_split(BLOCK_N, fc1_weight.block_shape[1])
    for row_start in range(tl.program_id(1) * BLOCK_M, row_count, tl.num_programs(1) * BLOCK_M):
        input_tiles, grad_tiles = load_split(normalized, row_start), load_split(grad_output, row_start)
        hidden = dot_split_transposed(fc1_tiles, input_tiles) + bias
        grad_activation = dot_split_transposed(fc2_tiles, grad_tiles)
        activation, derivative = compute_gelu(hidden)
        grad_hidden.store([row_start, column_start], (grad_activation * derivative).to(grad_hidden.dtype).T)
        accumulator = dot_split(activation.to(grad_hidden.dtype), grad_tiles, accumulator)
    atomic_add_split(grad_fc2_weight, column_start, HIDDEN_SIZE, accumulator)


@triton.jit(do_not_specialize=["row_count"])
def weight_gradient_kernel(
    grad_output: tl.tensor_descriptor,  # (row_count, OUT_FEATURES)
    inputs: tl.tensor_descriptor,  # (row_count, width)
    grad_weight: tl.tensor,  # (OUT_FEATURES, width), accumulates grad_output.T @ inputs
    grad_bias: tl.tensor,  # (OUT_FEATURES,), accumulates the column sums of grad_output; or None
    row_count: tl.tensor,
    OUT_FEATURES: tl.constexpr,
) -> None:
    BLOCK_M: tl.constexpr = grad_output.block_shape[0]
    BLOCK_N: tl.constexpr = grad_output.block_shape[1]
    column_start = tl.program_id(0) * BLOCK_N
    accumulator, bias_accumulator = zeros_split(BLOCK_N, inputs.block_shape[1]), tl.zeros((BLOCK_N, 16), tl.float32)
    for row_offset in range(tl.program_id(1) * BLOCK_M, row_count, tl.num_programs(1) * BLOCK_M):
        row_start = (row_count - 1) // BLOCK_M * BLOCK_M - row_offset
        grad_tile = grad_output.load([row_start, column_start]).T
        accumulator = dot_split(grad_tile, load_split(inputs, row_start), accumulator)
        if grad_bias is not None:  # reducing with tl.dot keeps grad_tile in shared memory
            constant = tl.full((BLOCK_M, 16), 1 / 16, tl.float32).to(grad_output.dtype)
            bias_accumulator = tl.dot(grad_tile, constant, bias_accumulator)
    atomic_add_split(grad_weight, column_start, OUT_FEATURES, accumulator)
    if grad_bias is not None:
        columns = column_start + tl.arange(0, BLOCK_N)
        tl.atomic_add(grad_bias + columns, tl.sum(bias_accumulator, 1), mask=columns < OUT_FEATURES, sem="relaxed")
