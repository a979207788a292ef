"""Training retains a bounded and evenly spread part of long video."""

from contextlib import closing
from dataclasses import fields, replace

import numpy as np
import pytest

from tests.preprocessing.synthetic import make_batch, make_frames
from vadcli.arrays import Size
from vadcli.detectors.protocol import InferenceContext
from vadcli.preprocessing.sampling import CameraProfile, FrameSampler
from vadcli.training.batch_cache import BatchCache
from vadcli.training.block_sampler import BlockSampler

BATCH = make_batch(np.random.default_rng(0).integers(0, 256, (4, 60, 60), np.uint8))
BATCH_BYTES = sum(getattr(BATCH, field.name).nbytes for field in fields(BATCH))


def fill_cache(minute_count, max_batch_count):
    """Add one batch per minute. Return the minutes that are retained, and their fraction."""
    with closing(BatchCache(60 * minute_count, max_batch_count * BATCH_BYTES)) as cache:
        for minute in range(minute_count):
            cache.add(BATCH, InferenceContext(None, chunk_index=minute), 60 * minute)
        return np.array([context.chunk_index for _, context in cache]), cache.retained_fraction


def test_batch_cache_returns_equal_batches_on_each_iteration():
    with closing(BatchCache(60)) as cache:
        cache.add(BATCH, InferenceContext(None, fold=3), 0)
        for _ in range(2):
            ((batch, context),) = cache
            assert context.fold == 3
            for field in fields(batch):
                np.testing.assert_equal(getattr(batch, field.name), getattr(BATCH, field.name))
        assert cache.retained_fraction == 1


@pytest.mark.parametrize("max_batch_count", [5, 95, 100])
def test_batch_cache_stays_within_its_budget(max_batch_count):
    minutes, _ = fill_cache(600, max_batch_count)
    assert 0.8 * max_batch_count <= len(minutes) <= max_batch_count


def test_batch_cache_retains_whole_intervals_that_are_spread_evenly():
    minutes, fraction = fill_cache(600, 120)
    assert fraction == pytest.approx(0.2)
    assert set(np.unique(minutes // 10, return_counts=True)[1]) == {10}
    assert np.histogram(minutes, 4, (0, 600))[0].tolist() == pytest.approx([30] * 4, abs=10)


def test_block_sample_is_bounded_and_spread_and_includes_rare_motion():
    camera, rare_indices = CameraProfile(Size(60, 60), 10, 0.2), range(20_005, 20_065)
    images = np.zeros((6, 60, 60), np.uint8)
    images[:, :, :20] = 50 * (np.arange(6) % 3)[:, None, None]
    images[3:, 10:20, 45:55] = images[3:, :10, :10]
    templates = make_frames(images)
    sampler = FrameSampler({}, camera.working_size, camera.step_s, 1)
    block_sampler = BlockSampler(camera, seed=0, max_bytes=40 * 60 * images[0].nbytes)
    for index in range(36_000):
        template = templates[index % 3 + 3 * (index in rare_indices)]
        frame = replace(template, index=index, time=index / 10)
        block_sampler.add(0, frame, frame.time, sampler.add(frame, frame.time))
    block_sampler.close_block()
    blocks = block_sampler.get_blocks()
    start_times = [block.times[0] for block in blocks]
    assert sum(len(block.images) for block in blocks) <= 40 * 60
    assert start_times == sorted(start_times)
    assert np.histogram(start_times, 4, (0, 3600))[0].min() >= 4
    assert any(round(10 * time) in rare_indices for block in blocks for time in block.times)
