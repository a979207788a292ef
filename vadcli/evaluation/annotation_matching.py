"""Match annotations to the current events. report/assets/annotations.js has the same rules."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from vadcli.errors import VadError
from vadcli.evaluation.annotations import Annotation
from vadcli.evaluation.localization import compute_intersection_area, compute_iou
from vadcli.evaluation.sources import SourceIndex
from vadcli.events.tracks import Event
from vadcli.results.result import Result

_FRAME_DURATION_S = 0.1
"""The assumed frame duration for an annotation that has a time range but no frame range."""


class MatchedAnnotations(NamedTuple):
    by_event: dict[tuple[Result, Event], list[Annotation]]
    """The annotations of each event. An event has several if annotated events merged into it."""
    unmatched: list[Annotation]

    @property
    def active(self) -> list[Annotation]:
        """All annotations, matched or not, that no later annotation has superseded."""
        matched = (annotation for group in self.by_event.values() for annotation in group)
        return list(dict.fromkeys([*matched, *self.unmatched]))

    def get_verdict(self, segments: Iterable[tuple[Result, Event]]) -> str:
        """Return the verdict of the event made of `segments`. "real" takes precedence."""
        verdicts = {
            annotation.verdict
            for segment in segments
            for annotation in self.by_event.get(segment, [])
        }
        return next((verdict for verdict in ("real", "false") if verdict in verdicts), "")


def match_annotations(
    annotations: Iterable[Annotation], events: Mapping[Result, Sequence[Event]]
) -> MatchedAnnotations:
    """Match `annotations` to `events`, which must have an entry for every result.

    Of annotations with equal timestamps, the last in `annotations` takes precedence.
    """
    result_index = _ResultIndex(events)
    by_event: dict[tuple[Result, Event], list[Annotation]] = defaultdict(list)
    unmatched: dict[object, Annotation] = {}
    for annotation in sorted(annotations, key=lambda annotation: annotation.timestamp):
        result = result_index.find_result(annotation)
        if result and (matches := _find_matching_events(annotation, result, events[result])):
            for event in matches:
                retained = (
                    previous
                    for previous in by_event[result, event]
                    if not _supersedes(annotation, previous, event)
                )
                by_event[result, event] = [*retained, annotation]
        else:
            video = annotation.video_id or annotation.clip
            interval = annotation.frame_range or annotation.time_range
            unmatched[video, interval, annotation.box] = annotation
    return MatchedAnnotations(dict(by_event), list(unmatched.values()))


class _ResultIndex:
    def __init__(self, events: Mapping[Result, Sequence[Event]]) -> None:
        self._results = list(events)
        self._sources = SourceIndex([result.manifest.source for result in events])
        self._by_video_id: dict[str, list[Result]] = defaultdict(list)
        for result in filter(events.get, events):
            for video_id in result.manifest.video_ids:
                self._by_video_id[video_id].append(result)

    def find_result(self, annotation: Annotation) -> Result | None:
        """Look up by video ID. The clip name is used without an ID, or to choose among copies."""
        name_match = None
        with suppress(VadError):  # The clip name is ambiguous.
            index = self._sources.find_unique([annotation.clip], "")
            name_match = None if index is None else self._results[index]
        id_matches = self._by_video_id[annotation.video_id]
        if not annotation.video_id or name_match in id_matches:
            return name_match
        return next(iter(id_matches), None)


def _find_matching_events(
    annotation: Annotation, result: Result, events: Sequence[Event]
) -> list[Event]:
    """Return the best match and, if the annotated event has split, its other disjoint pieces."""
    require_exact = result.manifest.is_source_replaced and not annotation.video_id
    scores = {
        event: score
        for event in events
        if (score := _compute_match_score(annotation, event, require_exact))
    }
    selected: list[Event] = []
    for event in sorted(scores, key=lambda event: -scores[event]):
        if all(
            other.end_frame < event.start_frame or event.end_frame < other.start_frame
            for other in selected
        ):
            selected.append(event)
    return selected


def _compute_match_score(annotation: Annotation, event: Event, require_exact: bool) -> float:
    """Return 0 if `annotation` does not refer to `event`; higher scores are better matches."""
    if not (annotated_range := annotation.frame_range or annotation.time_range):
        return 0
    event_range: tuple[float, float]
    if annotation.frame_range:
        event_range, frame_length = (event.start_frame, event.end_frame), 1.0
    else:
        event_range, frame_length = (event.start_s, event.end_s), _FRAME_DURATION_S
    starts, ends = zip(annotated_range, event_range, strict=True)
    overlap = min(ends) - max(starts) + frame_length
    annotated_length, event_length = (
        end - start + frame_length for start, end in (annotated_range, event_range)
    )
    if overlap < min(annotated_length, event_length) / 2:
        return 0
    if require_exact and annotated_range != event_range:
        return 0
    temporal_iou = overlap / (annotated_length + event_length - overlap)
    if not annotation.box:
        return temporal_iou
    min_area = 0 if annotation.is_isolated else min(annotation.box.area, event.box.area) / 2
    if compute_intersection_area(annotation.box, event.box) > min_area:
        return 1 + compute_iou(annotation.box, event.box) + temporal_iou
    # Without a concurrent event, a box elsewhere can be the same object in another frame.
    is_same_object = annotation.is_isolated and annotation.reason == event.reason
    dismisses_unreviewed = annotation.verdict != "real" and overlap < event_length / 2
    return temporal_iou if is_same_object and not dismisses_unreviewed else 0


def _supersedes(new: Annotation, previous: Annotation, event: Event) -> bool:
    """Concurrent objects keep one annotation each, even after their events have merged."""
    is_current = (new.frame_range, new.box) == ((event.start_frame, event.end_frame), event.box)
    is_same_object = new.is_isolated or not (new.box and previous.box) or new.box == previous.box
    return not _are_disjoint(previous, new) and (is_current or is_same_object)


def _are_disjoint(a: Annotation, b: Annotation) -> bool:
    first, second = (
        (a.frame_range, b.frame_range) if a.frame_range else (a.time_range, b.time_range)
    )
    return bool(first and second and (first[1] < second[0] or second[1] < first[0]))
