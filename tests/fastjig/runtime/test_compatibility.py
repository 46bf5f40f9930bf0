"""The private torch and Accelerate interfaces still have the expected effects."""

from pathlib import Path

import pytest
import timm
import torch
from accelerate import Accelerator, PartialState
from torch import nn

from fastjig.runtime import compatibility


def test_reset_accelerator_state_allows_another_precision():
    compatibility.reset_accelerator_state()
    Accelerator(mixed_precision="bf16", cpu=True)
    compatibility.reset_accelerator_state()
    assert Accelerator(mixed_precision="no", cpu=True).mixed_precision == "no"


def test_reset_accelerator_state_allows_another_device():
    compatibility.reset_accelerator_state()
    PartialState(cpu=True).device = torch.device("meta")  # as after a run on a GPU
    compatibility.reset_accelerator_state()
    assert Accelerator(cpu=True).device.type == "cpu"


def test_has_native_cpu_bf16_matches_the_cpu_flags():
    assert compatibility.has_native_cpu_bf16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text().split())


@pytest.mark.parametrize(
    ("module", "expected"),
    [(nn.BatchNorm1d(2), True), (timm.layers.BatchNormAct2d(2), True), (nn.InstanceNorm2d(2), False)],
)
def test_is_batch_norm_covers_subclasses(module, expected):
    assert compatibility.is_batch_norm(module) is expected


def test_raise_recompile_limit_allows_that_many_variants():
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    with torch._dynamo.config.patch(recompile_limit=1):
        compatibility.raise_recompile_limit(3)
        compatibility.raise_recompile_limit(2)
        negate = torch.compile(lambda values: -values, backend=record_graph, dynamic=False)
        for length in range(2, 6):
            negate(torch.ones(length))
    assert len(graphs) == 3


def test_copy_tensors_copies_between_memory_formats():
    sources = [torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last), torch.ones(2)]
    targets = [torch.zeros(1, 2, 3, 4), torch.zeros(2)]
    compatibility.copy_tensors(targets, sources)
    assert [target.flatten().tolist() for target in targets] == [list(range(24)), [1, 1]]
