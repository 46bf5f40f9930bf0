"""Compares `--recipe fast` with the paper's recipe: time, accuracy, near and far detection, and robustness.

Flags of `fastjig train` apply to every run. Held-out classes count as near outliers. Finished runs are skipped.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import alterations
from fastjig import Detector, UserError
from fastjig.cli.parser import add_settings
from fastjig.config.resolver import resolve_settings
from fastjig.config.settings import Settings, get_setting_specs
from fastjig.data.run_data import RunData
from fastjig.evaluation.dataset_descriptions import HOLDOUT_DATASET
from fastjig.report.tables import Table, format_percent
from fastjig.report.terminal import print_table
from fastjig.runtime.hardware import get_default_device
from fastjig.storage.atomic_io import read_json
from fastjig.storage.run_directory import RunDirectory
from fastjig.workflows.training import run_training
from fastjig_pipelines.dataset_names import get_display_name
from fastjig_pipelines.sources.images import ImageDataset
from timing import add_json_argument, write_results

RECIPES: dict[str, dict[str, Any]] = {
    "fast": {"method": "jigsaw", "recipe": "fast"},
    "fast-with-mosaics": {"method": "jigsaw", "recipe": "fast", "puzzle_type": "mosaic"},
    "paper-jigsaw": {"method": "jigsaw", "recipe": "paper"},
    "paper-baseline": {"method": "baseline", "recipe": "paper"},
}
ALTERATIONS = {"unaltered": Image.Image.copy, **alterations.ALTERATIONS}


def measure_acceptance(detector: Detector, images: ImageDataset, alter: Callable[[Image.Image], Image.Image]) -> float:
    photos = (Image.fromarray(images.read(index).expand(-1, -1, 3).numpy()) for index in range(len(images)))
    return float(np.mean([not record["unknown"] for record in detector.stream(map(alter, photos))]))


def measure_run(settings: Settings, altered: bool) -> dict[str, Any]:
    run_training(settings)
    run_directory = RunDirectory(Path(settings.out))
    results = read_json(run_directory.results)
    measurements = {key: results[key] for key in ("accuracy", "score", "ood")}
    measurements["seconds"] = sum(entry["seconds"] for entry in run_directory.read_history())
    if altered:
        detector, test_images = Detector.load(run_directory.path), RunData(settings, get_default_device()).splits.test
        measurements["accepted"] = {
            name: measure_acceptance(detector, test_images, alter) for name, alter in ALTERATIONS.items()
        }
    return measurements


def summarize_runs(runs: list[dict[str, Any]], near: list[str], far: list[str]) -> dict[str, Any]:
    """Return each metric by seed, for the detector's score and for the best score on these sets (optimistic)."""

    def average_sets(sets: list[str], score: str, metric: str) -> list[float]:
        return [float(np.mean([result["ood"][name][score][metric] for name in sets])) for result in runs]

    def summarize_detection(score: str) -> dict[str, Any]:
        metrics = {"near AUROC": average_sets(near, score, "auroc"), "far AUROC": average_sets(far, score, "auroc")}
        metrics["far FPR95"] = average_sets(far, score, "fpr95")
        return {"score": score} | metrics | {f"{name} FPR95": average_sets([name], score, "fpr95") for name in far}

    best = max(
        runs[0]["ood"][far[0]],
        key=lambda score: sum(average_sets(near, score, "auroc") + average_sets(far, score, "auroc")),
    )
    return {key: [result[key] for result in runs] for key in ("seconds", "accuracy")} | {
        "own": summarize_detection(runs[0]["score"]),
        "best": summarize_detection(best),
        "accepted": {name: [result["accepted"][name] for result in runs] for name in runs[0].get("accepted", ())},
    }


def print_summaries(summaries: dict[str, dict[str, Any]]) -> None:
    first = next(iter(summaries.values()))
    metrics = [key for key in first["own"] if key != "score"]
    rows = [
        [
            name,
            f"{result[selection]['score']} ({selection})",
            f"{np.mean(result['seconds']):.0f}",
            format_percent(result["accuracy"]),
        ]
        + [format_percent(result[selection][key]) for key in metrics]
        for name, result in summaries.items()
        for selection in ("own", "best")
    ]
    print_table(Table("Recipes, in percent", ["Run", "Score", "Training s", "Accuracy", *metrics], rows, 2))
    if first["accepted"]:
        rows = [[name, *map(format_percent, result["accepted"].values())] for name, result in summaries.items()]
        print_table(Table("In-distribution test images accepted, in percent", ["Run", *ALTERATIONS], rows, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--near", nargs="+", default=[], help="near outliers, as names or paths")
    parser.add_argument("--far", nargs="+", required=True, help="far outliers")
    parser.add_argument("--altered", action="store_true", help="also predict on altered ID test images")
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/recipes"))
    add_json_argument(parser)
    shared_names = [name for name in get_setting_specs() if name not in ("seed", "out", "method", "recipe", "ood")]
    add_settings(parser, shared_names)
    arguments = parser.parse_args()
    flags = {name: getattr(arguments, name) for name in shared_names} | {"ood": arguments.near + arguments.far}
    flags |= {"data": arguments.data or "cifar100", "scores": arguments.scores or ["all"]}
    data, device = get_display_name(flags["data"]), get_default_device()
    near = [*map(get_display_name, arguments.near), *[HOLDOUT_DATASET] * bool(arguments.holdout_classes)]
    if not near:
        parser.error("give --near or --holdout-classes")

    summaries = {}
    for name in arguments.only:
        runs = [
            measure_run(
                resolve_settings(**flags, **RECIPES[name], seed=seed, out=arguments.out / f"{data}-{name}-{seed}"),
                arguments.altered,
            )
            for seed in arguments.seeds
        ]
        summaries[name] = summarize_runs(runs, near, list(map(get_display_name, arguments.far)))
    print_summaries(summaries)
    write_results(arguments.json, device, {"seeds": arguments.seeds, "near": near, "recipes": summaries})


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"recipes.py: {error}")
