"""Turn the user's paths and time options into recordings."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Self

from vadcli.api.error_collector import ErrorCollector
from vadcli.errors import UsageError, VadError
from vadcli.files import StrPath
from vadcli.models.history import CalibrationHistory
from vadcli.text import format_duration
from vadcli.video.chunks import VideoChunk, split_into_chunks
from vadcli.video.clips import Clip
from vadcli.video.recordings import CachedProbe, RecordingPlan, plan_recordings
from vadcli.video.selection import TimeBound, TimeRange, parse_clock_time

log = logging.getLogger(__name__)
Paths = StrPath | Iterable[StrPath]


def validate_paths(parameter_name: str, paths: Paths) -> list[Path]:
    """Return one path or several as a list. Raise UsageError for other types, such as arrays."""
    items = [paths] if isinstance(paths, str) or not isinstance(paths, Iterable) else list(paths)
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise UsageError(
                f"{parameter_name} must be a path or a list of paths, got {type(item).__name__}; "
                "write frames to a video or to a directory of images first"
            )
    return [Path(item) for item in items]


@dataclass(frozen=True)
class TimeOptions:
    time_range: TimeRange
    utc: bool
    start_time: datetime | None

    @classmethod
    def parse(
        cls,
        since: TimeBound = None,
        until: TimeBound = None,
        utc: bool = False,
        start_time: str | datetime | None = None,
    ) -> Self:
        start = parse_clock_time("--start-time", start_time) if start_time else None
        return cls(TimeRange.parse(since, until), utc, start)

    def check_unset_for_stills(self) -> None:
        if self.time_range != TimeRange() or self.utc or self.start_time:
            raise UsageError("--since, --until, --utc and --start-time are not for stills")

    def plan_recordings(
        self, clips: Iterable[Clip], fps: float, cached_probes: Mapping[Path, CachedProbe] = {}
    ) -> RecordingPlan:
        return plan_recordings(
            clips, fps, self.time_range, self.utc, self.start_time, cached_probes
        )


def log_unreadable_files(plan: RecordingPlan, errors: ErrorCollector) -> None:
    for file in plan.unreadable_files:
        if file.is_newest:
            log.warning("%s: is not finished yet, and is left for the next run", file.clip.path)
        else:
            errors.append(file.error)


def select_training_chunks(
    clips: Sequence[Clip],
    fps: float,
    time_options: TimeOptions,
    errors: ErrorCollector,
    history: CalibrationHistory | None = None,
) -> list[VideoChunk]:
    """Return the video to train on: empty only if `clips` is, or if `history` covers it all."""
    plan = time_options.plan_recordings(clips, fps)
    log_unreadable_files(plan, errors)
    chunks = [chunk for files in plan.recordings for _, chunk in split_into_chunks(files)]
    if clips and not chunks and not errors:
        raise VadError("no finished video lies between --since and --until")
    errors.raise_if_empty(chunks or not clips)
    if not history:
        return chunks
    # An anomaly that is learned twice would count as recurring, and therefore as normal.
    recordings = [list(map(history.trim_learned_range, files)) for files in plan.recordings]
    new_chunks = [chunk for files in recordings for _, chunk in split_into_chunks(files)]
    total_s, new_s = (sum(chunk.duration_s for chunk in group) for group in (chunks, new_chunks))
    if total_s > new_s:
        duration = format_duration(total_s - new_s)
        log.info("Skipped %s of video that the model has already learned.", duration)
    return new_chunks
