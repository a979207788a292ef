"""Store a stream's scores as the results of consecutive short files, called segments.

A segment is buffered in memory until it is complete. Its video is saved only if it contains an
event or a near miss.
"""

import logging
import math
import os
import uuid
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from datetime import datetime
from itertools import count
from pathlib import Path

from vadcli.arrays import Size
from vadcli.errors import VadError, wrap_unexpected_errors
from vadcli.events.anomaly_map import AnomalyMap, ScoredFrame
from vadcli.events.tracks import Event, Track, Tracker
from vadcli.files import replace_file_atomically
from vadcli.inference.scorer import SCORER_VERSION
from vadcli.live.camera import CameraConfig, create_output_directory
from vadcli.live.threads import run_in_background
from vadcli.results import tables
from vadcli.results.identity import assign_event_ids_and_times
from vadcli.results.manifest import EVENTS, JOINED_LIVE, MAPS, SCORES, Manifest
from vadcli.results.maps import MapWriter
from vadcli.results.paths import check_inside
from vadcli.results.store import open_transaction
from vadcli.text import format_iso_time
from vadcli.video.clips import Clip, Fingerprint
from vadcli.video.live import Connection
from vadcli.video.packet_buffer import EncodedPacket, write_packet_buffer

log = logging.getLogger(__name__)
MIN_SEGMENT_DURATION_S = 48.0
"""A segment ends at the first keyframe after this duration. With the write delay and the
scorer's latency, a killed process then loses less than a minute of results."""
_WRITE_DELAY_S = 3.0
"""Time for the tracks that start in a segment's last frames to become events."""
_NEAR_MISS_WINDOW_S = 3600
"""A segment without events is a near miss if no such segment in this window scored higher."""


class _Segment:
    """Frame indices and times are relative to the connection's start until they are written."""

    def __init__(self, start_s: float, start_time: datetime) -> None:
        self.start_s = self.end_s = start_s
        self.start_time = start_time
        self.rows: list[ScoredFrame] = []
        """Before the ROI filter."""
        self.scores: list[float] = []
        """After the ROI filter."""
        self.tracks: set[Track] = set()
        self.events: dict[Track, Event] = {}
        self.warnings: list[str] = []
        self.packets: list[EncodedPacket] = []

    def to_local_index(self, frame: int) -> int:
        """Return the index in the segment's video, which omits dropped frames."""
        if frame < self.rows[0].frame:
            return frame - self.rows[0].frame
        return bisect_left(self.rows, frame, key=lambda row: row.frame)

    def to_local_time(self, time: float) -> float:
        return round(time - self.start_s, 4)

    def iterate_local_rows(self) -> Iterator[ScoredFrame]:
        source_map: AnomalyMap | None = None
        local_map = None
        for index, row in enumerate(self.rows):
            if row.anomaly_map is not source_map:  # rows that share a map must still share it
                source_map = row.anomaly_map
                local_map = source_map and source_map._replace(
                    frame=self.to_local_index(source_map.frame),
                    time=self.to_local_time(source_map.time),
                )
            yield ScoredFrame(index, self.to_local_time(row.time), row.score, local_map)

    def to_local_event(self, event: Event) -> Event:
        start_frame = max(self.to_local_index(event.start_frame), 0)
        end_frame = self.to_local_index(event.end_frame)
        return replace(
            event,
            start_frame=start_frame,
            end_frame=end_frame,
            start_s=self.to_local_time(self.rows[start_frame].time),
            end_s=self.to_local_time(event.end_s),
            peak_score=min(event.peak_score, max(self.scores[start_frame : end_frame + 1])),
            box_frame=self.to_local_index(event.box_frame),
        )


