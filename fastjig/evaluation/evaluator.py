"""Scores data sets and adds the metrics to a run's results, after training and in `evaluate_run`."""

import numpy as np
import torch

from fastjig import metrics
from fastjig.config.settings import Settings
from fastjig.data.run_data import RunData, open_pipelines
from fastjig.evaluation.chance import compute_chance_accuracy
from fastjig.evaluation.dataset_descriptions import ID_DATASET
from fastjig.evaluation.dataset_loader import EvaluationDataset
from fastjig.evaluation.dataset_resolver import DatasetResolver
from fastjig.evaluation.results import PREDICTIONS_KEY, EvaluationResults, SuiteGroup
from fastjig.evaluation.scorer import Scorer
from fastjig.models.network import Outputs
from fastjig_pipelines import rng
from fastjig_pipelines.base import Pipeline
from fastjig_pipelines.canvas import Canvas

# The size of each data set's entries in `details.npz`.
ID_SAMPLE_COUNT, OOD_SAMPLE_COUNT, WORST_IMAGE_COUNT, THUMBNAIL_CANVAS = 600, 150, 12, Canvas(96, 96)
MISCLASSIFIED_IMAGE_COUNT = 48
OUTLIER_FEATURES_KEY = f"{ID_DATASET}/known_outlier_features"  # of --oe-data, so that later fits do not need it


def has_fast_half_precision(device: torch.device, precision: str) -> bool:
    return device.type == "cuda" and precision != "fp32"


