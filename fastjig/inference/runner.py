"""Runs a network over unaugmented images. Evaluation and prediction share this code."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastjig.models.network import Forward, Network, Outputs, force_eager
from fastjig.runtime.collectives import gather_rows
from fastjig.runtime.hardware import disable_tf32
from fastjig_kernels.render.view_table import RenderSpec
from fastjig_pipelines.base import Pipeline
from fastjig_pipelines.canvas import Canvas
from fastjig_pipelines.progress import track_progress
from fastjig_pipelines.sampling.sampler import Shard
from fastjig_pipelines.sampling.views import View, sample_puzzles, sample_view

# A CPU is fastest while a batch's activations stay in its cache.
PIXELS_PER_BATCH = {"cuda": 128 * 224**2, "cpu": 8 * 224**2}
MAX_BATCH_SIZE = {"cuda": 512, "cpu": 128}
BATCHES_PER_TRANSFER = 16  # a copy to the host waits for the GPU, which then idles until the next launches


@dataclass(frozen=True)
class Preprocessing:
    """Maps an image to the network input: onto `canvas`, resized to `size`, and normalized by `mean` and `std`."""

    canvas: Canvas
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bilinear"  # for enlarging a canvas that is smaller than `size`

    def serialize(self) -> dict[str, Any]:
        entries = {"size": self.size, "mean": list(self.mean), "std": list(self.std)}
        return self.canvas.serialize() | entries | {"interpolation": self.interpolation}

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> "Preprocessing":
        """The inverse of `serialize`. Version 1 files have no "interpolation" key."""
        mean, std, interpolation = tuple(stored["mean"]), tuple(stored["std"]), stored.get("interpolation", "bilinear")
        return cls(Canvas.deserialize(stored), stored["size"], mean, std, interpolation)

    @property
    def enlarges_bicubically(self) -> bool:
        """On a canvas of at least `size` only random crops are resampled, and those stay bilinear."""
        return self.interpolation == "bicubic" and min(self.canvas[:2]) < self.size

    def build_render_spec(self, **options: Any) -> RenderSpec:
        """`options` are further fields of `RenderSpec`."""
        return RenderSpec(self.size, self.mean, self.std, bicubic=self.enlarges_bicubically, **options)


@dataclass(frozen=True)
class InferenceRunner:
    preprocessing: Preprocessing
    shard: Shard = Shard()  # noqa: RUF009
    half_precision: bool = False  # whether to autocast to float16, with a second pass in float32 after an overflow

    @torch.no_grad()
    def compute_outputs(
        self,
        forward: Forward,
        pipeline: Pipeline,
        title: str | None = None,
        indices: np.ndarray | None = None,
        puzzle_grid: int = 1,
        view: View | None = None,
    ) -> Outputs:
        """Return the outputs of `forward` on the CPU. The ranks divide the images, and each receives all rows.

        Args:
            forward: Maps normalized (N, 3, size, size) images to outputs with N rows.
            pipeline: The images.
            title: The label of a progress bar, or None for no progress bar.
            indices: The images to use. Default: all.
            puzzle_grid: Above 1, each image is replaced by a fixed puzzle with this many tiles on each side.
            view: An augmentation, whose random parameters depend only on the image's index. Default: none.
        """
        indices = np.arange(len(pipeline)) if indices is None else indices
        results: list[Tensor] = []
        start = 0
        with force_eager(), disable_tf32(), track_progress(title, len(indices)) as advance:
            batch_outputs = self._iterate_batch_outputs(forward, pipeline, indices, puzzle_grid, view)
            for group in batched(batch_outputs, BATCHES_PER_TRANSFER if pipeline.device.type == "cuda" else 1):
                parts = [torch.cat(members) for members in zip(*group, strict=True)]
                results = results or [torch.empty(len(indices), part.shape[1], dtype=part.dtype) for part in parts]
                for result, part in zip(results, parts, strict=True):
                    result[start : start + len(part)] = part
                start += len(parts[0])
                advance(len(parts[0]))
        if self.half_precision and not results[1].sum(dim=1).isfinite().all():  # an activation exceeded 65,504
            runner = replace(self, half_precision=False)
            return runner.compute_outputs(forward, pipeline, title, indices, puzzle_grid, view)
        return Outputs(*results)

    def _iterate_batch_outputs(
        self, forward: Forward, pipeline: Pipeline, indices: np.ndarray, puzzle_grid: int, view: View | None
    ) -> Iterator[list[Tensor]]:
        """Yield the features and logits of each global batch, on the device."""
        preprocessing, device_type = self.preprocessing, "cuda" if pipeline.device.type == "cuda" else "cpu"
        network = forward if isinstance(forward, Network) else None
        spec = preprocessing.build_render_spec(
            grid=puzzle_grid,
            channels_last=True,
            patch_size=network.patch if network and (device_type == "cuda" or self.half_precision) else 0,
        )
        is_16_bit = self.half_precision or torch.is_autocast_enabled("cuda")
        local_batch_size = max(1, PIXELS_PER_BATCH[device_type] * (1 + is_16_bit) // preprocessing.size**2)
        batch_size = min(local_batch_size, MAX_BATCH_SIZE[device_type]) * self.shard.world_size
        starts = range(0, len(indices), batch_size)

        def build_view_table(start: int) -> np.ndarray:
            local_indices = self.shard.get_local_indices(indices[start : start + batch_size])
            rows = pipeline.canvas.build_identity_table(
                local_indices, preprocessing.size, puzzle_grid, view.crop if view else "none"
            )
            if view:
                sample_view(rows, view, ("evaluation", "view"), local_indices)
            if puzzle_grid > 1:
                sample_puzzles(rows, slice(None), ("evaluation",), local_indices)
            return rows

        convolutions = network.select_convolutions() if network else nullcontext()  # it caches transformed weights
        for start, views in zip(starts, pipeline.render_batches(map(build_view_table, starts), spec), strict=True):
            with (
                convolutions,
                torch.autocast(device_type, torch.float16) if self.half_precision else nullcontext(),
            ):
                outputs = forward(views)
            row_count = min(batch_size, len(indices) - start)
            # The features can be a strided view, which would keep all tokens in memory until the transfer.
            yield [gather_rows(part.contiguous(), self.shard, row_count) for part in outputs]
