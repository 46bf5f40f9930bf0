"""Extracts the features of a frozen backbone, and collects the decoding errors of unreadable images."""

from itertools import batched

import numpy as np
import torch
from torch import Tensor

from fastjig.config.settings import Settings
from fastjig.inference.runner import InferenceRunner, Preprocessing
from fastjig.models.factory import build_network
from fastjig.models.network import Outputs
from fastjig.runtime.hardware import get_default_device
from fastjig_pipelines.canvas import Canvas
from fastjig_pipelines.errors import UserError
from fastjig_pipelines.progress import track_progress
from fastjig_pipelines.resident import ResidentPipeline
from fastjig_pipelines.sources.images import IMAGE_CHUNK_SIZE, ImageDataset
from fastjig_pipelines.thread_pool import map_in_threads


def extract_features(images: ImageDataset, canvas: Canvas, settings: Settings) -> tuple[Tensor, dict[int, str]]:
    """Return (N, width) features, and an error message by index for each unreadable image, whose row is zero."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        network = build_network(settings, ["unused", "outputs"], 0, "linear")
    network.to(get_default_device()).eval()
    data = settings.data
    runner = InferenceRunner(Preprocessing(canvas, data.image_size, data.mean, data.std, data.interpolation))
    errors: dict[int, str] = {}

    def try_read_image(index: int) -> np.ndarray | UserError:
        try:
            return np.broadcast_to(images.read_on_canvas(index, canvas), (canvas.height, canvas.width, 3))
        except UserError as error:
            return error

    def forward(views: Tensor) -> Outputs:
        # The analysis is quadratic in the feature width.
        pooled_features = network.compute_feature_vectors(views, detailed=False).flatten(1)
        return Outputs(pooled_features, pooled_features[:, :1])

    with torch.no_grad():
        width = forward(torch.zeros(1, 3, data.image_size, data.image_size, device=network.device)).features.shape[1]
    features = torch.zeros(len(images), width)
    with track_progress("Extracting features", len(images)) as advance:
        for indices in batched(range(len(images)), IMAGE_CHUNK_SIZE):
            pixels_by_index = {}
            for index, pixels in zip(indices, map_in_threads(try_read_image, indices), strict=True):
                if isinstance(pixels, UserError):
                    errors[index] = str(pixels)
                else:
                    pixels_by_index[index] = pixels
            if pixels_by_index:
                pipeline = ResidentPipeline(torch.from_numpy(np.stack([*pixels_by_index.values()])), network.device)
                features[list(pixels_by_index)] = runner.compute_outputs(forward, pipeline).features
            advance(len(indices))
    if not features.sum(dim=1).isfinite().all():
        raise UserError(f"the features of {settings.model.name} are not finite: choose another --model or --weights")
    return features, errors
