"""The fused blocks against their reference in float64: on a GPU if there is one, else in Triton's interpreter."""

from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from torch.nn.functional import gelu

from fastjig_kernels import transformer
from fastjig_kernels.transformer.mlp import compute_gelu
from fastjig_kernels.transformer.reference import BlockWeights, run_blocks_reference
from samples import KERNEL_DEVICE


class Shape(NamedTuple):
    batch_size: int
    sequence_length: int
    width: int
    num_heads: int
    hidden_size: int
    output_length: int
    prefix_length: int | None = None  # None for no positions


# The interpreter cannot multiply bf16, and a GPU's shared memory cannot hold float32 tiles.
DTYPES = [torch.float16, torch.bfloat16 if KERNEL_DEVICE.type == "cuda" else torch.float32]
SMALL_SHAPES = [
    Shape(batch_size=1, sequence_length=1, width=48, num_heads=3, hidden_size=144, output_length=1),
    Shape(batch_size=3, sequence_length=17, width=96, num_heads=3, hidden_size=96, output_length=17),
    Shape(batch_size=2, sequence_length=70, width=192, num_heads=3, hidden_size=256, output_length=1, prefix_length=1),
    Shape(batch_size=2, sequence_length=64, width=384, num_heads=6, hidden_size=128, output_length=2, prefix_length=5),
    Shape(batch_size=1, sequence_length=272, width=48, num_heads=3, hidden_size=48, output_length=272, prefix_length=0),
]
VIT_SHAPES = [
    Shape(
        batch_size=130, sequence_length=197, width=192, num_heads=3, hidden_size=768, output_length=1, prefix_length=1
    ),
    Shape(batch_size=33, sequence_length=197, width=384, num_heads=6, hidden_size=1536, output_length=1),
    Shape(batch_size=9, sequence_length=257, width=384, num_heads=6, hidden_size=1536, output_length=257),
]


def make_random_weights(depth, width, hidden_size):
    shapes = (3 * width, width), (width, width), (hidden_size, width), (width, hidden_size)
    layers = [(torch.randn(depth, *shape) / shape[1] ** 0.5, torch.randn(depth, shape[0])) for shape in shapes]
    for index in (0, 3):
        layers.insert(index, (1 + 0.2 * torch.randn(depth, width), 0.2 * torch.randn(depth, width)))
    return [tensor for layer in layers for tensor in layer]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [*SMALL_SHAPES, *(pytest.param(shape, marks=pytest.mark.gpu) for shape in VIT_SHAPES)], ids=str
)
def test_run_blocks_matches_the_reference_output_and_gradients(shape, dtype, monkeypatch):
    monkeypatch.setattr(transformer, "supports_triton", lambda device: True)
    torch.manual_seed(0)
    tokens = 3 * torch.randn(shape.batch_size, shape.sequence_length - (shape.prefix_length or 0), shape.width) + 1
    inputs = [tokens, *make_random_weights(2, shape.width, shape.hidden_size)]
    inputs += [] if shape.prefix_length is None else [torch.randn(shape.sequence_length, shape.width)]
    inputs = [tensor.to(KERNEL_DEVICE, dtype) for tensor in inputs]
    grad_output = torch.randn(shape.batch_size, shape.output_length, shape.width, device=KERNEL_DEVICE)

    def run_with_gradients(function, storage_dtype, compute_dtype):
        leaves = [tensor.to(storage_dtype, copy=True).requires_grad_() for tensor in inputs]
        tokens, weights, positions = leaves[0], BlockWeights(*leaves[1:13]), leaves[13:]
        output = function(tokens, weights, shape.num_heads, 1e-6, compute_dtype, shape.output_length, *positions)
        return output, *torch.autograd.grad(output, leaves, grad_output.to(storage_dtype))

    references = run_with_gradients(run_blocks_reference, torch.float64, torch.float64)
    results = run_with_gradients(transformer.run_blocks, torch.float32, dtype)
    names = ("output", "tokens", *BlockWeights._fields, "positions")[: 1 + len(inputs)]
    for name, actual, expected in zip(names, results, references, strict=True):
        assert actual.dtype == torch.float32
        assert (actual - expected).norm() <= max(2 * torch.finfo(dtype).eps, 2e-6) * expected.norm(), name


@triton.jit
def gelu_kernel(inputs, values, derivatives, COUNT: tl.constexpr):
    offsets = tl.arange(0, COUNT)
    value, derivative = compute_gelu(tl.load(inputs + offsets))
    tl.store(values + offsets, value)
    tl.store(derivatives + offsets, derivative)


def test_compute_gelu_is_within_1e_6_of_the_exact_gelu():
    inputs = torch.cat([torch.linspace(-8, 8, 4090), torch.tensor([0, -30, 30, -6e4, 6e4, torch.nan])])
    actual = torch.empty(2, 4096, device=KERNEL_DEVICE)
    gelu_kernel[(1,)](inputs.to(KERNEL_DEVICE), *actual, 4096)
    exact = gelu(inputs := inputs.double().requires_grad_())
    expected = torch.stack([exact, *torch.autograd.grad(exact.sum(), inputs)])
    torch.testing.assert_close(actual.cpu().double(), expected, atol=1e-6, rtol=0, equal_nan=True)


def test_run_blocks_names_an_unsupported_width():
    weights = BlockWeights(*make_random_weights(1, 64, 64))
    with pytest.raises(ValueError, match="got width=64"):
        transformer.run_blocks(torch.zeros(1, 2, 64), weights, 2, 1e-6, torch.float32, 1)
