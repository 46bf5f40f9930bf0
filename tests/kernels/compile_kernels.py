"""Compiles the kernels for each GPU architecture, and prints their resource usage as JSON.

It needs no GPU, and TRITON_INTERPRET must be unset. The launchers are called on CPU tensors, and each launch is
compiled instead of run.
"""

import json
import re
import subprocess
import tempfile
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastjig_kernels.permute.kernel import permute_triton
from fastjig_kernels.permute.tiling import Tiling
from fastjig_kernels.render.kernel import render_triton
from fastjig_kernels.render.view_table import RenderSpec
from fastjig_kernels.transformer.autograd import FusedBlocksFunction, Options

DRIVER = SimpleNamespace(
    capability=90,
    get_current_device=lambda: DRIVER.capability,  # Triton caches a target for each device
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", DRIVER.capability, 32),
)
USAGE_BY_HASH = {}


def compile_launch(kernel, grid, *arguments, **options):
    compiled = kernel.warmup(*arguments, grid=grid, **options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        dump = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name], text=True
        )
    resources = {name.lower(): int(re.search(rf"{name}:(\d+)", dump)[1]) for name in ("REG", "STACK")}
    USAGE_BY_HASH[compiled.hash] = resources | {
        "shared": compiled.metadata.shared,
        "matrix_instructions": dump.count("HGMMA"),
        "matrix_waits": dump.count("WARPGROUP.DEPBAR"),
        "name": compiled.name,
        "capability": compiled.metadata.target.arch,
    }


def launch_render(channels, size, **options):
    spec = RenderSpec(size, (0.5, 0.4, 0.3), (0.2, 0.3, 0.4), **options)
    pixels = torch.empty(2, 32, 32, channels, dtype=torch.uint8)
    render_triton(pixels, torch.empty(1, 1), spec, torch.empty(1, dtype=spec.dtype))


def launch_permute(row_bytes, grid, zero_remainder):
    planes, orders = torch.empty(2, 3, 224, row_bytes, dtype=torch.uint8), torch.empty(2, grid**2, dtype=torch.int64)
    permute_triton(planes, orders, Tiling.from_grid(224, row_bytes, grid, grid), zero_remainder)


def launch_blocks(width):
    shapes = (width,), (3 * width, width), (width, width), (width,), (4 * width, width), (width, 4 * width)
    weights = [torch.zeros(2, *size, requires_grad=True) for shape in shapes for size in (shape, shape[:1])]
    tokens, options = (
        torch.zeros(1, 196, width, dtype=torch.bfloat16),
        Options(width // 64, 1e-6, torch.bfloat16, 1, True),
    )
    FusedBlocksFunction.apply(options, tokens, torch.zeros(197, width), *weights).sum().backward()


if __name__ == "__main__":
    triton.runtime.driver.set_active(DRIVER)
    triton.JITFunction.__getitem__ = lambda kernel, grid: partial(compile_launch, kernel, grid)
    launch_blocks(192)
    launch_blocks(384)
    launch_render(1, 224, grid=3, dtype=torch.float16)
    launch_render(3, 224, channels_last=True)
    launch_render(3, 32, grid=4, permute_before_resize=True, dtype=torch.bfloat16)
    launch_render(3, 32, grid=4, permute_before_resize=True, color=True, dtype=torch.bfloat16)
    # The variants that need the most registers: rotation and tiles, 16 taps, and color jitter.
    for DRIVER.capability in (80, 89, 90, 120):
        launch_render(3, 224, grid=3, dtype=torch.bfloat16, patch_size=16)
        launch_render(3, 224, grid=8, permute_before_resize=True, dtype=torch.bfloat16, patch_size=16, bicubic=True)
        launch_render(3, 224, grid=8, permute_before_resize=True, color=True)
        launch_permute(31, 3, zero_remainder=True)
        launch_permute(4096, 4, zero_remainder=False)
    print(json.dumps(list(USAGE_BY_HASH.values())))
