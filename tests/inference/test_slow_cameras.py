"""Recorders that repeat, delay, drop or rescale a camera's frames change no event."""

from pathlib import Path

import cv2
import numpy as np
import pytest

import vadcli
from benchmarks.common import write_video
from tests.helpers import read_sample_rgb, score_frames


def score_with_repeats(frames):
    return score_frames(frames[np.arange(len(frames)) // 3 * 3])


def score_with_stalls(frames):
    """Frames get their arrival time, over a link that stalls for 0.6 s in every 2 s."""
    times = np.arange(len(frames)) / 10
    delayed = times // 2 * 2 + 0.58 + times % 2 / 30
    return score_frames(frames, times=np.where(times % 2 < 0.59, delayed, times) - 0.58, bf="0")


def score_at_2_fps(frames):
    return score_frames(frames[::5], 2)


def score_as_cif(frames):
    return score_frames([cv2.resize(frame, (352, 288)) for frame in frames])


@pytest.mark.parametrize(
    "score_recording", [score_with_repeats, score_with_stalls, score_at_2_fps, score_as_cif]
)
def test_events_match_those_of_the_original(scored_results_directory, score_recording):
    (expected,) = vadcli.load_results(scored_results_directory / "cyclist")[0].events
    (event,) = score_recording(read_sample_rgb("cyclist")).events
    assert event.start_s == pytest.approx(expected.start_s, abs=1)
    assert score_recording(read_sample_rgb("quiet")).events == []


def test_low_frame_rate_gives_a_warning_that_motion_is_not_scored(caplog):
    (event,) = score_frames(read_sample_rgb("bag")[::10], 1).events
    assert event.reason == "object left or person down"
    assert "motion, paths and directions are not scored" in caplog.text


def test_time_lapse_is_learned_and_scored_without_motion(vad):
    for name in ("day1", "day2", "day3"):
        write_video(Path(f"normal/{name}.mp4"), read_sample_rgb(name)[::10], 0.1)
    assert "not speed, paths or hours" in vad("train", "normal").stderr
    model = "models/model.safetensors"
    assert "object left or person down" in {
        event.reason for event in score_frames(read_sample_rgb("bag")[::10], 0.1, model).events
    }
    assert score_frames(read_sample_rgb("quiet")[::10], 0.1, model).events == []
    result = vad("train", "normal", "--backbone", "none", "--overwrite", status=1)
    assert "motion is not scored; such video needs" in result.stderr
