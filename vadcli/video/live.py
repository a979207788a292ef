"""Read frames from a camera in real time, and reconnect when the connection is lost."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import av

from vadcli.errors import VadError
from vadcli.text import redact_url
from vadcli.video.clips import find_clips
from vadcli.video.frame import Frame, Gap, Reader
from vadcli.video.stream import HLS_READ_TIMEOUT_S, READ_TIMEOUT_S, StreamReader
from vadcli.video.urls import diagnose_certificate, escape_url_password, is_stream

log = logging.getLogger(__name__)

_MIN_RETRY_DELAY_S, _MAX_RETRY_DELAY_S = 0.5, 10.0
_MAX_BACKLOG_S = 1.0
"""The limit on both the duration of queued frames and the reader's lag under backpressure.
A file is always read on schedule, so its queue may be twice as long."""
_MIN_REPORTED_GAP_S = 1.0
_PERMANENT_ERRORS = (av.HTTPUnauthorizedError, av.HTTPForbiddenError, av.ProtocolNotFoundError)


class Connection:
    """Reads in a background thread, so that a slow consumer drops frames instead of lagging."""

    latest_frame: Frame
    """The frame that was most recently yielded."""

    def __init__(self, reader: Reader, stop: threading.Event) -> None:
        self._live_reader = (
            reader if isinstance(reader, StreamReader) and not reader.is_finite else None
        )
        self.size, self.is_finite = reader.size, not self._live_reader
        self._start_timestamp = time.time()
        """The Unix time of frame time 0."""
        self._reader, self._stop = reader, stop
        self._queue: deque[Frame] = deque()
        self._dropped_intervals: list[Gap] = []
        self._frame_available, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._read_frames, daemon=True)
        self._thread.start()

    def __iter__(self) -> Iterator[Frame]:
        expected_index, previous_time = 0, 0.0
        while not self._stop.is_set():
            was_closed = self._closed.is_set()
            self._frame_available.clear()
            try:
                frame = self._queue.popleft()
            except IndexError:
                if was_closed:
                    return
                self._frame_available.wait(0.1)
                continue
            is_long_gap = frame.time - previous_time >= _MIN_REPORTED_GAP_S
            if frame.index > expected_index and is_long_gap and frame.is_undamaged:
                gap = Gap(previous_time, frame.time, "the machine was too slow")
                self._dropped_intervals.append(gap)
            self.latest_frame, expected_index, previous_time = frame, frame.index + 1, frame.time
            yield frame

    @property
    def backlog_s(self) -> float:
        """The duration of the queued frames."""
        queued_frames = self._queue.copy()
        return queued_frames[-1].time - self.latest_frame.time if queued_frames else 0.0

    def to_datetime(self, time_s: float) -> datetime:
        """Convert a frame time to local wall-clock time."""
        return datetime.fromtimestamp(self._start_timestamp + time_s).astimezone()

    def pop_gaps(self, start_s: float, end_s: float) -> tuple[Gap, ...]:
        """Return the gaps in a range, relative to `start_s`. Discard those that end by `end_s`."""
        overlapping = []
        for gaps in (self._reader.gaps, self._dropped_intervals):
            overlapping += [gap for gap in gaps[:] if gap.start_s < end_s and gap.end_s > start_s]
            while gaps[1:] and gaps[0].end_s <= end_s:  # the reader may be extending the last gap
                del gaps[0]
        return tuple(
            replace(
                gap,
                start_s=round(max(gap.start_s - start_s, 0), 3),
                end_s=round(min(gap.end_s, end_s) - start_s, 3),
            )
            for gap in sorted(overlapping, key=lambda gap: gap.start_s)
        )

    def close(self) -> None:
        """Join the thread, because Python crashes if it exits while a thread is in FFmpeg."""
        self._closed.set()
        self._thread.join(HLS_READ_TIMEOUT_S + READ_TIMEOUT_S)

    def _read_frames(self) -> None:
        live_reader = self._live_reader
        try:
            for frame in self._reader:
                delay_s = time.time() - self._start_timestamp - frame.time
                if not live_reader:
                    self._closed.wait(max(0, -delay_s))
                elif not 0 <= delay_s <= 2 * _MAX_BACKLOG_S + live_reader.max_read_wait_s:
                    self._start_timestamp += delay_s
                if self._closed.is_set():
                    break
                self._queue.append(frame)
                self._frame_available.set()
                self._limit_backlog(frame.time - _MAX_BACKLOG_S * (1 if live_reader else 2))
        finally:
            self._closed.set()
            self._reader.close()

    def _limit_backlog(self, min_time: float) -> None:
        """Block during a burst. Drop frames only if the consumer is slower than real time."""
        reader = self._live_reader
        with suppress(IndexError):  # the consumer has emptied the queue
            while self._queue[0].time < min_time and not self._closed.is_set():
                if reader and reader.has_timestamps and reader.lag_s < _MAX_BACKLOG_S:
                    self._closed.wait(0.002)
                else:
                    self._queue.popleft()


def iterate_connections(
    source: str,
    fps: float,
    stop: threading.Event,
    validate: Callable[[Reader], None] = lambda _: None,
    insecure: bool = False,
    name: str | None = None,
    retry_on_startup: bool = False,
) -> Iterator[Connection]:
    """Yield successive connections until `stop` is set. A finite source has only one.

    `validate` may reject a newly opened reader with a VadError. A permanent error is raised only
    before the first successful connection, and never if `retry_on_startup`; otherwise it is
    retried. `name` replaces `source` in messages.
    """
    if not is_stream(source):
        yield Connection(_validate_or_close(_open_file(source, fps), validate), stop)
        return
    source = escape_url_password(source)
    name = name or redact_url(source)
    retry_delay_s, retry_all_errors, logged_cause = _MIN_RETRY_DELAY_S, retry_on_startup, ""
    while not stop.is_set():
        started_at, reader = time.monotonic(), None
        try:
            reader = StreamReader(source, insecure, name)
            _validate_or_close(reader, validate)
        except (av.FFmpegError, OSError, VadError) as error:
            cause, is_permanent = _diagnose_error(error, source, name, insecure)
            if not retry_all_errors and (is_permanent or reader):
                raise VadError(f"{name}: {cause}") from None
        else:
            retry_all_errors, logged_cause, cause = True, "", "the connection was lost"
            connection = Connection(reader, stop)
            yield connection
            if connection.is_finite or stop.is_set():
                return
            if time.monotonic() - started_at > _MAX_RETRY_DELAY_S:
                retry_delay_s = _MIN_RETRY_DELAY_S
        if cause != logged_cause:
            log.warning("%s: %s; retrying indefinitely", name, logged_cause := cause)
        stop.wait(retry_delay_s)
        retry_delay_s = min(2 * retry_delay_s, _MAX_RETRY_DELAY_S)


def _open_file(source: str, fps: float) -> Reader:
    if not Path(source).exists():
        raise VadError(f"{redact_url(source)}: no such file; a URL starts with rtsp:// or http://")
    clips, errors = find_clips([source])
    if errors:
        raise errors[0]
    if len(clips) > 1:
        raise VadError(f"{source}: contains {len(clips)} clips; specify one")
    return clips[0].open(fps)


def _validate_or_close(reader: Reader, validate: Callable[[Reader], None]) -> Reader:
    try:
        validate(reader)
    except VadError:
        reader.close()
        raise
    return reader


def _diagnose_error(error: Exception, source: str, name: str, insecure: bool) -> tuple[str, bool]:
    """Return why a stream could not be opened, and whether the cause is permanent."""
    # The full text of an FFmpeg error contains the URL, including its password.
    cause = str(getattr(error, "strerror", None) or error).removeprefix(f"{name}: ")
    http_status = getattr(error.__cause__, "code", 0)
    if isinstance(error, _PERMANENT_ERRORS) or http_status in (401, 403) or source.isdecimal():
        return cause, True
    if not insecure and (tls_error := diagnose_certificate(source, READ_TIMEOUT_S)):
        return (
            f"its TLS certificate is not trusted ({tls_error}); "
            "set SSL_CERT_FILE to it, or add --insecure to accept any certificate"
        ), True
    return cause, False
