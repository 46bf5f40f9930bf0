"""Checkpoints, new heads and the class order of classifiers that were trained elsewhere."""

import argparse
from functools import partial

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.data import ImageNetInfo
from timm.layers import resample_abs_pos_embed

from fastjig.config.resolver import resolve_settings
from fastjig.models.factory import build_network
from fastjig.models.network import Architecture, Network
from fastjig.training.optimizer import compute_lr_factors
from fastjig_pipelines.errors import UserError

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
DIGIT_DIRECTORIES = sorted(map(str, range(12)))


@pytest.fixture
def shallow_models(monkeypatch):
    """Reduce the depth of models whose head is under test."""
    for module, overrides in (
        (timm.models.deit, {"depth": 1}),
        (timm.models.levit, {"depth": (1, 1, 1)}),
        (timm.models.efficientvit_msra, {"depth": (1, 1, 1)}),
        (timm.models.volo, {"layers": (1, 1, 0, 0)}),
    ):
        monkeypatch.setattr(module, "build_model_with_cfg", partial(build_model_with_overrides, overrides))


def build_model_with_overrides(overrides, *arguments, **options):
    return timm.models.build_model_with_cfg(*arguments, **options | overrides)


def create_perturbed_model(name, num_classes, **options):
    torch.manual_seed(1)
    model = timm.create_model(name, num_classes=num_classes, **options).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(0.05 * torch.rand_like(tensor))
    return model


def build_test_network(path, model="test_resnet", classes="abc", head="linear", **flags):
    settings = resolve_settings(data="own.npz", model=model, weights=path, image_size=32, method="baseline", **flags)
    return build_network(settings, list(classes), 0, head).eval()


def save_checkpoint(directory, checkpoint):
    torch.save(checkpoint, directory / "weights.pth")
    return directory / "weights.pth"


def compute_features(model):
    return model.forward_head(model.forward_features(IMAGES), pre_logits=True)


@pytest.mark.parametrize("name", ["deit_tiny_distilled_patch16_224", "levit_128s", "efficientvit_m0", "volo_d1_224"])
def test_network_with_a_compound_head_gives_timm_logits(name, tmp_path, shallow_models):
    plain = create_perturbed_model(name, 3, img_size=32)
    network = build_test_network(save_checkpoint(tmp_path, plain.state_dict()), name)
    plain.to(memory_format=torch.channels_last)  # the layout determines the order of a convolution's sums
    torch.testing.assert_close(network(IMAGES).logits, plain(IMAGES))
    assert network.get_linear_head() is None

    headless = create_perturbed_model(name, 0, img_size=32)
    network = build_test_network(save_checkpoint(tmp_path, headless.state_dict()), name)
    assert not network(IMAGES).logits.any()
    factors = compute_lr_factors(network, resolve_settings(data="own.npz", head_lr_factor=7).training)
    assert {factors[parameter] for parameter in network.parameters() if len(parameter) == 3} == {7}


def test_network_of_version_1_omits_the_auxiliary_head(shallow_models):
    network = Network(Architecture("volo_d1_224", 32, 3, timm_logits=False)).eval()
    torch.testing.assert_close(network(IMAGES).logits, network.model.head(compute_features(network.model)))


def test_build_network_rejects_logits_that_differ_from_timm(monkeypatch):
    forward = timm.models.ResNet.forward
    monkeypatch.setattr(timm.models.ResNet, "forward", lambda model, images: 2 * forward(model, images))
    with pytest.raises(UserError, match="test_resnet cannot be used as a classifier"):
        build_test_network("", pretrained=False, head_init="zeros")


@pytest.mark.parametrize("num_classes", [0, 1000])
@pytest.mark.parametrize("head", ["linear", "prototypes"])
def test_load_weights_keeps_the_backbone_of_another_head(num_classes, head, tmp_path):
    plain = create_perturbed_model("test_resnet", num_classes)
    network = build_test_network(save_checkpoint(tmp_path, plain.state_dict()), head=head)
    torch.testing.assert_close(network(IMAGES).features, compute_features(plain))


@pytest.mark.parametrize(("head_init", "is_zero"), [("zeros", True), ("random", False)])
def test_new_head_follows_head_init(head_init, is_zero, tmp_path):
    path = save_checkpoint(tmp_path, create_perturbed_model("test_resnet", 10).state_dict())
    assert (build_test_network(path, head_init=head_init).model.fc.weight.count_nonzero() == 0) == is_zero


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: {"state_dict": weights, "args": argparse.Namespace(lr=0.1), "epoch": 3},
        lambda weights: {"model": {f"module.{key}": value for key, value in weights.items()}},
        lambda weights: {"state_dict": {}, "state_dict_ema": weights},
        lambda weights: {f"_orig_mod.{key}": value for key, value in weights.items()},
        lambda weights: {key: value for key, value in weights.items() if "num_batches_tracked" not in key},
        lambda weights: weights | {"decoder.weight": torch.zeros(1)},
    ],
    ids=["timm_trainer", "distributed", "ema", "compiled", "no_step_counters", "extra_decoder"],
)
def test_load_weights_reads_each_checkpoint_layout(wrap, tmp_path):
    plain = create_perturbed_model("test_resnet", 3)
    network = build_test_network(save_checkpoint(tmp_path, wrap(plain.state_dict())))
    torch.testing.assert_close(network(IMAGES).logits, plain(IMAGES))


