"""Scores that read only the logits, and need no fitting."""

from typing import Any

from torch import Tensor

from fastjig.models.network import Network
from fastjig.scores.base import Score, ScoreNotApplicableError


class LogitScore(Score):
    """A smooth function of the logits, which therefore changes little when they are rounded."""

    supports_half_precision = True


class MaxSoftmax(LogitScore):
    """max p, the softmax being taken over any extra class too (Hendrycks and Gimpel 2017)."""

    def score(self, features: Tensor, logits: Tensor) -> Tensor:
        return logits.softmax(dim=1)[:, : self.num_classes].amax(dim=1)


class MaxLogit(LogitScore):
    """max v (Hendrycks et al. 2022)."""

    def score(self, features: Tensor, logits: Tensor) -> Tensor:
        return logits[:, : self.num_classes].amax(dim=1)


class Energy(LogitScore):
    """E(v) (Liu et al. 2020)."""

    def score(self, features: Tensor, logits: Tensor) -> Tensor:
        return logits[:, : self.num_classes].logsumexp(dim=1)


class GeneralizedEntropy(LogitScore):
    """GEN: −Σ (p(1 − p))^0.1 over the 100 largest p (Liu et al. 2023)."""

    def score(self, features: Tensor, logits: Tensor) -> Tensor:
        probabilities = logits[:, : self.num_classes].softmax(dim=1).topk(min(self.num_classes, 100), dim=1).values
        return -(probabilities * (1 - probabilities)).pow(0.1).sum(dim=1)


class ExtraClass(LogitScore):
    """CnC: minus the probability of the class for synthetic outliers (Hebbalaguppe et al. 2023)."""

    def __init__(self, network: Network, num_classes: int, config: Any) -> None:
        super().__init__(network, num_classes, config)
        if network.architecture.outputs == num_classes:
            raise ScoreNotApplicableError("it needs the extra class that only cnc and tagfog train")

    def score(self, features: Tensor, logits: Tensor) -> Tensor:
        return -logits.softmax(dim=1)[:, self.num_classes]
