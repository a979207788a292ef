"""Set the lowest thresholds at which the normal video stays within its events per day."""

import math
from dataclasses import replace

import numpy as np

from vadcli.arrays import Array, find_true_ranges
from vadcli.detectors.protocol import Detector, Interval, ThresholdGroup
from vadcli.models.history import CalibrationHistory
from vadcli.models.model import VideoModel
from vadcli.training.cross_validation import CrossValidationScores

DAY_S = 86_400
_MIN_RATE_DURATION_S = 2 * 3600
"""The amount of video from which an event rate can be estimated."""
_RETAINED_S, _MAX_PEAK_COUNT = 14 * DAY_S, 3000
_TOLERATED_FRACTION, _MAX_TOLERATED_S = 0.02, 10
"""Video that is too short for one event of the budget may be flagged for this fraction of its
duration, up to these seconds, so that one glitch does not set a threshold."""
_MARGIN_DURATION_S = 120
"""A group's margin applies in full to this much video, and falls with its square root."""
_OUTLIER_RATIO, _MIN_OUTLIER_S, _MAX_OUTLIERS_PER_DAY = 1.8, 10, 3
"""A stationary object at this multiple of the threshold for this long is an outlier, unless there
are more than this many a day."""


def add_scores(
    history: CalibrationHistory, held_out: CrossValidationScores, duration_s: float
) -> CalibrationHistory:
    """Return `history` with the scores of `duration_s` more video, and without the oldest."""
    total_s = history.calibrated_s + duration_s
    ends = np.concatenate([[0], *(rows[:, 1] for rows in history.peaks.values())])
    discarded_s = float(ends[ends <= total_s - _RETAINED_S].max(initial=history.discarded_s))
    peaks, top_scores, baselines = {}, {}, dict(history.baselines)
    for name, scores in held_out.peaks.items():
        new_rows = np.column_stack([scores, np.full(len(scores), total_s)])
        rows = np.concatenate([history.peaks.get(name, new_rows[:0]), new_rows])
        rows = rows[rows[:, 1] > discarded_s]
        peaks[name] = rows[np.argsort(-rows[:, 0], kind="stable")[:_MAX_PEAK_COUNT]]
        per_second = np.sort(np.append(held_out.scores[name], history.top_scores.get(name, [])))
        top_scores[name] = per_second[::-1][: _MAX_TOLERATED_S + 1].tolist()
        if len(positive := held_out.scores[name][held_out.scores[name] > 0]):
            previous = baselines.get(name, median := float(np.median(positive)))
            baselines[name] = previous + (median - previous) * duration_s / (total_s - discarded_s)
    return replace(
        history,
        baselines=baselines,
        calibrated_s=total_s,
        discarded_s=discarded_s,
        peaks=peaks,
        top_scores=top_scores,
    )


def set_thresholds(model: VideoModel) -> dict[str, float]:
    """Set each detector's thresholds from the model's history, and return them."""
    history, groups = model.history, _list_groups(model)
    duration_s = history.calibrated_s - history.discarded_s
    budget = history.events_per_day * duration_s / DAY_S
    peaks = {name: history.peaks.get(name, np.zeros((0, 2)))[:, 0] for name, _, _ in groups}
    weights = {name: group.budget_weight for name, _, group in groups}
    allowed = _allocate_event_budget(int(budget), peaks, weights)
    tolerated_s = min(int(_TOLERATED_FRACTION * duration_s), _MAX_TOLERATED_S)
    for name, detector, group in groups:
        level = float(peaks[name][allowed[name]]) if allowed[name] < len(peaks[name]) else 0.0
        margin = group.margin  # a group without a budget must never raise a false event
        if group.budget_weight:
            if budget < 1:
                level = min([level, *history.top_scores.get(name, [])[: tolerated_s + 1]])
            margin *= math.sqrt(_MARGIN_DURATION_S / duration_s)
        detector.baselines[name] = history.baselines.get(name, 0)
        detector.thresholds[name] = max(history.min_thresholds[name], level * (1 + margin))
    return {name: detector.thresholds[name] for name, detector, _ in groups}


def estimate_events_per_day(model: VideoModel) -> float | None:
    """Return the event rate of the retained video, if there are hours of it."""
    history = model.history
    if (duration_s := history.calibrated_s - history.discarded_s) < _MIN_RATE_DURATION_S:
        return None
    peaks = {name: rows[:, 0] for name, rows in history.peaks.items()}
    count = sum((scores > model.threshold).sum() for scores in normalize_scores(model, peaks))
    return float(count) * DAY_S / duration_s


def normalize_scores(model: VideoModel, raw_scores: dict[str, Array]) -> list[Array]:
    return [
        detector.normalize(name, raw_scores[name])
        for name, detector, _ in _list_groups(model)
        if name in raw_scores
    ]


def find_stationary_outliers(model: VideoModel, held_out: CrossValidationScores) -> list[Interval]:
    """Return where something stayed in hours of normal video that is unlike all the rest."""
    appearance = model.detectors.get("appearance")
    if not appearance or model.history.duration_s < _MIN_RATE_DURATION_S:
        return []
    ratios, outliers = held_out.scores["stationary"] / appearance.thresholds["stationary"], []
    for chunk_index in np.unique(held_out.chunk_indices[ratios >= _OUTLIER_RATIO]).tolist():
        times, scores = (x[held_out.chunk_indices == chunk_index] for x in (held_out.times, ratios))
        outliers += [
            Interval(
                chunk_index, max(times[first] - _MIN_OUTLIER_S, 0), times[last] + _MIN_OUTLIER_S
            )
            for first, last in find_true_ranges(scores >= 1)
            if np.count_nonzero(scores[first : last + 1] >= _OUTLIER_RATIO) >= _MIN_OUTLIER_S
        ]
    max_count = _MAX_OUTLIERS_PER_DAY * max(len(ratios) / DAY_S, 1)
    return outliers if len(outliers) <= max_count else []


def _allocate_event_budget(
    budget: int, peaks: dict[str, Array], weights: dict[str, float]
) -> dict[str, int]:
    """Give events, one step at a time, to the group that has fewest for its weight.

    Equal peaks are one step, since allowing only some of them would lower no threshold.
    """
    allowed = dict.fromkeys(peaks, 0)
    while True:
        next_counts = {
            name: int(np.count_nonzero(scores >= scores[allowed[name]]))
            for name, scores in peaks.items()
            if weights[name] and allowed[name] < len(scores)
        }
        remaining = budget - sum(allowed.values())
        candidates = [name for name, n in next_counts.items() if n - allowed[name] <= remaining]
        if not candidates:
            return allowed
        name = min(candidates, key=lambda name: next_counts[name] / weights[name])
        allowed[name] = next_counts[name]


def _list_groups(model: VideoModel) -> list[tuple[str, Detector, ThresholdGroup]]:
    return [(name, x, group) for x in model.detectors.values() for name, group in x.groups.items()]
