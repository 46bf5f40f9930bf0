"""One launcher per kernel: it allocates the outputs and computes the grid. Matrices have one token per row.

The kernels document their parameters' shapes. `config` overrides the entry in `KERNEL_CONFIGS`.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from fastjig_kernels.transformer import attention, folding, layer_norm, mlp
from fastjig_kernels.transformer.kernel_configs import KernelConfig, get_kernel_config
from fastjig_kernels.transformer.reference import BlockWeights

INTERPRETER_SM_COUNT = 12
FOLD_BLOCK_ROWS = 16


def _launch_kernel(kernel: Any, grid: tuple[int, ...], config: KernelConfig, **arguments: Any) -> None:
    kernel[grid](**arguments, num_warps=config.num_warps, num_stages=config.num_stages, enable_fp_fusion=True)


def _describe_tiles(matrix: Tensor, block_rows: int, block_columns: int) -> TensorDescriptor:
    """Out-of-bounds loads through a descriptor return zeros, and out-of-bounds stores are dropped."""
    return TensorDescriptor.from_tensor(matrix, [block_rows, block_columns])


def _describe_split_tiles(matrix: Tensor, block_rows: int) -> TensorDescriptor:
    return _describe_tiles(matrix, block_rows, matrix.shape[1] // 3)


@cache
def _get_sm_count(device: torch.device) -> int:
    if device.type != "cuda":
        return INTERPRETER_SM_COUNT
    return torch.cuda.get_device_properties(device).multi_processor_count


def _compute_split_row_grid(matrix: Tensor, config: KernelConfig) -> tuple[int, int]:
    """Return (column blocks, programs per column block), for at most one program per multiprocessor."""
    column_blocks = cdiv(matrix.shape[1], config.block_n)
    return column_blocks, max(1, min(_get_sm_count(matrix.device) // column_blocks, cdiv(len(matrix), config.block_m)))


def _describe_square_tiles(weight: Tensor) -> TensorDescriptor:
    return _describe_split_tiles(weight, weight.shape[1] // 3)


def _launch_fold_kernel(kernel: Any, weight: Tensor, *tensors: Tensor) -> None:
    depth, out_features, width = weight.shape
    constants = out_features, width, FOLD_BLOCK_ROWS, next_power_of_2(width)
    kernel[out_features // FOLD_BLOCK_ROWS, depth](weight, *tensors, *constants, enable_fp_fusion=True)


def launch_fold_forward(
    scale: Tensor, shift: Tensor, weight: Tensor, bias: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the weights, in `dtype`, and the biases of linear layers that include the preceding scale and shift."""
    folded = torch.empty_like(weight, dtype=dtype), torch.empty_like(bias)
    _launch_fold_kernel(folding.fold_forward_kernel, weight, scale, shift, bias, *folded)
    return folded


def launch_fold_backward(scale: Tensor, shift: Tensor, weight: Tensor, grads: Sequence[Tensor]) -> None:
    """Convert `grads`, in the order of `launch_fold_forward`'s parameters, from the folded layers to the original."""
    grad_scale, grad_shift, grad_weight, grad_bias = grads
    _launch_fold_kernel(
        folding.fold_backward_kernel, weight, scale, shift, grad_bias, grad_weight, grad_scale, grad_shift
    )


