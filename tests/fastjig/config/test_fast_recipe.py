"""The fast recipe: its schedule, its optimiser and its loss, and whole runs."""

import json
import math

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from fastjig import fit
from fastjig.config.fast_recipe import apply_dataset_size
from fastjig.config.resolver import resolve_settings
from fastjig.methods.base import Task
from fastjig.methods.jigsaw import Jigsaw
from fastjig.models.network import Outputs
from fastjig.runtime.accelerator import start_accelerator
from fastjig.training.trainer import Trainer
from fastjig_kernels.render import render_views
from fastjig_kernels.render.view_table import RenderSpec
from fastjig_pipelines.resident import ResidentPipeline
from samples import FAST_FLAGS, TINY_FLAGS, assert_same_weights, load_digit_arrays


@pytest.mark.parametrize(
    ("flags", "image_count", "expected"),
    [
        ({}, 20, (10, 16, 4)),
        ({}, 250, (4, 16, 4)),
        ({}, 5_000, (3, 64, 4)),
        ({}, 49_000, (3, 128, None)),
        ({}, 1_280_000, (2, 128, None)),
        ({}, 16_000_000, (1, 128, None)),
        ({"trainable_blocks": 0}, 250, (0, 16, 0)),
        ({"trainable_blocks": 0, "method": "cnc"}, 250, (4, 16, 0)),
        ({"model": "resnet18"}, 20, (40, 32, None)),
        ({"model": "resnet18"}, 400, (10, 32, None)),
        ({"model": "resnet18"}, 5_000, (6, 64, None)),
        ({"model": "resnet18"}, 1_280_000, (2, 128, None)),
    ],
)
def test_apply_dataset_size_scales_the_schedule(flags, image_count, expected):
    training = apply_dataset_size(resolve_settings(data="photos", **flags), image_count).training
    assert (training.epochs, training.batch_size, training.trainable_blocks) == expected


DINOV2, VIT_TINY = "vit_small_patch14_dinov2.lvd142m", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, (DINOV2, 168, "discriminant", "distance_ratio", 0)),
        ({"model": DINOV2}, (DINOV2, 168, "discriminant", "distance_ratio", 0)),
        ({"puzzle_type": "mosaic"}, (DINOV2, 168, "discriminant", "distance_ratio", 0.25)),
        ({"grid": 3}, (DINOV2, 168, "discriminant", "distance_ratio", 0.25)),
        ({"puzzle_type": "permutation"}, (DINOV2, 168, "discriminant", "distance_ratio", 0.125)),
        ({"classifier": "trained"}, (DINOV2, 168, "trained", "joint", 0.125)),
        ({"method": "cnc"}, (DINOV2, 168, "trained", "cnc", None)),
        ({"image_size": 64}, (VIT_TINY, 64, "trained", "joint", 0.125)),
        ({"pretrained": False}, (VIT_TINY, 224, "trained", "joint", 0.125)),
        ({"epochs": 0}, (VIT_TINY, 224, "trained", "joint", 0.125)),
    ],
)
def test_fast_recipe_selects_the_model_and_classifier(flags, expected):
    values = resolve_settings(data="photos", **flags).as_flags()
    assert tuple(map(values.get, ("model", "image_size", "classifier", "score", "puzzle_share"))) == expected


@pytest.mark.parametrize(
    ("model", "expected_lr"),
    [
        (VIT_TINY, 5e-4),
        ("deit_tiny_patch16_224", 5e-4),
        ("resnet50", 5e-4),
        ("vit_base_patch16_clip_224", 5e-5),
        ("vit_base_patch16_224.mae", 5e-5),
    ],
)
def test_fast_recipe_lowers_the_learning_rate_of_sensitive_backbones(model, expected_lr):
    training = resolve_settings(data="photos", model=model).training
    assert training.lr == expected_lr
    assert training.lr * training.head_lr_factor == pytest.approx(5e-3)


@given(images=st.integers(2, 2**24))
def test_apply_dataset_size_keeps_flags_and_paper_recipes(images):
    assert apply_dataset_size(resolve_settings(data="photos", epochs=15), images).training.epochs == 15
    assert apply_dataset_size(resolve_settings(data="photos", batch_size=7), images).training.batch_size == 7
    assert apply_dataset_size(paper := resolve_settings(data="cifar100"), images) == paper


