"""Identifies the images that the detector of `--weights` was trained on, which a new run must not evaluate on."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from fastjig.config.resolver import load_finished_run
from fastjig.config.settings import Settings
from fastjig.data.run_fingerprints import RunFingerprints, load_detector_fingerprints
from fastjig.storage.atomic_io import read_json
from fastjig.storage.detector_file import find_run_directory, read_detector_description
from fastjig_pipelines.errors import UserError, format_truncated_list
from fastjig_pipelines.sources import open_source
from fastjig_pipelines.sources.fingerprints import compute_fingerprints
from fastjig_pipelines.sources.images import Source
from fastjig_pipelines.sources.splits import Splits

logger = logging.getLogger(__name__)

type SplitFunction = Callable[[Settings, Source], Splits]


def find_training_fingerprints(
    file: Path, split_source: SplitFunction, get_candidates: Callable[[], np.ndarray], exact: bool = False
) -> RunFingerprints | None:
    """Return the result of `load_detector_fingerprints`, or else the fingerprints of the run's data, or else None."""
    return load_detector_fingerprints(file, get_candidates, exact) or _recompute_fingerprints(file, split_source)


def load_earlier_fingerprints(file: Path, source: Source, split_source: SplitFunction) -> np.ndarray:
    """Return the fingerprints of the images that the detector in `file` was trained on.

    If they are unknown, those of its classes in the training split of the new `source` are returned.
    """

    def compute_candidates() -> np.ndarray:
        return np.concatenate(list(map(compute_fingerprints, source.splits.values())))

    if fingerprints := find_training_fingerprints(file, split_source, compute_candidates):
        return fingerprints.train
    logger.warning(
        f"{file} does not identify its training images, so every image of its classes in the training split counts "
        "as trained on, and no other image does"
    )
    known_source = _select_classes(source, read_detector_description(file)["classes"])
    return compute_fingerprints(known_source.splits["train"])


def require_unseen_holdout(file: Path, holdout_classes: Sequence[str]) -> None:
    if names := sorted(set(holdout_classes) & set(read_detector_description(file)["classes"])):
        raise UserError(
            f"--holdout-classes selects {format_truncated_list(names)}, which {file} was trained on, so they are not "
            "outliers: remove --holdout-classes or --weights"
        )


def _recompute_fingerprints(file: Path, split_source: SplitFunction) -> RunFingerprints | None:
    """Repeat the splits of a run that stored no fingerprints, if its data has at most gained classes."""
    if (run_directory := find_run_directory(file)) is None:
        return None
    try:
        settings, results = load_finished_run(run_directory.path)[1], run_directory.read_results()
        source = open_source(settings.data.source, Path(settings.data.root))
        classes = [*results["classes"], *results["holdout_classes"]]
        has_same_classes = set(source.classes) == set(classes)
        splits = split_source(settings, source if has_same_classes else _select_classes(source, classes))
    except UserError:
        return None
    if has_same_classes:
        is_unchanged = splits.compute_checksum() == read_json(run_directory.config)["data_checksum"]
    else:  # the checksum covers the added classes too
        sizes = {"train": len(splits.train), "test": len(splits.test)}
        is_unchanged = sizes.items() <= results["images"].items()
    return RunFingerprints.compute(splits, None) if is_unchanged else None


def _select_classes(source: Source, classes: Sequence[str]) -> Source:
    class_mask = np.isin(source.classes, classes)
    new_labels, splits = np.cumsum(class_mask) - 1, {}
    for name, images in source.splits.items():
        indices = np.flatnonzero(class_mask[images.labels])
        splits[name] = images.select_subset(indices, new_labels[images.labels[indices]])
    return Source([name for name, is_selected in zip(source.classes, class_mask, strict=True) if is_selected], splits)
