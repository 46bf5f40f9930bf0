"""Builds a timm model, or wraps a caller's module, and computes its features and logits."""

import difflib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import timm
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from fastjig.models.custom_module import ModuleAdapter
from fastjig.models.discriminant_ensemble import DiscriminantEnsemble
from fastjig.models.heads import HeadLayout, find_output_layers, inspect_head
from fastjig.models.prototypes import PrototypeHead
from fastjig.models.resnets import WideResNet, use_small_stem
from fastjig.models.vit import OptimizedViT
from fastjig.runtime.compatibility import is_compiler_imported, raise_recompile_limit
from fastjig_kernels.winograd import WinogradConvolutions, has_winograd_shape
from fastjig_pipelines.errors import UserError, get_first_line

LOGIT_TOLERANCE = 1e-3  # relative to the largest logit


class Outputs(NamedTuple):
    features: Tensor
    logits: Tensor


Forward = Callable[[Tensor], Outputs]


@dataclass(frozen=True)
class Architecture:
    model: str
    image_size: int
    outputs: int
    small_stem: bool = False
    head: str = "linear"  # or "prototypes", or "discriminant", which takes over from a linear classifier after training
    # False in version 1 detectors, whose logits omit any term that timm adds to a linear classifier's (VOLO).
    timm_logits: bool = True

    @property
    def classifier_outputs(self) -> int:
        """The output count of the model's linear classifier, which a prototype head replaces."""
        return 0 if self.head == "prototypes" else self.outputs


