"""A stack of pre-norm transformer blocks in plain torch: the reference for the fused kernels."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, linear, pad, scaled_dot_product_attention


class BlockWeights(NamedTuple):
    """Float32 parameters in the layouts of `nn.LayerNorm` and `nn.Linear`, stacked over the blocks in dimension 0."""

    norm1: Tensor
    norm1_bias: Tensor
    qkv: Tensor
    qkv_bias: Tensor
    proj: Tensor
    proj_bias: Tensor
    norm2: Tensor
    norm2_bias: Tensor
    fc1: Tensor
    fc1_bias: Tensor
    fc2: Tensor
    fc2_bias: Tensor


def run_blocks_reference(
    tokens: Tensor,
    weights: BlockWeights,
    num_heads: int,
    eps: float,
    dtype: torch.dtype,
    output_length: int,
    positions: Tensor | None = None,
) -> Tensor:
    """Same parameters and result as `run_blocks`."""

    def normalize(residual: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return layer_norm(residual, scale.shape, scale, shift, eps)

    def apply_linear(*operands: Tensor) -> Tensor:
        return linear(*(operand.to(dtype) for operand in operands))

    tokens = tokens.to(weights.qkv.dtype)
    if positions is not None:
        tokens = pad(tokens, (0, 0, len(positions) - tokens.shape[1], 0)) + positions
    for block in map(BlockWeights._make, zip(*weights, strict=True)):
        qkv = apply_linear(normalize(tokens, block.norm1, block.norm1_bias), block.qkv, block.qkv_bias)
        heads = qkv.unflatten(2, (3, num_heads, -1)).permute(2, 0, 3, 1, 4)
        attention_output = scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        tokens = tokens + apply_linear(attention_output, block.proj, block.proj_bias)
        hidden = gelu(apply_linear(normalize(tokens, block.norm2, block.norm2_bias), block.fc1, block.fc1_bias))
        tokens = tokens + apply_linear(hidden, block.fc2, block.fc2_bias)
    return tokens[:, :output_length]
