from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

import vadcli
from benchmarks import edits
from tests.helpers import (
    SAMPLE_MODEL_PATH,
    box_contains,
    read_sample_frames,
    read_sample_rgb,
    score_frames,
)
from tests.preprocessing.synthetic import CAMERA, make_batch, shift_images
from vadcli.detectors import tamper


@pytest.mark.parametrize("fault", edits.CAMERA_FAULTS)
def test_fault_is_reported_after_its_minimum_duration(fault):
    frames = read_sample_frames("quiet")[:90]
    events = score_frames([*frames[:40], *edits.CAMERA_FAULTS[fault](frames[40:])]).events
    assert [(event.reason, event.end_frame) for event in events] == [(fault, 89)]
    assert 6 <= events[0].start_s <= 7


def test_one_second_of_darkness_is_no_event():
    frames = read_sample_frames("quiet")[:70].copy()
    frames[30:40] = 3
    assert score_frames(frames).events == []


def test_plain_dark_object_in_a_bare_view_is_not_defocus():
    bare = np.random.default_rng(0).integers(110, 130, (60, 120), np.uint8)
    with_bag = bare.copy()
    with_bag[15:45, 40:80] = 20
    backgrounds = make_batch([bare]).estimate_background()

    def measure_sharpness(image):
        return tamper.match_view(make_batch([image]), backgrounds).relative_sharpness[0]

    assert measure_sharpness(with_bag) > tamper._MIN_SHARPNESS
    assert measure_sharpness(cv2.blur(bare, (5, 5))) < tamper._MIN_SHARPNESS


def test_displacement_is_reported_once_and_a_bag_is_located_in_the_shifted_view():
    frames = read_sample_rgb("bag")
    notice, bag = score_frames([*frames[:30], *shift_images(frames[30:], -30, 12)]).events
    assert notice.reason == "camera turned"
    assert 2.8 <= notice.start_s < notice.end_s < 5.5
    assert bag.reason == "object left or person down"
    assert box_contains(bag.box, 300 - 30, 244 + 12)


def test_slightly_re_aimed_camera_is_no_event():
    assert score_frames(shift_images(read_sample_rgb("quiet")[:60], 16, -9)).events == []


@pytest.mark.parametrize("is_frozen", [False, True])
def test_skipped_samples_neither_start_nor_end_a_freeze(is_frozen):
    images = np.random.default_rng(0).integers(100, 130, (30, 60, 120), np.uint8)
    images[4 if is_frozen else 9 :] = images[4 if is_frozen else 9]
    batch = replace(make_batch(images), is_skipped=np.arange(30) >= 10)
    detector = tamper.TamperDetector(CAMERA, {"has_noise": np.array(True)})
    assert (detector._detect_freeze(batch, {}, batch.levels)[10:] == is_frozen).all()


def test_freeze_that_was_marked_false_stays_accepted_after_recalibration():
    frames = read_sample_rgb("quiet")[np.minimum(np.arange(90), 40)]

    def find_freezes(model):
        events = score_frames(frames, model=model).events
        return [event for event in events if event.reason == "camera frozen"]

    (event,) = find_freezes(SAMPLE_MODEL_PATH)
    Path("review.csv").write_text(
        f"clip,start_frame,end_frame,verdict\nclip,{event.start_frame},{event.end_frame},false"
    )
    vadcli.update(SAMPLE_MODEL_PATH, model="reviewed", verdicts="review.csv")
    assert find_freezes("reviewed") == []
    vadcli.update("reviewed", model="recalibrated", events_per_day=5)
    assert find_freezes("recalibrated") == []
