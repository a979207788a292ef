"""Events that stay open while their object remains in view, possibly for thousands of files."""

from collections.abc import Iterable

from vadcli.results.recordings import EventSegment, MergedEvent, group_into_recordings
from vadcli.results.result import Result

_HEAD_DURATION_S = 600
"""The initial part of a persistent event that is displayed and annotated."""
_END_TOLERANCE_S = 2.0


def is_persistent(merged_event: MergedEvent) -> bool:
    return any(segment.event.is_persistent for segment in merged_event.segments)


def get_head_segments(merged_event: MergedEvent) -> tuple[EventSegment, ...]:
    """Return the segments that represent an event: all, or a persistent event's first 10 minutes.

    The later segments only extend the end time. Omitting them keeps the page and review.csv from
    growing with each file, and keeps their verdicts separate from those of concurrent events.
    """
    segments = merged_event.segments
    if is_persistent(merged_event):
        elapsed_s = -segments[0].event.start_s
        for count, segment in enumerate(segments, 1):
            elapsed_s += segment.result.duration_s
            if elapsed_s >= _HEAD_DURATION_S:
                return segments[:count]
    return segments


def find_open_events(events: Iterable[MergedEvent], results: Iterable[Result]) -> set[str]:
    """Return the IDs of the persistent `events` that last until the end of their recording."""
    if not (persistent_events := list(filter(is_persistent, events))):
        return set()
    last_results = {recording[-1] for recording in group_into_recordings(results)}
    open_ids = set()
    for merged_event in persistent_events:
        result, _, event = merged_event.segments[-1]
        end_s = result.manifest.until_s or result.duration_s
        if result in last_results and event.end_s >= end_s - _END_TOLERANCE_S:
            open_ids.add(merged_event.segments[0].event.id)
    return open_ids
