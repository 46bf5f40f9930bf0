"""The images and augmentation parameters of each step. They are the same for every pipeline."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np

from fastjig_pipelines import rng
from fastjig_pipelines.canvas import Canvas
from fastjig_pipelines.sampling.mosaics import sample_other_class_images
from fastjig_pipelines.sampling.views import ViewPlan, sample_puzzles, sample_view

# The rows of several steps are sampled together, which amortizes NumPy's overhead per call.
ITEMS_PER_CHUNK = 1024


class Shard(NamedTuple):
    """The rank of one process in its process group."""

    rank: int = 0
    world_size: int = 1

    def get_local_count(self, count: int) -> int:
        return -(-count // self.world_size)

    def get_local_indices(self, items: np.ndarray) -> np.ndarray:
        """Return this rank's contiguous slice. The last slices wrap around to equal length; gathering drops that."""
        length = self.get_local_count(len(items))
        return items.take(np.arange(self.rank * length, (self.rank + 1) * length), mode="wrap")


@dataclass(frozen=True)
class Sampler:
    """Generates the view tables of each epoch. Items below `len(labels)` are images; the others are pooled puzzles."""

    labels: np.ndarray
    num_classes: int  # also the label of a pooled puzzle
    plan: ViewPlan
    canvas: Canvas
    image_size: int
    batch_size: int
    seed: int
    shard: Shard = Shard()  # noqa: RUF009
    outlier_count: int = 0  # their source indices follow those of the labeled images

    @property
    def items_per_epoch(self) -> int:
        return len(self.labels) * (1 + self.plan.fixed_puzzles) + math.ceil(
            len(self.labels) * self.plan.puzzle_fraction
        )

    @property
    def steps_per_epoch(self) -> int:
        # BatchNorm cannot train on a batch of one, so a single remaining item joins the previous batch.
        has_single_remainder = self.batch_size > 1 and self.items_per_epoch % self.batch_size == 1
        return max(1, -(-self.items_per_epoch // self.batch_size) - has_single_remainder)

    def get_batch_labels(self, epoch: int) -> list[np.ndarray]:
        """Return the labels of each global batch."""
        order, image_count = self._shuffle_items(epoch, "order"), len(self.labels)
        return self._split_into_batches(
            np.where(order < image_count, self.labels[order % image_count], self.num_classes)
        )

    def generate_tables(self, epoch: int, first_step: int = 0) -> Iterator[np.ndarray]:
        """Yield this rank's table for each step from `first_step`, with the rows grouped by view."""
        image_count = len(self.labels)
        streams, image_indices = self._build_item_streams(epoch), np.arange(self.items_per_epoch) % image_count
        if self.plan.puzzle_fraction:
            image_indices[image_count:] = rng.shuffle_indices((self.seed, epoch, "puzzled"), image_count)[
                image_indices[image_count:]
            ]
        images_by_view = [image_indices] * len(self.plan.views)
        if self.plan.has_mosaics:
            donors = sample_other_class_images(self.labels, image_indices[image_count:], (self.seed, epoch, "mosaic"))
            images_by_view[-1] = np.concatenate([image_indices[:image_count], donors])
        batches = self._split_into_batches(np.arange(self.items_per_epoch))
        steps_per_chunk = max(1, ITEMS_PER_CHUNK // self.shard.get_local_count(self.batch_size))
        for steps in batched(range(first_step, len(batches)), steps_per_chunk):
            tables_by_view = self._sample_chunk(epoch, {step: batches[step] for step in steps}, streams, images_by_view)
            yield from map(np.concatenate, zip(*tables_by_view, strict=True))

    def _sample_chunk(
        self, epoch: int, batches: dict[int, np.ndarray], streams: list[np.ndarray], images_by_view: list[np.ndarray]
    ) -> Iterator[list[np.ndarray]]:
        """Yield, for each view, this rank's rows of each step. `batches` has each step's positions in the epoch."""
        image_count, puzzle_keys = len(self.labels), (self.seed, "fixed" if self.plan.fixed_puzzles else epoch)
        for view_index, (view, image_indices) in enumerate(zip(self.plan.views, images_by_view, strict=True)):
            if view.source == "donors":
                view_index -= 1
                batches = {
                    step: positions[rng.shuffle_indices((self.seed, epoch, step, "donors"), len(positions))]
                    for step, positions in batches.items()
                }
            local_batches = [self.shard.get_local_indices(positions) for positions in batches.values()]
            local_positions = np.concatenate(local_batches)
            items = streams[view_index][local_positions]
            sources = image_count + items if view.source == "outliers" else image_indices[items]
            table = self.canvas.build_identity_table(sources, self.image_size, self.plan.grid, view.crop)
            # An outlier can recur within an epoch, so its position seeds its augmentation.
            sample_view(
                table, view, (self.seed, epoch, view_index), local_positions if view.source == "outliers" else items
            )
            if self.plan.pools_puzzles and not self.plan.has_mosaics:
                sample_puzzles(table, items >= image_count, puzzle_keys, items)
            yield np.split(table, np.cumsum([len(positions) for positions in local_batches[:-1]], dtype=int))

    def _build_item_streams(self, epoch: int) -> list[np.ndarray]:
        """Return, for each view, the item at each position of the epoch."""
        order = self._shuffle_items(epoch, "order")
        view_sources = [view.source for view in self.plan.views]
        streams = [
            self._shuffle_items(epoch, view_source) if view_source == "second batch" else order
            for view_source in view_sources
        ]
        if outlier_view_indices := [
            view_index for view_index, view_source in enumerate(view_sources) if view_source == "outliers"
        ]:
            repetitions = np.arange(-(-len(outlier_view_indices) * len(order) // self.outlier_count))
            outliers = rng.sample_permutations((self.seed, epoch, "outliers"), repetitions, self.outlier_count).ravel()
            for index, view_index in enumerate(outlier_view_indices):
                streams[view_index] = outliers[index :: len(outlier_view_indices)]
        return streams

    def _shuffle_items(self, epoch: int, seed_label: str) -> np.ndarray:
        return rng.shuffle_indices((self.seed, epoch, seed_label), self.items_per_epoch)

    def _split_into_batches(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.arange(1, self.steps_per_epoch) * self.batch_size)
