import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torchvision.transforms import ColorJitter, RandomResizedCrop

from fastjig_kernels.render.view_table import Column, Jitter
from fastjig_pipelines import rng
from fastjig_pipelines.canvas import Canvas
from fastjig_pipelines.sampling.sampler import Sampler, Shard
from fastjig_pipelines.sampling.views import View, ViewPlan

PLAN = ViewPlan((View(flip_x=True), View(flip_x=True, flip_y=True, max_degrees=15, puzzle=True)), grid=2)


def sample_steps(count, batch_size, seed=0, epoch=0, shard=(0, 1), plan=PLAN):
    """Return each step's labels, and its rows as (views, items, columns)."""
    sampler = Sampler(
        np.arange(count), count, plan, Canvas(32, 32), 32, batch_size, seed, Shard(*shard), outlier_count=7
    )
    steps = list(zip(sampler.generate_tables(epoch), sampler.get_batch_labels(epoch), strict=True))
    assert len(steps) == sampler.steps_per_epoch
    return [(table.reshape(len(plan.views), -1, table.shape[1]), labels) for table, labels in steps]


def sample_epoch(*arguments, **options):
    return np.concatenate([table for table, _ in sample_steps(*arguments, **options)], axis=1)


def test_mix_matches_splitmix64():
    # The published first output for the seed 1234567.
    assert rng._mix(np.array([1234567], np.uint64))[0] == 6457827717110365317


@given(count=st.integers(2, 80), batch_size=st.integers(2, 40))
def test_sampler_yields_each_image_once_and_no_batch_of_one(count, batch_size):
    steps = sample_steps(count, batch_size)
    assert sorted(np.concatenate([labels for _, labels in steps])) == list(range(count))
    for table, labels in steps:
        assert (table[:, :, Column.SOURCE] == labels).all()
        assert 2 <= len(labels) <= batch_size + 1


@given(count=st.integers(2, 60), batch_size=st.integers(1, 20), world_size=st.integers(2, 5))
def test_sampler_is_independent_of_batch_size_and_world_size(count, batch_size, world_size):
    shards = [sample_steps(count, batch_size, shard=(index, world_size)) for index in range(world_size)]
    steps = [np.concatenate([t for t, _ in step], axis=1)[:, : len(step[0][1])] for step in zip(*shards, strict=True)]
    assert np.array_equal(np.concatenate(steps, axis=1), sample_epoch(count, 7))


def test_sampler_depends_on_seed_and_epoch():
    first = sample_epoch(50, 8)
    assert np.array_equal(first, sample_epoch(50, 8))
    for other in (sample_epoch(50, 8, seed=1), sample_epoch(50, 8, epoch=1)):
        assert not np.array_equal(first[0, :, Column.SOURCE], other[0, :, Column.SOURCE])
        by_image = [rows[1, rows[1, :, Column.SOURCE].argsort(), Column.SIN] for rows in (first, other)]
        assert (by_image[0] != by_image[1]).mean() > 0.9


def test_sample_view_matches_published_distributions():
    clean, puzzle = sample_epoch(12_000, 1000)
    assert not clean[:, [Column.FLIP_Y, Column.SIN, Column.PUZZLE]].any()
    assert puzzle[:, Column.PUZZLE].all()
    flips = 4 * clean[:, Column.FLIP_X] + 2 * puzzle[:, Column.FLIP_X] + puzzle[:, Column.FLIP_Y]
    assert stats.chisquare(np.bincount(flips.astype(int), minlength=8)).pvalue > 0.001
    degrees = np.degrees(np.arctan2(puzzle[:, Column.SIN], puzzle[:, Column.COS]))
    assert stats.kstest(degrees, stats.uniform(-15, 30).cdf).pvalue > 0.001
    orders, counts = np.unique(puzzle[:, Column.ORDER :], axis=0, return_counts=True)
    assert len(orders) == 24
    assert stats.chisquare(counts).pvalue > 0.001
    assert np.corrcoef(degrees, flips)[0, 1] == pytest.approx(0, abs=0.03)


def test_sample_view_matches_torchvision_crop_and_color_distributions():
    views = (View(crop="resized", color=True), View(crop="shifted"))
    resized, shifted = sample_epoch(4000, 1000, plan=ViewPlan(views))
    torch.manual_seed(0)
    boxes = np.array([RandomResizedCrop.get_params(torch.empty(3, 32, 32), (0.2, 1), (3 / 4, 4 / 3)) for _ in resized])
    for actual, expected in zip(resized[:, Column.TOP : Column.WIDTH + 1].T, boxes.T, strict=True):
        assert stats.ks_2samp(actual, expected, method="asymp").pvalue > 0.001
    assert set(shifted[:, Column.TOP]) == set(shifted[:, Column.LEFT]) == set(range(-4, 5))

    jittered = resized[resized[:, Column.JITTER] != Jitter.NONE]
    assert (len(jittered) / 4000, resized[:, Column.GRAYSCALE].mean()) == pytest.approx((0.8, 0.2), abs=0.02)
    kinds, amounts = jittered[:, Column.JITTER : Column.AMOUNT], jittered[:, Column.AMOUNT : Column.GRAYSCALE]
    assert len(np.unique(kinds, axis=0)) == 24
    jitter = ColorJitter(0.4, 0.4, 0.4, 0.1)
    for kind, (low, high) in enumerate((jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue), 1):
        assert stats.kstest(amounts[kinds == kind], stats.uniform(low, high - low).cdf).pvalue > 0.001


