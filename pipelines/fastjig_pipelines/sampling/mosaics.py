"""Mosaics: puzzles in which half of the tiles come from an image of another class."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fastjig_kernels.device import copy_to_device
from fastjig_kernels.render.reference import store_views
from fastjig_kernels.render.view_table import RenderSpec
from fastjig_pipelines import rng
from fastjig_pipelines.sampling.views import Keys


def sample_other_class_images(labels: np.ndarray, image_indices: np.ndarray, keys: Keys) -> np.ndarray:
    """Return, for each of `image_indices`, a uniformly sampled index into `labels` whose label is another one."""
    order, counts, own_labels = labels.argsort(kind="stable"), np.bincount(labels), labels[image_indices]
    (draws,) = rng.sample_uniform(keys, np.arange(len(image_indices)), 1)
    offsets = (draws * (len(labels) - counts[own_labels])).astype(np.int64)
    return order[(counts.cumsum()[own_labels] + offsets) % len(labels)]


@lru_cache(maxsize=2)
def _build_tile_indices(spec: RenderSpec, device: torch.device) -> Tensor:
    """Return the row-major tile index of each element of a view. Tile sides differ by at most one pixel."""
    positions = torch.arange(spec.size) * spec.grid // spec.size
    image = (positions[:, None] * spec.grid + positions)[None, :, :, None].expand(-1, -1, -1, 3)
    indices = spec.convert_memory_layout(torch.empty(1, *spec.get_view_shape(), dtype=torch.int64))
    store_views(image, indices, spec.patch_size)
    return indices[0].to(device)


def compose_mosaics(views: Tensor, is_mosaic: np.ndarray, spec: RenderSpec, keys: Keys, items: np.ndarray) -> Tensor:
    """Return the first N of 2N `views`, after copying tiles of view N + i into view i wherever `is_mosaic[i]`.

    The (N,) `items` seed the selection of the tiles.
    """
    images, donors = views.chunk(2)
    rows, tile_count = np.flatnonzero(is_mosaic), spec.grid**2
    is_donor_tile = rng.sample_permutations(keys, items[rows], tile_count) < tile_count // 2
    mask = copy_to_device(is_donor_tile, views.device)[:, _build_tile_indices(spec, views.device)]
    device_rows = copy_to_device(rows, views.device)
    images[device_rows] = donors[device_rows].where(mask, images[device_rows])
    return images
