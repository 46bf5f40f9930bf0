"""Measures each pipeline's throughput of `jigsaw` views from JPEG files, against Pillow with torchvision."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler

from fastjig.config.resolver import resolve_settings
from fastjig.config.settings import Settings
from fastjig.report.tables import Table
from fastjig.report.terminal import print_table
from fastjig.runtime.cpu_tuning import disable_malloc_trim
from fastjig.runtime.hardware import count_usable_cores, get_default_device, select_fastest_precision
from fastjig.training.data_loader import TrainingDataLoader
from fastjig_pipelines.canvas import Canvas
from fastjig_pipelines.extras import is_installed
from fastjig_pipelines.factory import PipelineFactory
from fastjig_pipelines.sampling.sampler import Shard
from fastjig_pipelines.sources import open_source
from fastjig_pipelines.sources.directories import list_images
from fastjig_pipelines.sources.file_dataset import FileDataset
from stock import START_METHOD, build_normalizer
from stock_data import ViewDataset
from timing import add_json_argument, describe_machine, time_steps, write_results

WARMUP_STEPS = 3


def iterate_stock_batches(
    images: FileDataset, settings: Settings, device: torch.device, as_uint8: bool
) -> Iterator[Any]:
    views = ViewDataset(images.paths, images.labels, settings, as_uint8)
    sampler, on_gpu = RandomSampler(views, num_samples=10**8), device.type == "cuda"
    loader = DataLoader(
        views,
        settings.training.batch_size,
        sampler=sampler,
        num_workers=count_usable_cores(),
        pin_memory=on_gpu,
        multiprocessing_context=START_METHOD,
    )
    normalize_batch = build_normalizer(settings, device) if as_uint8 else torch.cat
    return (normalize_batch([view.to(device, non_blocking=True) for view in batch]) for batch, _ in loader)


def measure_throughput(directory: Path, steps: int, device: torch.device) -> dict[str, dict[str, float]]:
    """Return each pipeline's images per second, at two views per image, and the seconds taken to open it."""
    settings = resolve_settings(data=directory, recipe="paper1", precision=select_fastest_precision(device))
    image_count = (steps + WARMUP_STEPS) * settings.training.batch_size
    images = FileDataset(np.resize(list(list_images(directory)), image_count).tolist(), np.zeros(image_count, np.int64))
    throughputs = {}
    for name in ("Pillow, floats", "Pillow, bytes", "torch", *filter(is_installed, ("dali", "ffcv")), "resident"):
        with tempfile.TemporaryDirectory() as cache:
            start_time, warmup_steps = time.perf_counter(), WARMUP_STEPS
            if name.startswith("Pillow"):
                batches = iterate_stock_batches(images, settings, device, as_uint8=name.endswith("bytes"))
                warmup_steps += 2 * count_usable_cores()  # drains the batches that the workers prefetch during startup
            else:
                pipeline = PipelineFactory(device, Path(cache)).open(name, images, Canvas(224, 224))
                data_loader = TrainingDataLoader(settings, pipeline, images.labels, ["all"], Shard())
                batches = (batch for epoch in count() for batch in data_loader.iterate_batches(epoch))
            opening_seconds = time.perf_counter() - start_time
            time_steps(batches, warmup_steps, device)
            # One full epoch, so that the cost of starting an epoch is included.
            seconds = np.mean(time_steps(batches, steps + WARMUP_STEPS, device))
            throughputs[name] = {
                "images_per_second": settings.training.batch_size / seconds,
                "opening_seconds": opening_seconds,
            }
            batches.close()  # type: ignore[attr-defined]
    return throughputs


def time_listing(file_count: int) -> float:
    with tempfile.TemporaryDirectory() as directory:
        for label in range(100):
            (Path(directory) / str(label)).mkdir()
            for index in range(file_count // 100):
                Path(f"{directory}/{label}/{index}.jpg").touch()
        start_time = time.perf_counter()
        open_source(directory, Path(directory))
        return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path, help="JPEG directories, repeated to fill the steps")
    parser.add_argument("--steps", type=int, help="default: 100 on a GPU, 16 on a CPU")
    parser.add_argument("--listing", nargs="*", type=int, default=[], help="also time listing these numbers of files")
    add_json_argument(parser)
    arguments = parser.parse_args()
    device = get_default_device()
    print(describe_machine(device), flush=True)
    disable_malloc_trim()  # as in training, and for every pipeline
    steps = arguments.steps or (100 if device.type == "cuda" else 16)
    results = {directory.name: measure_throughput(directory, steps, device) for directory in arguments.directories}
    rows = []
    for directory, throughputs in results.items():
        pillow_throughput = max(
            result["images_per_second"] for name, result in throughputs.items() if name.startswith("Pillow")
        )
        for name, result in throughputs.items():
            images_per_second = result["images_per_second"]
            rows.append(
                [
                    directory,
                    name,
                    f"{images_per_second:,.0f}",
                    f"{images_per_second / pillow_throughput:.2f}",
                    f"{result['opening_seconds']:.1f}",
                ]
            )
    headers = ["Directory", "Pipeline", "Images/s", "× the faster Pillow", "Opening s"]
    print_table(Table("Each image and its puzzle at 224 px", headers, rows, 2))
    listing = {file_count: time_listing(file_count) for file_count in arguments.listing}
    for file_count, seconds in listing.items():
        print(f"Listing {file_count:,} files: {seconds:.2f} s")
    write_results(arguments.json, device, {"steps": steps, "rates": results, "listing_seconds": listing})


if __name__ == "__main__":
    main()
