"""Find the files in a recorder's directory that are new and completely written."""

import logging
import math
import threading
import time
from collections.abc import Container, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import watchfiles

from vadcli.errors import VadError, wrap_errors
from vadcli.live.backlog import read_backlog, write_backlog
from vadcli.live.camera import CameraConfig
from vadcli.live.processed_files import ProcessedFileLog
from vadcli.live.retention import is_clock_reset
from vadcli.video.clips import Clip, Fingerprint, find_clips
from vadcli.video.probe import probe_clip
from vadcli.video.recordings import get_series

log = logging.getLogger(__name__)
MIN_UNCHANGED_S = 2.0
"""A file is scored only after it has been unchanged for this long."""
POLL_INTERVAL_S = 10.0
"""Polling is required because network file systems send no change notifications."""
_RETRY_DELAY_S = 3600


@dataclass
class _PendingFile:
    fingerprint: Fingerprint
    due_at: float
    was_returned: bool = False


def watch_for_changes(directory: Path, stop: threading.Event) -> Generator[bool, None, None]:
    """Yield whether the OS has reported a change, at least twice a second until `stop` is set."""
    yield True
    with suppress(OSError, RuntimeError):  # the OS limits the number of watched directories
        for changes in watchfiles.watch(
            directory,
            watch_filter=None,
            debounce=400,
            stop_event=stop,
            rust_timeout=400,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        ):
            yield bool(changes)
    while not stop.wait(0.5):
        yield False


class NewFileScanner:
    def __init__(
        self, camera: CameraConfig, processed_files: ProcessedFileLog, output_directory: Path
    ) -> None:
        self._camera, self._processed_files = camera, processed_files
        self._directory = Path(camera.source)
        self._pending: dict[Clip, _PendingFile] = {}
        self.has_activity = False
        """Whether the last scan found a new, changed or newly completed file."""
        self._listed_names: set[str] = set()
        """The files that the previous scan found."""
        if processed_files.is_new:
            fingerprints = [fingerprint for _, fingerprint in self._list_clips(exclude=())]
            write_backlog(output_directory, fingerprints)
            processed_files.append_to_file([])  # the next start is not a first start
            if fingerprints:
                message = "%s: the %d existing file(s) are scored without alerts."
                log.info(message, camera.log_name, len(fingerprints))
        self.backlog = read_backlog(output_directory)

    @property
    def next_due_at(self) -> float:
        """The monotonic time at which the next pending file is due."""
        return min((pending.due_at for pending in self._pending.values()), default=math.inf)

    def get_relative_name(self, clip: Clip) -> str:
        return clip.path.relative_to(self._directory).as_posix()

    def scan(self, since: datetime | None) -> list[Clip]:
        """Return the clips to score now, in order.

        A clip that is not then recorded as processed is returned again after `_RETRY_DELAY_S`.
        """
        now, previously_pending, self._pending = time.monotonic(), self._pending, {}
        self.has_activity = False
        for clip, fingerprint in self._find_unscored_clips(since, previously_pending):
            pending = previously_pending.get(clip)
            if not pending or pending.fingerprint != fingerprint:
                # A growing file is rescored from its start, so a longer one is rescored less often.
                record = self._processed_files.records.get(self.get_relative_name(clip))
                delay_s = max(MIN_UNCHANGED_S, record.duration_s / 10 if record else 0)
                pending, self.has_activity = _PendingFile(fingerprint, now + delay_s), True
            self._pending[clip] = pending
        newest_clips = {get_series(clip)[0]: clip for clip in self._pending}.values()
        ready_clips = []
        for clip, pending in self._pending.items():
            if pending.due_at <= now:
                is_complete = clip not in newest_clips or self._is_readable(clip)
                pending.due_at = now + (_RETRY_DELAY_S if is_complete else POLL_INTERVAL_S)
                if is_complete:
                    self.has_activity |= not pending.was_returned
                    pending.was_returned = True
                    ready_clips.append(clip)
        return ready_clips

    def _list_clips(self, exclude: Sequence[str]) -> Iterator[tuple[Clip, Fingerprint]]:
        with wrap_errors(self._camera.redacted_source):
            # An unreadable directory is an error, but an empty one is not.
            next(self._directory.iterdir(), None)
        for clip in find_clips([self._directory], exclude=exclude)[0]:
            with suppress(VadError):  # the recorder has just deleted the file
                yield clip, clip.compute_fingerprint()

    def _find_unscored_clips(
        self, since: datetime | None, pending_clips: Container[Clip]
    ) -> list[tuple[Clip, Fingerprint]]:
        """Return the new and the changed clips, except for old ones that start before `since`."""
        unscored, names, has_changed_file = [], set(), False
        for clip, fingerprint in self._list_clips(self._camera.exclude):
            names.add(name := self.get_relative_name(clip))
            if record := self._processed_files.records.get(name):
                if record.mtime_ns is None:
                    record.mtime_ns = fingerprint.mtime_ns
                if record.matches(fingerprint):
                    continue
            timestamp = self._parse_start_timestamp(clip)
            if timestamp is not None and since and timestamp < since.timestamp():
                # After an empty scan, the directory may just have been mounted.
                has_arrived = self._listed_names and name not in self._listed_names
                is_new = (
                    has_arrived or clip in pending_clips or is_clock_reset(timestamp, fingerprint)
                )
                if not is_new or fingerprint in self.backlog:
                    continue
            has_changed_file |= bool(record)
            unscored.append((timestamp or 0, clip, fingerprint))
        self._listed_names = names
        if has_changed_file:  # names may be reused, and then do not give the order
            unscored.sort(key=lambda item: item[2].mtime_ns)
        unscored.sort(key=lambda item: item[0])
        return [(clip, fingerprint) for _, clip, fingerprint in unscored]

    def _parse_start_timestamp(self, clip: Clip) -> float | None:
        if not (parsed := get_series(clip)[1]):
            return None
        start_time = parsed.timestamp
        if self._camera.utc and not start_time.tzinfo:
            start_time = start_time.replace(tzinfo=UTC)
        return start_time.timestamp()

    def _is_readable(self, clip: Clip) -> bool:
        with suppress(VadError):
            return bool(probe_clip(clip, self._camera.model.camera.fps))
        return False
