"""Training batches: the views of a method, selected by the sampler and rendered by a pipeline."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fastjig.config.settings import Settings
from fastjig.inference.runner import Preprocessing
from fastjig.methods.base import Method, get_method_class
from fastjig.runtime.hardware import DTYPES
from fastjig.training.step import Batch
from fastjig_kernels.device import copy_to_device
from fastjig_pipelines.base import Pipeline
from fastjig_pipelines.errors import UserError
from fastjig_pipelines.sampling.mosaics import compose_mosaics
from fastjig_pipelines.sampling.sampler import Sampler, Shard


class TrainingDataLoader:
    def __init__(
        self, settings: Settings, pipeline: Pipeline, labels: np.ndarray, classes: Sequence[str], shard: Shard
    ) -> None:
        """The images of `pipeline` from index `len(labels)` on are outliers."""
        self.settings, self.pipeline = settings, pipeline
        self.method_class = get_method_class(settings.method)
        plan, canvas, size = self.method_class.build_view_plan(settings), pipeline.canvas, settings.data.image_size
        if plan.pools_puzzles and plan.grid > min(canvas[:2]):
            raise UserError(f"--grid {plan.grid} is larger than the {canvas.height}x{canvas.width} images: lower it")
        outlier_count = len(pipeline) - len(labels)
        self.sampler = Sampler(
            labels, len(classes), plan, canvas, size, settings.training.batch_size, settings.seed, shard, outlier_count
        )
        self.preprocessing = Preprocessing(
            canvas, size, settings.data.mean, settings.data.std, settings.data.interpolation
        )
        self.spec = self.preprocessing.build_render_spec(
            grid=plan.grid,
            permute_before_resize=plan.pools_puzzles,
            dtype=DTYPES[settings.runtime.precision],
            channels_last=True,
            color=any(view.color for view in plan.views),
        )

    def use_patch_rows(self, patch_size: int) -> None:
        """Render each view as one row per patch, unless `patch_size` is 0 or the method postprocesses images."""
        if self.method_class.postprocess_views is Method.postprocess_views:
            self.spec = replace(self.spec, patch_size=patch_size)

    def iterate_batches(self, epoch: int, first_step: int = 0) -> Iterator[tuple[int, Batch]]:
        """Yield each batch of `epoch` from its step `first_step`, with the step's index in the run."""
        sampler = self.sampler
        batches = zip(
            self.pipeline.render_batches(sampler.generate_tables(epoch, first_step), self.spec),
            sampler.get_batch_labels(epoch)[first_step:],
            strict=True,
        )
        for step, (views, labels) in enumerate(batches, epoch * sampler.steps_per_epoch + first_step):
            indices = sampler.shard.get_local_indices(np.arange(len(labels)))
            if sampler.plan.has_mosaics:
                is_mosaic = labels[indices] == sampler.num_classes
                views = compose_mosaics(views, is_mosaic, self.spec, (sampler.seed, step, "mosaic tiles"), indices)
            images = self.method_class.postprocess_views(self.settings, views, step, indices)
            yield step, Batch(images, copy_to_device(labels, self.pipeline.device))
