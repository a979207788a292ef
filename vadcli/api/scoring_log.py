"""Log cost estimates before scoring, and deduplicated warnings after it."""

import logging
from collections.abc import Sequence
from pathlib import Path

from vadcli.results.recordings import find_recording_gaps
from vadcli.results.result import Result
from vadcli.text import format_clock_time, format_count, format_duration
from vadcli.video.recordings import RecordingFile
from vadcli.video.writer import compute_output_size

log = logging.getLogger(__name__)
_MAX_LOGGED_GAPS = 5
_SECONDS_PER_FRAME, _SECONDS_PER_PIXEL, _BYTES_PER_PIXEL = 4e-4, 9e-9, 0.012
"""The cost of rendering an overlay on two cores, to within a factor of two."""
_MIN_LOGGED_COST_S = 10


def log_overlay_cost(files: Sequence[RecordingFile], will_render: bool) -> None:
    cost_s = size_bytes = 0.0
    for file in files:
        frame_count = file.selected_duration_s / file.metadata.frame_period_s
        width, height = compute_output_size(file.metadata.size)
        cost_s += frame_count * (_SECONDS_PER_FRAME + _SECONDS_PER_PIXEL * width * height)
        size_bytes += frame_count * _BYTES_PER_PIXEL * width * height
    duration = format_duration(sum(file.selected_duration_s for file in files))
    cost = f"roughly {format_duration(cost_s)} more and {size_bytes / 1e6:,.0f} MB"
    if not will_render:
        log.info("Of %s, only events get a video. --overlay renders all, in %s.", duration, cost)
    elif cost_s >= _MIN_LOGGED_COST_S:
        log.info("Overlays of %s take %s; --no-overlay skips them.", duration, cost)


def log_result_warnings(
    root: Path, results: Sequence[Result], all_results: Sequence[Result]
) -> None:
    """Log the warnings and gaps of `results`. Time that `all_results` cover is not a gap."""
    clips_by_warning: dict[str, list[str]] = {}
    for result in results:
        if result.archive_directory:
            log.warning(
                "%s: its source has changed; media rendered from the old source is kept in %s",
                result.clip,
                result.folder / result.archive_directory.name,
            )
        for warning in result.manifest.warnings:
            clips_by_warning.setdefault(warning, []).append(result.clip)
    for warning, (first_clip, *other_clips) in clips_by_warning.items():
        suffix = f" and {format_count(len(other_clips), 'other clip')}" if other_clips else ""
        log.warning("%s%s: %s", first_clip, suffix, warning)
    _log_gaps([f"{result.clip}: {gap}" for result in results for gap in result.manifest.gaps])
    if not (
        start_times := [start for result in results if (start := result.manifest.get_clock_time(0))]
    ):
        return
    since, until = min(start_times), max(start_times)
    _log_gaps(
        [
            f"{camera}: a gap from {format_clock_time(start)} to {format_clock_time(end)}: {cause}"
            for camera, start, end, cause in find_recording_gaps(root, all_results)
            if start and end and since <= end and start <= until
        ]
    )


def _log_gaps(messages: list[str]) -> None:
    for message in messages[:_MAX_LOGGED_GAPS]:
        log.warning("%s", message)
    if omitted_count := len(messages[_MAX_LOGGED_GAPS:]):
        log.warning("%d more gaps are shown in the report", omitted_count)
