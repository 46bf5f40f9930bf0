"""`fastjig preview`: an image of a method's training views, produced by the training renderer."""

import torch
from PIL import Image

from fastjig.config.settings import Settings
from fastjig.data.run_data import RunData
from fastjig.training.data_loader import TrainingDataLoader
from fastjig_pipelines.sampling.sampler import Shard
from fastjig_pipelines.threaded import ThreadedPipeline

CELL_SPACING = 2
MIN_CELL_SIZE = 96  # pixels; smaller views are enlarged without smoothing


def render_preview(settings: Settings, count: int = 8) -> Image.Image:
    """Return a grid of `count` training images, with a column per image and a row per view."""
    settings = settings.override(deduplicate=False)  # a preview has no metrics, so it need not decode every image
    settings, cpu = settings.override(batch_size=count, precision="fp32"), torch.device("cpu")
    if getattr(
        settings.method_config, "puzzle_share", None
    ):  # at the recipe's fraction, a batch this small would often have no puzzle
        settings = settings.override(puzzle_share=1)
    data = RunData(settings, cpu)
    pipeline = ThreadedPipeline(data.training_images, data.canvas, cpu)
    _, (views, labels) = next(
        TrainingDataLoader(settings, pipeline, data.splits.train.labels, data.splits.classes, Shard()).iterate_batches(
            0
        )
    )
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (settings.data.mean, settings.data.std))
    cells = torch.nn.functional.interpolate(
        views * std + mean, scale_factor=-(-MIN_CELL_SIZE // settings.data.image_size)
    )
    padded_cells = torch.nn.functional.pad(cells, (CELL_SPACING // 2,) * 4, value=1)
    mosaic = padded_cells.unflatten(0, (-1, len(labels))).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    return Image.fromarray((255 * mosaic).round().clamp(0, 255).byte().numpy())
