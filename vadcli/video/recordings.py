"""Group consecutive files into recordings, and determine each file's start time."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

from vadcli.errors import UsageError, VadError
from vadcli.text import get_natural_sort_key
from vadcli.video.clips import Clip
from vadcli.video.path_layouts import (
    PathTimestamp,
    parse_event_directory,
    parse_path_timestamp,
    remove_date_directories,
)
from vadcli.video.probe import VideoMetadata, is_visually_continuous, probe_clip
from vadcli.video.selection import TimeRange
from vadcli.video.timestamps import add_seconds

MAX_FILE_GAP_S = 2.5
"""File names have a resolution of 1 s, and recorders drop frames between files."""
_MAX_OVERLAP_FRACTION = 0.01
"""A file may overlap the next one because the camera's clock drifts from the recorder's."""
_MAX_FILE_DURATION_S = 26 * 3600
FULL_RANGE = (0.0, math.inf)

type _TimedClip = tuple[Clip, datetime | None]
"""A clip and the timestamp in its path."""


@dataclass(frozen=True)
class RecordingFile:
    clip: Clip
    metadata: VideoMetadata
    series: str
    """A key that all files of one camera on one recorder share."""
    start_time: datetime | None = None
    previous_path: Path | None = None
    """The previous file of the series."""
    is_continuation: bool = False
    """Whether this file continues the previous file without a gap."""
    selected_range: tuple[float, float] | None = FULL_RANGE
    """The selected range in seconds from the start of the file, or None if it is empty."""

    @property
    def selected_duration_s(self) -> float:
        start_s, end_s = self.selected_range or (0, 0)
        return min(end_s, self.metadata.duration_s) - start_s


class CachedProbe(NamedTuple):
    """A probe result from an earlier run, which avoids opening the file again."""

    metadata: VideoMetadata
    previous_path: str
    """The previous file of the series, relative to this file's directory."""
    is_continuation: bool


class UnreadableFile(NamedTuple):
    clip: Clip
    series: str
    start_time: datetime | None
    error: VadError
    is_newest: bool = False
    """Whether it is the last file of its series, which the recorder may still be writing."""


class RecordingPlan(NamedTuple):
    recordings: list[list[RecordingFile]]
    unreadable_files: list[UnreadableFile]


def plan_recordings(
    clips: Iterable[Clip],
    fps: float,
    time_range: TimeRange = TimeRange(),  # noqa: B008
    utc: bool = False,
    start_time: datetime | None = None,
    cached_probes: Mapping[Path, CachedProbe] = {},
) -> RecordingPlan:
    """Group `clips` into recordings. If `utc`, timestamps in paths are in UTC, not local time."""
    recordings: list[list[RecordingFile]] = []
    unreadable_files: list[UnreadableFile] = []

    def is_continuous(previous: RecordingFile, current: RecordingFile) -> bool:
        previous_path, path = previous.clip.absolute_path, current.clip.absolute_path
        cached = cached_probes.get(path) if previous_path in cached_probes else None
        if cached and cached.previous_path == get_relative_path(previous_path, path):
            return cached.is_continuation
        with suppress(VadError):  # the error is reported when the file is scored
            before, after = (
                file.metadata.boundaries
                or probe_clip(file.clip, fps, read_boundaries=True).boundaries
                for file in (previous, current)
            )
            return bool(before and after and is_visually_continuous(before[1], after[0]))
        return False

    for series, timed_clips in _group_by_series(clips, utc).items():
        files, failures = [], []
        candidates = timed_clips if start_time else _filter_by_path_time(timed_clips, time_range)
        uncached = [clip for clip, _ in candidates if clip.absolute_path not in cached_probes]
        read_boundaries = len(timed_clips) > 1 and not timed_clips[0][1]
        probes = dict(zip(uncached, _probe_clips(uncached, fps, read_boundaries), strict=True))
        for clip, timestamp in candidates:
            probe = probes.get(clip) or cached_probes[clip.absolute_path].metadata
            if isinstance(probe, VadError):
                local_time = timestamp and timestamp.astimezone()
                failures.append(UnreadableFile(clip, series, local_time, probe))
            else:
                files.append(RecordingFile(clip, probe, series, timestamp or probe.creation_time))
        recordings += _split_at_gaps(_localize_start_times(files), is_continuous)
        last_clip, last_timestamp = timed_clips[-1]
        if files and failures and failures[-1].clip is last_clip:
            is_from_recorder = bool(last_timestamp) or len(recordings[-1]) > 1
            failures[-1] = failures[-1]._replace(is_newest=is_from_recorder)
        unreadable_files += failures
    if start_time and recordings:
        recordings = [_apply_start_time(recordings, start_time)]
    if time_range != TimeRange():
        recordings = [[_select_range(file, time_range) for file in files] for files in recordings]
    return RecordingPlan(recordings, unreadable_files)