class Evaluator:
    """Updates `results` in place. Scores that `results` already has are not computed again."""

    def __init__(self, settings: Settings, data: RunData, scorer: Scorer, results: EvaluationResults) -> None:
        self.settings, self.data, self.scorer, self.results = settings, data, scorer, results
        self.test_outputs: Outputs | None = None  # if the test split was scored in one chunk
        self.half_precision = has_fast_half_precision(scorer.network.device, settings.runtime.precision)

    def fit_scores(self, training_pipeline: Pipeline | None = None) -> None:
        """Fit the scores that have no state yet. Without `training_pipeline`, open the training split on demand."""

        def open_training_data() -> tuple[Pipeline, np.ndarray]:
            images, canvas = self.data.splits.train, self.scorer.inference.preprocessing.canvas
            return training_pipeline or self.data.pipeline_factory.open_for_evaluation(images, canvas), images.labels

        scorer, details = self.scorer, self.results.details
        if training_pipeline is not None and (outliers := self.data.score_outliers) is not None:
            pipeline = self.data.pipeline_factory.open_for_evaluation(outliers, training_pipeline.canvas)
            details[OUTLIER_FEATURES_KEY] = scorer.inference.compute_outputs(scorer.network, pipeline).features.numpy()
        scorer.fit(open_training_data, details.get(OUTLIER_FEATURES_KEY), self.half_precision)

    def evaluate(self, resolver: DatasetResolver) -> None:
        """Apply the fitted scores to the data sets of `resolver`, and compute the metrics and the suite means."""
        results = self.results
        pipelines = open_pipelines(resolver.get_pipeline_openers())
        for name, dataset in resolver.datasets.items():
            results.datasets[name] = dataset.description
            self._score_dataset(name, dataset, pipelines[name])
            if dataset.duplicate_count:
                results.ood_duplicate_counts[name] = dataset.duplicate_count
        for name, dataset in resolver.datasets.items():
            if id_dataset := dataset.description.id_dataset:
                self._compute_metrics(name, id_dataset)
        for suite_name, groups in resolver.suites.items():
            self._merge_suite(suite_name, groups)
        for protocols in results.suites.values():
            for group in (group for groups in protocols.values() for group in groups.values()):
                self._compute_group_mean(group)
        reasons = results.missing_datasets | resolver.missing_datasets
        results.missing_datasets = {name: reason for name, reason in reasons.items() if name not in results.ood_metrics}
        results.skipped_scores |= self.scorer.skipped

    def _score_dataset(self, name: str, dataset: EvaluationDataset, pipeline: Pipeline) -> None:
        scorer, results = self.scorer, self.results
        score_names = [score_name for score_name in scorer.scores if f"{name}/{score_name}" not in results.scores]
        classify = name == ID_DATASET and PREDICTIONS_KEY not in results.details
        id_scores = None  # in-distribution images stay in float32, because they can set the threshold
        if self.half_precision and (id_dataset := dataset.description.id_dataset):
            keys = {score_name: f"{id_dataset}/{score_name}" for score_name in score_names}
            id_scores = {score_name: results.scores[key] for score_name, key in keys.items() if key in results.scores}
        values, outputs, predictions, known_predictions = scorer.score_dataset(
            name, pipeline, score_names, classify, id_scores
        )
        results.scores |= {f"{name}/{score_name}": scores for score_name, scores in values.items()}
        if f"{name}/features" not in results.details and f"{name}/{results.score_name}" in results.scores:
            self._store_details(name, dataset, pipeline, outputs)
        if not classify or predictions is None or known_predictions is None:
            return
        labels, self.test_outputs = dataset.images.labels, outputs
        if results.accuracy is None:
            # As in the papers, a prediction of the extra class counts as wrong.
            results.accuracy = metrics.accuracy(predictions, labels)
            results.chance_accuracy = compute_chance_accuracy(predictions.numpy(), labels)
        results.details |= {f"{name}/labels": labels, PREDICTIONS_KEY: known_predictions.numpy()}
        # The highest scores come first, because the detector accepts those images.
        indices = np.flatnonzero(known_predictions.numpy() != labels)
        order = (-results.scores[f"{name}/{results.score_name}"][indices]).argsort(kind="stable")
        self._store_thumbnails(f"{name}/misclassified", dataset, indices[order[:MISCLASSIFIED_IMAGE_COUNT]])

    def _store_details(
        self, name: str, dataset: EvaluationDataset, pipeline: Pipeline, outputs: Outputs | None
    ) -> None:
        """Store a sample of features, and thumbnails of the worst-scored images. `outputs` saves a forward pass."""
        scorer, details = self.scorer, self.results.details

        def store_sample(prefix: str, sample_count: int, grid: int = 1) -> None:
            indices = np.sort(rng.shuffle_indices(("details",), len(pipeline))[:sample_count])
            if outputs is None or grid > 1:
                features, logits = scorer.inference.compute_outputs(scorer.network, pipeline, None, indices, grid)
            else:
                features, logits = (values[indices] for values in outputs)
            details[f"{prefix}/features"] = features.numpy()
            details[f"{prefix}/confidence"] = logits.softmax(dim=1)[:, : scorer.num_classes].amax(dim=1).numpy()
            details[f"{prefix}/sample_labels"] = dataset.images.labels[indices]

        store_sample(name, ID_SAMPLE_COUNT if name == ID_DATASET else OOD_SAMPLE_COUNT)
        if name == ID_DATASET:
            store_sample(f"{name}/puzzles", OOD_SAMPLE_COUNT, min(3, scorer.inference.preprocessing.size))
        scores, description = self.results.scores[f"{name}/{self.results.score_name}"], dataset.description
        worst_indices = (-scores if description.id_dataset else scores).argsort(kind="stable")[:WORST_IMAGE_COUNT]
        self._store_thumbnails(name, dataset, worst_indices)

    def _store_thumbnails(self, prefix: str, dataset: EvaluationDataset, indices: np.ndarray) -> None:
        """Store `indices`, and the pixels and names of those images."""
        canvas = THUMBNAIL_CANVAS._replace(decoding=dataset.description.canvas.decoding)
        base_indices = dataset.images.get_base_dataset()[1]
        names = [dataset.images.get_path(index) or f"image {base_indices[index]}" for index in indices]
        self.results.details |= {
            f"{prefix}/worst": indices,
            f"{prefix}/thumbnails": dataset.images.gather(indices, canvas).numpy(),
            f"{prefix}/names": np.array(names, str),
        }

    def _compute_metrics(self, name: str, id_dataset: str) -> None:
        scores, metrics_by_score = self.results.scores, self.results.ood_metrics.setdefault(name, {})
        for score_name in self.scorer.scores:
            id_scores, ood_scores = scores[f"{id_dataset}/{score_name}"], scores[f"{name}/{score_name}"]
            metrics_by_score[score_name] = metrics.detection_metrics(id_scores, ood_scores)

    def _merge_suite(self, suite_name: str, groups: dict[str, SuiteGroup]) -> None:
        """A stored group is replaced only by one with at least as many data sets."""
        stored = self.results.suites.setdefault(suite_name, {}).setdefault(self.settings.evaluation.protocol, groups)
        for group_name, group in groups.items():
            if len(group.dataset_names) >= len(stored[group_name].dataset_names):
                stored[group_name] = group

    def _compute_group_mean(self, group: SuiteGroup) -> None:
        members = [] if group.missing_names else [self.results.ood_metrics[name] for name in group.dataset_names]
        group.mean_metrics = {
            score_name: {key: float(np.mean([member[score_name][key] for member in members])) for key in values}
            for score_name, values in (members[0] if members else {}).items()
            if all(score_name in member for member in members)
        }