class SegmentWriter:
    """Writes the segments of one connection, which form one recording."""

    def __init__(
        self,
        camera: CameraConfig,
        connection: Connection,
        video_size: Size,
        tracker: Tracker,
        results_root: Path,
    ) -> None:
        self._camera, self._connection, self._tracker = camera, connection, tracker
        self._video_size, self._results_root = video_size, results_root
        self._output_directory = results_root / camera.output_subdirectory
        self._current: _Segment | None = None
        self._pending: _Segment | None = None
        """A complete segment during its write delay."""
        self._event_ids: dict[Track, str] = {}
        self._last_event_time = -math.inf
        self._idle_peak_scores: deque[float] = deque(
            maxlen=round(_NEAR_MISS_WINDOW_S / MIN_SEGMENT_DURATION_S)
        )
        self._write_future: Future[None] | None = None
        self._previous_video_path: Path | None = None
        self._logged_cause = ""

    def rotate_if_due(self, packet: EncodedPacket) -> None:
        """Must be called before the tracker receives the row of `packet`."""
        if self._pending and packet.time - self._pending.end_s >= _WRITE_DELAY_S:
            self._flush_pending()
        segment = self._current
        if (
            segment
            and packet.is_keyframe
            and packet.time - segment.start_s >= MIN_SEGMENT_DURATION_S
            and len(segment.rows) > 1
        ):
            self._end_segment(segment, packet.time)

    def add_frame(self, raw_row: ScoredFrame, row: ScoredFrame, packet: EncodedPacket) -> None:
        """`raw_row` and `row` are the frame's scores before and after the ROI filter."""
        if not (segment := self._current):
            segment = self._current = _Segment(row.time, self._connection.to_datetime(row.time))
        tracks = [track for track in self._tracker.observed_tracks if track.last_row is row]
        segment.rows.append(raw_row)
        segment.scores.append(row.score)
        segment.tracks.update(tracks)
        segment.packets.append(packet)
        # A persistent event may stay open for days, so it is no reason to save video.
        if any(track.is_event and not track.is_persistent for track in tracks):
            self._last_event_time = row.time

    def set_event_id(self, track: Track, event_id: str) -> None:
        self._event_ids[track] = event_id

    def add_warning(self, warning: str) -> None:
        assert self._current
        self._current.warnings.append(warning)

    def close(self) -> None:
        if self._current and len(self._current.rows) > 1:
            self._flush_pending(blocking=True)
            previous, last = self._current.rows[-2:]
            self._end_segment(self._current, 2 * last.time - previous.time)
        self._flush_pending(blocking=True)

    def _end_segment(self, segment: _Segment, end_s: float) -> None:
        self._flush_pending()
        for track in segment.tracks:
            event = self._tracker.build_event(track)
            if event.box_frame < segment.rows[0].frame:
                box = track.region.compute_box(self._connection.size)
                event = replace(event, box=box, box_frame=event.end_frame)
            segment.events[track] = event
        segment.end_s, self._pending, self._current = end_s, segment, None

    def _flush_pending(self, blocking: bool = False) -> None:
        """Write the pending segment, by default in a thread so that a slow disk drops no frames."""
        if self._write_future:
            self._write_future.result()
        if not (segment := self._pending):
            return
        self._pending = None
        events = [
            replace(segment.to_local_event(event), id=self._event_ids[track])
            for track, event in segment.events.items()
            if track in self._event_ids
        ]
        events.sort(key=lambda event: (event.start_frame, event.box))
        open_tracks = {
            *self._tracker.ongoing_tracks,
            *(self._current.tracks if self._current else ()),
        }
        for track in self._event_ids.keys() - open_tracks:
            del self._event_ids[track]
        arguments = segment, self._build_manifest(segment), events, self._should_save_video(segment)
        if blocking:
            self._try_write(*arguments)
        else:
            self._write_future = run_in_background(self._try_write, *arguments)

    def _should_save_video(self, segment: _Segment) -> bool:
        if self._last_event_time >= segment.start_s - self._camera.rules.padding:
            return True
        previous_peak_score = max(self._idle_peak_scores, default=0)
        self._idle_peak_scores.append(peak_score := max(segment.scores))
        return peak_score > previous_peak_score

    def _build_manifest(self, segment: _Segment) -> Manifest:
        """Return a manifest without a name or source, for a segment whose video is not saved."""
        camera = self._camera
        return Manifest(
            clip="",
            source="",
            fingerprint=Fingerprint(0, 0, 0),
            model_id=camera.model.id,
            rules=camera.rules,
            size=self._connection.size,
            frame_count=len(segment.rows),
            is_seekable=True,
            anomaly_types=camera.model.anomaly_types,
            gaps=self._connection.pop_gaps(segment.start_s, segment.end_s),
            warnings=tuple(segment.warnings),
            source_hash=uuid.uuid4().hex[:16],
            scorer_version=SCORER_VERSION,
            roi=camera.roi,
            camera=camera.name,
            start_time=format_iso_time(segment.start_time),
            duration_s=segment.to_local_time(segment.end_s),
            join_signature=JOINED_LIVE,
        )

    def _try_write(
        self, segment: _Segment, manifest: Manifest, events: list[Event], save_video: bool
    ) -> None:
        """After an error, such as a full disk, discard the segment and log the cause once."""
        if all(row.anomaly_map is None for row in segment.rows):
            self._previous_video_path = None  # a result needs at least one scored frame
            return
        try:
            with wrap_unexpected_errors(f"cannot write to {self._output_directory}"):
                self._previous_video_path = self._write(segment, manifest, events, save_video)
            self._logged_cause = ""
        except VadError as error:
            cause = str(error).rpartition(": ")[2]
            if cause != self._logged_cause:
                log.warning("%s; results are discarded until this is fixed", error)
            self._previous_video_path, self._logged_cause = None, cause

    def _write(
        self, segment: _Segment, manifest: Manifest, events: list[Event], save_video: bool
    ) -> Path:
        """Return the path of the segment's video, whether or not it is saved."""
        create_output_directory(self._output_directory)
        name = self._create_result_directory(segment)
        clip = Clip(self._results_root / f"{name}.mp4")
        manifest = replace(manifest, clip=name, source=str(clip.absolute_path))
        if self._previous_video_path:
            previous_path = os.path.relpath(self._previous_video_path, clip.absolute_path.parent)
            manifest = replace(manifest, continued_file=previous_path.replace(os.sep, "/"))
        with open_transaction(self._results_root, name) as transaction:
            staging_directory = transaction.staging_directory
            with MapWriter(staging_directory / MAPS) as map_writer:
                raw_rows = map_writer.store_rows(segment.iterate_local_rows())
                rows = (
                    row._replace(score=score)
                    for row, score in zip(raw_rows, segment.scores, strict=True)
                )
                active_range_s = tables.write_scores(
                    staging_directory / SCORES, rows, manifest.rules.threshold
                )
            manifest = replace(manifest, active_range_s=active_range_s)
            events = assign_event_ids_and_times(events, manifest)
            tables.write_events(staging_directory / EVENTS, name, events)
            if save_video:
                with replace_file_atomically(clip.path) as path:
                    write_packet_buffer(path, segment.packets, self._video_size, segment.end_s)
                manifest = replace(
                    manifest,
                    fingerprint=clip.compute_fingerprint(),
                    source_hash=clip.hash_content(),
                )
            transaction.commit(manifest, set())
        return clip.absolute_path

    def _create_result_directory(self, segment: _Segment) -> str:
        """Return a unique result name. Local times repeat when daylight saving time ends."""
        root, subdirectory = self._results_root, self._camera.output_subdirectory.as_posix()
        base_name = f"{subdirectory}/{segment.start_time:%Y-%m-%d/%H-%M-%S}"
        for ordinal in count(1):
            name = f"{base_name}_{ordinal}" if ordinal > 1 else base_name
            if not any(os.path.lexists(root / f"{name}{suffix}") for suffix in ("", ".mp4")):
                break
        check_inside(root / name, root)
        (root / name).mkdir(parents=True)
        return name
