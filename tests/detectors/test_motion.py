import numpy as np
import pytest

from benchmarks import weather
from tests.helpers import read_sample_rgb, score_frames
from vadcli.detectors.exemplars import FalseAlarmExemplars
from vadcli.detectors.filters import compute_spatial_support
from vadcli.detectors.motion import find_outliers


@pytest.mark.parametrize("effect", ["lamp", "cloud", "lightning", "rain", "snow", "wind"])
def test_weather_and_illumination_neither_cause_nor_hide_an_event(effect):
    (event,) = score_frames(
        weather.apply_effect(effect, read_sample_rgb("runner")[:100], 10)
    ).events
    assert (event.reason, event.start_frame) == ("too fast", pytest.approx(43, abs=4))


def test_isolated_patch_has_little_spatial_support():
    scores = np.zeros((1, 5, 8), np.float32)
    scores[0, 1, 1] = scores[0, 2:4, 5:7] = 2
    support = compute_spatial_support(scores)
    assert (support[0, 1, 1], support[0, 2, 5]) == (0.5, 2)


@pytest.mark.parametrize(
    ("chunk_count", "window_count", "score", "outlier_count"),
    [(1, 20, 9, 1), (1, 5, 9, 0), (1, 20, 5, 0), (3, 20, 9, 0)],
)
def test_outlier_is_extreme_and_long_and_does_not_recur(
    chunk_count, window_count, score, outlier_count
):
    scores = np.zeros((5, 200))
    scores[:chunk_count, 50 : 50 + window_count] = score
    series = {index: np.stack([np.arange(200) / 5, row]) for index, row in enumerate(scores)}
    assert len(find_outliers(series, min_score=6, step_s=0.2)) == outlier_count


def test_exemplar_matches_similar_patches_near_its_position():
    exemplars = FalseAlarmExemplars()
    original, similar = [0.5, 0.5, 1, 1], [0.55, 0.5, 1.2, 1.2]
    distant, dissimilar = [0.8, 0.5, 1, 1], [0.5, 0.5, 2, 2]
    exemplars.add(np.array([original], np.float32))
    assert exemplars.match(np.array([similar, distant, dissimilar])).tolist() == [1, 0, 0]
    exemplars.exclude(np.array([similar]))
    assert exemplars.match(np.array([similar, original])).tolist() == [False, True]
