import numpy as np
import pytest
import torch
from scipy import stats

from fastjig.config.resolver import resolve_settings
from fastjig.training.data_loader import TrainingDataLoader
from fastjig_pipelines.resident import ResidentPipeline
from fastjig_pipelines.sampling.mosaics import sample_other_class_images
from fastjig_pipelines.sampling.sampler import Shard
from samples import KERNEL_DEVICE

LABELS = np.arange(12) % 3


def load_epoch(shard=(0, 1), patch_size=0):
    """Return the views and labels of each step. Each pixel of image i, and of its unaltered view, has the value i."""
    flags = {"model": "test_vit", "image_size": 32, "batch_size": 9, "augment": False, "precision": "fp32"}
    flags |= {"puzzle_type": "mosaic", "puzzle_share": 0.5, "mean": [0] * 3, "std": [1 / 255] * 3}
    pixels = torch.arange(12, dtype=torch.uint8).view(-1, 1, 1, 1).repeat(1, 32, 32, 3)
    pipeline = ResidentPipeline(pixels, KERNEL_DEVICE)
    loader = TrainingDataLoader(resolve_settings(data="photos", **flags), pipeline, LABELS, "abc", Shard(*shard))
    loader.use_patch_rows(patch_size)
    return [(batch.images.round().long().cpu(), batch.labels.cpu()) for _, batch in loader.iterate_batches(0)]


def test_sample_other_class_images_is_uniform_over_the_other_classes():
    labels = np.array([3, 0, 0, 3, 1, 3, 0, 3])  # class 2 has no images
    for index, label in enumerate(labels):
        counts = np.bincount(sample_other_class_images(labels, np.full(3000, index), (index,)), minlength=len(labels))
        assert counts[labels == label].sum() == 0
        assert stats.chisquare(counts[labels != label]).pvalue > 0.001


def test_mosaics_take_half_of_their_tiles_from_each_of_two_classes():
    images, labels = map(torch.cat, zip(*load_epoch(), strict=True))
    assert labels.bincount().tolist() == [4, 4, 4, 6]
    tiles = images[:, 0, ::8, ::8]
    assert torch.equal(images, torch.kron(tiles.contiguous(), torch.ones(8, 8).long())[:, None].expand_as(images))
    for image_tiles, label in zip(tiles, labels, strict=True):
        sources, counts = image_tiles.unique(return_counts=True)
        if label == 3:
            assert counts.tolist() == [8, 8]
            assert LABELS[sources[0]] != LABELS[sources[1]]
        else:
            assert LABELS[sources.numpy()].tolist() == [label]
    assert len({tuple((rows == rows.min()).flatten().tolist()) for rows in tiles[labels == 3]}) == 6


def test_mosaics_are_the_same_in_patch_rows():
    for (images, _), (rows, _) in zip(load_epoch(), load_epoch(patch_size=16), strict=True):
        assert torch.equal(rows, images.unfold(2, 16, 16).unfold(3, 16, 16).permute(0, 2, 3, 4, 5, 1).reshape(9, 4, -1))


@pytest.mark.parametrize("world_size", [2, 4])
def test_mosaics_are_independent_of_the_world_size(world_size):
    shards = [load_epoch((rank, world_size)) for rank in range(world_size)]
    for step, (expected, _) in enumerate(load_epoch()):
        assert torch.equal(torch.cat([shard[step][0] for shard in shards])[:9], expected)
