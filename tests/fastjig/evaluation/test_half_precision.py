"""Scoring in float16, which a GPU does on large sets. A CPU's autocast approximates its rounding."""

import numpy as np
import pytest
import torch

from fastjig import fit, metrics
from fastjig.config.resolver import resolve_settings
from fastjig.evaluation import scorer as scorer_module
from fastjig.evaluation.scorer import Scorer
from fastjig.inference.runner import InferenceRunner, Preprocessing
from fastjig.models.network import Architecture, Network
from fastjig.runtime.hardware import get_default_device
from fastjig_pipelines.canvas import Canvas
from fastjig_pipelines.resident import ResidentPipeline
from samples import TINY_FLAGS

IMAGE_COUNT, CLASS_COUNT, SIZE = 12, 3, 32


@pytest.fixture
def network(monkeypatch):
    monkeypatch.setattr(scorer_module, "MIN_HALF_PRECISION_COUNT", IMAGE_COUNT)
    torch.manual_seed(0)
    return Network(Architecture("test_vit", SIZE, CLASS_COUNT)).to(get_default_device()).eval().requires_grad_(False)


def compute_scores(network, name, half_precision, image_count=IMAGE_COUNT, id_scores=(0.0,)):
    pixels = torch.from_numpy(np.random.default_rng(0).integers(256, size=(image_count, SIZE, SIZE, 3), dtype=np.uint8))
    pipeline = ResidentPipeline(pixels, network.device)
    runner = InferenceRunner(Preprocessing(Canvas(SIZE, SIZE), SIZE, (0.5,) * 3, (0.25,) * 3))
    scorer = Scorer(network, runner, CLASS_COUNT, [name], resolve_settings(data="photos.npz").score_configs)
    scorer.fit(lambda: (pipeline, np.arange(image_count) % CLASS_COUNT), half_precision=half_precision)
    id_scores = {name: id_scores} if half_precision else None
    return scorer.score_dataset("outliers", pipeline, [name], id_scores=id_scores).values[name]


@pytest.mark.parametrize("name", ["energy", "thresholded_norm"])
def test_scorer_rounds_logit_scores_in_half_precision(network, name):
    difference = compute_scores(network, name, True) - compute_scores(network, name, False)
    assert 1e-6 < np.abs(difference).max() < 2e-3


@pytest.mark.parametrize(("name", "image_count"), [("mahalanobis", IMAGE_COUNT), ("odin", IMAGE_COUNT), ("energy", 11)])
def test_scorer_keeps_float32_for_sensitive_scores_and_small_sets(network, name, image_count):
    actual, expected = (compute_scores(network, name, half_precision, image_count) for half_precision in (True, False))
    np.testing.assert_array_equal(actual, expected)


def test_scorer_repeats_an_overflowing_pass_in_float32(network):
    network.model.blocks[0].mlp.fc1.weight.mul_(1e7)
    np.testing.assert_array_equal(compute_scores(network, "energy", True), compute_scores(network, "energy", False))


def test_scorer_rescores_the_outliers_next_to_each_threshold_in_float32(network):
    expected = compute_scores(network, "energy", False, 400)
    order = expected.argsort()
    id_scores = np.full(20, expected[order[99:101]].mean())
    actual = compute_scores(network, "energy", True, 400, id_scores)
    errors = np.abs(actual - expected)
    assert errors[order[[99, 100, 379, 380]]].max() < 1e-6
    assert np.median(errors) > 1e-5
    assert metrics.fpr95(id_scores, actual) == 0.75


def test_evaluator_keeps_the_in_distribution_scores_in_float32(on_cpu, digits, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(scorer_module, "MIN_HALF_PRECISION_COUNT", 1)
    flags = TINY_FLAGS | {"data": digits, "ood": scenes, "max_steps": 3, "score": "energy", "scores": ["energy"]}
    for name in ("exact", "rounded"):
        monkeypatch.setattr(
            "fastjig.evaluation.evaluator.has_fast_half_precision", lambda *_, name=name: name == "rounded"
        )
        fit(**flags, out=tmp_path / name)
    exact, rounded = (np.load(tmp_path / name / "scores.npz") for name in ("exact", "rounded"))
    np.testing.assert_allclose(rounded["id/energy"], exact["id/energy"], rtol=0, atol=1e-6)
    assert 1e-6 < np.abs(rounded["scenes/energy"] - exact["scenes/energy"]).max() < 2e-3
