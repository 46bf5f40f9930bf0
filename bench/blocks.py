"""Times the forward and backward passes of a ViT's blocks (fused, eager and compiled), and each fused kernel."""

import argparse
import copy
import sys
from collections.abc import Callable
from typing import Any

import timm
import torch
from torch.profiler import ProfilerActivity, profile

from fastjig.models.vit import OptimizedViT
from fastjig.report.tables import Table
from fastjig.report.terminal import print_table
from fastjig.runtime.hardware import get_default_device
from fastjig.training.cuda_graph import CudaGraphs
from fastjig_kernels.transformer import supports_device
from timing import add_json_argument, describe_machine, time_calls, write_results

VIEW_COUNT, TOKEN_COUNT, DEPTH = 256, 197, 12


def capture_passes(
    forward: Callable[..., torch.Tensor], blocks: torch.nn.Module, tokens: torch.Tensor
) -> Callable[[], None]:
    def passes() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            output = forward(tokens)
        torch.autograd.grad(output, [tokens, *blocks.parameters()], tokens.detach())

    graphs = CudaGraphs()
    for _ in range(3):
        graphs.warm_up(passes)
    return graphs.capture(passes)


def profile_kernel_seconds(passes: Callable[[], None]) -> dict[str, float]:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        passes()
        torch.cuda.synchronize()
    events = sorted(profiler.key_averages(), key=lambda event: -event.device_time_total)
    return {event.key[:60]: event.device_time_total / 1e6 for event in events[:12]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_json_argument(parser)
    arguments = parser.parse_args()
    if not supports_device(device := get_default_device()):
        sys.exit("This benchmark needs an H100 or H200.")
    seconds, kernels = {}, {}
    print(describe_machine(device), flush=True)
    for name in ("vit_tiny_patch16_224", "vit_small_patch16_224"):
        model: Any = timm.create_model(name, depth=DEPTH).cuda()
        eager, compiled = copy.deepcopy(model.blocks), copy.deepcopy(model.blocks)
        for block in compiled:
            block.compile(dynamic=False)
        vit = OptimizedViT(model, 224)
        vit.class_token_only = False  # all three compute every token
        vit.fuse_blocks(torch.zeros(1, 3, 224, 224, device=device))
        tokens = torch.randn(VIEW_COUNT, TOKEN_COUNT, model.embed_dim, device=device, requires_grad=True)
        variants = {
            "fused": (vit.forward_blocks, model.blocks),
            "eager": (eager, eager),
            "compiled": (compiled, compiled),
        }
        passes = {variant: capture_passes(forward, blocks, tokens) for variant, (forward, blocks) in variants.items()}
        seconds[name], kernels[name] = time_calls(passes, device), profile_kernel_seconds(passes["fused"])
        del passes
    rows = [[name, *(f"{1000 * time['median']:.2f}" for time in times.values())] for name, times in seconds.items()]
    print_table(
        Table(f"Milliseconds for {DEPTH} blocks and {VIEW_COUNT} views, in bf16", ["Model", *variants], rows, 1)
    )
    write_results(arguments.json, device, {"seconds": seconds, "fused_kernel_seconds": kernels})


if __name__ == "__main__":
    main()
