"""The private torch and Accelerate interfaces in use outside `cli.startup`. Each function has a test of its effect."""

import sys

import torch
from torch import Tensor, nn


def reset_accelerator_state() -> None:
    """Allow another device and precision. Accelerate otherwise keeps the first for the lifetime of the process."""
    from accelerate.state import AcceleratorState  # prediction does not import Accelerate

    AcceleratorState._reset_state(reset_partial_state=True)


def has_native_cpu_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def is_compiler_imported() -> bool:
    """Return whether anything can have been compiled. Unlike `torch.compiler`'s functions, this imports nothing."""
    return "torch._dynamo" in sys.modules


def raise_recompile_limit(minimum: int) -> None:
    """Let `torch.compile` keep at least `minimum` variants of a function. Further variants silently run eagerly."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, minimum)


def copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source to its target. On a GPU, one kernel copies many tensors."""
    torch._foreach_copy_(targets, sources)
