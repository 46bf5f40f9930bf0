"""A linear discriminant classifier, which is fitted in closed form from the first two moments of the features."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

# The shrinkage is d / (d + SHRINKAGE_FACTOR × image_count) for d features: 0.5 for 1,536 features of 256 images.
SHRINKAGE_FACTOR, MIN_SHRINKAGE = 6, 0.01
# The mean squared distance between two whitened class means. It sets the scale of the distances and nothing else.
CLASS_SQUARED_DISTANCE = 32.0
# The residual weight is RESIDUAL_IMAGE_COUNT / image_count, clamped to [MIN_RESIDUAL_WEIGHT, 1].
RESIDUAL_IMAGE_COUNT, MIN_RESIDUAL_WEIGHT = 25, 0.2
MIN_VARIANCE = 1e-12
ABSENT_CLASS_LOGIT = -1e4


class FeatureMoments:
    """Running float64 sums over labeled features. Memory does not depend on the number of rows."""

    def __init__(self, num_classes: int, feature_width: int, device: torch.device) -> None:
        self.counts = torch.zeros(num_classes, dtype=torch.float64, device=device)
        self.class_sums = self.counts.new_zeros(num_classes, feature_width)
        self.outer_product_sum = self.counts.new_zeros(feature_width, feature_width)

    def update(self, features: Tensor, labels: Tensor) -> None:
        """Add (N, feature_width) `features` with (N,) class indices."""
        features, labels = features.to(self.counts), labels.to(self.counts.device)
        self.counts += labels.bincount(minlength=len(self.counts))
        self.class_sums.index_add_(0, labels, features)
        self.outer_product_sum.addmm_(features.T, features)

    def exclude(self, features: Tensor, labels: Tensor) -> Self:
        """Return the moments without these rows, which were passed to `update` before."""
        result = type(self)(len(self.counts), features.shape[1], self.counts.device)
        result.update(features, labels)
        result.counts, result.class_sums = self.counts - result.counts, self.class_sums - result.class_sums
        result.outer_product_sum = self.outer_product_sum - result.outer_product_sum
        return result

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """Return the moments of all the rows of `parts`."""
        num_classes, feature_width = parts[0].class_sums.shape
        merged = cls(num_classes, feature_width, parts[0].counts.device)
        for part in parts:
            merged.counts += part.counts
            merged.class_sums += part.class_sums
            merged.outer_product_sum += part.outer_product_sum
        return merged


def compute_residual_weight(image_count: int) -> float:
    """Return the weight of the squared distance outside the span of the class means.

    That residual reveals far outliers, but its variation among known images hides near ones. The span is estimated
    poorly from few images, so the weight rises as `image_count` falls.
    """
    return min(max(RESIDUAL_IMAGE_COUNT / image_count, MIN_RESIDUAL_WEIGHT), 1)


class LinearDiscriminant(nn.Module):
    """`whitening` maps features to z, whose within-class covariance is spherical in the span of the class means.

    `classifier` maps z to the logits (‖z‖² − ‖z − μ_k‖²) / 2, where μ_k is the mean z of class k.
    """

    def __init__(self, feature_width: int, num_classes: int) -> None:
        super().__init__()
        self.whitening = nn.Linear(feature_width, feature_width)
        self.classifier = nn.Linear(feature_width, num_classes)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return z and the (N, num_classes) squared distances ‖z − μ_k‖², for (N, feature_width) `features`."""
        whitened = self.whitening(features)
        return whitened, whitened.square().sum(dim=1, keepdim=True) - 2 * self.classifier(whitened)

    @torch.no_grad()
    def fit(self, moments: FeatureMoments, image_count: int, residual_weight: float = 1) -> None:
        """Set the parameters from `moments`, which were accumulated over views of `image_count` distinct images.

        `residual_weight` scales the part of ‖z‖² outside the span of the class means. It does not affect the logits.
        """
        row_count, is_present, width = moments.counts.sum(), moments.counts > 0, self.whitening.in_features
        class_means = moments.class_sums / moments.counts.clamp(min=1)[:, None]
        mean = moments.class_sums.sum(dim=0) / row_count
        variances = moments.outer_product_sum.diagonal() / row_count - mean.square()
        scales = variances.clamp(min=max(MIN_VARIANCE, 1e-4 * float(variances.mean()))).rsqrt()
        covariance = (moments.outer_product_sum - moments.class_sums.T @ class_means) / row_count * scales.outer(scales)

        # Standardized features have unit variance, so the floor matters only if each class has identical features.
        shrinkage = max(MIN_SHRINKAGE, width / (width + SHRINKAGE_FACTOR * image_count))
        ridge = shrinkage * covariance.diagonal().mean().clamp(min=1e-2)
        covariance.mul_(1 - shrinkage).diagonal().add_(ridge)
        matrix = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), scales.diag(), upper=False)

        centers = (class_means - mean) @ matrix.T * is_present[:, None]
        squared_distance = 2 * centers[is_present].var(dim=0).sum()
        scale = (CLASS_SQUARED_DISTANCE / squared_distance.clamp(min=1e-2)).sqrt()
        projection = torch.linalg.pinv(centers, rtol=1e-6) @ (centers @ matrix)
        matrix, centers = projection.lerp(matrix, residual_weight**0.5) * scale, centers * scale
        self.whitening.weight.copy_(matrix)
        self.whitening.bias.copy_(-matrix @ mean)
        self.classifier.weight.copy_(centers)
        self.classifier.bias.copy_(torch.where(is_present, -centers.square().sum(dim=1) / 2, ABSENT_CLASS_LOGIT))
