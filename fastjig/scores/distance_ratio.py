"""The distance ratio: an ensemble's weighted mean of log(mean_j D_j / D_k), for the class k that maximizes it.

D_k is the squared Mahalanobis distance to class k. A deviation in directions that separate no classes adds the same
amount to every D_k, and a position between classes equalizes them. Both lower the ratio, so it detects far and near
outliers without a weight between two terms.

The images of a class that resembles another have low ratios, and would rank below outliers that are assigned to a
distinct class. Each class's ratio is therefore rescaled above a pivot, so that the typical ratios of all are equal.
"""

from typing import Any, cast

from torch import Tensor

from fastjig.models.discriminant_ensemble import LOGIT_SCALE, DiscriminantEnsemble
from fastjig.models.network import Network
from fastjig.scores.base import ScoreNotApplicableError
from fastjig.scores.known_outliers import OutlierAwareScore

# The score is multiplied by exp(-OUTLIER_DECAY × similarity). It stays nonnegative, like that of far outliers.
OUTLIER_DECAY = 2.0


class DistanceRatio(OutlierAwareScore):
    """Reads the mean log ratios from the logits of a `DiscriminantEnsemble`."""

    def __init__(self, network: Network, classes: int, config: Any) -> None:
        super().__init__(network, classes, config)
        if network.architecture.head != "discriminant":
            raise ScoreNotApplicableError("it needs a run with --classifier discriminant")

    def score(self, features: Tensor, logits: Tensor) -> Tensor:
        head, log_ratios = cast(DiscriminantEnsemble, self.network.discriminant), logits / LOGIT_SCALE
        pivot = head.pivot.to(logits)
        scaled = log_ratios.minimum(pivot) + (log_ratios - pivot).clamp(min=0) / head.class_scales.to(logits)
        return scaled.amax(dim=1) * (-OUTLIER_DECAY * self.compute_outlier_similarity(features)).exp()
