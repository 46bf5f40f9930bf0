"""A stack of pre-norm transformer blocks on fused Triton kernels, with its gradients.

As under autocast, matrix multiplications take 16-bit operands, while accumulators, LayerNorms and the residual stream
are float32.
"""

import torch
from torch import Tensor

from fastjig_kernels.device import supports_triton
from fastjig_kernels.transformer.reference import BlockWeights, run_blocks_reference

WIDTHS = (48, 96, 192, 384)
HEAD_DIMS = (16, 32, 64)
MAX_SEQUENCE_LENGTH = 272  # attention keeps a whole head in shared memory and registers


def supports_shape(width: int, hidden_size: int, num_heads: int, sequence_length: int) -> bool:
    has_supported_layers = width in WIDTHS and hidden_size % 16 == 0 and width / num_heads in HEAD_DIMS
    return has_supported_layers and sequence_length <= MAX_SEQUENCE_LENGTH


def supports_device(device: torch.device) -> bool:
    """The kernel configurations are sized for Hopper's shared memory."""
    return supports_triton(device) and torch.cuda.get_device_capability(device) == (9, 0)


def run_blocks(
    tokens: Tensor,
    weights: BlockWeights,
    num_heads: int,
    eps: float,
    dtype: torch.dtype,
    output_length: int,
    positions: Tensor | None = None,
) -> Tensor:
    """Apply every block to `tokens`.

    Args:
        tokens: (batch_size, token_count, width).
        weights: the parameters of all blocks.
        num_heads: attention heads per block.
        eps: the epsilon of every LayerNorm.
        dtype: of the operands of matrix multiplications.
        output_length: the last block computes only this many leading tokens.
        positions: (sequence_length, width), added to the tokens of each image. If it is longer, the tokens are padded
            with leading zeros, so that its first rows are prefix tokens.

    Returns:
        (batch_size, output_length, width), float32 on the Triton path.
    """
    width, (_, hidden_size, weight_width) = tokens.shape[2], weights.fc1.shape
    sequence_length = tokens.shape[1] if positions is None else len(positions)
    if not supports_shape(width, hidden_size, num_heads, sequence_length) or width != weight_width:
        raise ValueError(
            f"width must be one of {WIDTHS}, head_dim one of {HEAD_DIMS}, hidden_size a multiple of 16 and "
            f"sequence_length at most {MAX_SEQUENCE_LENGTH}, but got width={width} (weights: {weight_width}), "
            f"num_heads={num_heads}, hidden_size={hidden_size}, sequence_length={sequence_length}"
        )
    if not supports_triton(tokens.device):
        return run_blocks_reference(tokens, weights, num_heads, eps, dtype, output_length, positions)
    from fastjig_kernels.transformer.autograd import FusedBlocksFunction, Options

    options = Options(num_heads, eps, dtype, output_length, torch.is_grad_enabled())
    return FusedBlocksFunction.apply(options, tokens, positions, *weights)
