"""Winograd convolutions, against torch's direct convolution in float64."""

import copy
from unittest import mock

import pytest
import timm
import torch
from timm.layers import StdConv2d
from torch import nn
from torch.nn.functional import conv2d

from fastjig_kernels import winograd
from fastjig_kernels.winograd import WinogradConvolutions, convolve_winograd


def compute_relative_error(actual, expected):
    return float((actual.detach() - expected.detach()).norm() / expected.detach().norm())


@pytest.fixture
def winograd_calls(monkeypatch):
    calls = []

    def record_call(maps, *arguments):
        calls.append(tuple(maps.shape))
        return convolve_winograd(maps, *arguments)

    monkeypatch.setattr(winograd, "convolve_winograd", record_call)
    return calls


@pytest.mark.parametrize("seed", range(20))
def test_convolve_winograd_matches_direct_values_and_gradients(seed):
    torch.manual_seed(seed)
    image_count, channel_count, output_count, height, width = torch.randint(1, 14, (5,)).tolist()
    shapes = (image_count, channel_count, height, width), (output_count, channel_count, 3, 3), (output_count,)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    exact_inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    actual, expected = convolve_winograd(*inputs), conv2d(*exact_inputs, padding=1)
    assert actual.is_contiguous(memory_format=torch.channels_last)
    assert compute_relative_error(actual, expected) < 1e-5
    grad_output = torch.randn(expected.shape)
    gradients = torch.autograd.grad(actual, inputs, grad_output)
    exact_gradients = torch.autograd.grad(expected, exact_inputs, grad_output.double())
    assert max(map(compute_relative_error, gradients, exact_gradients)) < 1e-5


def test_convolve_winograd_output_can_be_modified_in_place():
    maps, weight = torch.randn(2, 3, 8, 8), torch.randn(4, 3, 3, 3, requires_grad=True)
    (actual,) = torch.autograd.grad(convolve_winograd(maps, weight).mul_(2).sum(), weight)
    (expected,) = torch.autograd.grad(2 * conv2d(maps, weight, padding=1).sum(), weight)
    assert compute_relative_error(actual, expected) < 1e-5


def test_winograd_convolutions_preserve_a_resnets_logits(winograd_calls):
    torch.manual_seed(0)
    model = timm.create_model("resnet10t", zero_init_last=False).eval().to(memory_format=torch.channels_last)
    images = torch.randn(8, 3, 128, 128)
    with torch.no_grad():
        expected = copy.deepcopy(model).double()(images.double())
        with WinogradConvolutions():
            actual = model(images)
    assert winograd_calls == [(8, 128, 16, 16), (8, 256, 8, 8)]
    assert compute_relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize(
    ("layer_class", "grad_enabled", "is_cached"),
    [(nn.Conv2d, False, True), (nn.Conv2d, True, False), (StdConv2d, False, False)],
)
def test_winograd_convolutions_transform_constant_weights_once(layer_class, grad_enabled, is_cached, monkeypatch):
    monkeypatch.setattr(winograd, "_transform_weight", transform := mock.Mock(wraps=winograd._transform_weight))
    torch.manual_seed(0)
    model, context = nn.Sequential(*(layer_class(128, 128, 3, padding=1) for _ in range(2))), WinogradConvolutions()
    for _ in range(3):
        maps = torch.randn(8, 128, 8, 8).contiguous(memory_format=torch.channels_last)
        with context, torch.set_grad_enabled(grad_enabled):
            actual = model(maps)
        assert compute_relative_error(actual, copy.deepcopy(model).double()(maps.double())) < 1e-5
    assert transform.call_count == (2 if is_cached else 6)
    assert context._transform_parameter.cache_info().currsize == (2 if is_cached else 0)


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}]
)
def test_winograd_convolutions_leave_other_layers_unchanged(options, winograd_calls):
    layer = nn.Conv2d(256, 256, 3, **{"padding": 1} | options)
    maps = torch.randn(8, 256, 8, 8).contiguous(memory_format=torch.channels_last)
    with WinogradConvolutions():
        actual = layer(maps)
    assert winograd_calls == []
    assert torch.equal(actual, layer(maps))


def test_winograd_convolutions_are_disabled_under_autocast():
    maps = torch.randn(8, 128, 8, 8).contiguous(memory_format=torch.channels_last)
    with WinogradConvolutions(), torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert nn.Conv2d(128, 128, 3, padding=1)(maps).dtype == torch.bfloat16
