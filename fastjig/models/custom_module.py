"""Adapts a caller's `nn.Module` that ends in a linear classifier to the interface of a timm model."""

import hashlib
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fastjig_pipelines.errors import UserError, get_first_line

MODULE_PREFIX = "module:"  # of the model name of such a module
# Functions that a module may apply to its logits. They are left out in training and scoring.
OUTPUT_FUNCTIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda logits: logits,
    lambda logits: logits.softmax(dim=1),
    lambda logits: logits.log_softmax(dim=1),
    torch.sigmoid,
)
PROBE_BATCH_SIZE = 2


def unwrap_module(module: Any) -> nn.Module:
    """Remove the wrappers of `torch.compile`, `DataParallel` and `DistributedDataParallel`."""
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise UserError(f"model must be an nn.Module that is not TorchScript, not {type(module).__name__}")
    from accelerate.utils import extract_model_from_parallel  # prediction does not import Accelerate

    return extract_model_from_parallel(module, keep_torch_compile=False)


def copy_module(module: nn.Module) -> nn.Module:
    """Return a float32 copy on the CPU, so that the caller's module is never modified."""
    try:
        return deepcopy(unwrap_module(module)).to("cpu", torch.float32)
    except (RuntimeError, TypeError) as error:
        raise UserError(f"model must support copy.deepcopy ({get_first_line(error)})") from None


def get_module_name(module: nn.Module) -> str:
    """Return the model name of `module`, which changes with its layers and with the set of frozen parameters."""
    frozen_names = [name for name, parameter in module.named_parameters() if not parameter.requires_grad]
    structure = re.sub(r" at 0x[0-9a-fA-F]+", "", f"{module!r} {frozen_names}")
    return f"{MODULE_PREFIX}{type(module).__name__}-{hashlib.sha256(structure.encode()).hexdigest()[:8]}"


def has_trained_normalization(module: nn.Module) -> bool:
    """Return whether the scales of a normalization layer differ from each other, as they do only after training."""
    layers = (layer for layer in module.modules() if "Norm" in type(layer).__name__)
    scales = (getattr(layer, "weight", None) for layer in layers)
    return any(isinstance(scale, Tensor) and not is_lazy(scale) and scale.min() != scale.max() for scale in scales)


def compute_weights_digest(module: nn.Module, include_classifier: bool) -> str:
    """Return a digest of the state dict. The classifier is taken to be the last linear layer or convolution."""
    layer_names = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    excluded_prefixes = () if include_classifier else tuple(f"{name}." for name in layer_names[-1:])
    digest = hashlib.sha256()
    for key, tensor in module.state_dict().items():
        if isinstance(tensor, Tensor) and not is_lazy(tensor) and not key.startswith(excluded_prefixes):
            digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


