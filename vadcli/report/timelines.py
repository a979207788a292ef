"""One timeline for each camera and day, and the coverage gaps in them.

Times are Unix timestamps. Files without a clock time are concatenated on a separate timeline.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from typing import NamedTuple

from vadcli.report.selection import get_scored_range
from vadcli.results.recordings import RecordingGap
from vadcli.results.result import Result
from vadcli.text import get_natural_sort_key
from vadcli.video.frame import Gap
from vadcli.video.selection import TimeRange

_DAY_S = 86_400
_ARCHIVE_AGE_S = 31 * _DAY_S
"""A recording that ended longer ago than this is not expected to continue."""
_EDGE_TOLERANCE_S = 60
"""How much later a camera may start, or earlier end, than the others without a reported gap."""
_UTC_OFFSET_STEP_S = 900
"""UTC offsets change only at multiples of this interval."""


class Timeline(NamedTuple):
    camera: str
    day: str
    """An ISO date, or "" for files without a clock time."""
    start: float
    end: float


class CoverageGap(NamedTuple):
    """An interval that was not scored. `start` or `end` is None if it is unknown."""

    camera: str
    start: float | None
    end: float | None
    cause: str


@dataclass
class _ActivePeriod:
    """An interval in which no full day passes without video from some camera."""

    start: float
    end: float
    cameras: set[str] = field(default_factory=set)


def compute_timeline_offsets(results: Iterable[Result]) -> dict[Result, float]:
    """Return the position of each result's second 0 on its camera's timeline."""
    offsets, untimed_ends = {}, defaultdict[str, float](float)
    for result in results:
        if start_time := result.manifest.get_clock_time(0):
            offsets[result] = start_time.timestamp()
        else:
            offsets[result] = untimed_ends[result.camera]
            untimed_ends[result.camera] += result.duration_s
    return offsets


class Timelines:
    def __init__(
        self,
        offsets: Mapping[Result, float],
        recording_gaps: Sequence[RecordingGap],
        gaps_by_result: Mapping[Result, Sequence[Gap]],
        cameras: Iterable[str],
        time_range: TimeRange,
    ) -> None:
        """`cameras` have clock times, and get timelines even without video in `time_range`."""
        self._offsets, self._cameras = offsets, sorted(cameras, key=get_natural_sort_key)
        self._gaps_by_result = gaps_by_result
        self._scored_ranges = {
            result: (offset + start_s, offset + end_s)
            for result, offset in offsets.items()
            if result.manifest.start_time
            for start_s, end_s in [get_scored_range(result)]
        }
        self._scored_bounds = [bound for pair in self._scored_ranges.values() for bound in pair]
        self._recording_gaps = [
            CoverageGap(gap.camera, _to_timestamp(gap.start), _to_timestamp(gap.end), gap.cause)
            for gap in recording_gaps
        ]
        self._report_range = self._compute_report_range(time_range)
        self._expected_ranges = dict.fromkeys(self._cameras, self._report_range)
        """The interval in which each camera is expected to have video."""
        if not time_range.needs_clock:
            self._expected_ranges |= self._compute_active_ranges()

    def build_rows(self) -> list[Timeline]:
        """Return the timelines, latest day first. All cameras of a day share one axis."""
        rows = []
        for day, day_start, day_end in self._list_days():
            ranges = {
                camera: (start, end)
                for camera, (start, end) in self._expected_ranges.items()
                if start < day_end and day_start < end
            }
            bounds = [bound for pair in ranges.values() for bound in pair]
            rows += [
                Timeline(camera, day, max(day_start, min(bounds)), min(day_end, max(bounds)))
                for camera in ranges
            ]
        untimed_ends = {
            result.camera: offset + result.duration_s
            for result, offset in self._offsets.items()
            if not result.manifest.start_time
        }
        return rows + [Timeline(camera, "", 0, end) for camera, end in untimed_ends.items()]

    def find_gaps(self) -> list[CoverageGap]:
        """Return the gaps between and within files, and where only other cameras recorded."""
        internal_gaps = (
            CoverageGap(result.camera, offset + gap.start_s, offset + gap.end_s, gap.cause)
            for result, offset in self._offsets.items()
            if result.manifest.start_time
            for gap in self._gaps_by_result[result]
        )
        all_gaps = (*self._recording_gaps, *internal_gaps, *self._find_edge_gaps())
        report_start, report_end = self._report_range
        gaps = []
        for camera, start, end, cause in all_gaps:
            if start and end:
                start, end = max(start, report_start), min(end, report_end)
                is_visible = start < end
            else:
                is_visible = report_start <= (start or end or report_start) <= report_end
            if is_visible:
                gaps.append(CoverageGap(camera, start, end, cause))
        return sorted(
            gaps, key=lambda gap: (get_natural_sort_key(gap.camera), gap.start or gap.end or 0)
        )

    def compute_utc_offsets(self) -> list[tuple[float, float]]:
        """Return (timestamp, UTC offset in seconds) for each change of the local offset.

        The page needs these because the browser can be in another time zone.
        """
        changes: list[tuple[float, float]] = []
        for _, start, end in reversed(self._list_days()):
            first_timestamp = int(start) // _UTC_OFFSET_STEP_S * _UTC_OFFSET_STEP_S - _DAY_S
            for timestamp in range(first_timestamp, int(end) + _DAY_S, _UTC_OFFSET_STEP_S):
                offset = datetime.fromtimestamp(timestamp).astimezone().utcoffset() or timedelta()
                offset_s = offset.total_seconds()
                if not changes or (changes[-1][1] != offset_s and changes[-1][0] < timestamp):
                    changes.append((timestamp, offset_s))
        return changes

    def _compute_report_range(self, time_range: TimeRange) -> tuple[float, float]:
        """Return `time_range`, limited to the video where it extends far beyond all of it."""
        since, until = (
            bound.timestamp() if isinstance(bound, datetime) else None
            for bound in (time_range.since, time_range.until)
        )
        now, until = datetime.now().timestamp(), math.inf if until is None else until
        if not self._scored_ranges:
            return (since, min(now, until)) if since and self._cameras else (0, 0)
        gap_bounds = [
            bound for gap in self._recording_gaps for bound in (gap.start, gap.end) if bound
        ]
        start, end = min(self._scored_bounds + gap_bounds), max(self._scored_bounds + gap_bounds)
        if since is not None and start - since < _DAY_S:
            start = since
        if time_range.needs_clock:  # A recording that stopped early must appear as a gap.
            requested_end = min(max(now, end), until)
            end = requested_end if requested_end - end < _ARCHIVE_AGE_S else end
        return start, end

    def _compute_active_ranges(self) -> dict[str, tuple[float, float]]:
        """Return, for each camera, the range from its first to its last `_ActivePeriod`."""
        intervals = [(*pair, result.camera) for result, pair in self._scored_ranges.items()]
        intervals += [
            (bound, bound, gap.camera)
            for gap in self._recording_gaps
            for bound in (gap.start, gap.end)
            if bound
        ]
        periods: list[_ActivePeriod] = []
        for start, end, camera in sorted(intervals):
            if not periods or start - periods[-1].end > _DAY_S:
                periods.append(_ActivePeriod(start, end))
            periods[-1].end = max(periods[-1].end, end)
            periods[-1].cameras.add(camera)
        starts = {camera: period.start for period in reversed(periods) for camera in period.cameras}
        return {
            camera: (starts[camera], period.end) for period in periods for camera in period.cameras
        }

    def _list_days(self) -> list[tuple[str, float, float]]:
        """Return (ISO date, start, end), latest first. Of consecutive empty days, one is listed."""
        days = set(map(date.fromtimestamp, (*self._scored_bounds, *self._report_range)))
        for result in self._scored_ranges:
            first_day = date.fromtimestamp(self._offsets[result])
            day_count = int(result.duration_s // _DAY_S) + 2
            days.update(first_day + timedelta(index) for index in range(day_count))
        report_start, report_end = self._report_range
        day_ranges = (
            (
                day.isoformat(),
                max(_get_midnight(day), report_start),
                min(_get_midnight(day + timedelta(1)), report_end),
            )
            for day in sorted(days if report_end else (), reverse=True)
        )
        return [(day, start, end) for day, start, end in day_ranges if start < end]

    def _find_edge_gaps(self) -> Iterator[CoverageGap]:
        """Yield the parts of each camera's expected range before and after all of its video."""
        bounds_by_camera: dict[str, list[float]] = defaultdict(list)
        for result, pair in self._scored_ranges.items():
            bounds_by_camera[result.camera] += pair
        for camera, start, end, _ in self._recording_gaps:
            bounds_by_camera[camera] += (start, end) if start and end else ()
        for camera, (first, last) in self._expected_ranges.items():
            bounds = bounds_by_camera[camera]
            edges = [(first, min(bounds)), (max(bounds), last)] if bounds else [(first, last)]
            for start, end in edges:
                if end - start > (_EDGE_TOLERANCE_S if bounds else 0):
                    yield CoverageGap(camera, start, end, "no video")


def _to_timestamp(clock_time: datetime | None) -> float | None:
    return clock_time.timestamp() if clock_time else None


def _get_midnight(day: date) -> float:
    return datetime.combine(day, time()).timestamp()
