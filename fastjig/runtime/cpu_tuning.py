"""Speedups and bug workarounds for training on a CPU. None changes a result beyond rounding."""

import ctypes
import platform
from functools import partial

from torch import Tensor, nn
from torch.nn.functional import pad

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
MAX_SIMD_FLOATS = 16  # AVX-512


def tune_for_cpu(model: nn.Module, precision: str) -> list[nn.Module]:
    """Apply every adjustment below that `precision` needs, and return the result of `disable_fused_attention`."""
    disable_malloc_trim()
    subsample_before_narrow_convolutions(model)
    if precision != "bf16":
        return []
    pad_small_feature_maps(model)
    return disable_fused_attention(model)


def disable_malloc_trim() -> None:
    """Stop glibc from returning freed tensors to the kernel, which causes page faults in every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        libc.mallopt(M_ARENA_MAX, 1)  # the heaps of other threads, where DALI and FFCV render, ignore both


def disable_fused_attention(model: nn.Module) -> list[nn.Module]:
    """Set `fused_attn` to False on timm's attention layers, and return the layers that changed.

    In bf16 on a CPU, the backward pass of fused attention is several times slower than matrix multiplications.
    """
    layers = [layer for layer in model.modules() if getattr(layer, "fused_attn", False)]
    for layer in layers:
        layer.fused_attn = False  # type: ignore[assignment]
    return layers


def subsample_before_narrow_convolutions(model: nn.Module) -> None:
    """Replace the stride of narrow 1×1 convolutions by a slice of their input, which is equivalent.

    On a CPU, the channels-last backward pass of a strided one corrupts the heap if it has fewer input channels than a
    SIMD register has floats, as in the stems of FastViT, MobileOne and RepVGG (torch 2.11 to 2.16).
    """

    def subsample_input(stride: tuple[int, ...], layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0][..., :: stride[0], :: stride[1]]

    for layer in model.modules():
        if not isinstance(layer, nn.Conv2d) or layer.kernel_size != (1, 1) or layer.padding != (0, 0):
            continue
        if layer.stride != (1, 1) and layer.in_channels < MAX_SIMD_FLOATS:
            layer.register_forward_pre_hook(partial(subsample_input, layer.stride))
            layer.stride = (1, 1)


def pad_small_feature_maps(model: nn.Module) -> None:
    """Pad a convolution's input up to its stride. In bf16 on a CPU, its gradient is otherwise partly uninitialized."""

    def pad_to_stride(layer: nn.Conv2d, inputs: tuple[Tensor]) -> Tensor | None:
        padding = layer.stride[0] - inputs[0].shape[-1]
        return pad(inputs[0], (0, padding, 0, padding)) if padding > 0 else None

    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.stride[0] > 1 and layer.padding[0] == (layer.kernel_size[0] - 1) / 2:
            layer.register_forward_pre_hook(pad_to_stride)
