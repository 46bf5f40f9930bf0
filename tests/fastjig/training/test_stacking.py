"""The member weights and class scales of a discriminant ensemble."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax, rel_entr

from fastjig.models.discriminant import FeatureMoments
from fastjig.models.discriminant_ensemble import DiscriminantEnsemble
from fastjig.training.stacking import (
    ViewSample,
    compute_sample_size,
    fit_class_scales,
    fit_member_weights,
    fit_stacked_ensemble,
)


def accumulate_moments(features, labels, num_classes):
    moments = FeatureMoments(num_classes, features.shape[1], torch.device("cpu"))
    moments.update(features, labels)
    return moments


def fit_ensemble(vectors, labels, image_indices):
    num_classes = int(labels.max()) + 1
    head = DiscriminantEnsemble(*vectors.shape[1:], num_classes).requires_grad_(False)
    moments = [accumulate_moments(features, labels, num_classes) for features in vectors.unbind(dim=1)]
    fit_stacked_ensemble(head, moments, len(image_indices.unique()), ViewSample(vectors, labels, image_indices))
    return head, moments


def test_fit_member_weights_matches_scipy():
    generator = np.random.default_rng(0)
    labels = generator.integers(4, size=200)
    log_ratios = 0.2 * generator.normal(size=(200, 3, 4)) + np.eye(4)[labels, None] * np.array([[0], [0.1], [0.3]])

    def compute_negative_log_posterior(parameters):
        weights, log_scale = parameters[:3], parameters[3]
        logits = 8 * np.exp(log_scale) * np.einsum("nmk,m->nk", log_ratios, weights)
        log_likelihood = log_softmax(logits, axis=1)[np.arange(200), labels].sum()
        return -log_likelihood + 25 * rel_entr(weights, 1 / 3).sum() + log_scale**2 / 2

    constraint = {"type": "eq", "fun": lambda parameters: parameters[:3].sum() - 1}
    bounds = [(1e-6, 1)] * 3 + [(-5, 5)]
    expected = minimize(compute_negative_log_posterior, [1 / 3] * 3 + [0], bounds=bounds, constraints=constraint).x
    actual = fit_member_weights(torch.from_numpy(log_ratios), torch.from_numpy(labels), 200)
    assert actual.numpy() == pytest.approx(expected[:3], abs=1e-3)


def test_fit_class_scales_shrinks_and_clamps_the_class_means():
    """The mean is 0.9. With 10 rows, a class's mean is shrunk halfway to it. Class 4 has no rows."""
    labels = torch.arange(40) // 10
    pivot, scales = fit_class_scales(torch.eye(5)[labels] * torch.tensor([1.5, 1.5, 0.6, 0, 9]), labels)
    assert float(pivot) == pytest.approx(0.3)
    assert scales.tolist() == pytest.approx([1.5, 1.5, 0.75, 0.5, 1])


def test_fit_class_scales_is_neutral_for_inseparable_classes():
    pivot, scales = fit_class_scales(-torch.eye(2), torch.arange(2))
    assert (float(pivot), scales.tolist()) == (0, [1, 1])


def test_fit_stacked_ensemble_gives_a_distinct_class_the_largest_scale():
    labels = torch.arange(300) % 3
    vectors = torch.randn(300, 2, 8, generator=torch.Generator().manual_seed(0))
    vectors[..., 0] += torch.tensor([0, 2, 12])[labels, None]
    head, _ = fit_ensemble(vectors, labels, torch.arange(300))
    assert head.pivot > 0
    assert head.class_scales[:2].max() < 1 < head.class_scales[2]


def test_exclude_matches_the_moments_of_the_other_rows():
    features, labels = torch.randn(20, 5, generator=torch.Generator().manual_seed(0)), torch.arange(20) % 3
    actual = accumulate_moments(features, labels, 3).exclude(features[:6], labels[:6])
    torch.testing.assert_close(vars(actual), vars(accumulate_moments(features[6:], labels[6:], 3)))


def test_fit_stacked_ensemble_discounts_a_member_that_memorizes_images():
    """Member 0 is noise that is equal in both views of an image, and wide enough to fit any labels."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(120) // 40
    vectors = torch.randn(120, 2, 200, generator=generator)
    vectors[:, 1, :30] += labels[:, None] == torch.arange(30) % 3
    head, moments = fit_ensemble(vectors.repeat(2, 1, 1), labels.repeat(2), torch.arange(120).repeat(2))
    assert head.member_weights[0] < 0.3
    expected = DiscriminantEnsemble(2, 200, 3)
    expected.fit(moments, 120)
    torch.testing.assert_close(head.members.state_dict(), expected.members.state_dict())


@pytest.mark.parametrize("labels", [[0, 1], [0, 1, 2], [0, 0, 0, 0, 0, 1], [0, 0, 1, 1, 2]])
def test_fit_stacked_ensemble_accepts_classes_of_one_image(labels):
    vectors = torch.randn(len(labels), 3, 8, generator=torch.Generator().manual_seed(0))
    head, _ = fit_ensemble(vectors, torch.tensor(labels), torch.arange(len(labels)))
    assert float(head.member_weights.sum()) == pytest.approx(1)
    assert head(vectors)[1].argmax(dim=1).tolist() == labels


@pytest.mark.parametrize(("member_count", "num_classes", "expected"), [(1, 10, 0), (24, 10, 2048), (24, 1000, 699)])
def test_compute_sample_size_bounds_the_log_ratios(member_count, num_classes, expected):
    assert compute_sample_size(DiscriminantEnsemble(member_count, 4, num_classes)) == expected
