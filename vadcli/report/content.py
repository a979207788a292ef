"""Build the JSON data that is embedded in the page and read by assets/content.js."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote

import numpy as np

from vadcli.evaluation.annotations import COLUMNS, Annotation
from vadcli.evaluation.matching import MatchedLabels
from vadcli.evaluation.metrics import EventCounts, count_events
from vadcli.evaluation.sources import SourceIndex
from vadcli.evaluation.summary import summarize_video
from vadcli.events.tracks import Event
from vadcli.report.curves import DownsampledScores
from vadcli.report.media import Media
from vadcli.report.persistence import get_head_segments, is_persistent
from vadcli.report.ranking import ReportEntry
from vadcli.report.selection import get_scored_range
from vadcli.report.timelines import Timelines
from vadcli.results.manifest import OVERLAY
from vadcli.results.result import Result
from vadcli.text import escape_control_characters

UNCERTAIN_RANGE = (0.8, 1.25)
"""The reject region, in multiples of the threshold: scores that need a manual review."""


@dataclass(frozen=True, kw_only=True)
class Report:
    root: Path
    storage_id: str
    entries: Mapping[ReportEntry, Media]
    """In rank order."""
    open_event_ids: set[str]
    """The persistent events whose object is still there when their recording ends."""
    curves: Mapping[Result, DownsampledScores]
    """Has an entry for each displayed result."""
    timeline_offsets: Mapping[Result, float]
    timelines: Timelines
    annotatable_events: Mapping[Result, Sequence[Event]]
    """The events of all results, displayed or not, against which annotations are matched."""
    annotations: Sequence[Annotation]
    selected_video_ids: set[str] | None
    """None without a selection. Unmatched annotations of other videos are not reported."""
    labels: MatchedLabels | None
    damaged_result_count: int


def build_page_content(report: Report) -> dict[str, Any]:
    event_counts = {
        clip.result: count_events(clip.result.scores, clip.ground_truth, clip.result.events)
        for clip in (report.labels.clips if report.labels else [])
    }
    clip_indices = {result: index for index, result in enumerate(report.curves)}
    timelines, selected_ids = report.timelines, report.selected_video_ids
    return {
        "storageId": report.storage_id,
        "clips": [
            _serialize_clip(report, result, event_counts.get(result)) for result in report.curves
        ],
        "events": [
            _serialize_entry(report, entry, clip_indices, event_counts) for entry in report.entries
        ],
        "timelines": [
            row._asdict() | {"camera": escape_control_characters(row.camera)}
            for row in timelines.build_rows()
        ],
        "gaps": [
            gap._asdict()
            | {
                "camera": escape_control_characters(gap.camera),
                "cause": escape_control_characters(gap.cause),
            }
            for gap in timelines.find_gaps()
        ],
        "utcOffsets": timelines.compute_utc_offsets(),
        "sources": _serialize_sources(report),
        "savedAnnotations": [annotation.to_row() for annotation in report.annotations],
        "selectedVideoIds": None if selected_ids is None else sorted(selected_ids),
        "annotationColumns": COLUMNS,
        "damagedResultCount": report.damaged_result_count,
        "uncertainRange": UNCERTAIN_RANGE,
        "metrics": report.labels and _serialize_metrics(report.labels),
    }


def _serialize_clip(report: Report, result: Result, counts: EventCounts | None) -> dict[str, Any]:
    manifest, curve = result.manifest, report.curves[result]
    scored_range = get_scored_range(result)
    required_fields = {
        "name": escape_control_characters(result.clip),
        "camera": escape_control_characters(result.camera),
        "start": report.timeline_offsets[result],
        "duration": result.duration_s,
        "threshold": manifest.rules.threshold,
        "curve": curve.peaks,
    }
    optional_fields = {
        "scoredRange": scored_range != (0, result.duration_s) and scored_range,
        "isUntimed": not manifest.start_time,
        "overlay": OVERLAY in manifest.checksums and _serialize_overlay(report.root, result, curve),
        "isOutdated": manifest.has_outdated_media,
        "gaps": [
            (gap.start_s, gap.end_s, escape_control_characters(gap.cause)) for gap in curve.gaps
        ],
        "warnings": [escape_control_characters(warning) for warning in manifest.warnings],
        "labels": counts and counts.labeled_intervals,
        "misses": counts and counts.missed_intervals,
    }
    return required_fields | {name: value for name, value in optional_fields.items() if value}


def _serialize_overlay(root: Path, result: Result, curve: DownsampledScores) -> dict[str, Any]:
    path = (result.folder / OVERLAY).relative_to(root).as_posix()
    return {
        "url": quote(path, errors="surrogateescape"),
        "expectedDuration": curve.last_frame_s,
        # A larger deviation means that the overlay was replaced by that of another video.
        "durationTolerance": round(
            1 + 2 * result.duration_s / max(result.manifest.frame_count, 1), 1
        ),
    }


def _serialize_entry(
    report: Report,
    entry: ReportEntry,
    clip_indices: Mapping[Result, int],
    event_counts: Mapping[Result, EventCounts],
) -> dict[str, Any]:
    manifest, first, media = entry.result.manifest, entry.first_event, report.entries[entry]
    segments, score = get_head_segments(entry.merged_event), entry.peak_event.peak_score
    frame_span = max(first.end_frame - first.start_frame, 1)
    box_offset_s = (
        (first.box_frame - first.start_frame) / frame_span * (first.end_s - first.start_s)
    )
    is_false_alarm = entry.is_event and all(
        result in event_counts and event_counts[result].is_false_alarm[number - 1]
        for result, number, _ in segments
    )
    return {
        "id": first.id,
        "clips": [clip_indices[segment.result] for segment in segments],
        "start": first.start_s,
        "end": first.start_s + entry.merged_event.duration_s,
        "posterTime": first.start_s + box_offset_s,
        "videoStart": media.time_range[0],
        "videoEnd": media.time_range[1],
        "score": score,
        "reason": entry.peak_event.reason,
        "isEvent": entry.is_event,
        "isPersistent": entry.is_event and is_persistent(entry.merged_event),
        "isOpen": first.id in report.open_event_ids,
        "groupId": (entry.repeat_of or entry).first_event.id,
        "isUncertain": entry.is_event and score < UNCERTAIN_RANGE[1] * manifest.rules.threshold,
        "isFalseAlarm": is_false_alarm,
        "video": media.video,
        "originalPaths": [
            escape_control_characters(f"{entry.result.clip}/{name}")
            for name in media.original_names
        ],
        "videoScript": media.video_script,
        "thumbnail": media.thumbnail,
        "referenceImage": media.reference_image,
        "frameSize": manifest.roi.size,
        "ignoredZones": manifest.roi.ignore,
    }


def _serialize_sources(report: Report) -> list[dict[str, Any]]:
    """List each video that has events, with every ID and name that an annotation can use."""
    sources = SourceIndex([result.manifest.source for result in report.annotatable_events])
    ranks = {
        (segment.result, segment.event): rank
        for rank, entry in enumerate(report.entries)
        for segment in entry.merged_event.segments
    }
    return [
        {
            "ids": result.manifest.video_ids,
            "names": _list_unique_names(result, sources.get_shortest_unique_name(index)),
            "wasReplaced": result.manifest.is_source_replaced,
            "segments": [
                {
                    "frameRange": (event.start_frame, event.end_frame),
                    "timeRange": (event.start_s, event.end_s),
                    "reason": event.reason,
                    "box": event.box,
                    "rank": ranks.get((result, event)),
                }
                for event in events
            ],
        }
        for index, (result, events) in enumerate(report.annotatable_events.items())
        if events
    ]


def _list_unique_names(result: Result, shortest_name: str) -> list[str]:
    """Return the suffixes of the source path that match no other source.

    The first has at least as many components as `result.clip`, so that a file recorded later
    does not make it ambiguous.
    """
    components = PurePath(escape_control_characters(result.manifest.source)).parts
    lengths = sorted(
        range(shortest_name.count("/") + 1, len(components) + 1),
        key=lambda length: length <= result.clip.count("/"),
    )
    return [PurePath(*components[-length:]).as_posix() for length in lengths] or [shortest_name]


def _serialize_metrics(labels: MatchedLabels) -> dict[str, Any]:
    evaluation = summarize_video(labels, include_localization=False)
    points = np.column_stack(evaluation.curve) if evaluation.curve else np.zeros((0, 2))
    points = points.round(3)
    unique_indices = np.sort(np.unique(points, axis=0, return_index=True)[1])
    return {
        "frameAuc": evaluation.frame_auc,
        "frameEer": evaluation.frame_eer,
        "hitRate": evaluation.hit_rate,
        "falseAlarmRate": evaluation.false_alarm_rate,
        "falseEventCount": evaluation.false_events,
        "roc": points[unique_indices].tolist(),
        "unlabeledNames": [escape_control_characters(name) for name in labels.unlabeled_names],
    }
