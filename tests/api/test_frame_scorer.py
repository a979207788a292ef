import numpy as np
import pytest

import vadcli
from tests.helpers import SAMPLE_MODEL_PATH, read_sample_rgb


def test_frames_in_memory_get_the_scores_of_their_file(scored_results_directory):
    scorer, scores, first_alert_index = vadcli.FrameScorer(SAMPLE_MODEL_PATH), [], None
    for index, pixels in enumerate(read_sample_rgb("runner")):
        scores += scorer.add(pixels)
        assert len(scores) > index - 40
        first_alert_index = first_alert_index or (scorer.ongoing and index)
    scores += scorer.finish()
    (stored,) = vadcli.load_results(scored_results_directory / "runner")
    assert [score.frame for score in scores] == stored.scores.frame.tolist()
    np.testing.assert_allclose([score.score for score in scores], stored.scores.score, atol=1 / 200)
    (event,), (expected,) = scorer.events, stored.events
    assert event.reason == expected.reason
    assert (event.start_frame, event.end_frame) == (expected.start_frame, expected.end_frame)
    assert event.box == expected.box
    assert first_alert_index < expected.start_frame + 20


@pytest.mark.parametrize(
    ("pixels", "time_s", "message"),
    [
        (np.zeros((320, 480, 3)), None, "must be uint8"),
        (np.zeros((320, 480, 4), np.uint8), None, r"shape \(320, 480, 4\)"),
        (np.zeros((320, 480), np.uint8), -5, "time_s must be"),
        (np.zeros((320, 480), np.uint8), np.inf, "time_s must be"),
        ([[0]], None, "must be a NumPy array"),
        (np.zeros((320, 320), np.uint8), None, "different aspect ratio"),
    ],
)
def test_invalid_frame_raises_a_descriptive_error(pixels, time_s, message):
    with pytest.raises(vadcli.VadError, match=message):
        vadcli.FrameScorer(SAMPLE_MODEL_PATH).add(pixels, time_s)


def test_add_after_finish_raises():
    scorer, pixels = vadcli.FrameScorer(SAMPLE_MODEL_PATH), read_sample_rgb("quiet")[0]
    assert len(scorer.add(pixels) + scorer.finish()) == 1
    with pytest.raises(vadcli.UsageError, match="after finish"):
        scorer.add(pixels)
    assert scorer.finish() == []
