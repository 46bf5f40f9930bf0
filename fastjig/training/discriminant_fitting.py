"""Fits a network's discriminant classifier after training, on plain and augmented views of the training images."""

import io
import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from fastjig.config.settings import Settings
from fastjig.inference.runner import InferenceRunner, Preprocessing
from fastjig.methods.base import build_clean_view
from fastjig.models.discriminant import FeatureMoments
from fastjig.models.network import Network, Outputs
from fastjig.training.stacking import ViewSample, compute_sample_size, fit_stacked_ensemble
from fastjig_pipelines import rng
from fastjig_pipelines.base import Pipeline
from fastjig_pipelines.errors import UserError
from fastjig_pipelines.sampling.views import View

# Below this image count, every image has a view from each of two lists. Above it, half of the images have each.
TWO_VIEW_IMAGE_COUNT = 2000
CHUNK_SIZE = 8192


class Degradation(NamedTuple):
    downscale: float = 1  # the factor by which the canvas's resolution is reduced
    jpeg_quality: int | None = None


type ViewGroup = tuple[np.ndarray, View | None, Degradation]

# The renderer rotates without interpolation, and other programs blur as they rotate.
ROTATION = View(flip_x=True, max_degrees=15), Degradation(downscale=1.3)
LETTERBOX = View(flip_x=True, crop="letterboxed"), Degradation()
PLAIN = None, Degradation()
DEGRADATIONS = Degradation(), Degradation(downscale=2.2), Degradation(jpeg_quality=30), Degradation(jpeg_quality=60)


def _compress_array(pixels: np.ndarray, quality: int) -> np.ndarray:
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def degrade_views(images: Tensor, preprocessing: Preprocessing, degradation: Degradation) -> Tensor:
    """Downscale and compress normalized (N, 3, size, size) `images`, relative to their canvas, and restore the size."""
    if degradation == Degradation():
        return images
    mean, std = (images.new_tensor(values).view(3, 1, 1) for values in (preprocessing.mean, preprocessing.std))
    canvas_size = preprocessing.canvas.get_center_box(preprocessing.size)[2:]
    size = [math.ceil(length / degradation.downscale) for length in canvas_size]
    pixels, quality = images * std + mean, degradation.jpeg_quality
    if quality is None:
        pixels = interpolate(pixels, size, mode="bilinear", antialias=True)
    else:
        pixels = interpolate(pixels, size, mode="bicubic").mul(255).round().clamp(0, 255).byte()
        arrays = [_compress_array(array, quality) for array in pixels.permute(0, 2, 3, 1).numpy(force=True)]
        pixels = torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2).to(images) / 255
    return (interpolate(pixels, preprocessing.size, mode="bicubic").clamp(0, 1) - mean) / std


def plan_view_groups(settings: Settings, image_count: int, single_view: bool = False) -> list[ViewGroup]:
    """Return the image indices, the view and the degradation of each pass. `single_view` uses each image once."""
    order = rng.shuffle_indices((settings.seed, "discriminant"), image_count)
    if not settings.training.augment:
        return [(np.sort(order), *PLAIN)]
    has_two_views = image_count < TWO_VIEW_IMAGE_COUNT and not single_view
    index_lists = (order, order) if has_two_views else (order[::2], order[1::2])
    degraded_views = [(build_clean_view(settings), degradation) for degradation in DEGRADATIONS]
    view_lists: list[list[tuple[View | None, Degradation]]] = [
        [PLAIN, LETTERBOX, PLAIN, ROTATION],
        [*degraded_views, ROTATION],
    ]
    return [
        (np.sort(indices[offset :: len(views)]), *view)
        for indices, views in zip(index_lists, view_lists, strict=True)
        for offset, view in enumerate(views)
    ]


def fit_discriminant(
    network: Network,
    inference: InferenceRunner,
    pipeline: Pipeline,
    labels: np.ndarray,
    settings: Settings,
    single_view: bool,
) -> None:
    """Attach a fitted discriminant to `network`. The first `len(labels)` images of `pipeline` have those labels.

    The augmented views put framing, blur and compression into the within-class covariance, so that the distance to a
    class discounts them. `single_view` halves the cost on a small dataset.
    """

    def extract_features(images: Tensor, degradation: Degradation) -> Outputs:
        features = network.compute_feature_vectors(degrade_views(images, inference.preprocessing, degradation)).flatten(
            1
        )
        return Outputs(features, features[:, :1])  # there are no logits yet

    head = network.attach_discriminant()
    moments = [FeatureMoments(network.architecture.outputs, head.member_width, network.device) for _ in head.members]
    chunks = [
        (indices[start : start + CHUNK_SIZE], view, degradation)
        for indices, view, degradation in plan_view_groups(settings, len(labels), single_view)
        for start in range(0, len(indices), CHUNK_SIZE)
    ]
    sample_indices = torch.from_numpy(rng.shuffle_indices((settings.seed, "stacking"), len(labels)))
    sample_size, sample_chunks = compute_sample_size(head), []
    for number, (indices, view, degradation) in enumerate(chunks, 1):
        title = f"Fitting the classifier ({number}/{len(chunks)})"
        forward = partial(extract_features, degradation=degradation)
        features = inference.compute_outputs(forward, pipeline, title, indices, view=view).features
        if not features.isfinite().all():
            raise UserError("training diverged: the network's features are not finite. Try a lower --lr")
        vectors, chunk_labels = features.unflatten(1, (len(moments), -1)), torch.from_numpy(labels[indices])
        for index, member_moments in enumerate(moments):
            member_moments.update(vectors[:, index], chunk_labels)
        is_sampled = sample_indices[indices] < sample_size
        sample_chunks.append([values[is_sampled] for values in (vectors, chunk_labels, sample_indices[indices])])
    sample = ViewSample(*(torch.cat(values).to(network.device) for values in zip(*sample_chunks, strict=True)))
    fit_stacked_ensemble(head, moments, len(labels), sample)
