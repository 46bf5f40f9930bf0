"""The training step against a reference loop, and the preconditions of CUDA graph capture."""

import copy
from functools import partial

import pytest
import timm
import torch
from scipy.special import softmax
from scipy.stats import entropy
from torch.nn.functional import cross_entropy

from fastjig.config.registry import METHODS
from fastjig.config.resolver import resolve_settings
from fastjig.methods.base import Task
from fastjig.methods.jigsaw import Jigsaw
from fastjig.models.network import Outputs
from fastjig.runtime.accelerator import start_accelerator
from fastjig.training.step import Batch
from fastjig.training.trainer import Trainer
from fastjig_kernels.render import render_views
from fastjig_kernels.render.view_table import RenderSpec
from fastjig_pipelines.resident import ResidentPipeline
from samples import get_method_flags, load_digit_arrays
from simulated_graphs import SimulatedGraphs

IMAGES, LABELS = load_digit_arrays(150)  # four full batches and a partial one
PIXELS = torch.from_numpy(IMAGES[..., None])


def build_trainer(method="jigsaw", **flags):
    flags = get_method_flags(method, "svhn") | {"epochs": 4, "lr": 0.02, "grid": 3} | flags
    accelerator, settings = start_accelerator(resolve_settings(data="cifar100", **flags))
    pixels = torch.cat([PIXELS, 255 - PIXELS[:20]]) if method == "oe" else PIXELS
    return Trainer(settings, ResidentPipeline(pixels, accelerator.device), LABELS, list("0123456789"), accelerator)


def train_and_list_losses(trainer):
    losses = []
    for epoch in range(trainer.settings.training.epochs):
        previous_total = 0
        for batch_size in trainer.train_epoch(epoch):
            total = sum(trainer.step.loss_sums.values()).item()
            losses.append((total - previous_total) / batch_size)
            previous_total = total
    return losses


def compute_reference_losses(trainer):
    """Run the Jigsaw paper's loop in plain PyTorch and fp32, on the same views and from the same weights."""
    settings = trainer.settings
    model = timm.create_model(settings.model.name, num_classes=10, img_size=settings.data.image_size)
    model.load_state_dict(trainer.network.model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), settings.training.lr, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [round(settings.training.epochs * 2 / 3)])
    spec = RenderSpec(settings.data.image_size, settings.data.mean, settings.data.std, grid=3)
    losses = []
    for epoch in range(settings.training.epochs):
        for table, labels in zip(
            trainer.sampler.generate_tables(epoch), trainer.sampler.get_batch_labels(epoch), strict=True
        ):
            clean, puzzles = model(render_views(PIXELS, torch.from_numpy(table), spec)).chunk(2)
            loss = cross_entropy(clean, torch.from_numpy(labels)) + puzzles.relu().norm(dim=1).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        scheduler.step()
    return losses


@pytest.mark.parametrize(
    ("precision", "compiled", "tolerance"), [("fp32", False, 1e-4), ("fp32", True, 1e-4), ("bf16", False, 1e-2)]
)
def test_train_step_matches_the_reference_losses(on_cpu, precision, compiled, tolerance):
    trainer = build_trainer(precision=precision, compile=compiled)
    expected = compute_reference_losses(trainer)
    assert len(expected) == 20
    assert train_and_list_losses(trainer) == pytest.approx(expected, rel=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-3), ("bf16", 1e-2)])
def test_train_step_matches_the_reference_losses_with_compilation_and_cuda_graph(precision, tolerance):
    trainer = build_trainer(precision=precision, compile=True)
    expected = compute_reference_losses(trainer)
    assert train_and_list_losses(trainer) == pytest.approx(expected, rel=tolerance)
    assert trainer.runner.captured