class ModuleAdapter:
    """Provides timm's `forward_features`, `forward_head` and `get_classifier` for `module`.

    The classifier is the last `nn.Linear` or 1×1 `nn.Conv2d` that the module calls, and the features are its input.
    """

    def __init__(self, module: nn.Module, image_size: int) -> None:
        self.module = module
        self.is_grayscale = False
        self.supports_channels_last = True
        was_training = module.training
        images = torch.randn(PROBE_BATCH_SIZE, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
        module.eval()
        with torch.no_grad():
            self._detect_input_channels(images)
            self.classifier_name = self._find_classifier(images)
            self._detect_memory_format(images)
        module.train(was_training)

    def __call__(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))

    def get_classifier(self) -> Any:
        return self.module.get_submodule(self.classifier_name)

    def forward_features(self, images: Tensor) -> Tensor:
        """Return the input of the classifier for (N, 3, H, W) `images`."""
        inputs, thread_id = [], threading.get_ident()

        def record_input(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            if threading.get_ident() == thread_id:  # other threads may be predicting with the same module
                inputs.append(arguments[0])

        with self.get_classifier().register_forward_pre_hook(record_input):
            self._call_module(images)
        return inputs[-1]

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        return (features if pre_logits else self.get_classifier()(features)).flatten(1)

    def resize_classifier(self, output_count: int, source_rows: Sequence[int] = ()) -> None:
        """Give the classifier `output_count` new rows, of which the first are copies of its `source_rows`.

        With an `output_count` of 0, the classifier is removed.
        """
        previous = self.get_classifier()
        layer: Any = nn.Identity()
        if output_count:
            input_count, has_bias = previous.weight.shape[1], previous.bias is not None
            is_convolution = isinstance(previous, nn.Conv2d)
            layer = (
                nn.Conv2d(input_count, output_count, 1, bias=has_bias)
                if is_convolution
                else nn.Linear(input_count, output_count, has_bias)
            )
            for name, parameter in layer.named_parameters():
                parameter.data[: len(source_rows)] = getattr(previous, name).data[list(source_rows)]
        self.module.set_submodule(self.classifier_name, layer)

    def _call_module(self, images: Tensor) -> Any:
        images = images if self.supports_channels_last else images.contiguous()
        return self.module(images.mean(dim=1, keepdim=True) if self.is_grayscale else images)

    def _detect_input_channels(self, images: Tensor) -> None:
        """Also initializes lazy layers. A module can fail with any exception type."""
        try:
            self._call_module(images)
        except Exception as error:
            self.is_grayscale = True
            with suppress(Exception):
                self._call_module(images)
                return
            raise UserError(
                f"model fails on float32 images of shape {tuple(images.shape)} ({get_first_line(error)}): pass the "
                "image_size that it expects"
            ) from error

    def _find_classifier(self, images: Tensor) -> str:
        calls: list[tuple[str, Tensor, Tensor]] = []

        def record_call(name: str, layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
            calls.append((name, arguments[0], output.clone()))

        with ExitStack() as hooks:
            for name, layer in self.module.named_modules():
                if name and isinstance(layer, nn.Linear | nn.Conv2d):
                    hooks.enter_context(layer.register_forward_hook(partial(record_call, name)))
            self._call_module(images)
        if calls and self._returns_output_of(*calls[-1], images):
            return calls[-1][0]
        if calls and not self.is_grayscale and len(calls[-1][2]) == 3 * PROBE_BATCH_SIZE:
            self.is_grayscale = True  # `view(-1, 784)` moves the extra channels into the batch dimension
            return self._find_classifier(images)
        cause = f"its output is not that of its last such layer, '{calls[-1][0]}'" if calls else "it calls none"
        raise UserError(
            f"model must end in one nn.Linear or 1×1 nn.Conv2d with an output for each class, but {cause}: append a "
            "classifier, as in nn.Sequential(module, nn.Flatten(), nn.LazyLinear(2))"
        )

    def _returns_output_of(self, name: str, features: Tensor, output: Tensor, images: Tensor) -> bool:
        """Substitute noise for the output of the layer, so that the result does not depend on its weights."""
        layer: Any = self.module.get_submodule(name)
        output_count, input_count = layer.weight.shape[:2]
        sizes = len(output), output[0].numel(), features[0].numel(), layer.weight[0].numel()
        if sizes != (len(images), output_count, input_count, input_count):
            return False
        expected = nn.functional.linear(features.flatten(1), layer.weight.flatten(1), layer.bias)
        if not torch.allclose(output.flatten(1), expected, rtol=1e-3, atol=1e-3):  # a subclass can be nonlinear
            return False
        noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        with layer.register_forward_hook(lambda *_: noise.clone()):
            result = self._call_module(images)
        result = getattr(result, "logits", result)  # the output classes of `transformers`
        return any(
            isinstance(candidate, Tensor)
            and candidate.numel() == noise.numel()
            and torch.allclose(candidate.flatten(), function(noise.flatten(1)).flatten(), atol=1e-5)
            for candidate in (result if isinstance(result, tuple | list) else [result])
            for function in OUTPUT_FUNCTIONS
        )

    def _detect_memory_format(self, images: Tensor) -> None:
        """`Tensor.view`, with which many modules flatten feature maps, fails on channels-last tensors."""
        trial = deepcopy(self)
        for layer in trial.module.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(memory_format=torch.channels_last)
        try:
            trial._call_module(images.contiguous(memory_format=torch.channels_last))
        except RuntimeError:
            self.supports_channels_last = False