class Network(nn.Module):
    """Maps normalized (N, 3, H, W) images to (N, feature_width) features and (N, outputs) logits.

    `model` is a plain timm model or the module of `adapter`, so its weights load without fastjig.
    """

    def __init__(
        self, architecture: Architecture, pretrained: bool = False, adapter: ModuleAdapter | None = None
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.frozen_norm_layers: list[nn.Module] = []
        model: Any = adapter.module if adapter else _create_model(architecture, pretrained)
        self.model: Any = model
        if architecture.small_stem:
            use_small_stem(self.model)
        is_vit = type(self.model) is VisionTransformer and (adapter is None or _is_plain_timm_interface(adapter))
        self.adapter = None if is_vit else adapter
        self.vit = OptimizedViT(model, architecture.image_size) if is_vit else None
        self.patch = self.vit.patch_size if self.vit else 0
        with self._enter_probe() as noise:
            self.feature_width, self.classifier_names, is_single_layer = self._inspect_head(noise)
        self.has_single_classifier = is_single_layer or not architecture.timm_logits
        self.head = None
        if architecture.head == "prototypes":
            self.head = PrototypeHead(self.feature_width, architecture.outputs)
        self.discriminant: DiscriminantEnsemble | None = None
        convolutions = [layer for layer in self.modules() if isinstance(layer, nn.Conv2d)]
        self.uses_winograd = any(map(has_winograd_shape, convolutions))
        if self.adapter is None or self.adapter.supports_channels_last:
            for layer in convolutions:
                layer.to(memory_format=torch.channels_last)

    @property
    def stages(self) -> Any:
        """`model` with timm's `forward_features`, `forward_head` and `get_classifier`."""
        return self.adapter or self.model

    def select_convolutions(self) -> AbstractContextManager[Any]:
        """Return a context in which `forward` has the fastest convolutions. It supports no second derivative."""
        return WinogradConvolutions() if self.uses_winograd and self.device.type == "cpu" else nullcontext()

    def _inspect_head(self, images: Tensor) -> HeadLayout:
        if self.adapter is None:
            return inspect_head(self.model, images)
        return HeadLayout(self.adapter.forward_features(images)[0].numel(), (self.adapter.classifier_name,), True)

    def forward(self, images: Tensor) -> Outputs:
        if self.discriminant is None:
            return self.forward_head((self.vit or self.stages).forward_features(images))
        return Outputs(*(values.float() for values in self.discriminant(self.compute_feature_vectors(images))))

    def compute_feature_vectors(self, images: Tensor, detailed: bool = True) -> Tensor:
        """Return (N, vector_count, width) L2-normalized vectors, which are the input of the discriminant ensemble.

        The last is the model's pooled features. For a ViT, statistics of the tokens in several blocks precede it:
        up to 23, or 3 without `detailed`.
        """
        if self.vit:
            forward = self.vit.forward_with_statistics if detailed else self.vit.forward_with_patch_means
            maps, vectors = forward(images)
        else:
            maps, vectors = self.stages.forward_features(images), []
        vectors.append(self.stages.forward_head(maps, pre_logits=True).flatten(1))
        return nn.functional.normalize(torch.stack([vector.float() for vector in vectors], dim=1), dim=2)

    def attach_discriminant(self) -> DiscriminantEnsemble:
        """Route `forward` through a new, unfitted ensemble, and return it. `model` keeps its classifier."""
        with self._enter_probe() as noise:
            _, vector_count, width = self.compute_feature_vectors(noise).shape
        head = DiscriminantEnsemble(vector_count, width, self.architecture.outputs)
        self.discriminant, self.feature_width = head.to(self.device).requires_grad_(False), head.feature_width
        return head

    def freeze_blocks(self, trainable_count: int) -> None:
        """Freeze every layer before the last `trainable_count` blocks. With 0, only the classifier is left to train."""
        blocks, layers = list(find_repeated_blocks(self.model)), list(self.model.modules())
        if trainable_count and not blocks:
            raise UserError(
                f"--trainable-blocks {trainable_count} needs a model made of repeated blocks, and "
                f"{self.architecture.model} has none: remove it, or use 0 to freeze the backbone"
            )
        if trainable_count:
            layers = layers[: layers.index(blocks[-min(trainable_count, len(blocks))])]
        head_layers = {layer for classifier in self.get_classifiers() for layer in classifier.modules()}
        layers = [layer for layer in layers if layer not in head_layers]
        for layer in layers:
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)
        self.frozen_norm_layers = [layer for layer in layers if getattr(layer, "track_running_stats", False)]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.frozen_norm_layers:
            layer.eval()  # their running statistics are frozen too
        return self

    def forward_head(self, maps: Tensor) -> Outputs:
        features = self.stages.forward_head(maps, pre_logits=True).flatten(1)
        classifier = self.stages.get_classifier() if self.head is None else self.head
        direct = self.head is not None or (self.has_single_classifier and isinstance(classifier, nn.Linear))
        logits = classifier(features) if direct else self.stages.forward_head(maps)
        return Outputs(features.float(), logits.float())

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @contextmanager
    def _enter_probe(self) -> Iterator[Tensor]:
        """Yield one fixed image of noise, in evaluation mode. A failure on it becomes a `UserError`."""
        size, was_training = self.architecture.image_size, self.training
        noise = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0)).to(self.device)
        self.eval()
        try:
            with torch.no_grad(), force_eager():
                yield noise
        except (AttributeError, TypeError, NotImplementedError) as error:
            raise _build_model_error(self.architecture, get_first_line(error)) from None
        except (RuntimeError, AssertionError, ValueError, IndexError, ZeroDivisionError) as error:
            raise _build_image_size_error(self.architecture, error) from None
        finally:
            self.train(was_training)

    def probe(self) -> Outputs:
        """Return the outputs for one fixed image of noise, without changing any state."""
        with self._enter_probe() as noise:
            return self(noise)

    def verify_logits(self) -> None:
        """Raise `UserError` unless `forward` gives the plain timm model's logits, one for each output."""
        with self._enter_probe() as noise:
            actual = self(noise).logits
            expected = self.stages(noise) if self.head is None else actual
        if actual.shape != (1, self.architecture.outputs):
            raise _build_model_error(self.architecture, f"its output for one image has shape {tuple(actual.shape)}")
        tolerance = LOGIT_TOLERANCE * float(actual.nan_to_num().abs().max())
        if not torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True):
            raise _build_model_error(self.architecture, "forward_features and forward_head do not give its logits")

    def get_weight_groups(self) -> dict[str, dict[str, Tensor]]:
        """Return the state dicts under the group names of a detector file."""
        head = self.discriminant or self.head
        return {"model": self.model.state_dict()} | ({} if head is None else {"head": head.state_dict()})

    def load_weight_groups(self, groups: Mapping[str, Mapping[str, Tensor]]) -> None:
        self.model.load_state_dict(groups["model"])
        head = self.attach_discriminant() if self.architecture.head == "discriminant" else self.head
        if head is not None:
            head.load_state_dict(groups["head"])

    def get_classifiers(self) -> list[nn.Module]:
        return [self.model.get_submodule(name) for name in self.classifier_names]

    def get_output_layers(self) -> list[nn.Linear | nn.Conv2d]:
        """Return the layers whose parameters have a row for each output."""
        return [
            layer
            for classifier in self.get_classifiers()
            for layer in find_output_layers(classifier, self.architecture.outputs)
        ]

    def get_linear_head(self) -> tuple[Tensor, Tensor] | None:
        """Return the (outputs, feature_width) weight and the bias, or None if the logits are not linear in features."""
        if self.discriminant is not None:
            return self.discriminant.build_linear_head()
        layer = self.stages.get_classifier()
        if not (self.has_single_classifier and isinstance(layer, nn.Linear | nn.Conv2d)):
            return None
        if layer.weight[0].numel() != self.feature_width:
            return None
        return layer.weight.flatten(1), layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias

    def get_feature_classifier(self) -> Callable[[Tensor], Tensor] | None:
        """Return the function from features to logits, or None if the features do not determine the logits."""
        if self.head is not None:
            return self.head
        head = self.get_linear_head()
        return partial(nn.functional.linear, weight=head[0], bias=head[1]) if head else None

    def fuse_blocks(self) -> bool:
        """Enable the fused kernels if they support the model, and return whether they do."""
        with self._enter_probe() as noise:
            return self.vit is not None and self.vit.fuse_blocks(noise)

    def compile_blocks(self) -> None:
        """Compile each repeated block. Equal blocks share one compilation, which is far faster than the model's."""
        blocks, self.uses_winograd = list(find_repeated_blocks(self.model)), False
        raise_recompile_limit(len(blocks) + 8)  # each distinct shape counts as a recompilation
        for block in blocks:
            block.compile(dynamic=False)
        if self.vit:
            self.vit.compile_class_token_block()


