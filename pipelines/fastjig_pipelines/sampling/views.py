"""The augmentations that a method can request, and the sampling of their view table rows."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fastjig_kernels.render.view_table import Column, Jitter, set_rotation
from fastjig_pipelines import rng
from fastjig_pipelines.dataset_names import MAX_THUMBNAIL_SIZE

Keys = tuple[rng.Key, ...]

CROP_AREA, CROP_ASPECT, CROP_ATTEMPTS = (0.2, 1), (3 / 4, 4 / 3), 10
SHIFT_FRACTION = 1 / 8  # 4 of 32 pixels
ZOOM_PROBABILITY, LETTERBOX_PROBABILITY, ROTATION_PROBABILITY = 0.4, 0.2, 0.2
MAX_LETTERBOX_FRACTION, MAX_ROTATION_DEGREES = 0.3, 15
JITTER_PROBABILITY, GRAYSCALE_PROBABILITY, JITTER_FACTOR, JITTER_HUE = 0.8, 0.2, 0.4, 0.1


@dataclass(frozen=True)
class View:
    """The random augmentation of one view of each item."""

    flip_x: bool = False  # each flip has probability 0.5
    flip_y: bool = False
    max_degrees: float = 0
    puzzle: bool = False
    # "resized" is torchvision's RandomResizedCrop; "shifted" pads with black and crops; "framed" randomly zooms in,
    # letterboxes or rotates; "letterboxed" always letterboxes.
    crop: str = "none"
    color: bool = False  # color jitter and random grayscale
    # The images: the batch; a second, independently shuffled batch; the previous view's rows, permuted within the
    # batch; outliers; or, for each pooled puzzle, an image of another class. These values are seed labels, and so part
    # of the stored format.
    source: Literal["batch", "second batch", "donors", "outliers", "other class"] = "batch"


@dataclass(frozen=True)
class ViewPlan:
    """The views of a method. Every item of a batch is rendered once for each of `views`."""

    views: tuple[View, ...]
    grid: int = 1
    # The number of puzzles per image that are added as items: permuted before augmentation, the same in every epoch.
    fixed_puzzles: int = 0
    # Alternatively, the fraction of the images that get such a puzzle, resampled in each epoch.
    puzzle_fraction: float = 0

    @property
    def pools_puzzles(self) -> bool:
        return bool(self.fixed_puzzles or self.puzzle_fraction)

    @property
    def has_mosaics(self) -> bool:
        """Whether the pooled puzzles combine the tiles of the two views, instead of permuting their own."""
        return self.views[-1].source == "other class"

    @property
    def needs_outliers(self) -> bool:
        return any(view.source == "outliers" for view in self.views)


def sample_view(table: np.ndarray, view: View, keys: Keys, items: np.ndarray) -> None:
    """Sample the augmentation `view` for each of `items` into the identity rows `table`, in place."""
    flip_x, flip_y, angle = rng.sample_uniform((*keys, "geometry"), items, 3)
    table[:, Column.FLIP_X] = view.flip_x & (flip_x < 0.5)
    table[:, Column.FLIP_Y] = view.flip_y & (flip_y < 0.5)
    if view.crop != "none":
        sample_crop = {
            "resized": _sample_resized_crop,
            "shifted": _sample_shifted_crop,
            "framed": _sample_framing,
            "letterboxed": _sample_letterbox,
        }[view.crop]
        sample_crop(table, (*keys, "crop"), items)
    if view.max_degrees:
        set_rotation(table, (2 * angle - 1) * view.max_degrees)
    if view.color:
        _sample_color_jitter(table, (*keys, "colour"), items)  # a seed label: its spelling is frozen
    if view.puzzle:
        sample_puzzles(table, slice(None), keys, items)


def sample_puzzles(table: np.ndarray, rows: np.ndarray | slice, keys: Keys, items: np.ndarray) -> None:
    """Mark `table[rows]` as puzzles and sample their tile orders, in place."""
    table[rows, Column.PUZZLE] = 1
    table[rows, Column.ORDER :] = rng.sample_permutations((*keys, "tiles"), items[rows], table.shape[1] - Column.ORDER)


def _sample_resized_crop(table: np.ndarray, keys: Keys, items: np.ndarray) -> None:
    full_sides = table[:, Column.HEIGHT : Column.WIDTH + 1].T
    corner, area, aspect = np.split(rng.sample_uniform(keys, items, 2 + 2 * CROP_ATTEMPTS), [2, 2 + CROP_ATTEMPTS])
    area = full_sides.prod(axis=0) * np.interp(area, (0, 1), CROP_AREA)
    aspect = np.exp(np.interp(aspect, (0, 1), np.log(CROP_ASPECT)))
    candidates = np.rint(np.sqrt([area / aspect, area * aspect]))
    fits = ((candidates >= 1) & (candidates <= full_sides[:, None])).all(axis=0)
    sides = np.where(fits.any(axis=0), candidates[:, fits.argmax(axis=0), np.arange(len(items))], full_sides)
    table[:, Column.TOP : Column.WIDTH + 1] = np.concatenate([np.floor(corner * (full_sides - sides + 1)), sides]).T


def _sample_shifted_crop(table: np.ndarray, keys: Keys, items: np.ndarray) -> None:
    max_shift = np.floor(table[:, Column.HEIGHT : Column.WIDTH + 1] * SHIFT_FRACTION)
    table[:, Column.TOP : Column.LEFT + 1] += (
        np.floor(rng.sample_uniform(keys, items, 2).T * (2 * max_shift + 1)) - max_shift
    )


def _sample_framing(table: np.ndarray, keys: Keys, items: np.ndarray) -> None:
    mode_draw, amount, axis, rotation_draw, angle, *corner = rng.sample_uniform(keys, items, 7)
    full_sides = table[:, Column.HEIGHT : Column.WIDTH + 1].T.copy()
    max_crop_fraction = np.where(full_sides.min(axis=0) > MAX_THUMBNAIL_SIZE, 0.5, 0.25)  # thumbnails have less detail
    removed = np.rint(full_sides * max_crop_fraction * amount) * (mode_draw < ZOOM_PROBABILITY)
    _add_letterbox(table, amount * (mode_draw >= 1 - LETTERBOX_PROBABILITY), axis)
    table[:, Column.TOP : Column.LEFT + 1] += np.floor(corner * (removed + 1)).T
    table[:, Column.HEIGHT : Column.WIDTH + 1] -= removed.T
    set_rotation(table, (2 * angle - 1) * MAX_ROTATION_DEGREES * (rotation_draw < ROTATION_PROBABILITY))


def _sample_letterbox(table: np.ndarray, keys: Keys, items: np.ndarray) -> None:
    _add_letterbox(table, *rng.sample_uniform(keys, items, 2))


def _add_letterbox(table: np.ndarray, amount: np.ndarray, axis: np.ndarray) -> None:
    """Extend both ends of each crop box by `amount` × `MAX_LETTERBOX_FRACTION`, vertically where `axis` < 0.5."""
    sides = table[:, Column.HEIGHT : Column.WIDTH + 1].T
    padding = np.rint(sides * MAX_LETTERBOX_FRACTION * amount) * [axis < 0.5, axis >= 0.5]
    table[:, Column.TOP : Column.LEFT + 1] -= padding.T
    table[:, Column.HEIGHT : Column.WIDTH + 1] += 2 * padding.T


def _sample_color_jitter(table: np.ndarray, keys: Keys, items: np.ndarray) -> None:
    jitter_draw, grayscale_draw, *amounts = rng.sample_uniform(keys, items, 6)
    operations = Jitter.BRIGHTNESS + rng.sample_permutations((*keys, "order"), items, 4)
    deviations = 2 * np.transpose(amounts) - 1
    table[:, Column.JITTER : Column.AMOUNT] = operations * (jitter_draw < JITTER_PROBABILITY)[:, None]
    table[:, Column.AMOUNT : Column.GRAYSCALE] = np.where(
        operations == Jitter.HUE, JITTER_HUE * deviations, 1 + JITTER_FACTOR * deviations
    )
    table[:, Column.GRAYSCALE] = grayscale_draw < GRAYSCALE_PROBABILITY