def test_load_weights_resamples_the_position_embedding(tmp_path):
    plain = create_perturbed_model("test_vit", 10, img_size=96)
    save_file(plain.state_dict(), tmp_path / "weights.SAFETENSORS")
    model = build_test_network(tmp_path / "weights.SAFETENSORS", "test_vit").model
    torch.testing.assert_close(model.pos_embed, resample_abs_pos_embed(plain.pos_embed, [2, 2]))
    torch.testing.assert_close(model.blocks.state_dict(), plain.blocks.state_dict())


@pytest.mark.parametrize(
    ("options", "removed_key", "message"),
    [
        ({"layers": (1, 2, 1, 1)}, None, "layer2.1.conv1.weight is unexpected"),
        ({"channels": (32, 48, 48, 64)}, None, "has shape"),
        ({}, "layer1.0.conv1.weight", "layer1.0.conv1.weight is missing"),
    ],
)
def test_load_weights_rejects_another_backbone(options, removed_key, message, tmp_path):
    weights = create_perturbed_model("test_resnet", 10, **options).state_dict()
    weights.pop(removed_key, None)
    with pytest.raises(UserError, match=message):
        build_test_network(save_checkpoint(tmp_path, weights))


@pytest.mark.parametrize("name", ["weights.pth", "weights.safetensors", "weights.npz"])
@pytest.mark.parametrize("model", ["test_resnet", "test_vit"])
def test_load_weights_rejects_damaged_files(name, model, tmp_path):
    (tmp_path / name).write_bytes(np.random.default_rng(0).bytes(200))
    with pytest.raises(UserError, match=name):
        build_test_network(tmp_path / name, model)


@pytest.mark.parametrize(
    ("classes", "class_order", "expected_rows"),
    [
        (DIGIT_DIRECTORIES, "natural", [0, 1, 10, 11, 2, 3, 4, 5, 6, 7, 8, 9]),
        (DIGIT_DIRECTORIES, "alphabetical", range(12)),
        (list(map(str, range(12))), None, range(12)),
        (["ant", "bee", "cat"], None, range(3)),
        (["Bee", "Cat", "ant"], "natural", [1, 2, 0]),
    ],
)
def test_class_order_maps_outputs_to_classes(classes, class_order, expected_rows, tmp_path):
    plain = create_perturbed_model("test_resnet", len(classes))
    path = save_checkpoint(tmp_path, plain.state_dict())
    network = build_test_network(path, classes=classes, epochs=0, class_order=class_order)
    torch.testing.assert_close(network(IMAGES).logits, plain(IMAGES)[:, list(expected_rows)])


def test_class_order_file_selects_outputs_by_name(tmp_path):
    plain = create_perturbed_model("test_resnet", 4)
    path = save_checkpoint(tmp_path, plain.state_dict())
    (tmp_path / "classes.txt").write_text("c\r\nunused\r\na\r\nb\r\n")
    network = build_test_network(path, epochs=0, class_order=tmp_path / "classes.txt")
    torch.testing.assert_close(network(IMAGES).logits, plain(IMAGES)[:, [2, 3, 0]])
    with pytest.raises(UserError, match="no line for d"):
        build_test_network(path, classes="abd", epochs=0, class_order=tmp_path / "classes.txt")


def test_imagenet_head_is_matched_by_wordnet_id(tmp_path):
    plain = create_perturbed_model("test_resnet", 1000)
    classes = [ImageNetInfo().index_to_label_name(index) for index in (0, 217, 999)]
    network = build_test_network(save_checkpoint(tmp_path, plain.state_dict()), classes=classes, epochs=0)
    torch.testing.assert_close(network(IMAGES).logits, plain(IMAGES)[:, [0, 217, 999]])


@pytest.mark.parametrize(
    ("classes", "message"),
    [(DIGIT_DIRECTORIES, "ambiguous"), (["Bee", "ant"], "ambiguous"), ("abc", "no classifier with 3 outputs")],
)
def test_evaluation_refuses_a_head_that_cannot_be_matched(classes, message, tmp_path):
    path = save_checkpoint(tmp_path, create_perturbed_model("test_resnet", 12).state_dict())
    with pytest.raises(UserError, match=message):
        build_test_network(path, classes=classes, epochs=0)
