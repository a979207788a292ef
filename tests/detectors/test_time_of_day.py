from dataclasses import replace
from datetime import datetime
from functools import cache

import numpy as np
import pytest

from tests.preprocessing.synthetic import CAMERA, make_batch
from vadcli.detectors.protocol import FeedbackSample, InferenceContext, Interval
from vadcli.detectors.time_of_day import TimeOfDayDetector

BACKGROUND = np.random.default_rng(0).integers(90, 140, (180, 240), np.uint8)
YARD, STREET = 20, 130


@cache
def make_walk_batch(row, step_count=20, start_s=0):
    images = np.repeat(BACKGROUND[None], step_count, 0)
    for index, image in enumerate(images):
        for offset in range(0, 30, 6):  # stripes, so that the whole object changes as it moves
            image[row : row + 30, 20 + 3 * index + offset :][:, :3] = 230
    return make_batch(images, start_s)


def make_context(hour, day=9, **fields):
    return InferenceContext(None, hour and datetime(2026, 3, day, hour).timestamp(), **fields)


def observe_days(detector, days):
    """People cross the yard from 8:00 to 18:00, and the street at all hours. A day is a fold."""
    idle = replace(make_batch([BACKGROUND] * 2), times=np.array([0, 895.0]))
    street, yard = make_walk_batch(STREET, 8), make_walk_batch(YARD, 8)
    for day in days:
        for slot in range(96):
            context = InferenceContext(None, datetime(2026, 3, day).timestamp() + 900 * slot, day)
            walks = [street, yard][: 1 + (32 <= slot < 72)] * (slot % 4 == 0)
            for batch in (idle, *walks):
                detector.observe(batch, context)
    return detector


def fit_detector(detector, outliers=()):
    detector.fit(None)
    detector.finalize(outliers)
    return detector


def train_detector(days):
    return fit_detector(observe_days(TimeOfDayDetector(CAMERA, {}), days))


def compute_scores(detector, batch, state, context):
    raw_scores = detector.score(batch, state, context).raw_scores
    return detector.normalize("hour", raw_scores)


def compute_peak(detector, hour, row, step_count=20, fold=None):
    batch = make_walk_batch(row, step_count)
    return compute_scores(detector, batch, {}, make_context(hour, fold=fold)).max()


def test_pedestrian_is_anomalous_only_at_an_hour_and_position_that_are_always_idle():
    detector = train_detector([2, 3])
    assert compute_peak(detector, 1, YARD) > compute_peak(detector, 6, YARD) > 1
    assert compute_peak(detector, 12, YARD) == compute_peak(detector, 3, STREET) == 0
    assert compute_peak(detector, 3, YARD, step_count=5) == 0  # an insect
    assert compute_peak(detector, None, YARD) == 0  # video without a clock


def test_visit_is_reported_once():
    detector, state = train_detector([2, 3]), {}
    batches = [make_walk_batch(YARD, start_s=start_s) for start_s in (0, 100, 800, 2000)]
    peaks = [compute_scores(detector, batch, state, make_context(3))[-1].max() for batch in batches]
    assert [peak >= 1 for peak in peaks] == [True, False, False, True]


def test_one_day_is_too_little_and_an_update_adds_the_second():
    detector = train_detector([2])
    assert compute_peak(detector, 3, YARD) == 0
    fit_detector(observe_days(detector, [3]))
    assert compute_peak(detector, 3, YARD) > 1


def test_false_alarm_makes_only_its_hour_normal():
    detector, batch = train_detector([2, 3]), make_walk_batch(YARD)
    patch_mask = np.ones_like(batch.active_mask)
    detector.learn_false_alarms([FeedbackSample(batch, make_context(3), patch_mask)])
    assert compute_peak(detector, 3, YARD) == 0
    assert compute_peak(detector, 22, YARD) > 1


@pytest.mark.parametrize(("fold", "is_anomalous"), [(2, True), (3, False)])
def test_fold_is_scored_by_the_other_folds(fold, is_anomalous):
    detector = observe_days(TimeOfDayDetector(CAMERA, {}), [2, 3])
    detector.observe(make_walk_batch(YARD), make_context(3, day=2, fold=2))
    detector.fit(None)
    assert (compute_peak(detector, 3, YARD, fold=fold) > 1) == is_anomalous


@pytest.mark.parametrize(("outliers", "is_anomalous"), [([], False), ([Interval(1, 0, 60)], True)])
def test_excluded_intruder_does_not_make_that_hour_normal(outliers, is_anomalous):
    detector = observe_days(TimeOfDayDetector(CAMERA, {}), [2, 3])
    detector.observe(make_walk_batch(YARD, 8), make_context(1, day=3, fold=3, chunk_index=1))
    assert (compute_peak(fit_detector(detector, outliers), 1, YARD) > 1) == is_anomalous
