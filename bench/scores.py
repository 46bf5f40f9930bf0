"""Times the scores that pytorch-ood also has, on the same model and images."""

import argparse
import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from fastjig.config.resolver import get_default_data_root, resolve_settings
from fastjig.evaluation.scorer import Scorer
from fastjig.inference.runner import InferenceRunner, Preprocessing
from fastjig.models.network import Architecture, Network
from fastjig.report.tables import Table
from fastjig.report.terminal import print_table
from fastjig.runtime.hardware import get_default_device
from fastjig_pipelines.canvas import Canvas
from fastjig_pipelines.resident import ResidentPipeline
from peer_scores import peer_detectors
from throughput import CLASS_COUNT, load_training_images
from timing import add_json_argument, describe_machine, time_once, write_results

SETTINGS = resolve_settings(data="own.npz", recipe="paper1")
PEER_BATCH_SIZE = 128
# The memory format of the model's weights: as timm creates them, and tuned. The inputs are channels last in both.
PEER_LAYOUTS = {"pytorch-ood": torch.contiguous_format, "pytorch-ood, channels last": torch.channels_last}


class PlainTimm(nn.Module):
    def __init__(self, model: Any, memory_format: torch.memory_format) -> None:
        super().__init__()
        self.body = copy.deepcopy(model).to(memory_format=memory_format)
        self.fc, self.body.fc = self.body.fc, nn.Identity()

    def features(self, images: Tensor) -> Tensor:
        return self.body(images)

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.body(images))


def time_scores(train_count: int, test_count: int, repeats: int, device: torch.device) -> dict[str, dict[str, float]]:
    """Return the seconds to fit and apply each score. pytorch-ood's inputs are already normalized on the device."""
    pixels, labels = load_training_images(get_default_data_root())
    train, test, labels = pixels[:train_count], pixels[-test_count:], labels[:train_count]
    network = (
        Network(Architecture("resnet18.a1_in1k", 32, CLASS_COUNT), pretrained=True)
        .to(device)
        .eval()
        .requires_grad_(False)
    )
    plain_models = {peer: PlainTimm(network.model, layout) for peer, layout in PEER_LAYOUTS.items()}
    preprocessing = Preprocessing(Canvas(32, 32), 32, SETTINGS.data.mean, SETTINGS.data.std)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (SETTINGS.data.mean, SETTINGS.data.std))
    train_inputs, test_inputs = (((split.permute(0, 3, 1, 2) / 255 - mean) / std).to(device) for split in (train, test))
    loader = DataLoader(TensorDataset(train_inputs, torch.from_numpy(labels)), PEER_BATCH_SIZE)
    detectors = {peer: peer_detectors(model, network.feature_width) for peer, model in plain_models.items()}
    score_names = list(detectors["pytorch-ood"])

    def run_fastjig(names: list[str]) -> None:
        scorer = Scorer(network, InferenceRunner(preprocessing), CLASS_COUNT, names, SETTINGS.score_configs)
        scorer.fit(lambda: (ResidentPipeline(train, device), labels))
        scorer.score_dataset("the images", ResidentPipeline(test, device), names)

    def run_pytorch_ood(peer: str, name: str) -> None:
        plain_models[peer].requires_grad_(False)
        detector = detectors[peer][name]().to(device)
        if detector.requires_fit:
            detector.fit(loader)
        for batch in test_inputs.split(PEER_BATCH_SIZE):
            detector(batch)

    def time_score(name: str) -> dict[str, float]:
        calls = {"fastjig": partial(run_fastjig, [name])} | {
            peer: partial(run_pytorch_ood, peer, name) for peer in detectors
        }
        timings = [[time_once(call, device) for call in calls.values()] for _ in range(repeats)]
        return dict(zip(calls, np.min(timings, axis=0).tolist(), strict=True))

    time_score("msp")  # warmup
    times = {name: time_score(name) for name in score_names}
    combined_seconds = min(time_once(partial(run_fastjig, score_names), device) for _ in range(repeats))
    peer_seconds = {peer: sum(by_library[peer] for by_library in times.values()) for peer in detectors}
    return times | {"all": {"fastjig": combined_seconds} | peer_seconds}


def main() -> None:
    device = get_default_device()
    on_gpu = device.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=int, default=40_000 if on_gpu else 5000, help="images to fit on")
    parser.add_argument("--test", type=int, default=10_000 if on_gpu else 1000, help="images to score")
    parser.add_argument("--repeats", type=int, default=2, help="the minimum time is reported")
    add_json_argument(parser)
    arguments = parser.parse_args()
    print(describe_machine(device), flush=True)
    times = time_scores(arguments.train, arguments.test, arguments.repeats, device)
    rows = [
        [name, *(f"{value:.2f} ({value / seconds['fastjig']:.2f}×)" for value in seconds.values())]
        for name, seconds in times.items()
    ]
    title = f"Seconds to fit on {arguments.train:,} images and score {arguments.test:,}: ResNet-18 at 32 px"
    print_table(Table(title, ["Score", "fastjig", *PEER_LAYOUTS], rows, 1))
    sizes = {"train": arguments.train, "test": arguments.test}
    write_results(arguments.json, device, sizes | {"score_seconds": times})


if __name__ == "__main__":
    main()
