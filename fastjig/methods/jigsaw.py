"""Cross-entropy on images, and a logit norm penalty on their puzzles.

Yu et al. 2024, "Exploring using jigsaw puzzles for out-of-distribution detection".
"""

import math
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import cross_entropy, pad

from fastjig.config.methods import JigsawConfig
from fastjig.config.settings import Settings
from fastjig.methods.base import Method, build_clean_view, build_rotated_view
from fastjig.models.network import Outputs
from fastjig_pipelines.sampling.views import View, ViewPlan

PENALTIES: dict[str, Callable[[Tensor], Tensor]] = {
    "relu-norm": lambda logits: vector_norm(logits.relu(), dim=1),
    "norm": lambda logits: vector_norm(logits, dim=1),
    "squared-norm": lambda logits: logits.square().sum(dim=1),
    # The Kullback-Leibler divergence from the uniform distribution to the softmax.
    "uniform": lambda logits: -logits.log_softmax(dim=1).mean(dim=1) - math.log(logits.shape[1]),
}


class Jigsaw(Method):
    config: JigsawConfig

    @staticmethod
    def build_view_plan(settings: Settings) -> ViewPlan:
        config, clean_view = settings.method_config, build_clean_view(settings)
        if config.puzzle_share is not None:
            has_mosaics = config.puzzle_share and config.puzzle_type == "mosaic"
            views = (clean_view, replace(clean_view, source="other class")) if has_mosaics else (clean_view,)
            return ViewPlan(views, config.grid, puzzle_fraction=config.puzzle_share)
        puzzle_view = replace(build_rotated_view(settings) if settings.training.augment else View(), puzzle=True)
        return ViewPlan((clean_view, puzzle_view), config.grid)

    def compute_losses(self, outputs: Outputs, labels: Tensor) -> dict[str, Tensor]:
        logits = outputs.logits
        if self.config.puzzle_share == 0:
            return {"cross_entropy": cross_entropy(logits, labels)}
        if self.config.puzzle_share is None:  # each image's puzzle is its second view
            labels = pad(labels, (0, len(labels)), value=self.num_classes)
        puzzle_mask = labels == self.num_classes
        cross_entropy_sum = cross_entropy(logits, labels, ignore_index=self.num_classes, reduction="sum")
        penalty_sum = PENALTIES[self.config.penalty](logits).where(puzzle_mask, 0).sum()
        return {
            "cross_entropy": cross_entropy_sum / (~puzzle_mask).sum().clamp(min=1),
            "penalty": self.config.puzzle_weight * penalty_sum / puzzle_mask.sum().clamp(min=1),
        }
