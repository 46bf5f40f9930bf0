"""The sequence of kernel launches in the forward and backward passes, and the activations saved between them.

Consecutive kernels traverse the rows in opposite directions, so each starts on rows that are still in the L2 cache.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear, pad

from fastjig_kernels.transformer.kernel_configs import MAX_NARROW_WIDTH
from fastjig_kernels.transformer.launchers import (
    launch_attention_backward,
    launch_attention_forward,
    launch_embedding,
    launch_feed_forward,
    launch_fold_backward,
    launch_fold_forward,
    launch_gelu_backward,
    launch_gelu_forward,
    launch_gelu_recompute_backward,
    launch_layer_norm_backward,
    launch_layer_norm_forward,
    launch_weight_gradient,
)
from fastjig_kernels.transformer.reference import BlockWeights


class Options(NamedTuple):
    num_heads: int
    eps: float
    dtype: torch.dtype
    output_length: int
    is_grad_enabled: bool  # it is always disabled inside `forward`


class SavedActivations(NamedTuple):
    """Of one block. A LayerNorm's backward pass needs only its output and rstd, so the residual is never saved."""

    attention_input: Tensor
    attention_rstd: Tensor
    qkv: Tensor
    attention_output: Tensor
    logsumexp: Tensor
    mlp_input: Tensor
    mlp_rstd: Tensor
    hidden: Tensor | None
    gelu_derivative: Tensor | None


class FusedBlocksFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, tokens: Tensor, positions: Tensor | None, *stacks: Tensor) -> Tensor:
        weights, dtype = BlockWeights(*(stack.contiguous() for stack in stacks)), options.dtype
        qkv, qkv_bias = launch_fold_forward(weights.norm1, weights.norm1_bias, weights.qkv, weights.qkv_bias, dtype)
        fc1, fc1_bias = launch_fold_forward(weights.norm2, weights.norm2_bias, weights.fc1, weights.fc1_bias, dtype)
        folded = weights._replace(
            qkv=qkv,
            qkv_bias=qkv_bias,
            proj=weights.proj.to(dtype),
            fc1=fc1,
            fc1_bias=fc1_bias,
            fc2=weights.fc2.to(dtype),
        )
        save_activations = options.is_grad_enabled and any(ctx.needs_input_grad)
        output, activations = run_forward(tokens, positions, folded, options, save_activations)
        ctx.save_for_backward(weights.qkv, weights.fc1, *folded, *activations)
        ctx.token_count, ctx.token_dtype = tokens.shape[1], tokens.dtype
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (qkv, fc1, *saved), weight_count = ctx.saved_tensors, len(BlockWeights._fields)
        folded = BlockWeights(*saved[:weight_count])
        grad_input, grad_half, grads = run_backward(grad_output, folded, saved[weight_count:])
        launch_fold_backward(
            folded.norm1, folded.norm1_bias, qkv, (grads.norm1, grads.norm1_bias, grads.qkv, grads.qkv_bias)
        )
        launch_fold_backward(
            folded.norm2, folded.norm2_bias, fc1, (grads.norm2, grads.norm2_bias, grads.fc1, grads.fc1_bias)
        )
        grad_tokens = (grad_half if grad_half.dtype == ctx.token_dtype else grad_input)[:, -ctx.token_count :]
        return None, grad_tokens, grad_input.sum(dim=0) if ctx.needs_input_grad[2] else None, *grads


