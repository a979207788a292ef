"""The ROC curve and event-level detection counts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vadcli.arrays import Array, find_true_ranges
from vadcli.events.tracks import Event
from vadcli.results.tables import Scores

_MAX_FRAME_DURATION_S = 1
"""Caps the interval between frames, so that a recording gap does not count as normal video."""


class Roc(NamedTuple):
    false_positive_rates: Array
    true_positive_rates: Array

    @property
    def auc(self) -> float:
        return float(np.trapezoid(self.true_positive_rates, self.false_positive_rates))

    @property
    def eer(self) -> float:
        """The equal error rate, linearly interpolated along the curve."""
        rate_sums = self.false_positive_rates + self.true_positive_rates
        return float(np.interp(1, rate_sums, self.false_positive_rates))


def compute_roc(ground_truth: Array, scores: Array) -> Roc | None:
    """Return the ROC curve, or None if `ground_truth` has only one class."""
    if ground_truth.all() or not ground_truth.any():
        return None
    from sklearn.metrics import roc_curve

    return Roc(*roc_curve(ground_truth, scores)[:2])


def compute_mean_or_none(values: Array) -> float | None:
    return float(values.mean()) if len(values) else None


class EventCounts(NamedTuple):
    labeled_intervals: list[tuple[float, float]]
    """The start and end of each labeled event, in seconds."""
    delays_s: list[float | None]
    """The detection delay of each labeled event; None if it was missed."""
    is_false_alarm: list[bool]
    """For each detected event, whether it overlaps no labeled frame."""
    normal_s: float

    @property
    def missed_intervals(self) -> list[tuple[float, float]]:
        pairs = zip(self.labeled_intervals, self.delays_s, strict=True)
        return [interval for interval, delay_s in pairs if delay_s is None]


def count_events(scores: Scores, ground_truth: Array, events: Sequence[Event]) -> EventCounts:
    is_detected, is_false_alarm = np.zeros(len(ground_truth), bool), []
    for event in events:
        rows = slice(*scores.frame.searchsorted([event.start_frame, event.end_frame + 1]))
        is_detected[rows] = True
        is_false_alarm.append(not ground_truth[rows].any())
    times, labeled_intervals = scores.time_s, []
    delays_s: list[float | None] = []
    for first, last in find_true_ranges(ground_truth):
        hits = np.flatnonzero(is_detected[first : last + 1])
        labeled_intervals.append((float(times[first]), float(times[last])))
        delays_s.append(float(times[first + hits[0]] - times[first]) if len(hits) else None)
    # Dividing by the frame step excludes the time of unscored frames, which have no row.
    frame_durations = np.minimum(np.diff(times) / np.diff(scores.frame), _MAX_FRAME_DURATION_S)
    last_duration = frame_durations[-1] if len(frame_durations) else 0
    normal_s = float(np.append(frame_durations, last_duration)[~ground_truth].sum())
    return EventCounts(labeled_intervals, delays_s, is_false_alarm, normal_s)
