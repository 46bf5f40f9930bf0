"""Block sizes, warps and pipeline stages of each kernel. `bench/tune_blocks.py` ranks the alternatives.

A table replaces `triton.autotune`, which would compile every candidate at the start of each run.
"""

from typing import Any, NamedTuple

# Up to this width a program's registers hold its rows twice, so the MLP's hidden activations are never stored.
MAX_NARROW_WIDTH = 192


class KernelConfig(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int

    def fit_to(self, size: int) -> "KernelConfig":
        """Reduce `block_n` until it divides `size`."""
        return self._replace(block_n=min(self.block_n, size & -size))


# For widths up to MAX_NARROW_WIDTH, and above it. None if that width does not use the kernel.
# They compile for sm_90 without spills, and are not tuned.
KERNEL_CONFIGS: dict[str, tuple[Any, Any]] = {
    "embedding": (KernelConfig(16, 0, 4, 1), KernelConfig(16, 0, 4, 1)),
    "feed_forward": (KernelConfig(128, 64, 8, 3), None),
    "gelu_forward": (None, KernelConfig(128, 128, 8, 3)),
    "gelu_backward": (None, KernelConfig(128, 128, 8, 3)),
    "gelu_recompute_backward": (KernelConfig(64, 128, 8, 3), None),
    "layer_norm_forward": (None, KernelConfig(64, 64, 8, 3)),
    "layer_norm_backward": (KernelConfig(128, 64, 8, 4), KernelConfig(64, 64, 8, 3)),
    "weight_gradient": (KernelConfig(64, 128, 8, 4), KernelConfig(64, 128, 8, 3)),
    "attention_forward": (KernelConfig(64, 64, 4, 1), KernelConfig(64, 64, 4, 1)),
    "attention_backward": (KernelConfig(64, 64, 4, 1), KernelConfig(64, 64, 4, 1)),
}


def get_kernel_config(kernel_name: str, width: int) -> KernelConfig:
    return KERNEL_CONFIGS[kernel_name][width > MAX_NARROW_WIDTH]
