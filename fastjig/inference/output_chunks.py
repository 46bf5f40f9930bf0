"""Runs a network over a dataset in chunks, so that no array has images × classes entries."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fastjig.inference.runner import InferenceRunner
from fastjig.models.network import Forward, Network, Outputs
from fastjig_pipelines.base import Pipeline

LOGITS_PER_CHUNK = 2**25


def iterate_output_chunks(
    inference: InferenceRunner,
    network: Network,
    pipeline: Pipeline,
    title: str | None = None,
    forward: Forward | None = None,
    image_count: int | None = None,
) -> Iterator[Outputs]:
    """Yield the outputs of `forward`, by default `network`, for the first `image_count` images, by default all."""
    indices = np.arange(len(pipeline) if image_count is None else image_count)
    chunk_size = max(1, LOGITS_PER_CHUNK // network.architecture.outputs)
    starts = range(0, len(indices), chunk_size)
    for chunk_number, start in enumerate(starts, 1):
        chunk_title = f"{title} ({chunk_number}/{len(starts)})" if title and len(starts) > 1 else title
        yield inference.compute_outputs(forward or network, pipeline, chunk_title, indices[start : start + chunk_size])


def predict_classes(
    inference: InferenceRunner, network: Network, pipeline: Pipeline, title: str | None = None
) -> Tensor:
    """Return the index of each image's largest logit, which can be the extra class."""
    chunks = iterate_output_chunks(inference, network, pipeline, title)
    return torch.cat([chunk.logits.argmax(dim=1) for chunk in chunks])