def _is_plain_timm_interface(adapter: ModuleAdapter) -> bool:
    return adapter.classifier_name == "head" and not adapter.is_grayscale


def force_eager() -> AbstractContextManager[Any]:
    """Disable compilation, which would be repeated for every new batch size and mode."""
    return torch.compiler.set_stance("force_eager") if is_compiler_imported() else nullcontext()


def find_repeated_blocks(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the innermost container members that have more than two children and whose class occurs repeatedly."""
    containers = (nn.Sequential, nn.ModuleList)
    members = [member for module in model.modules() if isinstance(module, containers) for member in module]
    members = [member for member in members if not isinstance(member, containers) and len(list(member.children())) > 2]
    counts = Counter(map(type, members))
    repeated = {member for member in members if counts[type(member)] > 1}
    return (member for member in members if member in repeated and repeated.intersection(member.modules()) == {member})


def get_model_arguments(architecture: Architecture) -> dict[str, Any]:
    """Return the keyword arguments of the model's constructor."""
    try:
        config = timm.models.get_pretrained_cfg(architecture.model)
    except RuntimeError as error:
        raise UserError(f"{error} timm.list_pretrained() lists the tags") from None
    arguments = {"num_classes": architecture.classifier_outputs}
    return arguments | ({"img_size": architecture.image_size} if config and config.fixed_input_size else {})


def _create_model(architecture: Architecture, pretrained: bool) -> Any:
    name = architecture.model
    if name == WideResNet.name:
        if pretrained:
            raise UserError(f"{name} has no pretrained weights: pass --no-pretrained")
        return WideResNet(**get_model_arguments(architecture))
    # A name such as "hf-hub:..." would let a detector file choose what is fetched.
    if ":" in name or not timm.is_model(name):
        suggestions = difflib.get_close_matches(name.partition(".")[0], timm.list_models(), n=3)
        hint = f": did you mean {' or '.join(suggestions)}?" if suggestions else ""
        raise UserError(f"timm has no model called {name}{hint}")
    arguments = get_model_arguments(architecture)
    try:
        return timm.create_model(name, pretrained=pretrained, **arguments)
    except Exception as error:  # the hub client and each model raise different exception types
        if not pretrained:
            raise _build_image_size_error(architecture, error) from None
        _create_model(architecture, pretrained=False)
        raise UserError(
            f"could not load pretrained weights for {name} ({get_first_line(error)}): "
            "check the connection to huggingface.co, or pass --no-pretrained"
        ) from None


def _build_model_error(architecture: Architecture, reason: str) -> UserError:
    return UserError(f"{architecture.model} cannot be used as a classifier ({reason}): choose another --model")


def _build_image_size_error(architecture: Architecture, error: Exception) -> UserError:
    return UserError(
        f"{architecture.model} does not work at {architecture.image_size} px ({get_first_line(error)}): "
        "choose another --image-size"
    )
