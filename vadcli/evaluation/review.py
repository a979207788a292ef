"""Convert a reviewer's verdicts to per-frame patch masks of the reviewed video, for training."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vadcli.arrays import Array, find_true_ranges
from vadcli.errors import VadError
from vadcli.evaluation.annotation_matching import match_annotations
from vadcli.evaluation.annotations import Annotation, read_annotations
from vadcli.evaluation.labels import read_labels
from vadcli.evaluation.labels.label import Label
from vadcli.evaluation.matching import build_ground_truth, find_result_index, validate_label_ranges
from vadcli.evaluation.sources import SourceIndex
from vadcli.events.tracks import Track, Tracker
from vadcli.files import StrPath
from vadcli.preprocessing.grid import dilate_square
from vadcli.results.result import Result
from vadcli.text import format_count

log = logging.getLogger(__name__)
_MAX_FEEDBACK_DURATION_S = 60.0
"""Only this much of an event is used: the appearance of a longer event barely changes."""
_PADDING_S = 1.0
"""The frames this long before and after an event are treated as part of it."""

type FrameMasks = dict[int, Array]
"""A boolean patch mask (rows, columns) for each frame index."""


class ReviewedResult(NamedTuple):
    result: Result
    false_alarm_masks: FrameMasks
    """The patches of the events with the verdict false."""
    true_event_masks: FrameMasks
    false_alarm_count: int
    false_alarms_match_events: bool
    """Whether every range with the verdict false is exactly an event of `result`."""


def read_review(path: StrPath, results: Sequence[Result]) -> Iterator[ReviewedResult]:
    labels = read_labels(Path(path))
    if not any(label.false_alarms for label in labels):
        raise VadError(f"{path}: no row has the verdict false")
    labels, results = _drop_orphaned_labels(labels, results)
    annotations = []
    with suppress(VadError):  # Other label formats have no boxes to distinguish objects by.
        annotations = [
            annotation
            for annotation in read_annotations(Path(path))
            if annotation.video_id and annotation.box
        ]
    sources = SourceIndex([result.manifest.source for result in results])
    labels_by_result: dict[Result, list[Label]] = {}
    for label in labels:
        if (index := find_result_index(label, results, sources)) is not None:
            labels_by_result.setdefault(results[index], []).append(label)
        elif label.false_alarms:
            raise VadError(f"{path}: {label.names[0]} is not among the results; see --scores")
    for result, result_labels in labels_by_result.items():
        yield _build_reviewed_result(result, result_labels, annotations)


def _build_reviewed_result(
    result: Result, labels: list[Label], annotations: list[Annotation]
) -> ReviewedResult:
    false_labels = [label.false_alarms for label in labels if label.false_alarms]
    for label in labels:
        _check_video_unchanged(result, label)
    validate_label_ranges((result, label) for label in labels + false_labels)
    for label in labels:
        video_annotations = [a for a in annotations if a.video_id == label.video_id]
        _update_false_alarm_ranges(result, label, video_annotations)
    track_masks = _collect_track_masks(result)
    true_masks, true_tracks = _build_frame_masks(result, labels, track_masks)
    remaining = {track: masks for track, masks in track_masks.items() if track not in true_tracks}
    false_masks, _ = _build_frame_masks(result, false_labels, remaining)
    for frame in false_masks.keys() & true_masks.keys():
        false_masks[frame] = false_masks[frame] & ~true_masks[frame]
    return ReviewedResult(
        result,
        false_masks,
        true_masks,
        false_alarm_count=sum(
            len(label.frame_ranges) + len(label.time_ranges) for label in false_labels
        ),
        false_alarms_match_events=all(_matches_events(result, label) for label in false_labels),
    )


def _drop_orphaned_labels(
    labels: list[Label], results: Sequence[Result]
) -> tuple[list[Label], Sequence[Result]]:
    """Drop the labels whose results were deleted, unless no false alarm would remain."""
    video_ids = {video_id for result in results for video_id in result.manifest.video_ids}
    remaining = [label for label in labels if not label.video_id or label.video_id in video_ids]
    if not any(label.false_alarms for label in remaining):
        return labels, results
    if orphan_count := len(labels) - len(remaining):
        log.warning(
            "skipping the verdicts of %s not among the results", format_count(orphan_count, "clip")
        )
    labeled_ids = {label.video_id for label in remaining}
    return remaining, [
        result
        for result in results
        if "" in labeled_ids or labeled_ids.intersection(result.manifest.video_ids)
    ]


def _update_false_alarm_ranges(result: Result, label: Label, annotations: list[Annotation]) -> None:
    """Replace the false ranges of `label` by those of the events that the report shows as false."""
    if not label.false_alarms:
        return
    matched = match_annotations(annotations, {result: result.events})
    event_ranges = {event: (event.start_frame, event.end_frame) for event in result.events}
    ranges_without_event = {
        frames
        for annotation in matched.unmatched
        if (frames := annotation.frame_range)
        and not any(
            first <= frames[1] and frames[0] <= last for first, last in event_ranges.values()
        )
    }
    replaced_ranges = {annotation.frame_range for annotation in annotations} - ranges_without_event
    label.false_alarms.frame_ranges = [
        frames for frames in label.false_alarms.frame_ranges if frames not in replaced_ranges
    ] + [
        frames
        for event, frames in event_ranges.items()
        if matched.get_verdict([(result, event)]) == "false"
    ]


def _collect_track_masks(result: Result) -> dict[Track, FrameMasks]:
    """Return the patch masks of each track that is an event."""
    manifest = result.manifest
    tracker = Tracker(manifest.rules, manifest.anomaly_types, manifest.size)
    track_masks: dict[Track, FrameMasks] = defaultdict(dict)
    for row in result.iterate_rows(manifest.rules.threshold):
        tracker.add(row)
        for track in tracker.observed_tracks:
            track_masks[track][row.frame] = track.region.patches
    return {track: masks for track, masks in track_masks.items() if track.is_event}


def _build_frame_masks(
    result: Result, labels: list[Label], track_masks: dict[Track, FrameMasks]
) -> tuple[FrameMasks, list[Track]]:
    """Return the patch masks that the ranges of `labels` select, and the selected tracks.

    A range selects the tracks with exactly that range, else those that it overlaps, else the
    entire frame.
    """
    frames, times, _ = result.scores
    with result.maps() as maps:
        full_mask = np.ones(next(iter(maps)).maps.shape[1:], bool)
    frame_masks: FrameMasks = {}
    selected_tracks = []
    single_range_labels = [
        Label(label.path, frame_ranges=[frame_range])
        for label in labels
        for frame_range in label.frame_ranges
    ] + [
        Label(label.path, time_ranges=[time_range])
        for label in labels
        for time_range in label.time_ranges
    ]
    for label in single_range_labels:
        for first_row, last_row in find_true_ranges(build_ground_truth(result, label)):
            start, end = frames[[first_row, last_row]].tolist()
            overlapping = [
                t for t in track_masks if t.first_row.frame <= end and start <= t.last_row.frame
            ]
            exact = [
                t for t in overlapping if (t.first_row.frame, t.last_row.frame) == (start, end)
            ]
            tracks = exact or overlapping
            selected_tracks += tracks
            start_s = times[first_row] - _PADDING_S
            end_s = min(times[last_row] + _PADDING_S, times[first_row] + _MAX_FEEDBACK_DURATION_S)
            padded_frames = frames[times.searchsorted(start_s) : times.searchsorted(end_s, "right")]
            for masks in [track_masks[track] for track in tracks] or [{start: full_mask}]:
                mask_frames = list(masks)
                indices = np.searchsorted(mask_frames, padded_frames).clip(max=len(masks) - 1)
                for frame, index in zip(padded_frames.tolist(), indices.tolist(), strict=True):
                    mask = dilate_square(masks[mask_frames[index]], 1)
                    frame_masks[frame] = frame_masks.get(frame, False) | mask
    return frame_masks, selected_tracks


def _check_video_unchanged(result: Result, label: Label) -> None:
    """Reject a label without a video ID if the video may have been replaced since the review."""
    manifest = result.manifest
    if label.video_id or not label.false_alarms or _matches_events(result, label.false_alarms):
        return
    file_count, _, mtime_sum_ns = manifest.fingerprint
    if manifest.is_source_replaced or mtime_sum_ns > file_count * label.path.stat().st_mtime_ns:
        raise VadError(
            f"{label.path}: the rows for {label.names[0]} may refer to a different video, since "
            f"{manifest.source} has changed; review it again, or if the rows are correct, add a "
            f"column `footage` with the value {manifest.video_ids[0]}"
        )


def _matches_events(result: Result, label: Label) -> bool:
    frame_ranges = {(event.start_frame, event.end_frame) for event in result.events}
    time_ranges = {(event.start_s, event.end_s) for event in result.events}
    return frame_ranges.issuperset(label.frame_ranges) and time_ranges.issuperset(label.time_ranges)
