"""The thresholded logit norm ‖ReLU(v − α)‖₂, α being the mean second-largest training logit (Yu et al. 2024).

As published it is 0 whenever every logit is below α, and those ties can make FPR95 100%. Here such an image scores
max(v) − α, which is negative. Clamping at 0 gives the published score.
"""

import torch
from torch import Tensor

from fastjig.scores.base import Score
from fastjig.scores.statistics import TrainingStatistics


def fit_alpha(training: TrainingStatistics) -> Tensor:
    return training.compute_mean(lambda _, logits: logits[:, : training.num_classes].topk(2, dim=1).values[:, 1])


def compute_thresholded_norm(logits: Tensor, alpha: Tensor) -> Tensor:
    excess = logits - alpha
    return torch.linalg.vector_norm(excess.relu(), dim=1) + excess.amax(dim=1).clamp(max=0)


class ThresholdedNorm(Score):
    state_names = ("alpha",)
    supports_half_precision = True

    def fit(self, training: TrainingStatistics) -> None:
        self.state["alpha"] = fit_alpha(training)

    def score(self, features: Tensor, logits: Tensor) -> Tensor:
        return compute_thresholded_norm(logits[:, : self.num_classes], self.state["alpha"])
