import json
from pathlib import Path

from samples import run_python

PORTABLE_KERNELS = {"permute_kernel", "render_kernel"}
TRANSFORMER_KERNELS = {
    "attention_backward_kernel",
    "attention_forward_kernel",
    "embedding_kernel",
    "feed_forward_kernel",
    "fold_backward_kernel",
    "fold_forward_kernel",
    "gelu_backward_kernel",
    "gelu_forward_kernel",
    "gelu_recompute_backward_kernel",
    "layer_norm_backward_kernel",
    "layer_norm_forward_kernel",
    "weight_gradient_kernel",
}
# The limit per thread block, by compute capability.
MAX_SHARED_KIB = {80: 163, 89: 99, 90: 227, 120: 99}


def test_kernels_compile_for_each_architecture_without_spills_or_serialization():
    variants = json.loads(run_python(Path(__file__).with_name("compile_kernels.py")).stdout)
    names_by_capability = {}
    for variant in variants:
        names_by_capability.setdefault(variant["capability"], set()).add(variant["name"])
    assert names_by_capability == {
        80: PORTABLE_KERNELS,
        89: PORTABLE_KERNELS,
        90: PORTABLE_KERNELS | TRANSFORMER_KERNELS,
        120: PORTABLE_KERNELS,
    }
    for variant in variants:
        assert variant["reg"] > 0, variant
        assert variant["stack"] == 0, variant
        # If ptxas cannot prove asynchronous matrix instructions safe, it waits after each one.
        assert variant["matrix_waits"] < max(1, variant["matrix_instructions"]), variant
        assert variant["shared"] <= MAX_SHARED_KIB[variant["capability"]] * 1024, variant
