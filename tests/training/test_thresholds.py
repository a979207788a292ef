from dataclasses import replace

import numpy as np
import pytest

import vadcli
from tests.helpers import SAMPLE_MODEL_PATH
from vadcli.models.history import CalibrationHistory
from vadcli.models.model import load_model
from vadcli.training import thresholds
from vadcli.training.cross_validation import CrossValidationScores, find_event_peaks
from vadcli.training.video_pass import FOLD_COUNT, assign_fold


def test_peaks_are_counted_per_event_and_not_per_frame():
    scores = np.zeros((50, 8, 16), np.float32)
    scores[5:20, 1, 1], scores[10, 1, 1] = 1.5, 3  # one long event
    scores[10:12, 6, 14] = 2  # a simultaneous one
    scores[40, 1, 1] = 1.25  # a later one
    assert find_event_peaks(scores, 1) == pytest.approx([3, 2, 1.25], abs=0.025)
    scores[:4, 4, 8] = 2.5  # it began in the preceding section, and was counted there
    assert find_event_peaks(scores, 1) == pytest.approx([3, 2, 1.25], abs=0.025)


def load_uncalibrated_model(**fields):
    model = load_model(SAMPLE_MODEL_PATH)
    min_thresholds = dict.fromkeys(model.history.min_thresholds, 1.0)
    return replace(model, history=CalibrationHistory(min_thresholds=min_thresholds, **fields))


def add_days(model, day_count, peaks, event_duration_s=20):
    """Return `model` after calibration on video that has an event for each of `peaks`."""
    peaks = {name: np.array(peaks.get(name, [])) for name in model.history.min_thresholds}
    scores = {
        name: np.append(values.repeat(event_duration_s), np.zeros(20))
        for name, values in peaks.items()
    }
    held_out = CrossValidationScores(peaks, np.zeros(0), np.zeros(0), scores)
    duration_s = day_count * thresholds.DAY_S
    history = thresholds.add_scores(model.history, held_out, duration_s)
    return replace(model, history=replace(history, duration_s=history.duration_s + duration_s))


def test_threshold_is_the_lowest_within_the_event_budget(vad):
    peaks = {
        "stationary": np.linspace(3, 1.1, 96),
        "motion": np.linspace(2, 1.1, 10),
        "frozen": np.array([1.5]),
    }
    model = add_days(load_uncalibrated_model(), 2, peaks)
    levels = thresholds.set_thresholds(model)
    event_counts = {name: (values > levels[name]).sum() for name, values in peaks.items()}
    assert event_counts == {"stationary": 17, "motion": 3, "frozen": 0}  # as the budget weights
    model.save("days")
    result = vad("train", "--from", "days", "--model", "strict", "--events-per-day", 3)
    assert "Expect about 3 events" in result.stdout
    strict_thresholds = load_model("strict").detectors["appearance"].thresholds
    assert strict_thresholds["stationary"] > levels["stationary"]
    training = vadcli.update("days", model="lenient", events_per_day=40)
    assert training.events_per_day == pytest.approx(40, abs=1)


def test_brief_events_do_not_exceed_a_small_budget():
    model = load_uncalibrated_model(events_per_day=1)
    model = add_days(model, 2, {"motion": np.linspace(3, 1.1, 30)}, event_duration_s=1)
    thresholds.set_thresholds(model)
    assert thresholds.estimate_events_per_day(model) == 1


def test_old_peaks_are_discarded():
    model = add_days(load_uncalibrated_model(), 1, {"stationary": np.full(50, 4.0)})
    for _ in range(20):
        model = add_days(model, 1, {"stationary": np.linspace(2, 1.1, 30)})
    thresholds.set_thresholds(model)
    assert model.history.peaks["stationary"][:, 0].max() == 2
    assert thresholds.estimate_events_per_day(model) == pytest.approx(10, abs=1)


def test_folds_are_consecutive_and_a_short_clip_is_not_split():
    folds = [assign_fold(3600 * hour, 3600, 1800, 48 * 3600, FOLD_COUNT) for hour in range(48)]
    assert folds == np.repeat(range(8), 6).tolist()
    first_folds, last_folds = (
        [assign_fold(15 * index, 15, offset_s, 15 * 13, FOLD_COUNT) for index in range(13)]
        for offset_s in (0, 14)
    )
    assert first_folds == last_folds
    assert set(first_folds) == set(range(8))
    assert {assign_fold(0, 80, offset_s, 80, FOLD_COUNT) for offset_s in range(81)} == set(range(8))


def test_budget_is_not_spent_on_part_of_a_set_of_equal_peaks():
    peaks = {"stationary": np.geomspace(30, 1.1, 96), "motion": np.full(5, 1.5)}
    model = add_days(load_uncalibrated_model(), 1, peaks)
    thresholds.set_thresholds(model)
    assert thresholds.estimate_events_per_day(model) == 10