def launch_embedding(
    tokens: Tensor, positions: Tensor | None, dtype: torch.dtype, eps: float, config: KernelConfig | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the float32 sum of `tokens` and `positions` as a matrix, its LayerNorm, and the LayerNorm's rstd."""
    batch_size, token_count, width = tokens.shape
    sequence_length = token_count if positions is None else len(positions)
    config = config or get_kernel_config("embedding", width)
    residual = tokens.new_empty(batch_size * sequence_length, width, dtype=torch.float32)
    normalized, rstd = torch.empty_like(residual, dtype=dtype), residual.new_empty(len(residual))
    _launch_kernel(
        layer_norm.embedding_kernel,
        (cdiv(len(residual), config.block_m),),
        config,
        tokens=tokens.contiguous(),
        positions=None if positions is None else positions.contiguous(),
        residual_output=_describe_split_tiles(residual, config.block_m),
        normalized=_describe_split_tiles(normalized, config.block_m),
        rstd=rstd,
        row_count=len(residual),
        SEQUENCE_LENGTH=sequence_length,
        PREFIX_LENGTH=sequence_length - token_count,
        EPS=eps,
    )
    return residual, normalized, rstd


def launch_feed_forward(
    residual: Tensor,
    attention_output: Tensor,
    block: BlockWeights,
    next_block: BlockWeights | None,
    eps: float,
    config: KernelConfig | None = None,
) -> tuple[Tensor, ...]:
    """Add the projection of `attention_output`, and then the MLP's output, to `residual`.

    Return the MLP's input and its rstd, followed by `next_block`'s first LayerNorm, its rstd, and qkv. Without
    `next_block` those three are uninitialized.
    """
    (row_count, width), hidden_size = residual.shape, len(block.fc1)
    block_m, block_n, *_ = config = (config or get_kernel_config("feed_forward", width)).fit_to(hidden_size)
    mlp_input, normalized = torch.empty_like(attention_output), torch.empty_like(attention_output)
    mlp_rstd, rstd = residual.new_empty(row_count), residual.new_empty(row_count)
    qkv = attention_output.new_empty(row_count, 3 * width)
    _launch_kernel(
        layer_norm.feed_forward_kernel,
        (cdiv(row_count, block_m),),
        config,
        residual=_describe_split_tiles(residual, block_m),
        attention_output=_describe_split_tiles(attention_output, block_m),
        proj_weight=_describe_square_tiles(block.proj),
        proj_bias=block.proj_bias,
        mlp_input=_describe_split_tiles(mlp_input, block_m),
        mlp_rstd=mlp_rstd,
        fc1_weight=_describe_split_tiles(block.fc1, block_n),
        fc1_bias=block.fc1_bias,
        fc2_weight=_describe_tiles(block.fc2, width // 3, block_n),
        fc2_bias=block.fc2_bias,
        normalized=_describe_split_tiles(normalized, block_m),
        rstd=rstd,
        qkv_weight=next_block and _describe_square_tiles(next_block.qkv),
        qkv_bias=next_block and next_block.qkv_bias,
        qkv=_describe_tiles(qkv, block_m, width // 3),
        row_count=row_count,
        HIDDEN_SIZE=hidden_size,
        EPS=eps,
    )
    return mlp_input, mlp_rstd, normalized, rstd, qkv


def launch_layer_norm_forward(
    residual: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor, eps: float, config: KernelConfig | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `residual + inputs @ weight.T + bias`, its LayerNorm, and the LayerNorm's rstd."""
    (row_count, width), in_features = residual.shape, inputs.shape[1]
    config = (config or get_kernel_config("layer_norm_forward", width)).fit_to(in_features)
    output, normalized = torch.empty_like(residual), inputs.new_empty(row_count, width)
    rstd = residual.new_empty(row_count)
    _launch_kernel(
        layer_norm.layer_norm_forward_kernel,
        (cdiv(row_count, config.block_m),),
        config,
        inputs=_describe_tiles(inputs, config.block_m, config.block_n),
        weight=_describe_tiles(weight, width // 3, config.block_n),
        bias=bias,
        residual=_describe_split_tiles(residual, config.block_m),
        residual_output=_describe_split_tiles(output, config.block_m),
        normalized=_describe_split_tiles(normalized, config.block_m),
        rstd=rstd,
        row_count=row_count,
        IN_FEATURES=in_features,
        EPS=eps,
    )
    return output, normalized, rstd


def launch_layer_norm_backward(
    grad_output: Tensor,
    weight: Tensor,
    normalized: Tensor,
    rstd: Tensor,
    grad_residual: Tensor,
    grad_residual_half: Tensor,
    grad_bias: Tensor,
    input_weight: Tensor | None = None,
    config: KernelConfig | None = None,
) -> Tensor | None:
    """Backpropagate through a linear layer and the LayerNorm before it, adding the result to `grad_residual`.

    With the square `input_weight`, return `grad_residual @ input_weight`.
    """
    grad_input = None if input_weight is None else torch.empty_like(normalized)
    (row_count, width), out_features = grad_residual.shape, grad_output.shape[1]
    config = (config or get_kernel_config("layer_norm_backward", width)).fit_to(out_features)
    _launch_kernel(
        layer_norm.layer_norm_backward_kernel,
        (cdiv(row_count, config.block_m),),
        config,
        grad_output=_describe_tiles(grad_output, config.block_m, config.block_n),
        weight=_describe_split_tiles(weight, config.block_n),
        normalized=_describe_split_tiles(normalized, config.block_m),
        grad_residual=_describe_split_tiles(grad_residual, config.block_m),
        grad_residual_half=_describe_split_tiles(grad_residual_half, config.block_m),
        rstd=rstd,
        grad_bias=grad_bias,
        input_weight=None if input_weight is None else _describe_square_tiles(input_weight),
        grad_input=None if grad_input is None else _describe_split_tiles(grad_input, config.block_m),
        row_count=row_count,
        OUT_FEATURES=out_features,
    )
    return grad_input


def _launch_hidden_kernel(
    kernel: Any, config: KernelConfig, inputs: Tensor, weight: Tensor, derivative: Tensor | None, **arguments: Tensor
) -> Tensor:
    (row_count, width), hidden_size = inputs.shape, len(weight)
    block_m, block_n, *_ = config = config.fit_to(hidden_size)
    output, block_k = inputs.new_empty(row_count, hidden_size), min(64, width & -width)
    _launch_kernel(
        kernel,
        (min(_get_sm_count(output.device), cdiv(row_count, block_m) * hidden_size // block_n),),
        config,
        inputs=_describe_tiles(inputs, block_m, block_k),
        weight=_describe_tiles(weight, block_n, block_k),
        output=_describe_tiles(output, block_m, block_n),
        gelu_derivative=None if derivative is None else _describe_tiles(derivative, block_m, block_n),
        row_count=row_count,
        WIDTH=width,
        HIDDEN_SIZE=hidden_size,
        **arguments,
    )
    return output


def launch_gelu_forward(
    inputs: Tensor, weight: Tensor, bias: Tensor, save_derivative: bool, config: KernelConfig | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return `GELU(inputs @ weight.T + bias)` and, if `save_derivative`, the GELU's derivative there."""
    config = config or get_kernel_config("gelu_forward", inputs.shape[1])
    derivative = inputs.new_empty(len(inputs), len(weight)) if save_derivative else None
    return _launch_hidden_kernel(mlp.gelu_forward_kernel, config, inputs, weight, derivative, bias=bias), derivative


def launch_gelu_backward(
    grad_output: Tensor, fc2_weight: Tensor, gelu_derivative: Tensor, config: KernelConfig | None = None
) -> Tensor:
    """Return `(grad_output @ fc2_weight.T) * gelu_derivative`, shaped (row_count, hidden_size)."""
    config = config or get_kernel_config("gelu_backward", grad_output.shape[1])
    return _launch_hidden_kernel(mlp.gelu_backward_kernel, config, grad_output, fc2_weight, gelu_derivative)


def launch_gelu_recompute_backward(
    grad_output: Tensor,
    normalized: Tensor,
    fc1_weight: Tensor,
    fc1_bias: Tensor,
    fc2_weight: Tensor,
    grad_fc2_weight: Tensor,
    config: KernelConfig | None = None,
) -> Tensor:
    """`launch_gelu_backward` without saved activations. It also accumulates `grad_fc2_weight`."""
    (row_count, width), hidden_size = normalized.shape, len(fc1_weight)
    config = (config or get_kernel_config("gelu_recompute_backward", width)).fit_to(hidden_size)
    grad_hidden = normalized.new_empty(row_count, hidden_size)
    _launch_kernel(
        mlp.gelu_recompute_backward_kernel,
        _compute_split_row_grid(grad_hidden, config),
        config,
        grad_output=_describe_split_tiles(grad_output, config.block_m),
        normalized=_describe_split_tiles(normalized, config.block_m),
        fc1_weight=_describe_split_tiles(fc1_weight, config.block_n),
        fc1_bias=fc1_bias,
        fc2_weight=_describe_split_tiles(fc2_weight, config.block_n),
        grad_hidden=_describe_tiles(grad_hidden, config.block_m, config.block_n),
        grad_fc2_weight=grad_fc2_weight,
        row_count=row_count,
        HIDDEN_SIZE=hidden_size,
    )
    return grad_hidden


def launch_weight_gradient(
    grad_output: Tensor,
    inputs: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor | None = None,
    config: KernelConfig | None = None,
) -> None:
    """Add `grad_output.T @ inputs` to `grad_weight`, and the column sums of `grad_output` to `grad_bias`."""
    config = config or get_kernel_config("weight_gradient", inputs.shape[1])
    _launch_kernel(
        mlp.weight_gradient_kernel,
        _compute_split_row_grid(grad_output, config),
        config,
        grad_output=_describe_tiles(grad_output, config.block_m, config.block_n),
        inputs=_describe_split_tiles(inputs, config.block_m),
        grad_weight=grad_weight,
        grad_bias=grad_bias,
        row_count=len(inputs),
        OUT_FEATURES=grad_output.shape[1],
    )


def _launch_attention_kernel(
    kernel: Any, config: KernelConfig, qkv: Tensor, output: Tensor, logsumexp: Tensor, **tensors: Tensor
) -> None:
    (batch_size, sequence_length, _), num_heads = qkv.shape, logsumexp.shape[1]
    query_length, width = len(output) // batch_size, output.shape[1]
    resident_length = sequence_length if kernel is attention.attention_forward_kernel else query_length
    _launch_kernel(
        kernel,
        (batch_size * num_heads,),
        config,
        qkv=qkv,
        output=output,
        logsumexp=logsumexp,
        **tensors,
        SEQUENCE_LENGTH=sequence_length,
        QUERY_LENGTH=query_length,
        WIDTH=width,
        HEAD_DIM=width // num_heads,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        LAST_BLOCK_N=max(16, 1 << ((resident_length - 1) % config.block_n).bit_length()),  # 197 tokens: 3 × 64 + 16
    )


def launch_attention_forward(
    qkv: Tensor, num_heads: int, query_length: int, config: KernelConfig | None = None
) -> tuple[Tensor, Tensor]:
    """Return the attention output of each image's first `query_length` tokens, as a matrix, and their logsumexp."""
    output = qkv.new_empty(len(qkv) * query_length, qkv.shape[2] // 3)
    logsumexp = qkv.new_empty(len(qkv), num_heads, cdiv(query_length, 16) * 16, dtype=torch.float32)
    config = config or get_kernel_config("attention_forward", output.shape[1])
    _launch_attention_kernel(attention.attention_forward_kernel, config, qkv, output, logsumexp)
    return output, logsumexp


def launch_attention_backward(
    grad_output: Tensor, qkv: Tensor, output: Tensor, logsumexp: Tensor, config: KernelConfig | None = None
) -> Tensor:
    """Return the gradient of `qkv`, shaped (row_count, 3 × width)."""
    grad_qkv, width = torch.empty_like(qkv), output.shape[1]
    grad_qkv[:, len(output) // len(qkv) :, :width].zero_()  # of the tokens that are not queries
    config = config or get_kernel_config("attention_backward", width)
    tensors = {"grad_output": grad_output, "delta": torch.empty_like(logsumexp), "grad_qkv": grad_qkv}
    _launch_attention_kernel(attention.attention_backward_kernel, config, qkv, output, logsumexp, **tensors)
    return grad_qkv.flatten(0, 1)
