import cv2
import numpy as np
import pytest

from tests.preprocessing.synthetic import CAMERA, make_batch
from vadcli.detectors.motion_pattern import MotionPatternDetector
from vadcli.detectors.protocol import InferenceContext, TrainingSubset

LANE, LAWN = 140, 40


def make_walk_batch(columns, row):
    images = np.full((len(columns), 180, 240), 150, np.uint8)
    images[:, :90] = 90
    for image, column in zip(images, columns, strict=True):
        cv2.ellipse(image, (int(column), row), (6, 14), 0, 0, 360, 20, -1)
    return make_batch(images)


@pytest.fixture(scope="module")
def detector():
    """A detector that has learned a lane with rightward traffic."""
    batches = [
        (make_walk_batch(range(index % 5, 240, 5), LANE), InferenceContext(None, fold=index % 4))
        for index in range(12)
    ]
    detector = MotionPatternDetector(CAMERA, {})
    for batch, context in batches:
        detector.observe(batch, context)
    detector.fit(TrainingSubset([], lambda: iter(batches), total_duration_s=120))
    detector.finalize([])
    return detector


def find_anomaly_types(detector, columns, row):
    output = detector.score(make_walk_batch(columns, row), {}, InferenceContext(None))
    peaks = zip(detector.groups, output.raw_scores.max((0, 2, 3)), strict=True)
    return [name for name, peak in peaks if peak >= detector.thresholds[name]]


def test_position_and_direction_are_scored_separately(detector):
    assert find_anomaly_types(detector, range(20, 200, 5), LANE) == []
    assert find_anomaly_types(detector, range(20, 200, 5), LAWN) == ["place"]
    assert find_anomaly_types(detector, range(200, 20, -5), LANE) == ["direction"]


def test_object_at_random_positions_is_not_a_path(detector):
    assert find_anomaly_types(detector, np.random.default_rng(0).integers(20, 220, 60), LAWN) == []
