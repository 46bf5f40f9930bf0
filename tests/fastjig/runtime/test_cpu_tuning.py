import copy

import torch
from torch import nn

from fastjig.runtime.cpu_tuning import subsample_before_narrow_convolutions


def test_subsample_before_narrow_convolutions_keeps_outputs_and_gradients():
    """Without it, this channels-last backward pass corrupts the heap."""
    torch.manual_seed(0)
    reference, images = nn.Conv2d(3, 64, 1, stride=2), torch.randn(4, 3, 33, 32)
    layer = copy.deepcopy(reference).to(memory_format=torch.channels_last)
    subsample_before_narrow_convolutions(layer)
    actual, expected = layer(images.contiguous(memory_format=torch.channels_last)), reference(images)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual.square().mean(), list(layer.parameters())),
        torch.autograd.grad(expected.square().mean(), list(reference.parameters())),
    )
