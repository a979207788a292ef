"""Track events across file boundaries, so that a recording has the events of one long file."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from vadcli.arrays import Box
from vadcli.events.regions import Region
from vadcli.events.tracks import Event, Track, Tracker
from vadcli.results.concatenation import ConcatenatedResults
from vadcli.results.identity import assign_event_ids_and_times
from vadcli.results.manifest import SCORES, Manifest
from vadcli.results.result import Result


class _FilePeak(NamedTuple):
    """A track's highest score in one file. It holds no map, so a track may span days of files."""

    score: float
    frame: int
    box: Box


def group_joinable_results(recording: Sequence[Result]) -> Iterator[Sequence[Result]]:
    """Partition the files of `recording` into groups that no event can cross."""
    first_index = last_index = 0
    idle_s = math.inf  # from the end of the group's active range to the start of the next file
    for index, result in enumerate(recording):
        manifest = result.manifest
        if not manifest.active_range_s:
            idle_s += manifest.duration_s
            continue
        start_s, end_s = manifest.active_range_s
        max_gap_s = manifest.rules.merge_gap + 2 * manifest.duration_s / manifest.frame_count
        has_same_settings = _get_settings(manifest) == _get_settings(
            recording[first_index].manifest
        )
        if index and not (idle_s + start_s <= max_gap_s and has_same_settings):
            yield recording[first_index : last_index + 1]
            yield from ([idle_result] for idle_result in recording[last_index + 1 : index])
            first_index, idle_s = index, math.inf
        last_index, idle_s = index, manifest.duration_s + min(idle_s, -end_s)
    yield recording[first_index : last_index + 1]
    yield from ([idle_result] for idle_result in recording[last_index + 1 :])


def compute_join_signature(group: Sequence[Result]) -> str:
    """Return a hash of all inputs of the group's events, or "" for a single file."""
    inputs = [
        (result.clip, result.manifest.checksums.get(SCORES), *_get_settings(result.manifest))
        for result in group
    ]
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:16] if len(group) > 1 else ""


def join_events(group: Sequence[Result], resume: bool = False) -> list[list[Event]]:
    """Return each file's events. The segments of one event share an id and meet at boundaries.

    With `resume`, the first file's stored persistent events continue. They may have started days
    earlier, in files that are not available.
    """
    concatenated, manifest = ConcatenatedResults(group), group[0].manifest
    tracker = Tracker(manifest.rules, manifest.anomaly_types, manifest.size)
    if resume:
        _resume_persistent_events(tracker, group[0])
    open_peaks: dict[Track, dict[int, _FilePeak]] = {}
    file_peaks: dict[Track, tuple[float, int, Region]] = {}
    file_bounds: list[tuple[int, float, int, float]] = []
    merged_events: list[tuple[Event, dict[int, _FilePeak]]] = []

    def store_peak(track: Track, file_index: int) -> None:
        score, frame, region = file_peaks.pop(track)
        peak = _FilePeak(score, frame, region.compute_box(manifest.size))
        open_peaks.setdefault(track, {})[file_index] = peak

    def close_tracks(tracks: Iterable[Track], file_index: int) -> None:
        for track in tracks:
            if track in file_peaks:
                store_peak(track, file_index)
            merged_events.append((tracker.build_event(track), open_peaks.pop(track, {})))

    for file_index in range(len(group)):
        first_row = None
        for row in concatenated.iterate_rows(file_index, manifest.rules.threshold):
            first_row = first_row or row
            close_tracks(tracker.add(row), file_index)
            for track in tracker.observed_tracks:
                if track not in file_peaks or track.score > file_peaks[track][0]:
                    file_peaks[track] = track.score, row.frame, track.region
        assert first_row  # scores.csv is never empty
        file_bounds.append((first_row.frame, first_row.time, row.frame, row.time))
        for track in list(file_peaks):
            store_peak(track, file_index)
        open_peaks = {track: open_peaks.get(track, {}) for track in tracker.open_tracks}
    close_tracks(tracker.finish(), len(group) - 1)

    segments: list[list[tuple[Event, int]]] = [[] for _ in group]
    for event_index, (event, peaks) in enumerate(merged_events):
        last_index = max(peaks, default=0)
        box_index = concatenated.get_file_index(event.box_frame)
        for file_index, peak in peaks.items():
            first_frame, first_s, last_frame, last_s = file_bounds[file_index]
            segment = replace(event, peak_score=peak.score)
            if file_index != box_index:
                is_stationary = event.is_persistent and file_index > box_index
                box = event.box if is_stationary else peak.box
                segment = replace(segment, box=box, box_frame=peak.frame)
            if event.start_frame < first_frame:
                segment = replace(segment, start_frame=first_frame, start_s=first_s)
            if file_index < last_index:
                segment = replace(segment, end_frame=last_frame, end_s=last_s)
            segment = concatenated.to_file_axis(segment, file_index)
            segments[file_index].append((segment, event_index))

    events_by_file, event_ids = [], dict[int, str]()
    for result, file_segments in zip(group, segments, strict=True):
        file_segments.sort(key=lambda entry: (entry[0].start_frame, entry[0].box))
        events = assign_event_ids_and_times(
            (
                replace(segment, id=event_ids.get(index, segment.id))
                for segment, index in file_segments
            ),
            result.manifest,
        )
        for (_, event_index), event in zip(file_segments, events, strict=True):
            event_ids[event_index] = event.id
        events_by_file.append(events)
    return events_by_file


def _resume_persistent_events(tracker: Tracker, result: Result) -> None:
    for event in result.events:
        if event.is_persistent and event.start_frame == result.scores.frame[0]:
            with result.maps() as maps:
                if anomaly_map := maps.get_map(event.start_frame):
                    tracker.resume(event, anomaly_map)


def _get_settings(manifest: Manifest) -> tuple[object, ...]:
    return manifest.rules, manifest.roi, manifest.anomaly_types, manifest.size
