import cv2
import pytest

import vadcli
from benchmarks import edits
from tests.helpers import SAMPLE_MODEL_PATH, get_sample_path, read_sample_frames, score_frames


def test_nuisances_cause_no_event():
    for name, video in edits.generate_nuisances(read_sample_frames("quiet")[:90], 10, seed=1):
        assert score_frames(**video).events == [], name


def test_another_size_and_frame_rate_give_the_same_event(scored_results_directory):
    (expected,) = vadcli.load_results(scored_results_directory / "runner")[0].events
    frames = [cv2.resize(frame, (960, 640)) for frame in read_sample_frames("runner")[::2]]
    (event,) = score_frames(frames, 5).events
    assert (event.start_s, event.end_s) == pytest.approx(
        (expected.start_s, expected.end_s), abs=0.3
    )
    assert event.box.y + event.box.height == pytest.approx(
        2 * (expected.box.y + expected.box.height), abs=30
    )


@pytest.mark.parametrize("first_index", [30, 31])
def test_half_a_second_is_an_event_and_one_frame_is_not(first_index):
    frames = read_sample_frames("quiet")[:60].copy()
    for index in [10, *range(first_index, first_index + 5)]:
        cv2.circle(frames[index], (12 * abs(index - 20) + 40, 290), 18, 20, -1)
    (event,) = score_frames(frames).events
    assert event.start_s < 3.5
    assert event.end_s > 3.1
    assert 0 <= 290 - event.box.y <= event.box.height < 110


def test_another_camera_gives_a_warning(caplog):
    result = score_frames(read_sample_frames("quiet")[:60, ::-1])
    assert "from another camera" in caplog.text
    assert "camera turned" in [event.reason for event in result.events]


def test_another_camera_with_another_aspect_ratio_is_rejected():
    message = r"clip\.mp4: its frames are 320x320, a different aspect ratio"
    with pytest.raises(vadcli.VadError, match=message):
        score_frames(read_sample_frames("quiet")[:20, :, :320])


def test_results_of_another_scorer_version_are_not_reused(monkeypatch):
    assert not vadcli.score(get_sample_path("runner"), SAMPLE_MODEL_PATH, overlay=False)[
        0
    ].is_reused
    assert vadcli.score(get_sample_path("runner"), SAMPLE_MODEL_PATH, overlay=False)[0].is_reused
    monkeypatch.setattr("vadcli.api.score.SCORER_VERSION", 99)
    (result,) = vadcli.score(get_sample_path("runner"), SAMPLE_MODEL_PATH, overlay=False)
    assert (result.is_reused, result.manifest.scorer_version) == (False, 99)
