"""Render the overlay, and each event's video and thumbnail, from stored results."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from vadcli.arrays import Array, Size
from vadcli.events.roi import RoiFilter
from vadcli.events.tracks import Event
from vadcli.progress import track_progress
from vadcli.rendering.overlay import OverlayRenderer, paste_planes
from vadcli.rendering.thumbnails import ThumbnailWriter
from vadcli.rendering.timeline import ScoreTimelineRenderer, get_timeline_height
from vadcli.results.clip_ranges import (
    ClipExportRange,
    get_clip_name,
    get_reference_image_name,
    get_thumbnail_name,
)
from vadcli.results.concatenation import ConcatenatedResults
from vadcli.results.manifest import Manifest
from vadcli.results.tables import Scores
from vadcli.video.frame import Frame, Reader
from vadcli.video.prefetch import prefetch
from vadcli.video.writer import MAX_ROWS, VideoWriter, compute_output_size

_MAX_IMAGE_HEIGHT = 990
"""The height that, with its timeline, fits in `MAX_ROWS`."""
_MIN_SEEK_DISTANCE_S = 10
"""A shorter distance is decoded, not skipped by seeking."""

type _Outputs = dict[ClipExportRange, tuple[VideoWriter, ScoreTimelineRenderer]]


class VideoRenderer:
    def __init__(
        self,
        scores: Scores,
        results: ConcatenatedResults,
        events: Sequence[Event],
        manifest: Manifest,
    ) -> None:
        """`scores` and `events` are on the common axis of `results`."""
        source_size, threshold = manifest.size, manifest.rules.threshold
        self._scores, self._results, self._threshold = scores, results, threshold
        self._get_clock_time = manifest.get_clock_time
        self._roi_filter = RoiFilter(manifest.roi, manifest.anomaly_types)
        max_height = MAX_ROWS - get_timeline_height(min(source_size.height, _MAX_IMAGE_HEIGHT))
        self._size = compute_output_size(source_size, max_height)
        timeline_height = get_timeline_height(min(self._size.height, _MAX_IMAGE_HEIGHT))
        self._timeline_size = Size(self._size.width, timeline_height)
        self._overlay = OverlayRenderer(self._size, manifest.anomaly_types, threshold)
        intervals = np.diff(scores.time_s[:1000])
        self._fps = 1 / float(np.median(intervals[intervals > 0])) if intervals.any() else 10.0
        self._thumbnails = ThumbnailWriter(self._overlay, source_size, self._size)
        self._events_by_box_frame: dict[int, list[tuple[int, Event]]] = {}
        self._is_anomalous = np.zeros(len(scores.frame), bool)
        """Whether each row reaches the threshold within an event."""
        self._reasons = np.full(len(scores.frame), None)
        """The reason of each row's event. Empty where events with different reasons overlap."""
        for event_number, event in enumerate(events, 1):
            self._events_by_box_frame.setdefault(event.box_frame, []).append((event_number, event))
            rows = slice(*np.searchsorted(scores.frame, [event.start_frame, event.end_frame + 1]))
            self._is_anomalous[rows] = scores.score[rows] >= threshold
            self._reasons[rows] = [
                event.reason if reason in (None, event.reason) else ""
                for reason in self._reasons[rows]
            ]

    def render(
        self, frames: Iterable[Frame], exports: list[ClipExportRange], directory: Path, threads: int
    ) -> None:
        """Write all `exports` to `directory` in one pass over `frames`."""
        (directory / get_clip_name(1)).parent.mkdir(exist_ok=True)
        pending = sorted(exports, key=lambda export: export.start_s, reverse=True)
        video_size = Size(self._size.width, self._size.height + self._timeline_size.height)
        frame_count = round(sum(export.end_s - export.start_s for export in exports) * self._fps)
        outputs: _Outputs = {}
        with ExitStack() as stack:
            stack.callback(_close_writers, outputs)
            resized = ((frame, frame.to_yuv_planes(self._size)) for frame in frames)
            prefetched = stack.enter_context(prefetch(resized, 8))
            for frame, planes in track_progress(prefetched, "Drawing", "frame", frame_count):
                while pending and pending[-1].start_s <= frame.time + 1e-3:
                    export = pending.pop()
                    timeline = self._create_timeline(export)
                    path = directory / export.name
                    outputs[export] = (
                        VideoWriter(path, video_size, self._fps, frame, threads),
                        timeline,
                    )
                for export in [export for export in outputs if export.end_s < frame.time - 1e-3]:
                    outputs.pop(export)[0].close()
                row_index = self._find_row_index(frame.time)
                for export, (writer, timeline) in outputs.items():
                    output_frame, canvas = writer.allocate_frame()
                    image_planes, timeline_planes = _split_canvas(canvas, planes)
                    self._draw_image(image_planes, planes, row_index)
                    score = None if row_index is None else self._scores.score[row_index]
                    timeline.draw(timeline_planes, frame.time, score)
                    writer.write(output_frame, frame.time - export.start_s)
                if row_index is not None:
                    self._write_thumbnails(planes, int(self._scores.frame[row_index]), directory)

    def _create_timeline(self, export: ClipExportRange) -> ScoreTimelineRenderer:
        return ScoreTimelineRenderer(
            size=self._timeline_size,
            scores=self._scores,
            threshold=self._threshold,
            start_s=export.start_s,
            end_s=export.end_s,
            get_clock_time=self._get_clock_time,
        )

    def _find_row_index(self, time: float) -> int | None:
        """Return the index in the scores of the frame at `time`, or None if it is unscored."""
        times = self._scores.time_s
        index = int(times[:-1].searchsorted(time - 2e-4))
        return index if abs(times[index] - time) < 0.5 / self._fps else None

    def _draw_image(self, canvas: list[Array], planes: list[Array], row_index: int | None) -> None:
        paste_planes(canvas, planes, 0, 0)
        if row_index is None or not self._is_anomalous[row_index]:
            return
        if anomaly_map := self._results.get_map(int(self._scores.frame[row_index])):
            self._overlay.draw(canvas, self._roi_filter(anomaly_map), self._reasons[row_index])

    def _write_thumbnails(self, planes: list[Array], frame: int, directory: Path) -> None:
        for event_number, event in self._events_by_box_frame.pop(frame, []):
            self._thumbnails.write(
                event,
                planes,
                self._results.get_map(frame),
                directory / get_thumbnail_name(event_number),
                directory / get_reference_image_name(event_number),
            )


def read_frames_in_ranges(
    reader: Reader, ranges: Iterable[tuple[float, float]], is_seekable: bool
) -> Iterator[Frame]:
    """Yield the frames in `ranges`, which are (start_s, end_s) in ascending order."""
    frames, position_s = iter(reader), -1.0
    for start_s, end_s in ranges:
        if end_s <= position_s:
            continue
        if is_seekable and start_s > position_s + _MIN_SEEK_DISTANCE_S:
            frames = reader.seek_frames(start_s)
        for frame in frames:
            position_s = frame.time  # the caller may modify `frame.time`
            if position_s >= start_s - 1e-3:
                yield frame
            if position_s >= end_s - 1e-3:
                break


def _split_canvas(canvas: list[Array], planes: list[Array]) -> tuple[list[Array], list[Array]]:
    """Return views of `canvas`: the top rows, which fit the image `planes`, and the rest."""
    pairs = list(zip(canvas, map(len, planes), strict=True))
    return [plane[:rows] for plane, rows in pairs], [plane[rows:] for plane, rows in pairs]


def _close_writers(outputs: _Outputs) -> None:
    for writer, _ in outputs.values():
        writer.close()
