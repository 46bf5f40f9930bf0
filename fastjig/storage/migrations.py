"""Upgrades the content of earlier format versions, in memory. Every rule about an old version belongs here."""

from pathlib import Path
from typing import Any

import numpy as np

from fastjig import metrics
from fastjig.storage.atomic_io import read_json
from fastjig_pipelines.dataset_names import TRAINABLE_DATASETS, find_dataset_name
from fastjig_pipelines.errors import UserError

# Settings that version 1 lacks, each with the value that gives version 1's behavior.
VERSION_1_SETTINGS: dict[str, Any] = {
    "head_init": "random",
    "classifier": "trained",
    "trainable_blocks": None,
    "puzzle_type": "permutation",
    "deduplicate": False,
    "max_reserve": 0,
    "covariance_shrinkage": 0.0,
    "vim_subspace": "half",
    "featurenorm_last_block": False,
    "interpolation": "bilinear",
    "reduce_jpeg": False,
    "decoding_version": 1,
}
# The subset that applies only to the version 1 run itself: `--config` does not copy them to a new run.
UNSAFE_VERSION_1_SETTINGS = frozenset({"decoding_version", "deduplicate", "max_reserve"})
# Settings whose default has changed, each with the value that it had in version 1.
VERSION_1_DEFAULTS: dict[str, Any] = {
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
    "image_size": 224,
    "knn_k": 50,
    "cider_momentum": 0.5,
}
# The same for the fast recipe.
VERSION_1_FAST_DEFAULTS: dict[str, Any] = {
    "model": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "lr": 5e-4,
    "head_lr_factor": 10,
    "stem_lr_factor": 0.12,
    "score": "joint",
    "scores": ["joint", "thresholded_norm", "msp", "energy", "mahalanobis++"],
    "puzzle_share": 0.125,
    "puzzle_weight": 0.1,
    "penalty": "relu-norm",
    "grid": 8,
}
VERSION_1_SCORES = ("thresholded_norm", "msp", "energy", "odin")  # by default, after the detector's own
ZERO_SUFFIX_BYTES = 4096


def is_version_1(content: dict[str, Any]) -> bool:
    return content.get("format_version") == 1


def _get_version_1_score_settings(dataset_name: str | None) -> dict[str, Any]:
    """Return the hyperparameters that version 1's scores selected by dataset name."""
    common = {"knn_k": 50, "vim_subspace": "published"} if dataset_name in TRAINABLE_DATASETS else {}
    cifar = {"line_weight_quantile": 0.9, "line_clip": 1.0}
    by_dataset = {"cifar10": cifar | {"bats_lambda": 3.25, "line_feature_quantile": 0.9}, "cifar100": cifar}
    return common | by_dataset.get(dataset_name or "", {})


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a run's `config.json` in the current format. Its `format_version` stays that of the file."""
    if not is_version_1(config):
        return config
    if config.get("method") != "oe":  # the other methods ignored it
        config = {name: value for name, value in config.items() if name != "oe_data"}
    added = VERSION_1_SETTINGS | _get_version_1_score_settings(find_dataset_name(str(config.get("data"))))
    defaults = [name for name, value in VERSION_1_DEFAULTS.items() if config.get(name) == value]
    if config.get("scores") == list(dict.fromkeys([str(config.get("score")), *VERSION_1_SCORES])):
        defaults.append("scores")
    if config.get("recipe") == "fast":
        defaults += [name for name, value in VERSION_1_FAST_DEFAULTS.items() if config.get(name) == value]
        defaults += ["epochs", "batch_size"]  # derived from the image count, which the config lacks
    # Version 1 stored what `auto` chose on its machine. fp32 runs everywhere, so it stays.
    runtime = {name: config[name] for name in ("precision", "pipeline", "compile") if name in config}
    automatic = {"precision": "fp32" if runtime.get("precision") == "fp32" else "auto", "pipeline": "auto"}
    metadata = {"runtime": runtime, "defaults": [*defaults, *(added.keys() - config.keys())], "inputs": {}}
    return added | config | {name: automatic.get(name) for name in runtime} | metadata


def remove_orphaned_arrays[Array](arrays: dict[str, Array], results: dict[str, Any]) -> dict[str, Array]:
    """Drop arrays of data sets that `results` does not describe, which a killed version 1 evaluation left."""
    return {key: array for key, array in arrays.items() if key.partition("/")[0] in results["sets"]}


def find_version_1_calibration_scores(results: dict[str, Any], scores: dict[str, np.ndarray]) -> np.ndarray | None:
    """Return the sorted scores that set the threshold of `results`. Version 1 stored them only as test scores."""
    test_scores = scores.get(f"id/{results['score']}", ())
    if results["acceptance"] is not None or len(test_scores) != results["images"]["calibration"]:
        return None
    is_match = metrics.acceptance_threshold(test_scores, results["keep"]) == results["threshold"]
    return np.sort(test_scores) if is_match else None


def migrate_detector(description: dict[str, Any], file: Path) -> dict[str, Any]:
    """Return the description of the detector in `file` in the current format."""
    if not is_version_1(description) or not isinstance(description.get("architecture"), dict):
        return description
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - ZERO_SUFFIX_BYTES))
        if not any(stream.read()):  # there is no checksum, but a truncated, preallocated copy ends in zeros
            raise UserError(f"{file} is damaged: its last {ZERO_SUFFIX_BYTES} bytes are zero. Restore it")
    description = description | {"architecture": {"timm_logits": False} | description["architecture"]}
    match description:
        case {"preprocessing": {"canvas": [height, width, False]}} if _was_trained_with_crop(description, file.parent):
            return description | {"preprocessing": description["preprocessing"] | {"canvas": [height, width, True]}}
    return description


def _was_trained_with_crop(description: dict[str, Any], directory: Path) -> bool:
    """Version 1 stored `crop` as false in the detector whenever training used the resident pipeline."""
    if not (directory / "config.json").is_file():
        return False
    config, architecture = read_json(directory / "config.json"), description["architecture"]
    if not is_version_1(config) or any(config.get(key) != architecture.get(key) for key in ("model", "image_size")):
        return False  # it describes another run
    results = read_json(directory / "results.json") if (directory / "results.json").is_file() else {}
    match results:
        case {"sets": {"id": {"canvas": [_, _, crop]}}}:  # packed data has a fixed crop, regardless of --resize
            return bool(crop)
    return config.get("resize") == "crop"
