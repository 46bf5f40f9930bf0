"""Fits scores and applies them. All scores without a custom forward pass share one pass over a data set."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastjig.config.registry import SCORES
from fastjig.inference.calibration import fit_temperature
from fastjig.inference.output_chunks import LOGITS_PER_CHUNK, iterate_output_chunks
from fastjig.inference.runner import InferenceRunner
from fastjig.metrics import fpr95
from fastjig.models.network import Forward, Network, Outputs
from fastjig.scores.base import Score, ScoreNotApplicableError, build_score
from fastjig.scores.known_outliers import OutlierAwareScore
from fastjig.scores.statistics import TrainingStatistics
from fastjig_pipelines import rng
from fastjig_pipelines.base import Pipeline
from fastjig_pipelines.errors import UserError

logger = logging.getLogger(__name__)


TRAINING_SAMPLE_COUNT, TEMPERATURE_SAMPLE_COUNT = 1024, 5000
MIN_HALF_PRECISION_COUNT = 5000  # smaller sets take little time in float32
CRITICAL_RANK_FRACTION = 0.005  # of the outliers, on each side of a threshold


class ScoredDataset(NamedTuple):
    values: dict[str, np.ndarray]
    outputs: Outputs | None  # of the shared pass, if one was made and it fit in one chunk
    predictions: Tensor | None  # the index of each image's largest logit, if that pass was made
    known_predictions: Tensor | None  # the same without the extra class, as in `Detector.predict`


def select_critical_outliers(id_scores: np.ndarray, ood_scores: np.ndarray) -> np.ndarray:
    """Return the indices of the outliers that rank next to the threshold of either definition of FPR95."""
    order, count = ood_scores.argsort(), len(ood_scores)
    ranks = round((1 - fpr95(id_scores, ood_scores)) * count), round(0.95 * count)
    radius = math.ceil(CRITICAL_RANK_FRACTION * count)
    return np.concatenate([order[max(0, rank - radius) : rank + radius] for rank in ranks])


class Scorer:
    """Runs in float32 by default, regardless of the training precision, so that a threshold is valid on any device.

    `names` are score names, or "all" for every score that applies to `network`. `configs` has each score's config.
    """

    def __init__(
        self,
        network: Network,
        inference: InferenceRunner,
        num_classes: int,
        names: Sequence[str],
        configs: Mapping[str, Any],
    ) -> None:
        self.network, self.inference, self.num_classes = network, inference, num_classes
        self.scores: dict[str, Score] = {}
        self.skipped: dict[str, str] = {}
        for name in dict.fromkeys((*names, *SCORES) if "all" in names else names):
            try:
                if name != "all":
                    self.scores[name] = build_score(name, network, num_classes, configs[name])
            except ScoreNotApplicableError as error:
                if name in names:
                    raise UserError(f"the {name} score does not apply to this model: {error}") from None
                self.skipped[name] = str(error)
                logger.warning(f"Leaving out {name}: {error}")

    def fit(
        self,
        open_training: Callable[[], tuple[Pipeline, np.ndarray]],
        outlier_features: np.ndarray | None = None,
        half_precision: bool = False,
    ) -> None:
        """Fit the scores that need it. `open_training` returns the pipeline and labels, and is called only then.

        `outlier_features` are the (M, width) features of known outliers, for the scores that can use them.
        `half_precision` permits float16.
        """
        unfitted_scores = [score for score in self.scores.values() if score.needs_fit]
        outlier_aware_scores = [
            score
            for score in self.scores.values()
            if outlier_features is not None and isinstance(score, OutlierAwareScore) and not score.state
        ]
        if unfitted_scores or outlier_aware_scores:
            pipeline, labels = open_training()
            sample_indices = np.sort(rng.shuffle_indices(("fitting",), len(labels))[:TRAINING_SAMPLE_COUNT])

            def compute_sample_outputs(forward: Forward, puzzles: bool) -> Outputs:
                grid = 3 if puzzles else 1
                return self.inference.compute_outputs(forward, pipeline, "Comparing with puzzles", sample_indices, grid)

            network = self.network
            half_precision &= self._supports_half_precision([*unfitted_scores, *outlier_aware_scores], len(labels))
            statistics = TrainingStatistics(
                torch.from_numpy(labels),
                self.num_classes,
                network.device,
                lambda: self._iterate_finite_outputs(
                    network, pipeline, "Fitting the scores", len(labels), half_precision
                ),
                compute_sample_outputs,
                network.get_feature_classifier(),
            )
            for score in unfitted_scores:
                score.fit_state(statistics)
            for score in outlier_aware_scores:
                score.fit_outliers(statistics, torch.as_tensor(outlier_features))

    def score_dataset(
        self,
        name: str,
        pipeline: Pipeline,
        names: Iterable[str],
        classify: bool = False,
        id_scores: Mapping[str, np.ndarray] | None = None,
    ) -> ScoredDataset:
        """Apply the scores `names` to every image of `pipeline`. `name` is shown in the progress bar.

        With `classify`, the shared pass is made even if no score needs it. For outliers, the `id_scores` that each
        score is compared with permit float16. The images that decide FPR95 are then scored again in float32.
        """
        value_chunks: dict[str, list[Tensor]] = {score_name: [] for score_name in names}
        shared_names = [score_name for score_name in value_chunks if not self.scores[score_name].needs_custom_forward]
        predictions: list[Tensor] = []
        known_predictions: list[Tensor] = []
        outputs = None
        id_scores = id_scores or {}
        half_precision = bool(shared_names) and id_scores.keys() >= set(shared_names)
        half_precision &= self._supports_half_precision(map(self.scores.__getitem__, shared_names), len(pipeline))
        shared_chunks = self._iterate_finite_outputs(
            self.network, pipeline, f"Scoring {name}", half_precision=half_precision
        )
        for chunk in shared_chunks if classify or shared_names else ():
            outputs = None if predictions else chunk
            predictions.append(chunk.logits.argmax(dim=1))
            known_predictions.append(chunk.logits[:, : self.num_classes].argmax(dim=1))
            for score_name in shared_names:
                value_chunks[score_name].append(self.scores[score_name](chunk))
        for score_name in value_chunks:
            if (score := self.scores[score_name]).needs_custom_forward:
                chunks = self._iterate_finite_outputs(score.custom_forward, pipeline, f"Scoring {name}, {score_name}")
                value_chunks[score_name] += map(score, chunks)
        values = {score_name: torch.cat(chunks).numpy() for score_name, chunks in value_chunks.items()}
        if half_precision:
            critical_indices = [select_critical_outliers(id_scores[key], values[key]) for key in shared_names]
            indices = np.unique(np.concatenate(critical_indices))
            exact_outputs = self.inference.compute_outputs(self.network, pipeline, None, indices)
            for score_name in shared_names:
                values[score_name][indices] = self.scores[score_name](exact_outputs).numpy()
        if not predictions:
            return ScoredDataset(values, None, None, None)
        return ScoredDataset(values, outputs, torch.cat(predictions), torch.cat(known_predictions))

    def fit_temperature(self, pipeline: Pipeline, labels: np.ndarray, outputs: Outputs | None) -> float:
        """Return the temperature for a sample of the images of `pipeline`. Their `outputs` save a forward pass."""
        sample_count = min(TEMPERATURE_SAMPLE_COUNT, max(1, LOGITS_PER_CHUNK // self.network.architecture.outputs))
        indices = np.sort(rng.shuffle_indices(("temperature",), len(labels))[:sample_count])
        if outputs is None:
            logits = self.inference.compute_outputs(self.network, pipeline, "Fitting the temperature", indices).logits
        else:
            logits = outputs.logits[indices]
        return fit_temperature(logits[:, : self.num_classes], labels[indices])

    def _supports_half_precision(self, scores: Iterable[Score], image_count: int) -> bool:
        """A discriminant's whitening amplifies rounding errors, as do the scores that whiten features themselves."""
        is_stable = self.network.discriminant is None and all(score.supports_half_precision for score in scores)
        return is_stable and image_count >= MIN_HALF_PRECISION_COUNT

    def _iterate_finite_outputs(
        self,
        forward: Forward,
        pipeline: Pipeline,
        title: str,
        image_count: int | None = None,
        half_precision: bool = False,
    ) -> Iterator[Outputs]:
        inference = replace(self.inference, half_precision=half_precision)
        for chunk in iterate_output_chunks(inference, self.network, pipeline, title, forward, image_count):
            if not chunk.logits.sum(dim=1).isfinite().all():
                raise UserError("training diverged: the network's outputs are not finite. Try a lower --lr")
            yield chunk