@pytest.mark.parametrize("fused", [False, True])
def test_train_step_matches_200_reference_losses_within_bf16_noise(fused, monkeypatch):
    """On a GPU with its kernels and its graph; on a CPU, `fused` runs their reference."""
    monkeypatch.setattr("timm.create_model", partial(timm.create_model, depth=3, embed_dim=48))
    monkeypatch.setattr("fastjig_kernels.transformer.supports_device", lambda device: True)
    trainer = build_trainer(model="vit_tiny_patch16_224", precision="bf16", epochs=40, lr=0.003, fused_blocks=fused)
    expected = compute_reference_losses(trainer)
    assert len(expected) == 200
    assert expected[-1] < 0.9 * expected[0]
    assert train_and_list_losses(trainer) == pytest.approx(expected, rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("method", [*METHODS, "fast", "discriminant"])
def test_train_epoch_never_synchronizes_with_the_gpu(method, precision):
    trainer = build_trainer(method=method, precision=precision)
    list(trainer.train_epoch(3))
    torch.cuda.set_sync_debug_mode("error")
    try:
        list(trainer.train_epoch(3))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.runner.captured
    assert sum(trainer.step.loss_sums.values()).isfinite()


@pytest.mark.parametrize(
    ("method", "model", "precision"),
    [
        *((name, "test_resnet", "fp32") for name in METHODS),
        ("fast", "test_vit", "fp32"),
        ("discriminant", "test_vit", "fp32"),
        ("fast", "test_vit", "fp16"),
        ("jigsaw", "test_vit", "bf16"),
        ("jigsaw", "test_vit", "fp16"),
    ],
)
def test_graph_replay_matches_eager_steps_exactly(on_cpu, method, model, precision):
    """Covers warm-up steps, partial batches and a learning rate decay."""
    eager = build_trainer(method=method, model=model, precision=precision)
    expected = train_and_list_losses(eager)
    graphed = build_trainer(method=method, model=model, precision=precision)
    graphed.runner.graphs = SimulatedGraphs()
    assert train_and_list_losses(graphed) == expected
    assert graphed.runner.graphs.captures >= 1
    torch.testing.assert_close(
        graphed.step.model_with_loss.state_dict(), eager.step.model_with_loss.state_dict(), atol=0, rtol=0
    )


def test_bf16_gradients_are_correct_for_feature_maps_smaller_than_the_stride(on_cpu):
    """At 16 px the last stage strides over one pixel, so only its kernel's center has a gradient."""
    trainer = build_trainer(model="test_resnet", image_size=16, precision="bf16", weight_decay=0)
    list(trainer.train_epoch(0))
    strided_layers = [
        (name, layer)
        for name, layer in trainer.network.named_modules()
        if getattr(layer, "kernel_size", 0) == (3, 3) and layer.stride == (2, 2)
    ]
    momentum = trainer.step.optimizer.state[f"network.{strided_layers[-1][0]}.weight.momentum_buffer"]
    assert (momentum != 0).any(dim=(0, 1)).tolist() == [[False] * 3, [False, True, False], [False] * 3]


def test_step_runner_captures_each_phase(on_cpu, monkeypatch):
    trainer = build_trainer()
    trainer.runner.graphs = SimulatedGraphs()
    monkeypatch.setattr(trainer.method, "begin_epoch", lambda epoch: epoch >= 2)
    train_and_list_losses(trainer)
    assert trainer.runner.graphs.captures == 2


@pytest.mark.parametrize("method", [*METHODS, "fast"])
def test_model_with_loss_runs_on_meta_tensors(on_cpu, method):
    """They raise on `.item()`, on indexing by a mask and on a stray CPU tensor, none of which a graph allows."""
    trainer = build_trainer(method=method, precision="fp32")
    trainer.method.begin_epoch(trainer.settings.training.epochs - 1)
    model_with_loss = copy.deepcopy(trainer.step.model_with_loss).to("meta").train()
    batch = Batch(*(part.to("meta") for part in next(trainer.data_loader.iterate_batches(0))[1]))
    sum(model_with_loss(*batch).values()).backward()
    assert model_with_loss.network.model.pos_embed.grad.is_meta


def test_train_step_skips_the_update_after_an_fp16_overflow(on_cpu):
    trainer = build_trainer(precision="fp16", epochs=10)  # ten steps only lower the loss scale
    scaler = trainer.accelerator.scaler
    scaler.load_state_dict(scaler.state_dict() | {"scale": 2.0**24})
    initial_state, steps = copy.deepcopy(trainer.network.state_dict()), trainer.train_epoch(0)
    next(steps)
    torch.testing.assert_close(trainer.network.state_dict(), initial_state, atol=0, rtol=0)
    losses = train_and_list_losses(trainer)
    assert scaler.get_scale() < 2**24
    assert sum(losses[-5:]) < 0.9 * sum(losses[:5])


@pytest.mark.parametrize(("penalty", "expected"), [("relu-norm", 5 / 2), ("norm", 16 / 2), ("squared-norm", 178 / 2)])
def test_jigsaw_penalty_matches_hand_computed_values(penalty, expected):
    logits = torch.tensor([[0.0, 0, 0], [0, 0, 0], [3, 4, -12], [-1, -2, -2]], requires_grad=True)
    method = Jigsaw(Task(resolve_settings(data="cifar10", penalty=penalty, puzzle_weight=0.5), None, None, "abc"))
    losses = method.compute_losses(Outputs(logits, logits), torch.tensor([0, 1]))
    assert losses["penalty"].item() == pytest.approx(0.5 * expected)
    assert losses["cross_entropy"].item() == pytest.approx(1.0986123)
    assert torch.autograd.grad(losses["penalty"], logits)[0].isfinite().all()


def test_jigsaw_uniform_penalty_matches_scipy():
    logits = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
    method = Jigsaw(Task(resolve_settings(data="cifar10", penalty="uniform"), None, None, "abc"))
    actual = method.compute_losses(Outputs(logits, logits), torch.tensor([0, 1]))["penalty"].item()
    assert actual == pytest.approx(entropy([[1] * 3] * 2, softmax(logits[2:].numpy(), axis=1), axis=1).mean(), 1e-5)
