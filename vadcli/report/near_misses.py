"""Find the highest scores that produced no event, so that video without events can be checked."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice, takewhile
from typing import NamedTuple

import numpy as np

from vadcli.arrays import find_true_ranges
from vadcli.errors import VadError
from vadcli.events.tracks import Event, find_events
from vadcli.report.curves import DownsampledScores
from vadcli.report.selection import TimeWindows
from vadcli.results.identity import assign_event_ids_and_times
from vadcli.results.recordings import EventSegment, MergedEvent
from vadcli.results.result import Result

log = logging.getLogger(__name__)
MIN_ENTRY_COUNT = 10
_MIN_SEPARATION_S = 5.0
"""The minimum distance from an event or another peak. A closer peak has the same cause."""
_PEAK_FRACTION = 0.8
"""A near miss consists of the frames with at least this fraction of its peak score."""
_RADIUS_S = 2.0
"""The maximum extent of a near miss on each side of its peak."""
_MIN_SCORE = 0.07
"""Below this score, the anomaly maps contain no region to display."""


class _Peak(NamedTuple):
    result: Result
    time_s: float
    score: float


def find_near_misses(
    max_count: int,
    windows: TimeWindows,
    curves: Mapping[Result, DownsampledScores],
    timeline_offsets: Mapping[Result, float],
) -> list[MergedEvent]:
    """Return up to `max_count` near misses. Each has one segment, whose `number` is 0."""
    if max_count <= 0:
        return []

    def is_near(peak: _Peak, other: Result, start_s: float, end_s: float) -> bool:
        are_timed = peak.result.manifest.start_time and other.manifest.start_time
        has_same_timeline = peak.result is other or (
            are_timed and peak.result.camera == other.camera
        )
        time_s = peak.time_s + timeline_offsets[peak.result] - timeline_offsets[other]
        is_in_range = start_s - _MIN_SEPARATION_S <= time_s <= end_s + _MIN_SEPARATION_S
        return bool(has_same_timeline) and is_in_range

    occupied_intervals = [
        (result, event.start_s, event.end_s)
        for result in windows
        for event in result.events
        if not event.is_persistent
    ]
    selected_peaks: dict[Result, list[_Peak]] = defaultdict(list)
    remaining_count = max_count
    # One object can cause a peak on both sides of a file boundary, so request extra peaks.
    for peak in _find_top_peaks(2 * MIN_ENTRY_COUNT, windows, curves):
        if remaining_count and not any(is_near(peak, *interval) for interval in occupied_intervals):
            occupied_intervals.append((peak.result, peak.time_s, peak.time_s))
            selected_peaks[peak.result].append(peak)
            remaining_count -= 1
    return [
        MergedEvent((EventSegment(result, 0, event),), round(event.end_s - event.start_s, 4))
        for result, peaks in selected_peaks.items()
        for event in assign_event_ids_and_times(_find_peak_events(result, peaks), result.manifest)
    ]


def _find_top_peaks(
    count: int, windows: TimeWindows, curves: Mapping[Result, DownsampledScores]
) -> list[_Peak]:
    """Return the `count` highest peaks, reading only the results that can contain one."""
    peaks: list[_Peak] = []
    for result in sorted(windows, key=lambda result: -curves[result].max_score):
        if curves[result].max_score <= (peaks[-1].score if len(peaks) == count else _MIN_SCORE):
            break
        peaks += islice(_iterate_peaks(result, windows[result]), count)
        peaks = sorted(peaks, key=lambda peak: -peak.score)[:count]
    return peaks


def _iterate_peaks(result: Result, window: tuple[float, float]) -> Iterator[_Peak]:
    """Yield the peaks outside events in descending order, with non-maximum suppression."""
    _, times, scores = replace(result).scores
    is_candidate = (window[0] <= times) & (times <= window[1]) & (scores >= _MIN_SCORE)
    for event in result.events:
        intervals = [(event.start_s, event.end_s)]
        if event.is_persistent:  # Only its anomalous frames suppress peaks, not its whole range.
            is_anomalous = scores >= result.manifest.rules.threshold
            is_anomalous &= (event.start_s <= times) & (times <= event.end_s)
            intervals = [
                (times[first], times[last]) for first, last in find_true_ranges(is_anomalous)
            ]
        for start_s, end_s in intervals:
            is_candidate &= (times < start_s - _MIN_SEPARATION_S) | (
                end_s + _MIN_SEPARATION_S < times
            )
    while is_candidate.any():
        index = np.argmax(scores * is_candidate)
        yield _Peak(result, float(times[index]), float(scores[index]))
        is_candidate &= np.abs(times - times[index]) > _MIN_SEPARATION_S


def _find_peak_events(result: Result, peaks: list[_Peak]) -> Iterator[Event]:
    """Yield the event that a lower threshold would produce at each of `peaks`."""
    manifest, end_s = result.manifest, max(peak.time_s for peak in peaks) + _RADIUS_S
    try:
        rows = result.iterate_rows(_PEAK_FRACTION * min(peak.score for peak in peaks))
        nearby_rows = [
            row
            for row in takewhile(lambda row: row.time <= end_s, rows)
            if any(abs(row.time - peak.time_s) <= _RADIUS_S for peak in peaks)
        ]
    except VadError as error:
        log.warning("%s", error)
        return
    for _, time_s, score in peaks:
        rules = replace(manifest.rules, threshold=_PEAK_FRACTION * min(score, 100), min_length=0)
        peak_rows = (row for row in nearby_rows if abs(row.time - time_s) <= _RADIUS_S)
        events = find_events(peak_rows, rules, manifest.anomaly_types, manifest.size)
        if candidates := [event for event in events if event.start_s <= time_s <= event.end_s]:
            yield max(candidates, key=lambda event: event.peak_score)
