"""Shortens the import of torch and timm, which is most of a short command's time.

These measures change the state of the whole process, so the command line applies them and the Python API does not.
"""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any

COMPILER_UTILITIES = "torch._dynamo.utils"  # torchvision imports one function from it, for `roi_align`
# Optional imports of timm, for attention backends that no model uses by default.
ATTENTION_BACKENDS = ("torch.nn.attention.varlen", "torch.nn.attention.flex_attention")


def import_model_libraries(with_compiler: bool = True) -> None:
    """Import torch and timm, unless torch is imported already.

    The garbage collector neither runs during the imports nor visits their objects later. A command that compiles
    nothing passes `with_compiler=False`, which avoids the import of `torch._dynamo`.
    """
    if "torch" in sys.modules:
        return
    gc.disable()
    try:
        import_module("torch")
        with nullcontext() if with_compiler else _defer_compiler_import():
            import_module("timm")
        gc.freeze()
    finally:
        gc.enable()
    atexit.register(_unfreeze_for_triton)
    from fastjig.runtime.cpu_tuning import disable_malloc_trim

    disable_malloc_trim()


def _unfreeze_for_triton() -> None:
    """Triton's bindings print a leak report if their objects are not collected at exit."""
    if "triton" in sys.modules:
        gc.unfreeze()


class _DeferredCompilerUtilities(ModuleType):
    """Serves torchvision's import. The first lookup of a public name removes it from `sys.modules`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.uninstall()
        if name == "is_compile_supported":
            return lambda device_type: import_module(COMPILER_UTILITIES).is_compile_supported(device_type)
        return getattr(import_module(COMPILER_UTILITIES), name)

    def uninstall(self) -> None:
        if sys.modules.get(COMPILER_UTILITIES) is self:
            del sys.modules[COMPILER_UTILITIES]


@contextmanager
def _defer_compiler_import() -> Iterator[None]:
    """Replace each import-time use of the compiler in torchvision and timm. Nothing may be compiled afterwards."""
    compiler: Any = import_module("torch.compiler")
    disable_compilation, placeholder = compiler.disable, _DeferredCompilerUtilities(COMPILER_UTILITIES)
    blocked_names = [name for name in ATTENTION_BACKENDS if name not in sys.modules]
    sys.modules.setdefault(COMPILER_UTILITIES, placeholder)
    sys.modules.update(dict.fromkeys(blocked_names))  # type: ignore[arg-type]  # None raises ImportError
    compiler.disable = lambda function=None, **_: function or (lambda function: function)
    try:
        yield
    finally:
        compiler.disable = disable_compilation
        placeholder.uninstall()
        for name in blocked_names:
            del sys.modules[name]
