"""Fits the member weights (stacking) and the class scales of a discriminant ensemble to out-of-fold predictions.

Early blocks help where classes differ in texture or layout, and add noise where they are many kinds of objects.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fastjig.models.discriminant import FeatureMoments
from fastjig.models.discriminant_ensemble import LOGIT_SCALE, DiscriminantEnsemble

FOLD_COUNT = 4
MAX_IMAGE_COUNT, MAX_LOG_RATIO_COUNT = 2048, 2**24  # these bound the memory of the sample
PRIOR_IMAGE_COUNT = 25  # the strength of the prior that the weights are equal
MAX_ITERATION_COUNT = 50
PIVOT_FRACTION = 1 / 3  # of the mean log ratio of the true class; most far outliers score below it
SCALE_PRIOR_ROW_COUNT, MIN_CLASS_SCALE = 10, 0.5  # these keep a small or mislabeled class from accepting outliers


class ViewSample(NamedTuple):
    """Every view of a random sample of the training images."""

    vectors: Tensor  # (N, member_count, member_width)
    labels: Tensor
    image_indices: Tensor  # into the sample, so the views of one image have the same value


def compute_sample_size(head: DiscriminantEnsemble) -> int:
    """Return the maximum number of images in a `ViewSample`. A single member needs none."""
    member_count = len(head.members)
    return min(MAX_IMAGE_COUNT, MAX_LOG_RATIO_COUNT // (member_count * len(head.bias))) if member_count > 1 else 0


def fit_stacked_ensemble(
    head: DiscriminantEnsemble, moments: Sequence[FeatureMoments], image_count: int, sample: ViewSample
) -> None:
    """Fit each member to its `moments` of `image_count` images, and the weights and class scales to `sample`."""
    log_ratios, predicted_rows, folds = [], [], sample.image_indices % FOLD_COUNT
    for fold in folds.unique():
        rows = (folds == fold).nonzero()[:, 0]
        vectors, labels = sample.vectors[rows], sample.labels[rows]
        remaining_moments = [part.exclude(vectors[:, index], labels) for index, part in enumerate(moments)]
        is_present = remaining_moments[0].counts > 0  # a fold can contain all images of a class
        if is_present.sum() > 1 and is_present[labels].any():
            head.fit(remaining_moments, image_count)
            log_ratios.append(head.compute_log_ratios(vectors[is_present[labels]])[1])
            predicted_rows.append(rows[is_present[labels]])
    head.fit(moments, image_count)
    if log_ratios:
        rows = torch.cat(predicted_rows)
        sample_size = len(sample.image_indices[rows].unique())
        all_log_ratios, labels = torch.cat(log_ratios), sample.labels[rows]
        head.member_weights.copy_(fit_member_weights(all_log_ratios, labels, sample_size))
        pivot, class_scales = fit_class_scales(head.member_weights @ all_log_ratios, labels)
        head.pivot.copy_(pivot)
        head.class_scales.copy_(class_scales)


def fit_class_scales(log_ratios: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pivot, and each class's mean excess of the (N, num_classes) `log_ratios` over it, relative to all."""
    true_ratios, num_classes = log_ratios.gather(1, labels[:, None])[:, 0], log_ratios.shape[1]
    mean = true_ratios.mean()
    if mean <= 0:  # the classes are not separable
        return torch.zeros_like(mean), mean.new_ones(num_classes)
    deviation_sums = labels.bincount(true_ratios - mean, num_classes)
    deviations = deviation_sums / (labels.bincount(minlength=num_classes) + SCALE_PRIOR_ROW_COUNT)
    return PIVOT_FRACTION * mean, (1 + deviations / ((1 - PIVOT_FRACTION) * mean)).clamp(min=MIN_CLASS_SCALE)


def fit_member_weights(log_ratios: Tensor, labels: Tensor, image_count: int) -> Tensor:
    """Return the maximum a posteriori weights, which sum to 1, for (N, member_count, num_classes) `log_ratios`.

    The prior is the Kullback-Leibler divergence from equal weights. Without it the last members would take nearly all
    the weight, because the network was fine-tuned on the held-out folds too.
    """
    log_ratios = log_ratios.double()
    member_count = log_ratios.shape[1]
    parameters = log_ratios.new_zeros(member_count + 1, requires_grad=True)
    optimizer = torch.optim.LBFGS([parameters], max_iter=MAX_ITERATION_COUNT, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        log_weights, log_scale = parameters[1:].log_softmax(dim=0), parameters[0]
        logits = LOGIT_SCALE * log_scale.exp() * (log_weights.exp() @ log_ratios)
        divergence = log_weights.exp() @ log_weights + math.log(member_count)
        # The normal prior on log_scale keeps it finite if every prediction is correct.
        loss = cross_entropy(logits, labels) + (PRIOR_IMAGE_COUNT * divergence + log_scale.square() / 2) / image_count
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return parameters.detach()[1:].softmax(dim=0)