def _probe_clips(
    clips: Sequence[Clip], fps: float, read_boundaries: bool
) -> list[VideoMetadata | VadError]:
    def try_probe(clip: Clip) -> VideoMetadata | VadError:
        try:
            return probe_clip(clip, fps, read_boundaries)
        except VadError as error:
            return VadError(*error.args)  # the traceback would retain the decoder and its frames

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
    try:
        return list(pool.map(try_probe, clips))
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C must not wait for the remaining clips


def get_series(clip: Clip) -> tuple[str, PathTimestamp | None]:
    """Return the clip's series key and the timestamp in its path.

    Files without a timestamp share a key if their paths differ only in the file name's digits.
    """
    path = clip.absolute_path
    stem_path = path.as_posix().removesuffix("" if clip.files else path.suffix)
    if parsed := parse_path_timestamp(stem_path):
        return parsed.series, parsed
    if event_directory := parse_event_directory(stem_path):
        return "{}/{}#".format(*event_directory), None
    name = re.sub(r"\d+", "#", path.name) if clip.has_frame_rate else path.name
    return f"{path.parent.as_posix()}/{name}#", None


def get_camera_name(series: str) -> str:
    """Return the series' directories from the last non-numeric one, and the file name's label.

    The label is what remains of a timestamped file name without its timestamp.
    """
    *directories, label = series.split("/")
    if label.endswith("#"):  # the series has no timestamp, so its directories may contain dates
        directories, label = remove_date_directories(directories), ""
    non_numeric = [index for index, name in enumerate(directories) if not name.isdigit()]
    parts = [*directories[max(non_numeric, default=0) :], label]
    return "/".join(dict.fromkeys(filter(None, parts)))


def _group_by_series(clips: Iterable[Clip], utc: bool) -> dict[str, list[_TimedClip]]:
    """Return the clips of each series, sorted by timestamp or else by name."""
    groups: dict[str, list[_TimedClip]] = {}
    for clip in clips:
        series, parsed = get_series(clip)
        timestamp = parsed.timestamp if parsed else None
        if timestamp and utc and not timestamp.tzinfo:
            timestamp = timestamp.replace(tzinfo=UTC)
        groups.setdefault(series, []).append((clip, timestamp))

    def get_sort_key(timed_clip: _TimedClip) -> float | list[int | str]:
        clip, timestamp = timed_clip
        return timestamp.timestamp() if timestamp else get_natural_sort_key(clip.path.name)

    return {series: sorted(group, key=get_sort_key) for series, group in groups.items()}


def _filter_by_path_time(clips: list[_TimedClip], time_range: TimeRange) -> list[_TimedClip]:
    """Drop the clips whose path timestamps rule out any overlap with `time_range`."""
    since, until = time_range.since, time_range.until
    earliest = (
        since.timestamp() - _MAX_FILE_DURATION_S if isinstance(since, datetime) else -math.inf
    )
    latest = until.timestamp() + 3600 if isinstance(until, datetime) else math.inf
    return [
        (clip, time) for clip, time in clips if not time or earliest <= time.timestamp() <= latest
    ]