def run_forward(
    tokens: Tensor, positions: Tensor | None, weights: BlockWeights, options: Options, save_activations: bool
) -> tuple[Tensor, list[Tensor | None]]:
    """Return the (batch_size, output_length, width) output, and the concatenated `SavedActivations` of all blocks."""
    (batch_size, _, width), (num_heads, eps, dtype, output_length, _) = tokens.shape, options
    blocks = list(map(BlockWeights._make, zip(*weights, strict=True)))
    residual, normalized, rstd = launch_embedding(tokens, positions, dtype, eps)
    sequence_length, qkv = len(residual) // batch_size, None
    activations: list[Tensor | None] = []
    for block, next_block in zip(blocks, [*blocks[1:], None], strict=True):
        query_length = sequence_length if next_block else output_length
        if qkv is None:
            qkv = linear(normalized, block.qkv, block.qkv_bias.to(dtype))
        qkv = qkv.view(batch_size, sequence_length, -1)
        attention_output, logsumexp = launch_attention_forward(qkv, num_heads, query_length)
        attention_activations = normalized, rstd, qkv, attention_output, logsumexp
        residual = residual.view(batch_size, sequence_length, width)[:, :query_length].contiguous().view(-1, width)
        if width <= MAX_NARROW_WIDTH:
            mlp_input, mlp_rstd, normalized, rstd, qkv = launch_feed_forward(
                residual, attention_output, block, next_block, eps
            )
            hidden = gelu_derivative = None
        else:
            residual, mlp_input, mlp_rstd = launch_layer_norm_forward(
                residual, attention_output, block.proj, block.proj_bias, eps
            )
            hidden, gelu_derivative = launch_gelu_forward(mlp_input, block.fc1, block.fc1_bias, save_activations)
            residual, normalized, rstd = launch_layer_norm_forward(residual, hidden, block.fc2, block.fc2_bias, eps)
            qkv = None
        if save_activations:
            activations += SavedActivations(*attention_activations, mlp_input, mlp_rstd, hidden, gelu_derivative)
        del attention_activations, hidden
    return residual.view(batch_size, output_length, width), activations


def run_backward(
    grad_output: Tensor, weights: BlockWeights, activations: Sequence[Tensor]
) -> tuple[Tensor, Tensor, BlockWeights]:
    """Return the gradient of the first block's input, in float32 and in 16 bits, and those of the folded `weights`."""
    (batch_size, _, width), depth, field_count = grad_output.shape, len(weights.qkv), len(SavedActivations._fields)
    # Transposed, fc2 has the shape of fc1, so the same kernels serve both.
    weights = weights._replace(fc2=weights.fc2.mT.contiguous())
    sizes = [stack.numel() for stack in weights]
    grad_weights = BlockWeights(*map(Tensor.view_as, grad_output.new_zeros(sum(sizes)).split(sizes), weights))
    grad_residual = grad_output.clone(memory_format=torch.contiguous_format).view(-1, width)
    grad_half = grad_residual.to(weights.qkv.dtype, copy=True)
    grad_weights.fc2_bias[-1] = grad_residual.sum(dim=0)
    for index in reversed(range(depth)):
        block, grads = (BlockWeights(*(stack[index] for stack in stacks)) for stacks in (weights, grad_weights))
        saved = SavedActivations(*activations[index * field_count : (index + 1) * field_count])
        if saved.hidden is None or saved.gelu_derivative is None:
            grad_hidden = launch_gelu_recompute_backward(
                grad_half, saved.mlp_input, block.fc1, block.fc1_bias, block.fc2, grads.fc2
            )
        else:
            grad_hidden = launch_gelu_backward(grad_half, block.fc2, saved.gelu_derivative)
            launch_weight_gradient(saved.hidden, grad_half, grads.fc2)
        launch_weight_gradient(grad_hidden, saved.mlp_input, grads.fc1, grads.fc1_bias)
        fused_proj = block.proj if width <= MAX_NARROW_WIDTH else None
        grad_attention = launch_layer_norm_backward(
            grad_hidden,
            block.fc1,
            saved.mlp_input,
            saved.mlp_rstd,
            grad_residual,
            grad_half,
            grads.proj_bias,
            fused_proj,
        )
        del grad_hidden

        launch_weight_gradient(grad_half, saved.attention_output, grads.proj)
        if grad_attention is None:
            grad_attention = grad_half @ block.proj
        grad_qkv = launch_attention_backward(grad_attention, saved.qkv, saved.attention_output, saved.logsumexp)
        launch_weight_gradient(grad_qkv, saved.attention_input, grads.qkv, grads.qkv_bias)
        if skipped_length := (len(grad_qkv) - len(grad_residual)) // batch_size:
            grad_residual = pad(grad_residual.view(batch_size, -1, width), (0, 0, 0, skipped_length)).view(-1, width)
            grad_half = torch.empty_like(saved.attention_input)
        grad_bias = grad_weights.fc2_bias[index - 1] if index else torch.empty_like(grads.fc2_bias)
        launch_layer_norm_backward(
            grad_qkv, block.qkv, saved.attention_input, saved.attention_rstd, grad_residual, grad_half, grad_bias
        )
        del grad_attention, grad_qkv
    grad_weights = grad_weights._replace(fc2=grad_weights.fc2.mT.contiguous())
    return grad_residual.view(batch_size, -1, width), grad_half.view(batch_size, -1, width), grad_weights
