import cv2
import numpy as np
import pytest

from tests.helpers import read_sample_frames
from tests.preprocessing.synthetic import make_batch, make_frames
from vadcli.arrays import Size
from vadcli.preprocessing.change import match_image
from vadcli.preprocessing.sampling import REFRESH_INTERVAL_S, FrameSampler
from vadcli.preprocessing.state import gather_history

SIZE = Size(90, 60)


def sample_images(images, fps, step_s=0.2):
    sampler = FrameSampler({}, SIZE, step_s, color_interval_s=1, color_size=SIZE)
    samples = (sampler.add(frame, frame.time) for frame in make_frames(images, fps))
    return [sample for sample in samples if sample]


@pytest.mark.parametrize("fps", [5, 10, 15, 25, 30, 60])
def test_common_frame_rates_are_sampled_at_the_same_times(fps):
    images = np.random.default_rng(0).integers(0, 256, (2 * fps, 60, 90), np.uint8)
    times = [sample.time for sample in sample_images(images, fps)]
    assert times == pytest.approx(np.arange(10) / 5)


def test_idle_scene_is_sampled_once_a_second_and_a_change_immediately():
    images = np.full((100, 60, 90), 100, np.uint8)
    for index in range(73, 80):
        images[index, 20:40, 4 * (index - 73) :][:, :10] = 20
    indices = [sample.frame for sample in sample_images(images, fps=5)]
    assert len(indices) < 40
    assert indices[:17] == [0, 1, 2, *range(5, 73, 5)]
    assert set(range(73, 81)) <= set(indices)


@pytest.mark.parametrize("fps", [5, 3.75, 2.5])
def test_static_scene_is_sampled_in_color_at_the_refresh_interval(fps):
    samples = sample_images(np.full((round(65 * fps), 60, 90), 100, np.uint8), fps, 1 / fps)
    times = [sample.time for sample in samples if sample.color_image is not None]
    assert np.diff(times) == pytest.approx([REFRESH_INTERVAL_S] * 6, abs=1)


def test_shake_and_exposure_change_are_compensated():
    image = cv2.GaussianBlur(read_sample_frames("quiet")[0], (0, 0), 0.8)
    transform = np.array([[1, -0.004, 2], [0.004, 1, -1.7]])
    shaken = cv2.warpAffine(image, transform, (480, 320), flags=cv2.INTER_CUBIC)
    shaken = (shaken * 0.8).astype(np.uint8)
    assert np.quantile(cv2.absdiff(image, shaken)[5:-5, 5:-5], 0.99) > 40
    assert np.quantile(cv2.absdiff(image, match_image(shaken, image)[0])[5:-5, 5:-5], 0.99) <= 5


def test_lamp_is_compensated_and_an_object_keeps_its_contrast():
    image = read_sample_frames("quiet")[0] // 2
    y, x = np.mgrid[:320, :480]
    with_object = cv2.circle(image.copy(), (200, 150), 10, 5, -1)
    lit = with_object * (1 + 0.6 * np.exp(-((x - 200) ** 2 + (y - 150) ** 2) / 20_000))
    lit = lit.astype(np.uint8)
    matched = match_image(lit, image)[0]
    assert np.quantile(cv2.absdiff(lit, with_object), 0.99) > 35
    assert np.quantile(cv2.absdiff(matched, with_object), 0.99) <= 5
    assert matched[150, 200] < 10


def test_change_in_a_single_step_activates_no_patch():
    images = np.full((8, 60, 90), 100, np.uint8)
    images[4:, 20:40, 30:50] = 20
    assert not make_batch(images).active_mask.any()
    images[5:, 20:40, 40:60] = 200
    batch = make_batch(images)
    assert np.flatnonzero(batch.active_mask.any((1, 2))).tolist() == [5, 6]
    assert batch.windows.shape == (2, 3, 60, 90)


@pytest.mark.parametrize("batch_size", [1, 3, 50])
def test_history_is_independent_of_the_batch_size_and_bounded(batch_size):
    state, values = {}, np.arange(50)
    parts = [
        gather_history(state, "values", part / 5, part, lags_s=[0, 0.4])
        for part in np.split(values, range(batch_size, 50, batch_size))
    ]
    assert np.hstack(parts).tolist() == [values.tolist(), [0, 1, *range(48)]]
    assert len(state["values"]) <= 5
