"""Winograd's F(4×4, 3×3) convolution for a CPU, as matrix multiplications (Lavin and Gray 2016).

A 4×4 output tile takes 36 multiplications per pair of channels, where a direct convolution takes 144. In float32 the
relative error is about 1e-6.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

TILE_SIZE, KERNEL_SIZE = 4, 3
INPUT_TILE_SIZE = TILE_SIZE + KERNEL_SIZE - 1
POINT_COUNT = INPUT_TILE_SIZE**2
# With infinity as the sixth point.
INTERPOLATION_POINTS = (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)
# Below these, transforming the tiles or the weights costs more than the multiplications that it saves.
MIN_CHANNEL_COUNT, MIN_TILE_COUNT, MIN_TILE_UTILIZATION = 128, 32, 0.5

type WeightTransform = Callable[[Tensor], Tensor]


def _build_transforms() -> list[Tensor]:
    """Return the (36, 16), (36, 9) and (36, 36) transforms of a flattened output tile, kernel and input tile."""
    points = torch.tensor(INTERPOLATION_POINTS, dtype=torch.float64)

    def build_vandermonde_matrix(size: int) -> Tensor:
        return torch.cat([points[:, None] ** torch.arange(size), torch.eye(size)[-1:]])

    output, kernel, square = map(build_vandermonde_matrix, (TILE_SIZE, KERNEL_SIZE, INPUT_TILE_SIZE))
    return [torch.kron(matrix, matrix).float() for matrix in (output, kernel, square.inverse().T.contiguous())]


OUTPUT_TRANSFORM, KERNEL_TRANSFORM, INPUT_TRANSFORM = _build_transforms()


def _count_tiles(maps: Tensor) -> tuple[int, int]:
    """Return the number of tile rows and columns of (N, C, H, W) `maps`."""
    return math.ceil(maps.shape[2] / TILE_SIZE), math.ceil(maps.shape[3] / TILE_SIZE)


def _get_chunk_size(maps: Tensor) -> int:
    """Return a number of images whose transformed tiles stay in the cache, yet amortize the read of the weights."""
    return max(1, maps.shape[1] * torch.get_num_threads() // math.prod(_count_tiles(maps)))


def _transform_tiles(maps: Tensor, transform: Tensor) -> Tensor:
    """Return (36, tile_count, C) for (N, C, H, W) `maps`. `transform` determines whether the tiles overlap."""
    size = math.isqrt(transform.shape[1])
    border, (height, width) = (size - TILE_SIZE) // 2, maps.shape[2:]
    padding = (0, 0, border, border + -width % TILE_SIZE, border, border + -height % TILE_SIZE)
    pixels = maps.permute(0, 2, 3, 1)
    tiles = (pad(pixels, padding) if any(padding) else pixels).unfold(1, size, TILE_SIZE).unfold(2, size, TILE_SIZE)
    return (transform @ tiles.permute(4, 5, 0, 1, 2, 3).reshape(size**2, -1)).view(POINT_COUNT, -1, maps.shape[1])


def _transform_weight(weight: Tensor) -> Tensor:
    """Return (36, K, C) for a (K, C, 3, 3) `weight`."""
    taps = weight.permute(2, 3, 0, 1).reshape(KERNEL_SIZE**2, -1)
    return (KERNEL_TRANSFORM @ taps).view(POINT_COUNT, *weight.shape[:2])


def _convolve(maps: Tensor, transformed_weight: Tensor) -> Tensor:
    """Return channels-last (N, K, H, W) for (N, C, H, W) `maps` and a (36, C, K) `transformed_weight`."""
    (image_count, _, height, width), (row_count, column_count) = maps.shape, _count_tiles(maps)
    channel_count, chunk_size = transformed_weight.shape[2], _get_chunk_size(maps)
    output = maps.new_empty(image_count, row_count, TILE_SIZE, column_count, TILE_SIZE, channel_count)
    for chunk, output_chunk in zip(maps.split(chunk_size), output.split(chunk_size), strict=True):
        products = torch.bmm(_transform_tiles(chunk, INPUT_TRANSFORM), transformed_weight)
        tiles = OUTPUT_TRANSFORM.T @ products.flatten(1)
        output_chunk.copy_(
            tiles.view(TILE_SIZE, TILE_SIZE, -1, row_count, column_count, channel_count).permute(2, 3, 0, 4, 1, 5)
        )
    pixels = output.view(image_count, row_count * TILE_SIZE, -1, channel_count)[:, :height, :width]
    return pixels.contiguous().permute(0, 3, 1, 2).detach()  # autograd forbids modifying a view in place


def _compute_weight_gradient(maps: Tensor, grad_output: Tensor) -> Tensor:
    channel_counts, chunk_size = (grad_output.shape[1], maps.shape[1]), _get_chunk_size(maps)
    accumulator = maps.new_empty(POINT_COUNT, *channel_counts)
    for index, (chunk, gradient) in enumerate(zip(maps.split(chunk_size), grad_output.split(chunk_size), strict=True)):
        factors = _transform_tiles(gradient, OUTPUT_TRANSFORM).mT, _transform_tiles(chunk, INPUT_TRANSFORM)
        accumulator.baddbmm_(*factors, beta=min(index, 1))
    taps = KERNEL_TRANSFORM.T @ accumulator.flatten(1)
    return taps.view(KERNEL_SIZE, KERNEL_SIZE, *channel_counts).permute(2, 3, 0, 1)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor, transform_weight: WeightTransform) -> Tensor:
        context.save_for_backward(maps, weight)
        return _convolve(maps, transform_weight(weight).mT)

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (maps, weight), (needs_input, needs_weight, _) = context.saved_tensors, context.needs_input_grad
        grad_input = _convolve(grad_output, _transform_weight(weight.flip(2, 3))) if needs_input else None
        return grad_input, _compute_weight_gradient(maps, grad_output) if needs_weight else None, None


def convolve_winograd(
    maps: Tensor, weight: Tensor, bias: Tensor | None = None, transform_weight: WeightTransform = _transform_weight
) -> Tensor:
    """Return `conv2d(maps, weight, bias, padding=1)` for float32 CPU tensors and a 3×3 kernel, channels last."""
    output = _Convolution.apply(maps, weight, transform_weight)
    return output if bias is None else output + bias[:, None, None]


def has_winograd_shape(layer: torch.nn.Conv2d) -> bool:
    """Return whether `WinogradConvolutions` applies to `layer`, given a suitable input."""
    return _has_winograd_shape(layer.weight, layer.stride, layer.padding, layer.dilation, layer.groups)


def _has_winograd_shape(weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> bool:
    is_dense = stride == padding == dilation == (1, 1) and groups == 1
    return is_dense and weight.shape[2:] == (KERNEL_SIZE, KERNEL_SIZE) and min(weight.shape[:2]) >= MIN_CHANNEL_COUNT


def _prefers_winograd(maps: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> bool:
    if not (maps.is_cpu and maps.ndim == 4 and maps.dtype == weight.dtype == torch.float32):
        return False
    tile_count = math.prod(_count_tiles(maps))
    return (
        _has_winograd_shape(weight, *options)
        and len(maps) * tile_count >= MIN_TILE_COUNT
        and math.prod(maps.shape[2:]) >= MIN_TILE_UTILIZATION * tile_count * TILE_SIZE**2
        and maps.is_contiguous(memory_format=torch.channels_last)
        and not torch.is_autocast_enabled("cpu")
    )


class WinogradConvolutions(TorchFunctionMode):
    """Within this context, each `nn.Conv2d` for which `convolve_winograd` is faster calls it.

    While gradients are disabled, an instance transforms each parameter once, and keeps the result, which is four times
    its size. Use a new instance after the parameters change.
    """

    def __init__(self) -> None:
        super().__init__()
        self._transform_parameter = cache(_transform_weight)  # a tensor is hashed by identity

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is torch.conv2d and len(args) == 7 and _prefers_winograd(*args):
            maps, weight, bias = args[:3]
            # A layer that standardizes its weight passes a new tensor in each call.
            is_constant = isinstance(weight, torch.nn.Parameter) and not torch.is_grad_enabled()
            return convolve_winograd(
                maps, weight, bias, self._transform_parameter if is_constant else _transform_weight
            )
        return function(*args, **(kwargs or {}))
