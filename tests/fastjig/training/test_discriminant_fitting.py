"""The discriminant classifier and its score: against scikit-learn and SciPy, and in a whole run."""

import json

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from safetensors.torch import load_file
from scipy.spatial.distance import cdist
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.preprocessing import StandardScaler
from torch.nn.functional import layer_norm, linear, normalize

from fastjig import Detector, UserError, evaluate_run, fit
from fastjig.config.resolver import resolve_settings
from fastjig.inference.onnx_export import export_onnx
from fastjig.models.discriminant import FeatureMoments, compute_residual_weight
from fastjig.models.discriminant_ensemble import DiscriminantEnsemble
from fastjig.models.network import Architecture, Network
from fastjig.models.vit import OptimizedViT
from fastjig.scores.base import build_score
from fastjig.training.discriminant_fitting import plan_view_groups
from samples import TINY_FLAGS, get_method_flags

FLAGS = get_method_flags("discriminant", None)


def fit_head(vectors, labels, num_classes):
    """`vectors` is (N, member_count, width)."""
    head = DiscriminantEnsemble(*vectors.shape[1:], num_classes).double().requires_grad_(False)
    moments = [FeatureMoments(num_classes, head.member_width, torch.device("cpu")) for _ in head.members]
    for chunk in torch.arange(len(labels)).split(7):
        for index, member_moments in enumerate(moments):
            member_moments.update(vectors[chunk, index], labels[chunk])
    head.fit(moments, len(labels))
    return head


def compute_ratios(head, vectors):
    network = Network(Architecture("test_vit", 16, len(head.bias), head="discriminant"))
    network.discriminant = head
    return build_score("distance_ratio", network, len(head.bias)).score(*head(vectors.double()))


def compute_expected_log_ratios(features, labels, queries, residual_weight):
    scaler = StandardScaler().fit(features)
    oracle = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=40 / (40 + 6 * len(labels)))
    oracle.fit(scaler.transform(features), labels)
    precision = np.linalg.inv(oracle.covariance_)
    distances = cdist(scaler.transform(queries), oracle.means_, "mahalanobis", VI=precision) ** 2
    # The residual is the squared distance to the affine hull of the means, from generalized least squares.
    directions, offsets = oracle.means_[1:] - oracle.means_[0], scaler.transform(queries) - oracle.means_[0]
    errors = (
        offsets
        - np.linalg.solve(directions @ precision @ directions.T, directions @ precision @ offsets.T).T @ directions
    )
    distances -= (1 - residual_weight) * np.einsum("ni,ij,nj->n", errors, precision, errors)[:, None]
    assert distances.argmin(axis=1).tolist() == oracle.predict(scaler.transform(queries)).tolist()
    return np.log(distances.mean(axis=1, keepdims=True) / distances)


@pytest.mark.parametrize(
    ("weights", "image_count", "residual_weight"), [([1], 24, 1), ([1], 300, 0.2), ([0.1, 0.2, 0.4, 0.3], 300, 0.2)]
)
def test_distance_ratio_matches_scipy_and_scikit_learn(weights, image_count, residual_weight):
    generator = torch.Generator().manual_seed(0)
    labels, shape = torch.arange(image_count) % 3, (2, image_count, len(weights), 40)
    vectors, queries = torch.randn(shape, generator=generator).double() * torch.arange(1, 41)
    vectors += 3 * labels[:, None, None]
    head = fit_head(vectors, labels, 4)  # class 3 has no images
    head.member_weights.copy_(torch.tensor(weights))
    expected = np.average(
        [
            compute_expected_log_ratios(vectors[:, index], labels, queries[:, index], residual_weight)
            for index in range(len(weights))
        ],
        axis=0,
        weights=weights,
    )
    features, logits = head(queries)
    assert compute_ratios(head, queries).numpy() == pytest.approx(expected.max(axis=1))
    assert logits.argmax(dim=1).tolist() == expected.argmax(axis=1).tolist()
    assert logits.softmax(dim=1)[:, 3].max() == 0
    assert features.shape == (image_count, head.feature_width)
    torch.testing.assert_close(linear(features, *head.build_linear_head()), logits)


def test_distance_ratio_scales_each_class_above_the_pivot():
    network = Network(Architecture("test_vit", 16, 2, head="discriminant"))
    head = network.attach_discriminant()
    head.pivot.fill_(0.25)
    head.class_scales.copy_(torch.tensor([0.5, 2]))
    log_ratios = torch.tensor([[0.2, -0.1], [-0.1, 0.2], [0.5, -1], [-1, 1.25], [0.5, 0.6]])
    scores = build_score("distance_ratio", network, 2).score(log_ratios, 8 * log_ratios)
    assert scores.tolist() == pytest.approx([0.2, 0.2, 0.75, 0.75, 0.75])


def test_compute_residual_weight_falls_with_the_image_count():
    assert [compute_residual_weight(count) for count in (4, 50, 250, 10**6)] == [1, 0.5, 0.2, 0.2]


@pytest.mark.parametrize("features", [torch.ones(4, 8), torch.eye(8)[[0, 1, 0, 1]]])
def test_distance_ratio_is_finite_without_within_class_variance(features):
    head = fit_head(features[:, None], torch.tensor([0, 1, 0, 1]), 2)
    assert compute_ratios(head, torch.cat([features, torch.zeros(1, 8)])[:, None]).isfinite().all()


