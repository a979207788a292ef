"""Views of results across files: recordings, merged events and gaps in coverage."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from vadcli.events.tracks import Event
from vadcli.results.result import Result
from vadcli.results.store import get_root_and_name
from vadcli.results.unread import UnreadFile, read_unread_files
from vadcli.video.recordings import MAX_FILE_GAP_S


class EventSegment(NamedTuple):
    """The part of an event within one file: a row of events.csv."""

    result: Result
    event_number: int
    """The row number from 1, as in the names of the event's images and video."""
    event: Event


@dataclass(frozen=True)
class MergedEvent:
    segments: tuple[EventSegment, ...]
    """In time order. The event's video is stored with the first."""
    duration_s: float

    @property
    def peak_segment(self) -> EventSegment:
        """The first segment with the highest peak score."""
        return max(self.segments, key=lambda segment: segment.event.peak_score)


class RecordingGap(NamedTuple):
    """An unscored interval of a camera: between two files, or an unreadable file.

    `start` and `end` are None where they are unknown.
    """

    camera: str
    start: datetime | None
    end: datetime | None
    cause: str


def group_into_recordings(results: Iterable[Result]) -> list[list[Result]]:
    """Group results into sequences in which each source continues the previous one."""
    results = list(results)
    results_by_source = {result.manifest.source: result for result in results}
    successors: dict[Result, Result] = {}
    for result in results:
        if continued_file := result.manifest.continued_file:
            source = os.path.normpath(f"{result.manifest.source}/../{continued_file}")
            if predecessor := results_by_source.get(source):
                successors.setdefault(predecessor, result)
    continuations = set(successors.values())
    recordings = [[result] for result in results if result not in continuations]
    for recording in recordings:
        while successor := successors.pop(recording[-1], None):
            recording.append(successor)
    # Renamed files may form a cycle, which has no first file.
    return recordings + [[result] for result in successors.values()]


def merge_event_segments(results: Iterable[Result]) -> list[MergedEvent]:
    """Return each event once, however many files it spans, in order within each recording."""
    merged_events = []
    for recording in group_into_recordings(results):
        segments_by_id: dict[str, list[tuple[float, EventSegment]]] = {}
        offset_s = 0.0
        for result in recording:
            for event_number, event in enumerate(result.events, 1):
                segment = EventSegment(result, event_number, event)
                segments_by_id.setdefault(event.id, []).append((offset_s, segment))
            offset_s += result.manifest.duration_s
        for entries in segments_by_id.values():
            (first_offset_s, first), (last_offset_s, last) = entries[0], entries[-1]
            duration_s = last_offset_s + last.event.end_s - first_offset_s - first.event.start_s
            segments = tuple(segment for _, segment in entries)
            merged_events.append(MergedEvent(segments, round(duration_s, 4)))
    return merged_events


def group_events_by_first_result(results: Iterable[Result]) -> dict[Result, list[MergedEvent]]:
    """Return the events that start in each result. Results without any are omitted."""
    events_by_result: dict[Result, list[MergedEvent]] = {}
    for merged_event in merge_event_segments(results):
        events_by_result.setdefault(merged_event.segments[0].result, []).append(merged_event)
    return events_by_result


def find_recording_gaps(root: Path, results: Sequence[Result]) -> list[RecordingGap]:
    """Return the gaps between the `results` in `root`. Gaps within a file are in its manifest."""
    scored_ranges = []
    for result in results:
        if start_time := (manifest := result.manifest).get_clock_time(0):
            origin_s, end_s = start_time.timestamp(), manifest.until_s or result.duration_s
            scored_ranges.append((result.camera, origin_s + manifest.since_s, origin_s + end_s))
    gaps = []
    for camera, camera_ranges in groupby(sorted(scored_ranges), lambda entry: entry[0]):
        covered_until_s = None
        for _, start_s, end_s in camera_ranges:
            if covered_until_s and start_s - covered_until_s > MAX_FILE_GAP_S:
                gap_start = datetime.fromtimestamp(covered_until_s).astimezone()
                gap_end = datetime.fromtimestamp(start_s).astimezone()
                gaps.append(RecordingGap(camera, gap_start, gap_end, "no video"))
            covered_until_s = max(covered_until_s or 0, end_s)
    for source, file in _collect_unread_files(root, results).items():
        start = datetime.fromisoformat(file.start_time).astimezone() if file.start_time else None
        file_gap = RecordingGap(file.camera, start, None, f"{Path(source).name} {file.cause}")
        if enclosing_gap := next((gap for gap in gaps if _is_within(file_gap, gap)), None):
            gaps[gaps.index(enclosing_gap)] = enclosing_gap._replace(cause=file_gap.cause)
        else:
            gaps.append(file_gap)
    return gaps


def _collect_unread_files(root: Path, results: Sequence[Result]) -> dict[str, UnreadFile]:
    """Each camera of a site has its own unread.vad.json, in its own results directory."""
    camera_results = {result.camera: result for result in results}.values()
    roots = {
        get_root_and_name(result.folder, result.manifest, root)[0] for result in camera_results
    }
    nested_roots = sorted(path for path in roots if root.absolute() in path.parents)
    return {
        source: file
        for directory in (root, *nested_roots)
        for source, file in read_unread_files(directory).items()
    }


def _is_within(file_gap: RecordingGap, gap: RecordingGap) -> bool:
    if not (file_gap.camera == gap.camera and file_gap.start and gap.start and gap.end):
        return False
    return gap.start - timedelta(minutes=1) <= file_gap.start < gap.end
