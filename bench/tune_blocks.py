"""Times each kernel of the fused blocks under many configurations, to choose the entries of `KERNEL_CONFIGS`."""

import argparse
import itertools
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from triton.testing import do_bench_cudagraph

from blocks import TOKEN_COUNT, VIEW_COUNT
from fastjig.runtime.hardware import count_usable_cores, get_default_device
from fastjig_kernels.transformer import launchers, supports_device
from fastjig_kernels.transformer.kernel_configs import KernelConfig
from fastjig_kernels.transformer.reference import BlockWeights
from timing import wait_for_exclusive_access, write_results

TINY_WIDTH, SMALL_WIDTH = 192, 384
WIDTHS = TINY_WIDTH, SMALL_WIDTH
GELU_SHAPES = [(64, 128, 4), (128, 64, 4), (128, 128, 4), (128, 128, 8), (128, 256, 8), (256, 128, 8)]
LAYER_NORM_SHAPES = [(64, 32, 4), (64, 64, 4), (64, 32, 8), (64, 64, 8), (128, 32, 8), (128, 64, 8)]
ATTENTION_SHAPES = [(64, 32, 4), (64, 64, 4), (128, 64, 8)]
# For each kernel: widths; (block_m, block_n, num_warps); num_stages.
SEARCH_SPACE = {
    "embedding": (WIDTHS, [(8, 0, 2), (16, 0, 4), (32, 0, 4), (64, 0, 8)], (1,)),
    "feed_forward": ((TINY_WIDTH,), [(64, 32, 4), (128, 32, 8), (128, 64, 8)], (3, 4)),
    "gelu_forward": ((SMALL_WIDTH,), GELU_SHAPES, (3, 4)),
    "gelu_backward": ((SMALL_WIDTH,), GELU_SHAPES, (3, 4)),
    "gelu_recompute_backward": ((TINY_WIDTH,), [(32, 64, 4), (32, 128, 8), (64, 128, 8)], (3, 4)),
    "layer_norm_forward": ((SMALL_WIDTH,), LAYER_NORM_SHAPES, (2, 3, 4)),
    "layer_norm_backward": (WIDTHS, LAYER_NORM_SHAPES, (2, 3, 4)),
    "weight_gradient": (WIDTHS, [(64, 64, 4), (128, 64, 4), (64, 128, 8), (128, 128, 8)], (2, 3, 4)),
    "attention_forward": ((TINY_WIDTH,), ATTENTION_SHAPES, (1, 2, 3)),
    "attention_backward": ((TINY_WIDTH,), ATTENTION_SHAPES, (1, 2, 3)),
}


class Trial(NamedTuple):
    kernel_name: str
    width: int
    config: KernelConfig


def build_launch(trial: Trial, batch_size: int, device: str = "cuda") -> Callable[[], Any]:
    """Return a call that launches the trial's kernel on random tensors of a ViT's shapes."""
    kernel_name, width, config = trial
    row_count, hidden_size, num_heads = batch_size * TOKEN_COUNT, 4 * width, width // 64
    random_bf16, random_fp32 = (
        partial(torch.randn, device=device, dtype=dtype) for dtype in (torch.bfloat16, torch.float32)
    )
    inputs, grad_output = random_bf16(row_count, width), random_bf16(row_count, width)
    qkv, logsumexp = random_bf16(batch_size, TOKEN_COUNT, 3 * width), random_fp32(batch_size, num_heads, 256) + 8
    hidden, weight, bias = (
        random_bf16(row_count, hidden_size),
        random_bf16(hidden_size, width) / 16,
        random_fp32(hidden_size),
    )
    residual, grad_weight = random_fp32(row_count, width), random_fp32(hidden_size, width)
    rstd, proj, fc2 = random_fp32(row_count), weight[:width], weight.view(width, hidden_size)
    block = BlockWeights(bias, bias, weight[: 3 * width], bias, proj, bias, bias, bias, weight, bias, fc2, bias)
    fused_proj = proj if width == TINY_WIDTH else None
    arguments = {
        "embedding": (inputs.view(batch_size, TOKEN_COUNT, width), residual[:TOKEN_COUNT], torch.bfloat16, 1e-6),
        "feed_forward": (residual, inputs, block, block, 1e-6),
        "gelu_forward": (inputs, weight, bias, True),
        "gelu_backward": (grad_output, weight, hidden),
        "gelu_recompute_backward": (grad_output, inputs, weight, bias, weight, grad_weight),
        "layer_norm_forward": (residual, hidden, fc2, bias, 1e-6),
        "layer_norm_backward": (hidden, weight, inputs, rstd, residual, grad_output, bias, fused_proj),
        "weight_gradient": (hidden, inputs, grad_weight, bias),
        "attention_forward": (qkv, num_heads, TOKEN_COUNT),
        "attention_backward": (grad_output, qkv, inputs, logsumexp),
    }
    return partial(getattr(launchers, f"launch_{kernel_name}"), *arguments[kernel_name], config=config)


def compile_trial(trial: Trial) -> bool:
    """Fill Triton's cache, and return whether the kernel could be launched."""
    try:
        build_launch(trial, batch_size=16)()
    except Exception as error:  # usually OutOfResources, for shared memory
        print(f"Skipping {trial}: {type(error).__name__}")
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, required=True)
    arguments = parser.parse_args()
    if not supports_device(device := get_default_device()):
        sys.exit("This benchmark needs an H100 or H200.")
    trials = [
        Trial(kernel_name, width, KernelConfig(*shape, num_stages))
        for kernel_name, choices in SEARCH_SPACE.items()
        for width, shape, num_stages in itertools.product(*choices)
    ]
    with ProcessPoolExecutor(count_usable_cores(), mp_context=multiprocessing.get_context("spawn")) as pool:
        trials = list(itertools.compress(trials, pool.map(compile_trial, trials)))
    wait_for_exclusive_access()
    rankings = {}
    for (kernel_name, width), group in itertools.groupby(trials, lambda trial: trial[:2]):
        rankings[f"{kernel_name} {width}"] = ranking = sorted(
            (do_bench_cudagraph(build_launch(trial, VIEW_COUNT), 2, return_mode="median"), trial.config)
            for trial in group
        )
        print(kernel_name, width, *(f"{tuple(config)} {1000 * ms:.0f} µs" for ms, config in ranking[:3]), flush=True)
        write_results(arguments.json, device, {"milliseconds": rankings})


if __name__ == "__main__":
    main()
