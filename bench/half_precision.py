"""The change in a run's metrics when its outliers are scored in float16, as a GPU does on large sets.

On a CPU, autocast approximates a GPU's rounding, and is slower than float32.
"""

import argparse
from pathlib import Path

from fastjig import Detector, metrics
from fastjig.config.resolver import get_default_data_root, resolve_settings
from fastjig.evaluation.dataset_descriptions import ID_DATASET
from fastjig.evaluation.scorer import MIN_HALF_PRECISION_COUNT, Scorer
from fastjig.inference.runner import InferenceRunner
from fastjig.report.tables import Table
from fastjig.report.terminal import print_table
from fastjig.storage.array_io import read_arrays
from fastjig.storage.run_directory import RunDirectory
from fastjig_pipelines.resident import ResidentPipeline
from fastjig_pipelines.sources import open_unlabeled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run")
    parser.add_argument("outliers", nargs="+", help=f"names or paths; the first {MIN_HALF_PRECISION_COUNT} are used")
    arguments = parser.parse_args()
    detector, stored_scores = Detector.load(arguments.run), read_arrays(RunDirectory(arguments.run).scores)
    network, canvas = detector.network, detector.preprocessing.canvas
    configs = resolve_settings(arguments.run).score_configs
    scorer = Scorer(network, InferenceRunner(detector.preprocessing), len(detector.classes), ["msp", "energy"], configs)
    scorer.scores[detector.score_name] = detector.score
    id_scores = {
        name: stored_scores[key]
        for name, score in scorer.scores.items()
        if score.supports_half_precision and (key := f"{ID_DATASET}/{name}") in stored_scores
    }
    if not id_scores:
        parser.error(f"{arguments.run} has no score that uses float16: add one with fastjig eval --scores msp")
    rows = []
    for source in arguments.outliers:
        pixels = open_unlabeled(source, Path(get_default_data_root())).load(canvas)[:MIN_HALF_PRECISION_COUNT]
        pipeline = ResidentPipeline(pixels, network.device, canvas)
        results = [scorer.score_dataset(source, pipeline, id_scores, id_scores=given) for given in (None, id_scores)]
        for name, scores in id_scores.items():
            exact, rounded = (metrics.detection_metrics(scores, result.values[name]) for result in results)
            rows.append([Path(source).name, name, *(f"{100 * (rounded[key] - exact[key]):+.3f}" for key in exact)])
    print_table(Table("float16 minus float32, in percentage points", ["Outliers", "Score", *exact], rows, 2))


if __name__ == "__main__":
    main()
