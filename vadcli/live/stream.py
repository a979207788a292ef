"""Score a stream, or a file that is played in real time, and emit alerts for its events."""

import logging
import threading
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from vadcli.errors import VadError
from vadcli.events.anomaly_map import ScoredFrame
from vadcli.events.roi import RoiFilter
from vadcli.events.tracks import Event, Track, Tracker
from vadcli.inference.scorer import Scorer
from vadcli.live.alerts import (
    OutputSinks,
    build_end_alert,
    build_start_alert,
    describe_persistence,
)
from vadcli.live.camera import CameraConfig, create_output_directory
from vadcli.live.segments import SegmentWriter
from vadcli.models.scene import check_frames
from vadcli.notifications.messages import Notification
from vadcli.rendering.event_recorder import EventRecorder
from vadcli.video.frame import Reader
from vadcli.video.live import Connection, iterate_connections
from vadcli.video.packet_buffer import EncodedPacket, PacketEncoder
from vadcli.video.writer import compute_output_size

log = logging.getLogger(__name__)
_MAX_VIDEO_HEIGHT = 480
"""Limits the cost of encoding every frame concurrently with scoring."""
_SCORING_LOCK_TIMEOUT_S = 0.6
_scoring_lock = threading.Lock()


def watch_stream(
    camera: CameraConfig, sinks: OutputSinks, retry_on_startup: bool, batch_size: int
) -> None:
    """If `retry_on_startup`, even a permanent error on the first connection is retried.

    A larger `batch_size`, in frame windows, needs less CPU time but delays alerts.
    """

    def validate_reader(reader: Reader) -> None:
        check_frames(camera.model, camera.log_name, reader.size, reader)

    for connection in iterate_connections(
        camera.source,
        camera.model.camera.fps,
        sinks.stop,
        validate=validate_reader,
        insecure=camera.insecure,
        name=camera.log_name,
        retry_on_startup=retry_on_startup,
    ):
        with closing(connection):
            _StreamSession(camera, connection, sinks, batch_size).run()


@contextmanager
def _acquire_scoring_lock(timeout_s: float) -> Iterator[None]:
    """Serialize scoring across cameras, which saves a sixth of the CPU time, up to `timeout_s`."""
    is_acquired = _scoring_lock.acquire(timeout=max(timeout_s, 0))
    try:
        yield
    finally:
        if is_acquired:
            _scoring_lock.release()


class _StreamSession:
    """The state of one connection. It is reset on reconnection, so that a gap causes no event."""

    def __init__(
        self, camera: CameraConfig, connection: Connection, sinks: OutputSinks, batch_size: int
    ) -> None:
        self._camera, self._connection, self._sinks = camera, connection, sinks
        model, source_size = camera.model, connection.size
        self._video_size = compute_output_size(source_size, _MAX_VIDEO_HEIGHT)
        self._scorer = Scorer(model, batch_size, start_time=connection.to_datetime(0))
        self._roi_filter = RoiFilter(camera.roi, model.anomaly_types)
        self._tracker = Tracker(camera.rules, model.anomaly_types, source_size)
        self._recorder = EventRecorder(
            self._video_size, source_size, model.anomaly_types, camera.rules
        )
        self._segment_writer = SegmentWriter(
            camera, connection, self._video_size, self._tracker, sinks.results_root
        )
        self._event_ids: dict[Track, str] = {}
        self._notified_persistent_tracks: set[Track] = set()
        self._unscored_packets: deque[EncodedPacket] = deque()

    def run(self) -> None:
        """Even after an exception, every open event is ended and the last segment is written."""
        with closing(self._segment_writer):
            try:
                for row in self._score_frames():
                    self._process_row(row, self._unscored_packets.popleft())
            finally:
                self._end_events(self._tracker.finish())

    def _score_frames(self) -> Iterator[ScoredFrame]:
        """Yield each frame's row. Until then, the encoded frame is in `_unscored_packets`."""
        encoder = None
        for frame in self._connection:
            self._sinks.notifier.record_heartbeat(self._camera.name)
            encoder = encoder or PacketEncoder(self._video_size, frame)
            self._unscored_packets.append(encoder(frame))
            with _acquire_scoring_lock(_SCORING_LOCK_TIMEOUT_S - self._connection.backlog_s):
                rows = self._scorer.add(frame)
            yield from rows
        yield from self._scorer.finish()

    def _process_row(self, raw_row: ScoredFrame, packet: EncodedPacket) -> None:
        row = self._roi_filter.filter_row(raw_row)
        with self._log_recorder_errors():
            self._recorder.add(row, packet)
        self._segment_writer.rotate_if_due(packet)
        self._end_events(self._tracker.add(row))
        for track in self._tracker.ongoing_tracks:
            if track not in self._event_ids:
                self._start_event(track)
            if track.is_persistent and track not in self._notified_persistent_tracks:
                self._notify_persistence(track)
        self._segment_writer.add_frame(raw_row, row, packet)
        for warning in self._scorer.pop_warnings():
            log.warning("%s: %s", self._camera.log_name, warning)
            self._segment_writer.add_warning(warning)

    def _start_event(self, track: Track) -> None:
        start_time = self._connection.to_datetime(track.first_row.time)
        self._event_ids[track] = f"{start_time:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
        self._segment_writer.set_event_id(track, self._event_ids[track])
        event, end_time = self._build_event(track)
        self._sinks.emit_alert(build_start_alert(self._camera, event, end_time))
        self._send_notification(event, event.reason)
        video_path = self._get_video_path(track)
        with self._log_recorder_errors():
            create_output_directory(video_path.parent)
            self._recorder.start(video_path, track.first_row.time, self._connection.latest_frame)

    def _notify_persistence(self, track: Track) -> None:
        self._notified_persistent_tracks.add(track)
        event, _ = self._build_event(track)
        # The image shows the object as it is now; the recorder no longer has `box_frame`.
        box = track.region.compute_box(self._connection.size)
        event = replace(event, box=box, box_frame=event.end_frame)
        self._send_notification(event, describe_persistence(event))

    def _send_notification(self, event: Event, description: str) -> None:
        start_time, jpeg = (
            self._connection.to_datetime(event.start_s),
            self._recorder.render_thumbnail(event),
        )
        self._sinks.notifier.enqueue_notifications(
            Notification(self._camera.name, start_time, description, event.peak_score, jpeg)
        )

    def _end_events(self, tracks: list[Track]) -> None:
        for track in filter(self._event_ids.__contains__, tracks):
            video_path = self._get_video_path(track)
            with self._log_recorder_errors():
                self._recorder.stop(video_path)
            event, end_time = self._build_event(track)
            self._sinks.emit_alert(build_end_alert(self._camera, event, end_time, video_path))
            del self._event_ids[track]
            self._notified_persistent_tracks.discard(track)

    def _build_event(self, track: Track) -> tuple[Event, datetime]:
        """Return the event up to its latest frame, and that frame's clock time."""
        event, to_datetime = self._tracker.build_event(track), self._connection.to_datetime
        event = replace(event, id=self._event_ids[track], start_time=to_datetime(event.start_s))
        return event, to_datetime(event.end_s)

    def _get_video_path(self, track: Track) -> Path:
        directory = self._sinks.results_root / self._camera.output_subdirectory
        return directory / f"{self._event_ids[track]}.mp4"

    @contextmanager
    def _log_recorder_errors(self) -> Iterator[None]:
        """A write error, such as a full disk, aborts the videos but must not stop the alerts."""
        try:
            yield
        except VadError as error:
            log.warning("%s", error)
            self._recorder.stop_all()