def test_compute_feature_vectors_matches_timm_intermediates():
    network = Network(Architecture("test_vit", 32, 2)).eval()
    images = torch.randn(2, 3, 32, 32)
    options = {"output_fmt": "NLC", "return_prefix_tokens": True}
    tokens, intermediates = network.model.forward_intermediates(images, 6, **options)  # every block
    patches, prefixes = (
        [layer_norm(part, part.shape[2:]) for part in parts] for parts in zip(*intermediates, strict=True)
    )
    means = [patches[index].mean(dim=1) for index in (0, 2, 3)]
    statistics = []
    for index in (2, 3, 4):
        statistics += [patches[index].mean(dim=1), patches[index].std(dim=1), prefixes[index][:, 0]]
    statistics += [tokens[:, 1:].mean(dim=1), tokens[:, 1:].std(dim=1)]
    for detailed, vectors in ((False, means), (True, statistics)):
        expected = torch.stack([*map(normalize, [*vectors, tokens[:, 0]])], dim=1)
        torch.testing.assert_close(network.compute_feature_vectors(images, detailed), expected)


@pytest.mark.parametrize(
    ("arguments", "vector_count"),
    [({"depth": 12}, 24), ({"depth": 24}, 24), ({"depth": 1}, 3), ({"class_token": False, "global_pool": "avg"}, 9)],
)
def test_forward_with_statistics_reads_at_most_eight_blocks(arguments, vector_count):
    vit = OptimizedViT(timm.create_model("test_vit", img_size=32, **arguments), 32)
    assert len(vit.forward_with_statistics(torch.randn(1, 3, 32, 32))[1]) + 1 == vector_count


@pytest.mark.parametrize(("image_count", "augment", "view_count"), [(50, True, 2), (3001, True, 1), (50, False, 1)])
def test_plan_view_groups_weights_all_images_equally(image_count, augment, view_count):
    groups = plan_view_groups(resolve_settings(data="photos", augment=augment), image_count)
    assert np.bincount(np.concatenate([group[0] for group in groups])).tolist() == [view_count] * image_count


def test_freeze_blocks_keeps_batch_norm_statistics():
    network = Network(Architecture("resnet18", 32, 2))
    network.freeze_blocks(1)
    before = {name: tensor.clone() for name, tensor in network.model.state_dict().items()}
    network.train()(torch.randn(2, 3, 32, 32))
    changed_names = [name for name, tensor in network.model.state_dict().items() if not tensor.equal(before[name])]
    assert {name[:8] for name in changed_names} == {"layer4.1"}


@pytest.fixture(scope="module")
def run(tmp_path_factory, digits, scenes):
    output_directory = tmp_path_factory.mktemp("discriminant")
    fit(data=digits, ood=scenes, out=output_directory, **FLAGS | {"epochs": 1})
    return output_directory


def test_fit_changes_only_the_trainable_blocks(run):
    torch.manual_seed(0)
    initial, actual = (
        timm.create_model("test_vit", num_classes=10, img_size=32),
        load_file(run / "detector.safetensors"),
    )
    changed_names = [name for name, tensor in initial.state_dict().items() if not tensor.equal(actual[f"model.{name}"])]
    assert {name.removeprefix("blocks.").partition(".")[0] for name in changed_names} == {"5", "norm", "head"}


def test_loaded_detector_and_onnx_reproduce_the_stored_scores(run, scenes, tmp_path):
    images, expected = np.load(scenes)["images"], np.load(run / "scores.npz")["scenes/distance_ratio"]
    detector = Detector.load(run, "cpu")
    export_onnx(run, tmp_path / "detector.onnx")
    pixels = np.stack([detector.load_pixels(image) for image in images])
    (onnx_scores,) = onnxruntime.InferenceSession(tmp_path / "detector.onnx").run(["score"], {"images": pixels})
    assert [record["score"] for record in detector.predict(images)] == pytest.approx(expected, abs=1e-3)
    assert onnx_scores == pytest.approx(expected, abs=1e-3)


def test_evaluate_run_applies_other_scores_to_a_discriminant(run):
    assert evaluate_run(run, scores="all")["skipped_scores"].keys() == {"cnc", "scale", "ash"}


def test_fit_classifies_without_steps_on_a_frozen_backbone(digits, tmp_path):
    fit(data=digits, out=tmp_path, **FLAGS | {"epochs": None, "trainable_blocks": 0, "augment": False})
    assert not (tmp_path / "checkpoint.safetensors").exists()
    assert json.loads((tmp_path / "results.json").read_text())["accuracy"] > 0.7


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"method": "cnc", "classifier": "discriminant"}, "use --classifier trained"),
        ({"score": "distance_ratio"}, "needs a run with --classifier discriminant"),
    ],
)
def test_fit_refuses_a_mismatched_classifier(digits, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        fit(data=digits, out=tmp_path, **TINY_FLAGS | flags)


def test_fit_does_not_resume_a_run_with_mosaics_as_one_without(run, digits, scenes):
    with pytest.raises(UserError, match=r"--puzzle-share is 0(\.0)?, but config.json has 0.25"):
        fit(data=digits, ood=scenes, out=run, **FLAGS | {"epochs": 1, "grid": None})


def test_fit_logs_no_penalty_without_puzzles(digits, tmp_path):
    fit(data=digits, out=tmp_path, **FLAGS | {"epochs": 1, "max_steps": 1, "grid": None})
    assert json.loads((tmp_path / "history.jsonl").read_text())["losses"].keys() == {"cross_entropy"}
