"""The command handlers. They import torch only after the flags have been validated."""

import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from fastjig.cli.output_paths import check_output_path, list_input_paths
from fastjig.cli.startup import import_model_libraries
from fastjig.config.resolver import resolve_settings
from fastjig.config.settings import Settings
from fastjig.config.sweep import resolve_sweep
from fastjig.report.detector_results import build_test_data_tables
from fastjig.report.latex import format_paper_tables
from fastjig.report.predictions import WRITERS
from fastjig.report.run_groups import read_groups
from fastjig.report.terminal import print_report, print_table
from fastjig.storage.atomic_io import open_atomic_writer, write_bytes, write_json
from fastjig_pipelines.errors import UserError, is_main_process

logger = logging.getLogger(__name__)


# The flags of `eval` that only a plain timm classifier takes.
TIMM_CLASSIFIER_FLAGS = (
    "weights",
    "deduplicate",
    "class_order",
    "image_size",
    "mean",
    "std",
    "interpolation",
    "holdout_classes",
    "score",
    "out",
)
REPORT_FORMATTERS = {
    "markdown": "fastjig.report.text_formats:format_markdown",
    "csv": "fastjig.report.text_formats:format_csv",
    "latex": "fastjig.report.latex:format_latex",
    "html": "fastjig.report.html:format_html",
}


def train(seeds: list[int] | None, **flags: Any) -> None:
    _train_and_report(resolve_sweep(seeds, **flags) if seeds else [resolve_settings(**flags)])


def _train_and_report(runs: list[Settings]) -> None:
    import_model_libraries()
    from fastjig.workflows.sweep import run_sweep

    run_sweep(runs)
    _print_results([settings.out for settings in runs])


def _print_results(run_directories: list[str]) -> None:
    if is_main_process():
        print_report(read_groups(run_directories))
        subject = "The run is" if len(run_directories) == 1 else "The runs are"
        logger.info(f"{subject} in {os.path.commonpath(run_directories)}")


def _evaluate_detector(run: str, test_data: str, out: str | None, **flags: Any) -> None:
    if out:
        check_output_path(Path(out), [run, test_data, *(flags["ood"] or ())])
    import_model_libraries(with_compiler=False)
    from fastjig.workflows.evaluation import evaluate_run

    results = evaluate_run(run, test_data=test_data, **flags)
    for table in build_test_data_tables(results):
        print_table(table)
    if out:
        write_json(Path(out), results)


def evaluate(run: str | None, model: str | None, test_data: str | None, **flags: Any) -> None:
    detector_flags = {name: flags.pop(name) for name in ("out", "deduplicate")} if test_data else {}
    timm_flags = {name: flags.pop(name, None) for name in TIMM_CLASSIFIER_FLAGS}
    is_run = not model and all(value is None for value in timm_flags.values())
    if run and is_run and test_data:
        _evaluate_detector(run, test_data, **detector_flags, **flags)
    elif run and is_run:
        import_model_libraries(with_compiler=False)
        from fastjig.workflows.evaluation import evaluate_run

        evaluate_run(run, **flags)
        _print_results([str(Path(run).parent) if Path(run).is_file() else run])
    elif model and not run and not test_data:
        from fastjig.workflows.timm_evaluation import resolve_timm_settings

        _train_and_report([resolve_timm_settings(model, **flags, **timm_flags)])
    else:
        raise UserError("give either a run directory, or --model and the flags that describe a plain timm classifier")


def predict(run: str, paths: list[str], format: str, keep: float | None, top_k: int | None) -> None:
    import_model_libraries(with_compiler=False)
    from fastjig.inference.detector import Detector

    records = Detector.load(run).stream(paths, keep=keep, top_k=top_k)
    errors = []

    def iterate_predictions() -> Iterator[dict[str, Any]]:
        for record in records:
            if "error" in record:
                errors.append(record["error"])
            else:
                yield record

    WRITERS[format](iterate_predictions(), top_k is not None)
    if errors:
        raise UserError("\n  ".join(["these images could not be read and have no prediction:", *errors]))


def calibrate(run: str, restore: bool, **flags: Any) -> None:
    if restore and any(value is not None for value in flags.values()):
        raise UserError("--restore returns to the previous threshold, so it takes no DATA and no other flag")
    import_model_libraries(with_compiler=False)
    from fastjig.workflows.calibration import calibrate, restore_threshold

    detector = restore_threshold(run) if restore else calibrate(run, **flags)
    print(f"The threshold is now {detector.threshold:.6g}, to accept {detector.keep:.1%} of in-distribution images")


def report(
    runs: list[str], format: str, out: Path | None, layout: str = "full", scores: list[str] | None = None
) -> None:
    if layout == "paper" and format != "latex":
        raise UserError("--layout paper requires --format latex")
    if scores and layout != "paper":
        raise UserError("--scores selects the rows of --layout paper: add --format latex --layout paper")
    groups = read_groups(runs)
    if format == "table":
        if out:
            raise UserError(f"--out needs a --format: one of {', '.join(REPORT_FORMATTERS)}")
        print_report(groups)
        return
    text = format_paper_tables(groups, scores) if layout == "paper" else resolve_name(REPORT_FORMATTERS[format])(groups)
    if out:
        all_runs = [run for group in groups for run in group.runs]
        evaluated_paths = [entry["source"] for run in all_runs for entry in run.results["sets"].values()]
        check_output_path(out, evaluated_paths + [path for run in all_runs for path in list_input_paths(run.config)])
        write_bytes(out, text.encode())
    else:
        sys.stdout.buffer.write(text.encode())


def export(run: str, onnx: Path) -> None:
    check_output_path(onnx, [run], "--onnx")
    import_model_libraries()
    from fastjig.inference.onnx_export import export_onnx

    export_onnx(run, onnx)
    logger.info(f"Wrote {onnx}")


def preview(count: int, out: Path, **flags: Any) -> None:
    settings = resolve_settings(**flags)
    if out.suffix.lower() != ".png" or not 1 <= count <= 256:
        raise UserError("--out must name a .png file, and --count must be between 1 and 256")
    check_output_path(out, list_input_paths(settings.as_flags()))
    from fastjig.cli.preview import render_preview

    image = render_preview(settings, count)
    with open_atomic_writer(out) as file:
        image.save(file, "PNG")
    logger.info(f"Wrote {out}")


def pack(out: Path, jpeg_quality: int | None, **flags: Any) -> None:
    settings = resolve_settings(**flags)
    if jpeg_quality is not None and not 1 <= jpeg_quality <= 100:
        raise UserError(f"--jpeg-quality must be between 1 and 100, not {jpeg_quality}")
    from fastjig.data.run_data import resolve_canvas
    from fastjig_pipelines.sources import open_source
    from fastjig_pipelines.sources.packing import pack_source

    source = open_source(settings.data.source, Path(settings.data.root))
    pack_source(source, resolve_canvas(settings, source.splits["train"]), out, jpeg_quality)
    logger.info(f"Packed into {out}")


def describe(out: Path, endpoint: str | None, model: str, **flags: Any) -> None:
    settings = resolve_settings(**flags)
    check_output_path(out, [settings.data.source])
    from fastjig.methods.anchors.generation import describe_classes, validate_endpoint

    endpoint = validate_endpoint(endpoint)
    from fastjig_pipelines.sources import open_source

    describe_classes(open_source(settings.data.source, Path(settings.data.root)).classes, out, endpoint, model)


def demo(out: Path) -> None:
    import_model_libraries()
    from fastjig.cli.demo import run_demo

    run_demo(out)
