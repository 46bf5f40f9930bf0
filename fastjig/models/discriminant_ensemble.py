"""An ensemble of linear discriminants, each of which reads one feature vector of an image."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from fastjig.models.discriminant import ABSENT_CLASS_LOGIT, FeatureMoments, LinearDiscriminant, compute_residual_weight

LOGIT_SCALE = 8.0  # logits per unit of log ratio
MIN_SQUARED_DISTANCE = 1e-3  # above the float32 rounding error of the members' logits
MAX_FEATURE_MEMBER_COUNT = 3  # of the last members, whose whitened inputs are returned as features


class DiscriminantEnsemble(nn.Module):
    """The logit of class k is `LOGIT_SCALE` × the members' weighted mean of log(mean_j D_j / D_k).

    D_k is a member's squared Mahalanobis distance to class k. The logit is large only if the members agree. One
    discriminant on the concatenated vectors would rely on those that fine-tuning has specialized the most, which
    detect new classes less well.
    """

    def __init__(self, member_count: int, member_width: int, num_classes: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(LinearDiscriminant(member_width, num_classes) for _ in range(member_count))
        self.member_width = member_width
        self.feature_width = min(member_count, MAX_FEATURE_MEMBER_COUNT) * member_width + num_classes
        self.member_weights = nn.Buffer(torch.full((member_count,), 1 / member_count))
        self.bias = nn.Buffer(torch.zeros(num_classes))  # ABSENT_CLASS_LOGIT for a class without training images
        # Read by the distance ratio, which divides the part of a class's log ratio above the pivot by the scale.
        self.pivot, self.class_scales = nn.Buffer(torch.zeros(())), nn.Buffer(torch.ones(num_classes))

    def fit(self, moments: Sequence[FeatureMoments], image_count: int) -> None:
        """Fit each member to its `moments`, which were accumulated over views of `image_count` distinct images."""
        for member, member_moments in zip(self.members, moments, strict=True):
            cast(LinearDiscriminant, member).fit(member_moments, image_count, compute_residual_weight(image_count))
        self.bias.copy_(torch.where(moments[0].counts > 0, 0, ABSENT_CLASS_LOGIT))

    def compute_log_ratios(self, vectors: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return each member's whitened input, and the (N, member_count, num_classes) log ratios.

        `vectors` is (N, member_count, member_width). An absent class has a log ratio of 0.
        """
        outputs = [member(vector) for member, vector in zip(self.members, vectors.unbind(dim=1), strict=True)]
        distances = torch.stack([output[1] for output in outputs], dim=1).clamp(min=MIN_SQUARED_DISTANCE)
        is_present = (self.bias == 0).to(distances.dtype)
        mean_distances = (distances * is_present).sum(dim=2, keepdim=True) / is_present.sum()
        return [output[0] for output in outputs], (mean_distances / distances).log() * is_present

    def forward(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Map (N, member_count, member_width) `vectors` to (N, feature_width) features and (N, num_classes) logits.

        The features end with the mean log ratios, so that the logits are one linear layer on them, as scores and
        other libraries expect.
        """
        whitened, log_ratios = self.compute_log_ratios(vectors)
        mean_log_ratios = (log_ratios * self.member_weights[:, None]).sum(dim=1)
        features = torch.cat([*whitened[-MAX_FEATURE_MEMBER_COUNT:], mean_log_ratios], dim=1)
        return features, LOGIT_SCALE * mean_log_ratios + self.bias

    def build_linear_head(self) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias that map the features of `forward` to its logits."""
        weight = torch.full_like(self.bias, LOGIT_SCALE).diag()
        return nn.functional.pad(weight, (self.feature_width - len(weight), 0)), self.bias
