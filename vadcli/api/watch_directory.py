"""Score new files in a recorder's directory, and emit the alerts of each event once."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from datetime import datetime
from itertools import islice, takewhile
from pathlib import Path

from vadcli.api.score import score
from vadcli.errors import IncompleteError, VadError
from vadcli.events.tracks import MAX_OCCLUSION_S, Event
from vadcli.live.alerts import (
    OutputSinks,
    build_end_alert,
    build_start_alert,
    describe_persistence,
)
from vadcli.live.camera import CameraConfig, create_output_directory
from vadcli.live.file_identity import apply_renames, hash_head, is_overwritten, try_update_mtime
from vadcli.live.file_scanner import POLL_INTERVAL_S, NewFileScanner, watch_for_changes
from vadcli.live.processed_files import ProcessedFileLog, ProcessedFileRecord
from vadcli.live.retention import get_retention_cutoff
from vadcli.notifications.heartbeats import OFFLINE_TIMEOUT_S
from vadcli.notifications.messages import Notification
from vadcli.results.clip_ranges import get_clip_name, get_thumbnail_name
from vadcli.results.manifest import Manifest
from vadcli.results.paths import check_inside
from vadcli.results.recordings import MergedEvent, merge_event_segments
from vadcli.results.result import Result
from vadcli.text import format_timecode, get_natural_sort_key
from vadcli.video.chunks import CHUNK_DURATION_S
from vadcli.video.clips import Clip
from vadcli.video.recordings import get_series
from vadcli.video.timestamps import add_seconds

_CONTEXT_S = CHUNK_DURATION_S + 900
"""Scores depend on at most this much earlier video, so older results need not be read."""
_BATCH_BYTES = 5_000_000
"""While a backlog is scored, a stop request takes effect after at most one such batch."""
_ALERT_INTERVAL_S = 60
"""While a backlog is scored, alerts are emitted at this interval."""
_MAX_SCAN_TIME_FRACTION = 0.05
_PRUNE_INTERVAL_S = 86_400
_MIN_CONTINUOUS_S = 3600
"""A recorder that may omit idle video is continuous only after this much video without a gap."""


def watch_directory(
    camera: CameraConfig, sinks: OutputSinks, keep_days: float | None, device: str
) -> None:
    create_output_directory(sinks.results_root / camera.output_subdirectory)
    _DirectoryWatcher(camera, sinks, keep_days, device).run()


class _DirectoryWatcher:
    def __init__(
        self, camera: CameraConfig, sinks: OutputSinks, keep_days: float | None, device: str
    ) -> None:
        self._camera, self._sinks, self._keep_days, self._device = camera, sinks, keep_days, device
        self._output_directory = sinks.results_root / camera.output_subdirectory
        self._file_log = ProcessedFileLog(self._output_directory)
        self._scanner = NewFileScanner(camera, self._file_log, self._output_directory)
        self._overwritten_directories: set[Path] = set()
        """The results whose files have been overwritten since alerts were last emitted."""
        self._has_updated_mtimes = False
        self._open_events: dict[str, MergedEvent] = {}
        """By id, the events that have started and may continue in the next file."""
        self._scanned_at = self._earliest_scan_at = self._alerted_at = self._pruned_at = -math.inf

    def run(self) -> None:
        has_changes = False
        try:
            with closing(watch_for_changes(Path(self._camera.source), self._sinks.stop)) as changes:
                for has_changed in changes:
                    now, has_changes = time.monotonic(), has_changes or has_changed
                    due_at = min(self._scanned_at + POLL_INTERVAL_S, self._scanner.next_due_at)
                    if (has_changes or now >= due_at) and now >= self._earliest_scan_at:
                        has_changes = False
                        self._scan_directory(now)
        finally:
            self._end_events(list(self._open_events))

    def _scan_directory(self, now: float) -> None:
        camera, notifier = self._camera, self._sinks.notifier
        cutoff = get_retention_cutoff(self._keep_days) if self._keep_days else None
        clips = self._scanner.scan(cutoff)
        scan_interval_s = (time.monotonic() - now) / _MAX_SCAN_TIME_FRACTION
        self._scanned_at, self._earliest_scan_at = now, now + scan_interval_s
        # A motion-triggered recorder may write nothing indefinitely.
        if self._scanner.has_activity or not self._is_recording_continuously():
            notifier.record_heartbeat(camera.name, math.inf)  # no scan runs during scoring
            try:
                self._score_backlog(clips)
            finally:
                notifier.record_heartbeat(camera.name, self._max_file_duration_s + scan_interval_s)
        else:
            self._score_backlog(clips)
        if now - self._alerted_at >= self._max_file_duration_s + OFFLINE_TIMEOUT_S:
            self._end_events(list(self._open_events))
        if now - self._pruned_at >= _PRUNE_INTERVAL_S:
            self._file_log.prune_deleted_files(Path(camera.source))
            self._pruned_at = now

    def _score_backlog(self, clips: Sequence[Clip]) -> None:
        recent_records = self._file_log.get_recent_records(_CONTEXT_S)
        apply_renames(
            self._file_log, recent_records, clips, Path(self._camera.source), self._output_directory
        )
        batches = _split_into_batches(clips)
        while clips and not self._sinks.stop.is_set():
            previous_records, new_records = self._file_log.get_recent_records(_CONTEXT_S), []
            deadline = time.monotonic() + _ALERT_INTERVAL_S
            for batch in batches:
                new_records += self._score_batch(batch)
                clips = clips[len(batch) :]
                if self._sinks.stop.is_set() or time.monotonic() >= deadline:
                    break
            if new_records:
                self._emit_alerts(previous_records, new_records)
        if self._has_updated_mtimes:
            self._file_log.rewrite_file()
            self._has_updated_mtimes = False

    def _score_batch(self, clips: list[Clip]) -> list[ProcessedFileRecord]:
        camera, file_log = self._camera, self._file_log
        names = {str(clip.absolute_path): self._scanner.get_relative_name(clip) for clip in clips}
        stored_records = [file_log.records.get(name) for name in names.values()]
        if len(clips) > 1 and any(stored_records):  # an overwritten file has its own context
            return [record for clip in clips for record in self._score_batch([clip])]
        stored_record = stored_records[0]
        if stored_record and try_update_mtime(stored_record, clips[0]):
            self._has_updated_mtimes = True
            return []
        overwritten_record = (
            stored_record if stored_record and is_overwritten(stored_record, clips[0]) else None
        )
        last_manifest = self._read_last_manifest()
        context: list[Path] | None
        if last_manifest and last_manifest.start_time:
            context = self._find_context()
        else:  # without clock times, chunk boundaries can be found only from the whole recording
            context = self._find_cycle_context(overwritten_record) if overwritten_record else None
        if context is not None and stored_record:
            context = [*dict.fromkeys(context + file_log.get_result_directories([stored_record]))]
        if overwritten_record:
            self._end_events_of_result(self._output_directory / overwritten_record.result)
        try:
            results = score(
                [clip.path for clip in clips],
                camera.model_path,
                self._output_directory,
                overlay=False,
                clips=True,
                **asdict(camera.rules),
                watch=camera.roi.watch,
                ignore=camera.roi.ignore,
                skip=camera.roi.skip,
                utc=camera.utc,
                camera=camera.name,
                device=self._device,
                workers=1,
                context=context,
            )
        except IncompleteError as error:  # each failure has been logged
            results = error.done or []
        records = []
        for result in results:
            manifest, name = result.manifest, names[result.manifest.source]
            previous_record = None if overwritten_record else stored_record
            if overwritten_record:
                self._overwritten_directories.add(result.folder)
            record = ProcessedFileRecord(
                file=name,
                size_bytes=manifest.fingerprint.size_bytes,
                result=result.folder.relative_to(self._output_directory).as_posix(),
                duration_s=result.duration_s,
                notified_keys=previous_record.notified_keys if previous_record else [],
                mtime_ns=manifest.fingerprint.mtime_ns,
                content_hash=manifest.source_hash,
                head_hash=hash_head(Clip(Path(manifest.source))),
                tail_hash=manifest.source_tail_hash,
                is_continuation=bool(manifest.continued_file),
                is_backlog=manifest.fingerprint in self._scanner.backlog,
            )
            file_log.add(record)
            records.append(record)
        return records

    def _find_cycle_context(self, record: ProcessedFileRecord) -> list[Path]:
        """Return the results of the files that precede `record`'s since names last wrapped around.

        The files with later names are from the previous cycle, and do not continue this one.
        """
        records = [record]
        for previous in reversed(self._file_log.records.values()):
            if get_natural_sort_key(previous.file) >= get_natural_sort_key(records[-1].file):
                break
            records.append(previous)
        return self._file_log.get_result_directories(reversed(records))

    def _find_context(self) -> list[Path]:
        """Return the result directories that new files may depend on, oldest first.

        Files whose events were joined are never separated: tracking again from the middle of an
        event would give it a new id, or lose it if it has become persistent.
        """
        file_log = self._file_log
        records = file_log.get_recent_records(_CONTEXT_S)[::-1]
        oldest_manifest = self._read_manifest(records[-1])
        if oldest_manifest and oldest_manifest.join_signature:
            for record in islice(reversed(file_log.records.values()), len(records), None):
                manifest = self._read_manifest(record)
                if not manifest or manifest.join_signature != oldest_manifest.join_signature:
                    break
                records.append(record)
        return file_log.get_result_directories(reversed(records))

    def _emit_alerts(
        self, previous_records: list[ProcessedFileRecord], new_records: list[ProcessedFileRecord]
    ) -> None:
        """The log is written last, so a killed process repeats alerts instead of losing them."""
        # Joining may have changed the earlier files of an event, so they are all read again.
        records = [*self._get_open_event_records(), *previous_records[-1:], *new_records]
        notified_keys = {
            key for record in (*previous_records, *records) for key in record.notified_keys
        }
        directories = dict.fromkeys(self._file_log.get_result_directories(records))
        results = [result for result in map(_try_read_result, directories) if result]
        merged_events = {
            event.segments[0].event.id: event for event in merge_event_segments(results)
        }
        backlog_directories = {
            self._output_directory / record.result
            for record in {record.result: record for record in records}.values()
            if record.is_backlog
        }
        notifications, new_keys = [], new_records[-1].notified_keys
        for event_id, merged_event in merged_events.items():
            event, end_time = _flatten_event(merged_event)
            if all(
                segment.result.folder in backlog_directories for segment in merged_event.segments
            ):
                continue
            if merged_event.segments[0].result.folder in self._overwritten_directories:
                # Ids derive from the file name, so an overwritten event may have had the same one.
                notified_keys -= {event_id, _get_persistence_key(event)}
            if event_id in self._open_events:
                self._open_events[event_id] = merged_event
            elif event_id not in notified_keys:
                self._open_events[event_id] = merged_event
                self._sinks.emit_alert(build_start_alert(self._camera, event, end_time))
                notifications.append(self._build_notification(merged_event, event.reason))
                new_keys.append(event_id)
            if event.is_persistent and _get_persistence_key(event) not in notified_keys:
                description = describe_persistence(event)
                notifications.append(self._build_notification(merged_event, description))
                new_keys.append(_get_persistence_key(event))
        self._sinks.notifier.enqueue_notifications(*notifications)
        self._end_events(
            [key for key, event in self._open_events.items() if not self._may_continue(event)]
        )

        events_by_directory = {result.folder: result.events for result in results}
        for record in new_records:
            if record.is_backlog:  # an event is still alerted if it continues in new video
                continue
            keys = set(record.notified_keys)
            for event in events_by_directory.get(self._output_directory / record.result, ()):
                keys.add(event.id)
                if event.is_persistent:
                    keys.add(_get_persistence_key(event))
            record.notified_keys[:] = sorted(keys)
        self._file_log.append_to_file(new_records)
        self._overwritten_directories.clear()
        self._alerted_at = time.monotonic()

    def _get_open_event_records(self) -> list[ProcessedFileRecord]:
        """Return the records from the first file of the oldest open event to the newest file."""
        directories = {event.segments[0].result.folder for event in self._open_events.values()}
        records = []
        for record in reversed(self._file_log.records.values()):
            if not directories:
                break
            records.append(record)
            directories.discard(self._output_directory / record.result)
        return records[::-1]

    def _may_continue(self, merged_event: MergedEvent) -> bool:
        """Return whether the video that follows the event is still too short to end it."""
        result, _, event = merged_event.segments[-1]
        timeout_s = max(result.manifest.rules.merge_gap, MAX_OCCLUSION_S * event.is_persistent)
        idle_s = result.duration_s - event.end_s
        for record in reversed(self._file_log.records.values()):
            if idle_s > timeout_s:
                break
            if self._output_directory / record.result == result.folder:
                return True
            idle_s += record.duration_s
        return False

    def _end_events_of_result(self, directory: Path) -> None:
        self._end_events(
            [
                event_id
                for event_id, event in self._open_events.items()
                if any(segment.result.folder == directory for segment in event.segments)
            ]
        )

    def _end_events(self, event_ids: list[str]) -> None:
        for merged_event in map(self._open_events.pop, event_ids):
            result, ordinal, _ = merged_event.segments[0]
            event, end_time = _flatten_event(merged_event)
            video_path = result.folder / get_clip_name(ordinal)
            self._sinks.emit_alert(build_end_alert(self._camera, event, end_time, video_path))

    def _build_notification(self, merged_event: MergedEvent, description: str) -> Notification:
        result, ordinal, event = merged_event.segments[0]
        start_time = event.start_time or f"{format_timecode(event.start_s, 0)} into {result.clip}"
        thumbnail_path, jpeg = result.folder / get_thumbnail_name(ordinal), b""
        with suppress(OSError, VadError):  # a rendering failure has been logged
            check_inside(thumbnail_path, self._output_directory)  # never send a symlink's target
            jpeg = thumbnail_path.read_bytes()
        peak_score = merged_event.peak_segment.event.peak_score
        return Notification(self._camera.name, start_time, description, peak_score, jpeg)

    @property
    def _max_file_duration_s(self) -> float:
        """The longest recent file, as an estimate of the time until the next file."""
        records = self._file_log.get_recent_records(_CONTEXT_S)
        return max((record.duration_s for record in records), default=0.0)

    def _is_recording_continuously(self) -> bool:
        manifest = self._read_last_manifest()
        if not (manifest and manifest.continued_file):
            return False
        records = self._file_log.get_recent_records(_CONTEXT_S)
        parsed = get_series(Clip(Path(manifest.source)))[1]
        gap_count = sum(not record.is_continuation for record in records[1:])
        if gap_count < 2 and not (parsed and parsed.omits_idle_video):  # one gap is an outage
            return True
        continuations = takewhile(lambda record: record.is_continuation, reversed(records))
        return sum(record.duration_s for record in continuations) >= _MIN_CONTINUOUS_S

    def _read_last_manifest(self) -> Manifest | None:
        return next(map(self._read_manifest, self._file_log.get_recent_records(0)), None)

    def _read_manifest(self, record: ProcessedFileRecord) -> Manifest | None:
        directories = self._file_log.get_result_directories([record])
        result = next(map(_try_read_result, directories), None)
        return result.manifest if result else None


def _try_read_result(directory: Path) -> Result | None:
    with suppress(VadError):  # the result has been deleted or is corrupt
        return Result(directory, Manifest.read(directory))
    return None


def _get_persistence_key(event: Event) -> str:
    """Return the log's key for the persistence notification. That of the start is the event id."""
    return f"{event.id}:persistent"


def _split_into_batches(clips: Sequence[Clip]) -> Iterator[list[Clip]]:
    batch, size_bytes = [], 0
    for clip in clips:
        batch.append(clip)
        if (size_bytes := size_bytes + clip.size_bytes) >= _BATCH_BYTES or clip is clips[-1]:
            yield batch
            batch, size_bytes = [], 0


def _flatten_event(merged_event: MergedEvent) -> tuple[Event, datetime | None]:
    """Return the event relative to the start of its first file, and its last frame's clock time."""
    segments, duration_s = merged_event.segments, merged_event.duration_s
    first, last = segments[0].event, segments[-1].event
    frame_offset = sum(segment.result.manifest.frame_count for segment in segments[:-1])
    event = replace(
        first,
        end_frame=frame_offset + last.end_frame,
        end_s=round(first.start_s + duration_s, 4),
        peak_score=merged_event.peak_segment.event.peak_score,
        is_persistent=any(segment.event.is_persistent for segment in segments),
    )
    return event, first.start_time and add_seconds(first.start_time, duration_s)