def _localize_start_times(files: Sequence[RecordingFile]) -> list[RecordingFile]:
    """Return `files` sorted, with start times in the local time zone.

    A time in the repeated hour at the end of daylight saving time is resolved by the file's
    metadata, or else by the end times of the previous files.
    """
    localized, end_by_fold = [], [-math.inf, -math.inf]
    for file in files:
        if not (start_time := file.start_time):
            localized.append(file)
            continue
        earlier, later = (start_time.replace(fold=fold).timestamp() for fold in (0, 1))
        fold = 0
        if earlier < later:
            if creation_time := file.metadata.creation_time:
                created_at = creation_time.timestamp()
                fold = abs(created_at - later) < abs(created_at - earlier)
            elif abs(earlier - end_by_fold[0]) > MAX_FILE_GAP_S:
                fold = earlier < end_by_fold[0] or abs(later - max(end_by_fold)) <= MAX_FILE_GAP_S
        timestamp = later if fold else earlier
        end_by_fold[fold] = timestamp + file.metadata.duration_s
        localized.append(replace(file, start_time=datetime.fromtimestamp(timestamp).astimezone()))
    if all(file.start_time for file in localized):
        localized.sort(key=lambda file: file.start_time.timestamp() if file.start_time else 0)
    return localized


def _split_at_gaps(
    files: Sequence[RecordingFile], is_continuous: Callable[[RecordingFile, RecordingFile], bool]
) -> list[list[RecordingFile]]:
    """Split a series into recordings by start time, or by `is_continuous` if that is unknown."""
    recordings = [[file] for file in files[:1]]
    for unadjusted_previous, file in pairwise(files):
        previous = recordings[-1][-1]
        duration_s = previous.metadata.duration_s
        if (
            previous.start_time
            and file.start_time
            and unadjusted_previous.start_time != file.start_time
        ):
            gap_s = (file.start_time - previous.start_time).total_seconds() - duration_s
            max_overlap_s = max(MAX_FILE_GAP_S, _MAX_OVERLAP_FRACTION * duration_s)
            is_continuation = -max_overlap_s <= gap_s <= MAX_FILE_GAP_S
        else:
            has_same_size = previous.metadata.size == file.metadata.size
            is_continuation = has_same_size and is_continuous(previous, file)
            if is_continuation and previous.start_time:  # splitting a file copies its creation time
                file = replace(file, start_time=add_seconds(previous.start_time, duration_s))
        if not is_continuation:
            recordings.append([])
        file = replace(
            file, previous_path=previous.clip.absolute_path, is_continuation=is_continuation
        )
        recordings[-1].append(file)
    return recordings


def _apply_start_time(
    recordings: list[list[RecordingFile]], start_time: datetime
) -> list[RecordingFile]:
    if len(recordings) > 1:
        paths = " and ".join(str(files[0].clip.path) for files in recordings[:2])
        raise UsageError(f"--start-time is for one file or recording, but {paths} each begin one")
    (files,) = recordings
    offsets_s = accumulate((file.metadata.duration_s for file in files), initial=0.0)
    return [
        replace(file, start_time=add_seconds(start_time, offset_s))
        for file, offset_s in zip(files, offsets_s, strict=False)
    ]


def _select_range(file: RecordingFile, time_range: TimeRange) -> RecordingFile:
    if time_range.needs_clock and not file.start_time:
        raise UsageError(
            f"{file.clip.path}: has no clock time for --since or --until; pass an offset such "
            "as 0:10:00, or --start-time"
        )
    if selected := time_range.intersect_file(file.start_time, file.metadata.duration_s):
        start_s, end_s = selected
        selected = start_s, end_s if end_s < file.metadata.duration_s else math.inf
    return replace(file, selected_range=selected)


def get_relative_path(path: Path | None, base_file: Path) -> str:
    """Return `path` relative to the directory of `base_file`, which survives moving both."""
    if not path or path.parts[:-1] == base_file.parts[:-1]:
        return path.name if path else ""
    return Path(os.path.relpath(path, base_file.parent)).as_posix()
