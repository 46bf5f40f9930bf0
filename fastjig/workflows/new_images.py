"""Applies a finished detector to new images, without the copies of images that it was trained on."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from fastjig.config.resolver import get_default_data_root, resolve_data_path
from fastjig.data.run_data import split_source
from fastjig.data.run_fingerprints import RunFingerprints
from fastjig.data.warm_start import find_training_fingerprints
from fastjig.inference.calibration import require_supported_keep
from fastjig.inference.detector import Detector
from fastjig_pipelines.errors import UserError
from fastjig_pipelines.factory import PipelineFactory
from fastjig_pipelines.sources.duplicates import group_sets, select_distinct
from fastjig_pipelines.sources.images import ImageDataset
from fastjig_pipelines.sources.perceptual_hash import NO_HASHES, hash_fingerprints

logger = logging.getLogger(__name__)


def resolve_source(data: Any) -> str:
    """Return the source for a string, which can be a dataset name, or for a path object, which cannot."""
    return resolve_data_path(data if isinstance(data, str) else str(Path(data).expanduser().absolute()))


def resolve_data_root(data_root: str | os.PathLike[str] | None) -> Path:
    return Path(data_root or get_default_data_root()).expanduser()


def load_known_fingerprints(file: Path, candidates: np.ndarray, deduplicate: bool) -> RunFingerprints | None:
    """Return `find_training_fingerprints` for the new images' fingerprints `candidates`. Log a warning for None."""
    if (fingerprints := find_training_fingerprints(file, split_source, lambda: candidates, not deduplicate)) is None:
        logger.warning(f"{file} does not identify its training images, so they are not excluded: give only new images")
    return fingerprints


def score_images(detector: Detector, images: ImageDataset, data_root: Path, title: str) -> list[np.ndarray]:
    """Return the (N,) scores and the (N,) predicted class indices."""
    factory = PipelineFactory(detector.network.device, data_root / "packed")
    pipeline = factory.open_for_evaluation(images, detector.preprocessing.canvas)
    return [values.numpy() for values in detector.compute_scores(pipeline, title)]


def score_calibration_images(
    detector: Detector,
    images: ImageDataset,
    fingerprints: np.ndarray,
    source: str,
    stored: RunFingerprints,
    keep: float,
    data_root: Path,
    deduplicate: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores of the distinct, unseen `images`, and a mask of the test images that are not among them.

    `fingerprints` has a row for each image. The hashes of the images that are used are added to `detector`.
    """
    indices, test_mask = _select_unseen(fingerprints, stored, deduplicate)
    if not len(indices):
        raise UserError(f"every image of {source} was trained on or is of a held-out class: give new images")
    require_supported_keep(keep, len(indices))
    scores = score_images(detector, images.select_subset(indices, images.labels[indices]), data_root, "Scoring")[0]
    hashes = [detector.image_hashes.get("calibration", NO_HASHES), hash_fingerprints(fingerprints[indices])]
    detector.image_hashes = detector.image_hashes | {"calibration": np.unique(np.concatenate(hashes), axis=0)}
    return scores, test_mask


def _select_unseen(
    fingerprints: np.ndarray, stored: RunFingerprints, deduplicate: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of distinct images that the run did not train on, and a mask of the other test images."""
    groups, train_groups, holdout_groups, test_groups = group_sets(
        fingerprints, stored.train, stored.holdout, stored.test, exact=not deduplicate
    )
    unseen = np.flatnonzero(~np.isin(groups, np.concatenate([train_groups, holdout_groups])))
    indices = unseen[select_distinct(groups[unseen])]
    if len(indices) and (seen_count := len(groups) - len(unseen)):
        logger.warning(
            f"Excluding {seen_count:,} images that are near-duplicates of training images or of held-out ones"
        )
    if repeated_count := len(unseen) - len(indices):
        logger.warning(f"Excluding {repeated_count:,} images that are near-duplicates of another calibration image")
    return indices, ~np.isin(test_groups, groups[indices])
