from functools import partial

import pytest
import timm
import torch

from fastjig.models.network import Architecture, Network, find_repeated_blocks
from fastjig.scores.base import build_score
from fastjig_pipelines.errors import UserError
from samples import KERNEL_DEVICE


@pytest.mark.parametrize(
    ("name", "size", "width"),
    [
        ("vit_tiny_patch16_224", 48, 192),
        ("deit_tiny_distilled_patch16_224", 32, 192),
        ("test_vit2", 32, 64),
        ("resnet10t", 32, 512),
        ("swin_tiny_patch4_window7_224", 64, 768),
        ("dla46_c", 64, 256),
    ],
)
def test_network_matches_timm_logits_and_gradients(name, size, width):
    torch.manual_seed(0)
    network = Network(Architecture(name, size, 5)).eval()
    sized = {"img_size": size} if timm.models.get_pretrained_cfg(name).fixed_input_size else {}
    plain = timm.create_model(name, num_classes=5, **sized).eval()
    with torch.no_grad():
        for weight in plain.parameters():
            weight.add_(0.02 * torch.randn_like(weight))
    plain.to(memory_format=torch.channels_last)  # the layout determines the order of a convolution's sums
    network.model.load_state_dict(plain.state_dict())
    images = torch.randn(3, 3, size, size)

    (features, logits), expected = network(images), plain(images)

    assert features.shape == (3, width)
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=1e-4)
    actual = torch.autograd.grad(logits.square().sum(), list(network.parameters()))
    reference = torch.autograd.grad(expected.square().sum(), list(plain.parameters()))
    torch.testing.assert_close(actual, reference, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "millions", "side"), [("resnet18", 11.17, 4), ("resnet34", 21.28, 4), ("wide_resnet28_10", 36.48, 8)]
)
def test_network_has_published_cifar_parameter_count(name, millions, side):
    network = Network(Architecture(name, 32, 10, small_stem=True)).to("meta")
    with torch.device("meta"):
        assert network.model.forward_features(torch.empty(2, 3, 32, 32)).shape[2:] == (side, side)
    assert sum(weight.numel() for weight in network.parameters()) / 1e6 == pytest.approx(millions, abs=0.006)


@pytest.mark.parametrize(
    ("name", "patch_size", "trainable_blocks"),
    [("vit_tiny_patch16_224", 16, None), ("vit_small_patch14_dinov2", 14, 2)],
)
def test_fuse_blocks_with_patch_rows_matches_timm_logits_and_gradients(name, patch_size, trainable_blocks, monkeypatch):
    """In float32, which only the interpreter and the reference take."""
    monkeypatch.setattr("fastjig_kernels.transformer.supports_triton", lambda device: KERNEL_DEVICE.type == "cpu")
    monkeypatch.setattr("timm.create_model", partial(timm.create_model, depth=3, embed_dim=192, num_heads=3))
    torch.manual_seed(0)
    network = Network(Architecture(name, 2 * patch_size, 5))
    plain = timm.create_model(name, num_classes=5, img_size=2 * patch_size)
    for weight in plain.parameters():
        weight.data.add_(0.05 * torch.randn_like(weight))
    network.model.load_state_dict(plain.state_dict())
    assert network.fuse_blocks()
    assert network.patch == patch_size
    if trainable_blocks:
        network.freeze_blocks(trainable_blocks)
    names = [name for name, parameter in network.model.named_parameters() if parameter.requires_grad]
    images = torch.randn(3, 3, 2 * patch_size, 2 * patch_size)
    rows = images.unfold(2, patch_size, patch_size).unfold(3, patch_size, patch_size).movedim(1, -1).reshape(3, 4, -1)
    actual, reference = (
        (logits, *torch.autograd.grad(logits.square().sum(), list(map(model.get_parameter, names))))
        for model, logits in ((network.model, network(rows).logits), (plain, plain(images)))
    )
    torch.testing.assert_close(actual, reference, atol=2e-4, rtol=1e-3)
    torch.testing.assert_close(network(images).logits, actual[0])


@pytest.mark.parametrize("name", ["test_vit", "vit_medium_patch16_gap_256", "resnet10t"])
def test_fuse_blocks_skips_unsupported_blocks(name):
    assert not Network(Architecture(name, 32, 2)).fuse_blocks()


@pytest.mark.parametrize(("image_size", "expected"), [(256, True), (272, False)])
def test_fuse_blocks_skips_long_sequences(image_size, expected):
    assert Network(Architecture("vit_tiny_patch16_224", image_size, 2)).fuse_blocks() is expected


@pytest.mark.parametrize(("name", "token_count"), [("test_vit", 1), ("test_vit2", 5)])
def test_optimized_vit_skips_tokens_only_for_a_class_token_head(name, token_count):
    network = Network(Architecture(name, 32, 2))
    assert network.vit.forward_features(torch.randn(1, 3, 32, 32)).shape[1] == token_count


def test_optimized_vit_leaves_the_timm_model_unmodified():
    network = Network(Architecture("vit_tiny_patch16_224", 32, 2)).eval()
    assert network.fuse_blocks()
    plain = timm.create_model("vit_tiny_patch16_224", num_classes=2, img_size=32).eval()
    plain.load_state_dict(network.model.state_dict())
    images = torch.randn(2, 3, 32, 32)
    assert list(map(type, network.model.modules())) == list(map(type, plain.modules()))
    assert list(network.state_dict()) == [f"model.{name}" for name in plain.state_dict()]
    torch.testing.assert_close(network.model.forward_intermediates(images), plain.forward_intermediates(images))


def test_compile_blocks_traces_every_block(monkeypatch):
    executed_graphs = []

    def compile_graph(graph, example_inputs):
        return lambda *inputs: executed_graphs.append(graph) or graph(*inputs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=compile_graph))
    network, images = Network(Architecture("test_vit", 32, 2)), torch.randn(2, 3, 32, 32)
    expected = network.model(images)
    network.compile_blocks()
    torch.testing.assert_close(network(images).logits, expected)
    assert len(executed_graphs) == len(network.model.blocks)


def test_featurenorm_reads_every_token_of_every_block():
    network, images = Network(Architecture("vit_tiny_patch16_224", 32, 2)).eval(), torch.randn(2, 3, 32, 32)
    maps = network.model.forward_intermediates(images, return_prefix_tokens=True, output_fmt="NLC")[1]
    expected = torch.stack([torch.cat(tokens, dim=1).relu().norm(dim=1).mean(dim=1) for tokens in maps], dim=1)
    score = build_score("featurenorm", network, 2)
    torch.testing.assert_close(score.custom_forward(images).features, expected)
    score.state["choice"] = torch.eye(11, dtype=torch.float64)[10]  # as version 1 stored it
    torch.testing.assert_close(score(score.custom_forward(images)).float(), expected[:, 10])


@pytest.mark.parametrize(("name", "count"), [("vit_tiny_patch16_224", 12), ("resnet18", 8), ("convnext_atto", 12)])
def test_find_repeated_blocks_returns_expected_count(name, count):
    assert len(list(find_repeated_blocks(Network(Architecture(name, 32, 2)).model))) == count


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        ("resnet81", 32, "did you mean"),
        ("hf-hub:someone/resnet18", 32, "no model called"),
        ("resnet18.nonsense", 32, "tag"),
        ("test_vit", 8, "another --image-size"),
    ],
)
def test_network_rejects_invalid_model_or_image_size(name, size, cause):
    with pytest.raises(UserError, match=cause):
        Network(Architecture(name, size, 2)).probe()