def test_fast_recipe_steps_match_a_plain_adamw_loop(on_cpu):
    images, labels = load_digit_arrays(150)
    pixels, flags = torch.from_numpy(images[..., None]), TINY_FLAGS | FAST_FLAGS | {"precision": "fp32", "epochs": 3}
    accelerator, settings = start_accelerator(resolve_settings(data="own.npz", **flags))
    trainer = Trainer(settings, ResidentPipeline(pixels, accelerator.device), labels, list("0123456789"), accelerator)
    model = timm.create_model("test_vit", num_classes=10, img_size=32)
    model.load_state_dict(trainer.network.model.state_dict())
    *body, head_weight, head_bias = model.parameters()
    factors = [0.12 ** (1 - round(12 * depth) / 12) for depth in np.linspace(0, 1, len(body))] + [10, 10]
    optimizer = torch.optim.AdamW(
        {"params": weight, "lr": 5e-4 * factor, "weight_decay": 0.05 if weight.ndim in (2, 4) else 0}
        for weight, factor in zip([*body, head_weight, head_bias], factors, strict=True)
    )
    steps = 3 * math.ceil(150 * 1.125 / 32)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: math.cos(math.pi * step / steps / 2) ** 2 * min(1, 0.05 + 9.5 * step / steps)
    )
    spec = RenderSpec(32, (0.5,) * 3, (0.5,) * 3, 8, permute_before_resize=True, bicubic=True)  # test_vit's timm config
    start = model.head.weight.detach().clone()
    for epoch in range(3):
        for table, targets in zip(
            trainer.sampler.generate_tables(epoch), trainer.sampler.get_batch_labels(epoch), strict=True
        ):
            logits, targets = model(render_views(pixels, torch.from_numpy(table), spec)), torch.from_numpy(targets)
            loss = cross_entropy(logits[targets < 10], targets[targets < 10])
            if (targets == 10).any():
                loss += 0.1 * logits[targets == 10].relu().norm(dim=1).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
        list(trainer.train_epoch(epoch))
    assert scheduler.last_epoch == steps
    assert (model.head.weight - start).abs().max() > 0.01
    # Attention ignores the bias of its keys, so Adam moves that by rounding noise alone.
    actual, reference = (
        {name: value for name, value in one.state_dict().items() if "qkv.bias" not in name}
        for one in (trainer.network.model, model)
    )
    torch.testing.assert_close(actual, reference, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("labels", "error", "penalty"), [([0, 1], math.log(3), 0), ([3, 3], 0, 0.1 * 2 * 3**0.5)])
def test_jigsaw_losses_handle_batches_without_puzzles_or_images(labels, error, penalty):
    logits = torch.full((2, 3), 2.0, requires_grad=True)
    method = Jigsaw(Task(resolve_settings(data="photos", puzzle_type="permutation"), None, None, "abc"))
    losses = method.compute_losses(Outputs(logits, logits), torch.tensor(labels))
    assert (losses["cross_entropy"].item(), losses["penalty"].item()) == pytest.approx((error, penalty))
    assert torch.autograd.grad(sum(losses.values()), logits)[0].isfinite().all()


def test_fit_sizes_the_schedule_and_config_repeats_it(on_cpu, digits, scenes, tmp_path):
    flags = {"model": "test_resnet", "pretrained": False, "image_size": 16, "augment": False, "lr": 0.01}
    detector = fit(data=digits, ood=scenes, out=tmp_path / "first", **flags)
    config, results = (json.loads((tmp_path / f"first/{name}.json").read_text()) for name in ("config", "results"))
    assert (config["recipe"], config["epochs"], config["batch_size"], detector.score_name) == ("fast", 8, 32, "joint")
    assert results["accuracy"] > 0.7
    assert results["ood"]["scenes"]["joint"]["auroc"] > 0.9
    fit(tmp_path / "first/config.json", out=tmp_path / "second")
    assert_same_weights(tmp_path / "first", tmp_path / "second")


def test_config_of_a_fast_run_takes_the_defaults_of_another_puzzle_type(tmp_path):
    settings = resolve_settings(data="photos")
    config = settings.as_flags() | {"format_version": 2, "defaults": sorted(settings.default_names)}
    (tmp_path / "config.json").write_text(json.dumps(config))
    actual = resolve_settings(tmp_path / "config.json", puzzle_type="permutation").method_config
    assert (actual.grid, actual.puzzle_share, actual.penalty) == (8, 0.125, "relu-norm")


@pytest.mark.parametrize(
    ("stored_flags", "flags", "expected_share"),
    [
        ({}, {}, 0),
        ({}, {"puzzle_type": "mosaic"}, 0.25),
        ({}, {"grid": 3}, 0.25),
        ({"puzzle_share": 0}, {"grid": 3}, 0),
        ({"puzzle_type": "mosaic"}, {}, 0.25),
    ],
)
def test_puzzle_flag_enables_the_puzzles_that_a_config_lacks_by_default(tmp_path, stored_flags, flags, expected_share):
    settings = resolve_settings(data="photos", **stored_flags)
    config = settings.as_flags() | {"format_version": 2, "defaults": sorted(settings.default_names)}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert resolve_settings(tmp_path / "config.json", **flags).method_config.puzzle_share == expected_share
