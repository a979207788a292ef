from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

import vadcli
from tests.helpers import SAMPLE_MODEL_PATH, box_contains, read_sample_rgb, score_frames
from tests.preprocessing.synthetic import shift_images
from vadcli.models.model import load_model

LINGERING = "object left or person down"


def draw_square(frames, start=0, center=(400, 290), color=(150, 30, 30)):
    frames, corners = frames.copy(), [np.add(center, offset).tolist() for offset in (-14, 14)]
    for frame in frames[start:]:
        cv2.rectangle(frame, *corners, color, -1)
    return frames


@pytest.mark.parametrize(("start", "reason"), [(0, "looks different"), (20, LINGERING)])
def test_object_is_detected_with_or_without_its_arrival(start, reason):
    (event,) = score_frames(draw_square(read_sample_rgb("quiet")[:70], start)).events
    assert event.reason == reason
    assert event.start_s <= start / 10 + 3
    assert event.end_frame == 69
    assert box_contains(event.box, 400, 290)
    assert max(event.box.width, event.box.height) < 70


def test_change_of_color_alone_is_detected():
    frames = read_sample_rgb("quiet")[:70].copy()
    region = frames[:, 270:305, 380:420]
    gray = region @ np.array([0.299, 0.587, 0.114])
    region[:] = (gray[..., None] + np.array([70, -50, 74])).clip(0, 255)
    (event,) = score_frames(frames).events
    assert box_contains(event.box, 400, 288)


def test_persistent_object_is_reported_once_and_one_beside_it_is_a_new_event(monkeypatch):
    monkeypatch.setattr("vadcli.detectors.appearance._PERSISTENCE_S", 5)
    monkeypatch.setattr("vadcli.detectors.appearance.REFRESH_INTERVAL_S", 1)
    frames = draw_square(read_sample_rgb("quiet"))
    result = score_frames(draw_square(frames, 110, center=(430, 290), color=(20, 20, 120)))
    first, second = result.events
    assert first.start_s < 3
    assert first.is_persistent
    assert result.scores.score[70:95].max() < 1
    assert 11 <= second.start_s < 14.5
    assert box_contains(second.box, 430, 290)


def test_bag_beside_a_blinking_lamp_and_a_bicycle_are_two_events():
    frames = draw_square(read_sample_rgb("cyclist"), 10, center=(400, 110))
    for index, frame in enumerate(frames):
        if index // 5 % 2:
            cv2.circle(frame, (440, 100), 7, (255, 250, 200), -1)
    bag, bicycle = score_frames(frames).events
    assert (bag.reason, box_contains(bag.box, 400, 110)) == (LINGERING, True)
    assert bag.start_s < bicycle.start_s < bicycle.end_s < bag.end_s
    assert bicycle.box.y > 180


def test_bag_elsewhere_is_detected_while_a_bicycle_is_in_view(scored_results_directory):
    (expected,) = vadcli.load_results(scored_results_directory / "cyclist")[0].events
    frames = draw_square(read_sample_rgb("cyclist"), expected.start_frame + 5, center=(400, 110))
    bicycle, bag = score_frames(frames).events
    assert bicycle.start_s == pytest.approx(expected.start_s, abs=0.5)
    assert bicycle.start_s < bag.start_s < bicycle.end_s
    assert (bag.reason, box_contains(bag.box, 400, 110)) == (LINGERING, True)


def test_unfamiliar_view_gives_one_warning_and_motion_is_still_scored(caplog, monkeypatch):
    monkeypatch.setattr("vadcli.detectors.appearance._UNFAMILIAR_VIEW_S", 5)
    frames = read_sample_rgb("runner").astype(np.int16)
    grain = cv2.GaussianBlur(np.random.default_rng(0).normal(0, 70, (320, 480, 3)), (0, 0), 1.5)
    (event,) = score_frames(frame[..., ::-1] + grain for frame in frames).events
    assert event.reason == "too fast"
    assert caplog.text.count("most of the view is unfamiliar") == 1


def test_object_in_a_static_image_is_detected_and_can_be_marked_false():
    model = load_model(SAMPLE_MODEL_PATH)
    replace(model, detectors={"appearance": model.detectors["appearance"]}).save("appearance")
    background = np.median(read_sample_rgb("quiet")[::8], 0).astype(np.uint8)
    frames = draw_square(np.repeat(background[None], 70, 0))
    (event,) = score_frames(frames, model="appearance").events
    Path("review.csv").write_text(
        f"clip,start_frame,end_frame,verdict\nclip,{event.start_frame},{event.end_frame},false"
    )
    vadcli.update("appearance", model="updated", verdicts="review.csv")
    assert score_frames(frames, model="updated").events == []


def test_burnt_in_clock_with_unseen_digits_raises_no_event():
    frames = read_sample_rgb("quiet")[:80].copy()
    for index, frame in enumerate(frames):
        cv2.putText(frame, f"2026-03-14 21:30:{10 + index // 10}", (8, 20), 0, 0.6, (255,) * 3, 2)
    assert not score_frames(frames).events


def test_camera_shake_raises_no_event():
    shifts = np.random.default_rng(0).uniform(-2, 2, (80, 2))
    frames = read_sample_rgb("quiet")
    shaken = [shift_images([x], *shift)[0] for x, shift in zip(frames, shifts, strict=False)]
    assert not score_frames(np.array(shaken)).events


def test_unseen_lamp_raises_no_event():
    frames, (y, x) = read_sample_rgb("quiet")[:80].astype(np.float32), np.mgrid[:320, :480]
    frames[20:] *= 1 + 0.6 * np.exp(-(((x - 120) / 120) ** 2) - ((y - 176) / 96) ** 2)[..., None]
    assert not score_frames(frames.clip(0, 255).astype(np.uint8)).events
