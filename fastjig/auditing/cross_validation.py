"""Finds outliers, then wrong labels by cross-validation of a linear discriminant, in time linear in the image count."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastjig.auditing.label_noise import estimate_label_errors
from fastjig.auditing.outliers import (
    CHUNK_SIZE,
    MIN_SQUARED_DISTANCE,
    compute_distance_ratios,
    compute_outlier_threshold,
)
from fastjig.models.discriminant import FeatureMoments, LinearDiscriminant
from fastjig_pipelines import rng
from fastjig_pipelines.progress import track_progress

FOLD_COUNT = MIN_CLASS_SIZE = 5
PASS_COUNT = 2  # a pass is fitted without the images that the previous one reported
MAX_CANDIDATE_COUNT = 16  # classes kept for each image
MIN_ERROR_PROBABILITY = 0.3  # below 0.5, because reviewing an image costs less than keeping a wrong label


class Assessment(NamedTuple):
    """Each array is (N,), and zero for an image that was not checked."""

    is_outlier: np.ndarray
    distance_ratios: np.ndarray
    is_mislabeled: np.ndarray
    error_probabilities: np.ndarray
    suggested_labels: np.ndarray
    unchecked_labels: list[int]
    accuracy: float | None


def assess_images(features: Tensor, labels: np.ndarray, groups: np.ndarray, is_readable: np.ndarray) -> Assessment:
    """Check (N, width) `features` against (N,) `labels`. Copies have equal `groups`, and count once in a class."""
    is_distinct = np.zeros(len(labels), bool)
    is_distinct[np.unique(groups * (labels.max() + 1) + labels, return_index=True)[1]] = True
    classes = np.flatnonzero(np.bincount(labels[is_distinct & is_readable]) >= MIN_CLASS_SIZE)
    result = Assessment(
        is_outlier=np.zeros(len(labels), bool),
        distance_ratios=np.zeros(len(labels), float),
        is_mislabeled=np.zeros(len(labels), bool),
        error_probabilities=np.zeros(len(labels), float),
        suggested_labels=np.zeros(len(labels), int),
        unchecked_labels=np.setdiff1d(labels, classes if len(classes) > 1 else []).tolist(),
        accuracy=None,
    )
    if len(classes) < 2:
        return result
    indices, labels = np.flatnonzero(is_readable & np.isin(labels, classes)), np.searchsorted(classes, labels)
    arguments = (torch.from_numpy(values) for values in (indices, labels[indices], is_distinct[indices]))
    result.distance_ratios[indices] = compute_distance_ratios(features, *arguments)
    result.is_outlier[:] = result.distance_ratios > compute_outlier_threshold(result.distance_ratios[indices])

    indices = indices[~result.is_outlier[indices]]
    labels, is_distinct, folds = labels[indices], is_distinct[indices], assign_folds(labels[indices], groups[indices])
    priors = np.bincount(labels[is_distinct], minlength=len(classes)).clip(min=1) / is_distinct.sum()
    for _ in range(PASS_COUNT):
        is_fitted = is_distinct & ~result.is_mislabeled[indices]
        candidates, distances = compute_out_of_fold_distances(features, indices, labels, folds, is_fitted, len(classes))
        # The logarithm gives the heavy tails of a t-distribution, so an atypical image gets no extreme probability.
        probabilities, log_probabilities = estimate_label_errors(np.log(distances), priors[candidates])
        predictions = candidates[np.arange(len(indices)), log_probabilities.argmax(axis=1)]
        result.is_mislabeled[indices] = (predictions != labels) & (probabilities >= MIN_ERROR_PROBABILITY)
    result.error_probabilities[indices], result.suggested_labels[indices] = probabilities, classes[predictions]
    class_accuracies = np.bincount(labels, predictions == labels) / np.bincount(labels).clip(min=1)
    return result._replace(accuracy=float(class_accuracies.mean()))


def assign_folds(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return a fold index for each row, stratified by `labels` and equal within each of `groups`."""
    _, first_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    order = np.lexsort((rng.shuffle_indices(("audit",), len(first_indices)), labels[first_indices]))
    return (np.argsort(order) % FOLD_COUNT)[group_indices]


@torch.no_grad()
def compute_out_of_fold_distances(
    features: Tensor,
    indices: np.ndarray,
    labels: np.ndarray,
    folds: np.ndarray,
    is_fitted: np.ndarray,
    num_classes: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return (M, K) candidate classes, and the squared Mahalanobis distances to them. The first is the label.

    `labels`, `folds` and `is_fitted` describe the M rows of `features` at `indices`. The distances of each fold are
    from a discriminant that was fitted to the `is_fitted` rows of the other folds.
    """

    def split_rows(mask: np.ndarray) -> list[np.ndarray]:
        rows = np.flatnonzero(mask)
        return np.array_split(rows, len(rows) // CHUNK_SIZE + 1)

    width, device = features.shape[1], features.device
    shape = len(indices), min(num_classes, MAX_CANDIDATE_COUNT)
    candidates, distances = np.empty(shape, np.int64), np.empty(shape)
    with torch.random.fork_rng(devices=[]):  # the layers' unused initialization must not advance the caller's state
        head = LinearDiscriminant(width, num_classes)
    with track_progress("Cross-validating", 2 * FOLD_COUNT) as advance:
        fold_moments = [FeatureMoments(num_classes, width, device) for _ in range(FOLD_COUNT)]
        for fold, moments in enumerate(fold_moments):
            for rows in split_rows(is_fitted & (folds == fold)):
                moments.update(features[indices[rows]], torch.from_numpy(labels[rows]))
            advance(1)
        for fold in range(FOLD_COUNT):
            moments = FeatureMoments.merge(fold_moments[:fold] + fold_moments[fold + 1 :])
            head.fit(moments, int(moments.counts.sum()))
            # The sampling error of a mean of n images inflates the distances to it by a factor of 1 + 1 / n.
            inflation = 1 + 1 / moments.counts.clamp(min=1).float()
            for rows in split_rows(folds == fold):
                values = (
                    torch.cdist(head.whitening(features[indices[rows]]), head.classifier.weight).square() / inflation
                )
                columns = values.scatter(1, torch.from_numpy(labels[rows, None]), -1).topk(shape[1], largest=False)[1]
                candidates[rows], distances[rows] = columns.numpy(), values.gather(1, columns).numpy()
            advance(1)
    return candidates, distances.clip(min=MIN_SQUARED_DISTANCE)
