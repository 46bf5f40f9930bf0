"""Builds the smallest member of each timm family, checks its logits against timm's, and runs one backward pass."""

import argparse
import contextlib
import sys

import timm
import torch

from fastjig.models.network import Architecture, Network
from fastjig.runtime.cpu_tuning import subsample_before_narrow_convolutions
from fastjig_pipelines.errors import UserError

IMAGE_SIZES = (32, 64, 96, 128, 224, 256)
CLASS_COUNT = 5
# A family's members are compared by building them on the meta device, which is slow for the largest ones.
LARGE_VARIANTS = ("*large*", "*huge*", "*giant*", "*enormous*", "*so400m*", "*7b*", "*3b*", "*1b*")
MAX_CANDIDATES = 5


def count_parameters(name: str) -> float:
    try:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in timm.create_model(name, num_classes=0).parameters())
    except (RuntimeError, NotImplementedError):  # its constructor reads tensor values
        return float("inf")


def find_smallest_member(family: str) -> str:
    """Return the smallest of up to `MAX_CANDIDATES` members, of which those named as small come first."""
    names = timm.list_models(module=family, exclude_filters=list(LARGE_VARIANTS)) or timm.list_models(module=family)
    names.sort(key=lambda name: not any(word in name for word in ("test", "atto", "nano", "tiny", "small")))
    return min(names[:MAX_CANDIDATES], key=count_parameters)


def build_at_smallest_size(name: str) -> Network:
    for image_size in IMAGE_SIZES:
        with contextlib.suppress(UserError):
            return Network(Architecture(name, image_size, CLASS_COUNT))
    return Network(Architecture(name, timm.models.get_pretrained_cfg(name).input_size[-1], CLASS_COUNT))  # type: ignore[union-attr]


def check_model(name: str) -> str:
    """Return a description of the model. Raises `UserError` if fastjig refuses it."""
    network = build_at_smallest_size(name)
    for output_layer in network.get_output_layers():  # some families initialize these to zeros
        torch.nn.init.normal_(output_layer.weight)
    network.verify_logits()
    subsample_before_narrow_convolutions(network)
    image_size = network.architecture.image_size
    for layer in network.modules():  # the memory format of training
        if isinstance(layer, torch.nn.Conv2d):
            layer.to(memory_format=torch.channels_last)
    logits = network(torch.randn(2, image_size, image_size, 3).permute(0, 3, 1, 2)).logits
    torch.nn.functional.cross_entropy(logits, torch.arange(2)).backward()
    # DistributedDataParallel fails on a trainable parameter that receives no gradient.
    if unused := [key for key, value in network.named_parameters() if value.requires_grad and value.grad is None]:
        raise RuntimeError(f"no gradient for {unused[:4]}")
    head = "linear head" if network.get_linear_head() else "other head"
    return f"{image_size} px, {head}: {', '.join(network.classifier_names)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="default: one from each family")
    names = parser.parse_args().models or map(find_smallest_member, timm.list_modules())
    failure_count = 0
    for name in names:
        try:
            print(f"ok {name}: {check_model(name)}", flush=True)
        except UserError as error:
            print(f"refused {name}: {error}", flush=True)
        except Exception as error:
            failure_count += 1
            print(f"FAILED {name}: {error!r}", flush=True)
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
