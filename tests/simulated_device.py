"""A GPU's placement rules on the CPU: `DEVICE` computes there, and records calls that CUDA would reject.

It does not check backward passes, compiled code, or the device of a generator.
"""

import threading
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

from fastjig.runtime import hardware
from samples import REPOSITORY_ROOT
from simulated_graphs import list_tensors

DEVICE = torch.device("cpu", 1)
PROPERTIES = {"device": DEVICE, "is_cpu": False}
# These accept further tensors from any device.
CROSS_DEVICE_NAMES = {
    *("to", "copy_", "type_as", "expand_as", "view_as", "reshape_as", "new_tensor", "backward", "__deepcopy__"),
    *("__set__", "_has_compatible_shallow_copy_type", "_parse_to"),
}
HOST_ONLY_NAMES = {"numpy", "__array__", "apply_"}
# These make no exception for a zero-dimensional tensor on the host.
JOIN_NAMES = {"cat", "stack"}
MATRIX_PRODUCT_NAMES = {"matmul", "__matmul__", "mm", "bmm", "einsum"}


def is_on_device(tensor):
    return torch._C._has_storage(tensor) and hasattr(tensor.untyped_storage(), "is_on_device")


def find_requested_device(name, args, kwargs):
    if name == "cpu":
        return torch.device("cpu")
    if kwargs.get("device") is not None:
        return torch.device(kwargs["device"])
    if name in ("to", "type_as") and len(args) > 1:
        if isinstance(args[1], torch.Tensor):
            return DEVICE if is_on_device(args[1]) else args[1].device
        if isinstance(args[1], str | torch.device):
            return torch.device(args[1])
    return None


def find_violation(name, args, kwargs, uses_device):
    tensors = list_tensors((args, kwargs))
    if name in ("__getitem__", "__setitem__"):
        index_tensors = [index for index in list_tensors(args[1]) if index.ndim]
        if not is_on_device(args[0]) and any(map(is_on_device, index_tensors)):
            return "a host tensor has device indices"
        has_index_array = any(
            isinstance(index, list) or getattr(index, "ndim", 0)
            for index in (args[1] if isinstance(args[1], tuple) else args[1:2])
        )
        tensors = list_tensors((args[0], args[2:])) if has_index_array else []
        uses_device = any(map(is_on_device, tensors))
    if not uses_device or name in CROSS_DEVICE_NAMES:
        return None
    if name in HOST_ONLY_NAMES and not kwargs.get("force"):
        return "it needs a host tensor"
    if name in MATRIX_PRODUCT_NAMES and not tensors[0].is_floating_point():
        return "CUDA has no integer matrix product"
    if name in ("as_tensor", "tensor") or name.endswith("_like") or name.startswith("new_"):
        return None
    if any(not is_on_device(tensor) and (tensor.ndim or name in JOIN_NAMES) for tensor in tensors):
        return "its tensors are on two devices"
    return None


class SimulatedDevice(TorchFunctionMode):
    """A tensor is on `DEVICE` if its storage is marked, so views and `Parameter.data` keep their placement."""

    def __init__(self):
        super().__init__()
        self.violations = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__get__" and function.__self__.__name__ in PROPERTIES and is_on_device(args[0]):
            return PROPERTIES[function.__self__.__name__]
        tensors, requested_device = list_tensors((args, kwargs)), find_requested_device(name, args, kwargs)
        uses_device = any(map(is_on_device, tensors)) if requested_device is None else requested_device == DEVICE
        if violation := find_violation(name, args, kwargs, uses_device):
            stack = traceback.extract_stack()[:-1]
            frames = [frame for frame in stack if Path(frame.filename).is_relative_to(REPOSITORY_ROOT)]
            self.violations.add(f"{frames[-1].filename}:{frames[-1].lineno}: {name}: {violation}")
        if requested_device is None and (name in CROSS_DEVICE_NAMES or name == "__getitem__") and tensors:
            uses_device = is_on_device(tensors[0])
        result = function(*args, **kwargs)
        if requested_device is not None and isinstance(result, torch.Tensor):
            is_alias = args and (result is args[0] or not result.untyped_storage().resizable())
            if is_alias and is_on_device(result) != uses_device:
                result = result.clone()
        for tensor in list_tensors(result) if uses_device else ():
            if torch._C._has_storage(tensor):
                tensor.untyped_storage().is_on_device = True
        return result


@contextmanager
def simulate_device():
    """Make `DEVICE` the default of fastjig and Accelerate, in this thread and in those that it starts."""
    mode, run_thread = SimulatedDevice(), threading.Thread.run

    def run_thread_in_mode(thread):
        with mode:
            run_thread(thread)

    with pytest.MonkeyPatch.context() as patch, mode:
        patch.setenv("ACCELERATE_TORCH_DEVICE", str(DEVICE))
        patch.setattr("fastjig.models.network.has_winograd_shape", lambda layer: False)  # it serves only a CPU
        # Many modules import this function by name, so replacing the module's attribute would miss them.
        patch.setattr(hardware.get_default_device, "__code__", (lambda: torch.device("cpu", 1)).__code__)
        patch.setattr(threading.Thread, "run", run_thread_in_mode)
        yield mode