def test_sampler_repeats_fixed_puzzles_in_every_epoch():
    plan = ViewPlan((View(crop="resized"),) * 2, grid=4, fixed_puzzles=2)
    puzzles = []
    for epoch in (0, 1):
        first, second = sample_epoch(30, 8, epoch=epoch, plan=plan)
        labels = np.concatenate([labels for _, labels in sample_steps(30, 8, epoch=epoch, plan=plan)])
        assert np.array_equal(labels, np.where(first[:, Column.PUZZLE], 30, first[:, Column.SOURCE]))
        assert np.bincount(labels).tolist() == [1] * 30 + [60]
        assert np.array_equal(first[:, Column.PUZZLE :], second[:, Column.PUZZLE :])
        assert (first != second).any()
        puzzles.append({(row[Column.SOURCE], *row[Column.ORDER :]) for row in first[labels == 30]})
    assert puzzles[0] == puzzles[1]
    assert len(puzzles[0]) == 60


def test_sampler_resamples_the_puzzle_fraction_in_every_epoch():
    plan, puzzle_sources = ViewPlan((View(),), grid=4, puzzle_fraction=0.25), []
    for epoch in (0, 1):
        (rows,) = sample_epoch(78, 8, epoch=epoch, plan=plan)
        labels = np.concatenate([labels for _, labels in sample_steps(78, 8, epoch=epoch, plan=plan)])
        assert np.array_equal(labels, np.where(rows[:, Column.PUZZLE], 78, rows[:, Column.SOURCE]))
        assert np.bincount(labels).tolist() == [1] * 78 + [20]
        puzzle_sources.append(set(rows[labels == 78, Column.SOURCE]))
    assert len(puzzle_sources[0]) == 20
    assert len(puzzle_sources[0] & puzzle_sources[1]) < 12


def test_sample_view_framing_zooms_letterboxes_and_rotates():
    (rows,) = sample_epoch(6000, 1000, plan=ViewPlan((View(crop="framed"),)))
    corner, sides = rows[:, Column.TOP : Column.LEFT + 1], rows[:, Column.HEIGHT : Column.WIDTH + 1]
    zoomed, letterboxed = (sides < 32).any(axis=1), (sides > 32).any(axis=1)
    assert corner[zoomed].min() == 0
    assert (corner + sides)[zoomed].max() == 32
    assert sides.min() == 24
    assert (sides[zoomed, 0] == sides[zoomed, 1]).all()
    assert (2 * corner + sides == 32)[~zoomed].all()
    assert (sides[letterboxed].min(axis=1) == 32).all()
    assert sides.max() == 52
    degrees = np.degrees(np.arctan2(rows[:, Column.SIN], rows[:, Column.COS]))
    assert stats.kstest(degrees[degrees != 0], stats.uniform(-15, 30).cdf).pvalue > 0.001
    assert [zoomed.mean(), letterboxed.mean(), (degrees != 0).mean()] == pytest.approx([0.375, 0.19, 0.2], abs=0.02)


def test_sample_view_letterboxed_extends_one_axis_symmetrically():
    (rows,) = sample_epoch(2000, 1000, plan=ViewPlan((View(crop="letterboxed"),)))
    corner, sides = rows[:, Column.TOP : Column.LEFT + 1], rows[:, Column.HEIGHT : Column.WIDTH + 1]
    assert (2 * corner + sides == 32).all()
    assert (sides.min(axis=1) == 32).all()
    assert sides.max() == 52
    assert (sides > 32).mean(axis=0) == pytest.approx([0.475, 0.475], abs=0.03)


def test_sampler_yields_second_batches_donors_and_outliers():
    kinds = ("batch", "second batch", "donors", "outliers", "outliers")
    plan = ViewPlan(tuple(View(max_degrees=15, source=kind) for kind in kinds))
    for table, _ in sample_steps(35, 10, plan=plan):
        assert sorted(map(tuple, table[1])) == sorted(map(tuple, table[2]))
    epoch_table = sample_epoch(35, 10, plan=plan)
    batch, second, donors, *outliers = epoch_table[:, :, Column.SOURCE]
    assert sorted(second) == list(range(35))
    assert (second != batch).mean() > 0.8
    assert (second != donors).mean() > 0.5
    assert np.bincount(np.ravel(outliers).astype(int)).tolist() == [0] * 35 + [10] * 7
    halves = zip(*(sample_steps(35, 10, plan=plan, shard=(rank, 2)) for rank in range(2)), strict=True)
    joined = [np.concatenate([first, second], axis=1)[:, : len(labels)] for (first, labels), (second, _) in halves]
    assert np.array_equal(np.concatenate(joined, axis=1), epoch_table)


@pytest.mark.parametrize("items_per_chunk", [1, 12])
def test_sampler_is_independent_of_the_chunk_size(items_per_chunk, monkeypatch):
    views = (View(crop="resized", color=True), View(source="second batch"), View(source="donors", max_degrees=15))
    plan = ViewPlan((*views, View(source="outliers", crop="framed")), grid=2, puzzle_fraction=0.25)
    expected = sample_epoch(35, 10, plan=plan, shard=(1, 3))
    monkeypatch.setattr("fastjig_pipelines.sampling.sampler.ITEMS_PER_CHUNK", items_per_chunk)
    assert np.array_equal(sample_epoch(35, 10, plan=plan, shard=(1, 3)), expected)
