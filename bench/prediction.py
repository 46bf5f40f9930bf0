"""Times `predict` on JPEG files against the same timm model in a tuned loop, and from a cold start.

The loop has a DataLoader with a worker for each core, uint8 batches, channels last and inference mode. Its batch size,
and whether it is compiled, are selected by timing them. Compilation is not timed.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fastjig import Detector
from fastjig.inference.runner import Preprocessing
from fastjig.models.network import Architecture, Network, get_model_arguments
from fastjig.report.tables import Table
from fastjig.report.terminal import print_table
from fastjig.runtime.cpu_tuning import disable_malloc_trim
from fastjig.runtime.hardware import count_usable_cores, get_default_device
from fastjig.scores.base import build_score
from fastjig_pipelines.canvas import Canvas
from fastjig_pipelines.sources.directories import list_images
from stock import START_METHOD
from timing import add_json_argument, describe_machine, time_calls, time_once, write_results

CLASS_COUNT, MEAN, STD = 100, 0.5, 0.25
BATCH_SIZES = {"cpu": (8, 32), "cuda": (128, 512)}
DEFAULT_WORKLOADS = "vit_tiny_patch16_224:64:10000", "vit_small_patch14_dinov2:168:400", "resnet18:224:1000"


class ImageFiles(Dataset[Tensor]):
    def __init__(self, paths: list[str], size: int) -> None:
        self.paths, self.size = paths, size

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        with Image.open(self.paths[index]) as image:
            resized = image.convert("RGB").resize((self.size, self.size), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(resized))


def save_detector(architecture: Architecture, file: Path) -> None:
    network, size = Network(architecture), architecture.image_size
    preprocessing = Preprocessing(Canvas(size, size), size, (MEAN,) * 3, (STD,) * 3)
    classes = list(map(str, range(CLASS_COUNT)))
    Detector(network, preprocessing, classes, "msp", build_score("msp", network, CLASS_COUNT), 0).save(file)


def build_plain_loop(detector: Detector, device: torch.device) -> tuple[Callable[[list[str]], Tensor], str]:
    """Return a function from paths to the maximum softmax probabilities, and a description of its settings."""
    architecture = detector.network.architecture
    model: Any = timm.create_model(architecture.model, **get_model_arguments(architecture))
    model.load_state_dict(detector.network.model.state_dict())
    model.to(device, memory_format=torch.channels_last).eval()
    size = architecture.image_size

    def classify(pixels: Tensor) -> Tensor:
        return model((pixels.permute(0, 3, 1, 2) / 255 - MEAN) / STD).softmax(dim=1).amax(dim=1)

    torch.compiler.reset()
    variants = {"eager": classify, "compiled": torch.compile(classify, dynamic=False)}
    calls: dict[Any, Callable[[], Any]] = {
        (name, count): partial(variants[name], torch.zeros(count, size, size, 3, dtype=torch.uint8, device=device))
        for name, count in product(variants, BATCH_SIZES[device.type])
    }
    with torch.inference_mode():
        seconds: dict[Any, Any] = time_calls(calls, device, rounds=2)
    variant, batch_size = min(seconds, key=lambda key: seconds[key]["median"] / key[1])

    @torch.inference_mode()
    def predict(paths: list[str]) -> Tensor:
        options: dict[str, Any] = {"num_workers": count_usable_cores(), "multiprocessing_context": START_METHOD}
        loader = DataLoader(ImageFiles(paths, size), batch_size, pin_memory=device.type == "cuda", **options)
        batches = (pixels.to(device, non_blocking=True) for pixels in loader)
        # The last, smaller batch would be compiled again.
        return torch.cat([variants[variant if len(batch) == batch_size else "eager"](batch) for batch in batches]).cpu()

    return predict, f"{variant}, batches of {batch_size}"


def time_command(*arguments: Any) -> float:
    """Return the least seconds of three runs of Python with `arguments`."""
    run = partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return min(time_once(run, torch.device("cpu")) for _ in range(3))


def measure_workload(workload: str, source_paths: list[str], repeats: int, device: torch.device) -> dict[str, Any]:
    name, size, image_count = workload.split(":")
    paths = np.resize(source_paths, int(image_count)).tolist()
    with tempfile.TemporaryDirectory() as directory:
        save_detector(Architecture(name, int(size), CLASS_COUNT), file := Path(directory, "detector.safetensors"))
        detector = Detector.load(file)
        cold_start_seconds = time_command("-m", "fastjig", "predict", file, paths[0])
    plain_loop, loop_settings = build_plain_loop(detector, device)
    timings = [
        [time_once(partial(predict, paths), device) for predict in (detector.predict, plain_loop)]
        for _ in range(repeats)
    ]
    seconds = dict(zip(("fastjig", "plain loop"), np.min(timings, axis=0).tolist(), strict=True))
    return {"workload": workload, "loop": loop_settings, "cold start": cold_start_seconds} | seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="JPEG files, repeated to reach each image count")
    parser.add_argument("--workloads", nargs="+", default=DEFAULT_WORKLOADS, metavar="MODEL:SIZE:COUNT")
    parser.add_argument("--repeats", type=int, default=2, help="the minimum time is reported")
    add_json_argument(parser)
    arguments = parser.parse_args()
    device, paths = get_default_device(), list(list_images(arguments.directory))
    print(describe_machine(device), flush=True)
    disable_malloc_trim()  # as on the command line, and for the loop too
    rows = [measure_workload(workload, paths, arguments.repeats, device) for workload in arguments.workloads]
    keys = "fastjig", "plain loop", "cold start"
    cells = [
        [row["workload"], row["loop"], *(f"{row[key]:.2f}" for key in keys), f"{row[keys[1]] / row[keys[0]]:.2f}"]
        for row in rows
    ]
    print_table(Table("Seconds to predict", ["Workload", "Loop", *keys, "Speedup"], cells, 2))
    commands = {
        "fastjig --help": time_command("-m", "fastjig", "--help"),
        "import timm": time_command("-c", "import timm"),
    }
    print(", ".join(f"{name}: {seconds:.2f} s" for name, seconds in commands.items()))
    write_results(arguments.json, device, {"rows": rows, "command_seconds": commands})


if __name__ == "__main__":
    main()
