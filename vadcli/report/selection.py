"""Select the results and time windows that a report covers."""

import logging
import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from vadcli.results.recordings import MergedEvent
from vadcli.results.result import Result
from vadcli.text import format_count
from vadcli.video.clips import is_excluded
from vadcli.video.selection import TimeRange

log = logging.getLogger(__name__)

type TimeWindows = dict[Result, tuple[float, float]]
"""The selected range of each selected result, in seconds from the start of its source."""


def is_result_excluded(result: Result, globs: Sequence[str]) -> bool:
    """Return whether any of `globs` matches the source path or the camera of `result`."""
    return any(
        fnmatchcase(result.camera, glob) or is_excluded(Path(result.manifest.source), [glob])
        for glob in globs
    )


def get_scored_range(result: Result) -> tuple[float, float]:
    """Return the start and end of the scored part of the source, in seconds."""
    return result.manifest.since_s, result.manifest.until_s or result.duration_s


def compute_time_windows(results: Sequence[Result], time_range: TimeRange) -> TimeWindows:
    untimed_count = sum(not result.manifest.start_time for result in results)
    if time_range.needs_clock and untimed_count:
        log.warning("left out, without a clock time: %s", format_count(untimed_count, "clip"))
    windows = {}
    for result in results:
        start_s, end_s = get_scored_range(result)
        # A clip of one frame has the duration 0, but must still be selectable.
        window = time_range.intersect_file(result.manifest.get_clock_time(0), end_s or math.ulp(0))
        if window and start_s < window[1]:
            windows[result] = window
    return windows


def overlaps_windows(merged_event: MergedEvent, windows: TimeWindows) -> bool:
    return any(
        (window := windows.get(result)) and event.start_s <= window[1] and window[0] <= event.end_s
        for result, _, event in merged_event.segments
    )
