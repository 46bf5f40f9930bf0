"""Statistics of the training outputs, for fitting scores. Each is accumulated in chunks, and cached."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fastjig.models.network import Forward, Outputs

CHUNK_SIZE = 8192
LOGITS_PER_CHUNK = 2**22


class Moments(NamedTuple):
    counts: Tensor  # (num_classes,)
    class_means: Tensor  # (num_classes, width)
    mean: Tensor  # (width,)
    covariance: Tensor  # (width, width)
    pooled_covariance: Tensor  # (width, width), about each image's class mean


@dataclass
class TrainingStatistics:
    """The network's outputs on the N unaugmented training images, whose (N,) class indices are `labels`."""

    labels: Tensor
    num_classes: int
    device: torch.device
    iterate_outputs: Callable[[], Iterable[Outputs]]  # runs the network over every image, in chunks
    # The outputs of a function on a sample of the images, or on 3x3 puzzles of them.
    compute_sample_outputs: Callable[[Forward, bool], Outputs]
    classify_features: Callable[[Tensor], Tensor] | None = None  # None if the features do not determine the logits
    _quantiles: dict[float, Tensor] = field(default_factory=dict)

    @cached_property
    def _cached_outputs(self) -> tuple[Tensor, Tensor | None]:
        """The features, and the logits if they came as one chunk: all of them would take images × classes."""
        features: list[Tensor] = []
        logits = None
        for chunk in self.iterate_outputs():
            logits = None if features else chunk.logits
            features.append(chunk.features)
        return torch.cat(features) if logits is None else features[0], logits

    @property
    def features(self) -> Tensor:
        """The (N, width) float32 features, on the CPU."""
        return self._cached_outputs[0]

    def iterate_chunks(self) -> Iterator[Outputs]:
        """Yield the outputs of every image, in float64 on the device. Logits that are not cached are recomputed."""
        features, logits = self._cached_outputs
        row_count = min(CHUNK_SIZE, max(1, LOGITS_PER_CHUNK // self.num_classes))
        chunks: Iterable[Outputs]
        if logits is not None:
            chunks = [Outputs(features, logits)]
        elif classify := self.classify_features:
            chunks = (Outputs(rows, classify(rows.to(self.device))) for rows in features.split(row_count))
        else:
            chunks = self.iterate_outputs()
        for chunk in chunks:
            for pair in zip(*(values.split(row_count) for values in chunk), strict=True):
                yield Outputs(*(values.to(self.device, torch.float64) for values in pair))

    @torch.no_grad()
    def map_rows(self, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Return `function(features, logits)` for every image. It must not return a row as long as the logits."""
        result, start = None, 0
        for chunk in self.iterate_chunks():
            rows = function(*chunk)
            result = rows.new_empty(len(self.labels), *rows.shape[1:]) if result is None else result
            result[start : start + len(rows)] = rows
            start += len(rows)
        assert result is not None
        return result

    def compute_mean(self, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Return the mean of `function(features, logits)` over all images."""
        return self.map_rows(function).mean()

    def get_feature_quantile(self, fraction: float) -> Tensor:
        """Return the quantile `fraction` of all elements of the features."""
        if fraction not in self._quantiles:
            self._quantiles[fraction] = compute_quantile(self.features, fraction).to(self.device)
        return self._quantiles[fraction]

    @cached_property
    def moments(self) -> Moments:
        """The float64 moments of the features, on the device."""
        return self._compute_moments(lambda features: features)

    @cached_property
    def unit_moments(self) -> Moments:
        """The moments of the L2-normalized features."""
        return self._compute_moments(normalize)

    def _compute_moments(self, transform: Callable[[Tensor], Tensor]) -> Moments:
        width, labels = self.features.shape[1], self.labels.to(self.device)
        sums, outer_product_sums = (
            torch.zeros(size, width, dtype=torch.float64, device=self.device) for size in (self.num_classes, width)
        )
        for chunk_labels, rows in zip(labels.split(CHUNK_SIZE), self.features.split(CHUNK_SIZE), strict=True):
            features = transform(rows.to(self.device, torch.float64))
            sums.index_add_(0, chunk_labels, features)
            outer_product_sums.addmm_(features.T, features)
        counts = labels.bincount(minlength=self.num_classes)
        class_means, mean = sums / counts.clamp(min=1)[:, None], sums.sum(dim=0) / len(labels)
        pooled_covariance = (outer_product_sums - sums.T @ class_means) / len(labels)
        return Moments(
            counts, class_means, mean, outer_product_sums / len(labels) - mean.outer(mean), pooled_covariance
        )


def compute_quantile(values: Tensor, fraction: float) -> Tensor:
    """Return the quantile `fraction` of all elements. `torch.quantile` is limited to 2^24 elements."""
    return torch.tensor(np.quantile(values.numpy(force=True), fraction), dtype=torch.float64, device=values.device)
