"""Read consecutive files of a recording as one frame sequence."""

import math
from bisect import bisect_right
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from vadcli.errors import wrap_unexpected_errors
from vadcli.video.frame import Frame, Reader
from vadcli.video.recordings import FULL_RANGE, RecordingFile

CHUNK_DURATION_S = 7200
"""Recordings are split at multiples of this wall-clock duration, for parallel workers."""
_MIN_SEEK_DISTANCE_S = 30
_MAX_LAST_FRAME_DURATION_S = 60


@dataclass(frozen=True)
class VideoChunk:
    files: tuple[RecordingFile, ...]

    @property
    def path(self) -> Path:
        return self.files[0].clip.path

    @property
    def start_time(self) -> datetime | None:
        return self.files[0].start_time

    @property
    def duration_s(self) -> float:
        """The total duration of the selected ranges."""
        return sum(file.selected_duration_s for file in self.files)

    @property
    def size_bytes(self) -> int:
        return sum(file.clip.size_bytes for file in self.files)

    def locate_time(self, time: float) -> tuple[RecordingFile, float]:
        """Return the file that contains the chunk's `time`, and the offset into it in seconds."""
        for file in self.files[:-1]:
            if time < file.metadata.duration_s:
                return file, time
            time -= file.metadata.duration_s
        return self.files[-1], time

    def prepend_context(self, preceding_files: Sequence[RecordingFile], duration_s: float) -> Self:
        """Return a chunk that starts `duration_s` earlier, in `preceding_files` if necessary."""
        first_file, *other_files = self.files
        start_s, end_s = first_file.selected_range or FULL_RANGE
        prefix = [replace(first_file, selected_range=(max(start_s - duration_s, 0), end_s))]
        remaining_s = duration_s - start_s
        for file in reversed(preceding_files):
            if remaining_s <= 0:
                break
            offset_s = max(file.metadata.duration_s - remaining_s, 0)
            prefix.append(replace(file, selected_range=(offset_s, math.inf)))
            remaining_s -= file.metadata.duration_s
        return type(self)((*reversed(prefix), *other_files))


def assign_chunk_ids(recording: Sequence[RecordingFile]) -> list[int]:
    """Return the id of each file's chunk, whether or not the file is selected."""
    elapsed_s, chunk_ids = 0.0, []
    for file in recording:
        start_s = file.start_time.timestamp() if file.start_time else elapsed_s
        chunk_ids.append(int(start_s // CHUNK_DURATION_S))
        elapsed_s += file.metadata.duration_s
    return chunk_ids


def split_into_chunks(recording: Sequence[RecordingFile]) -> Iterator[tuple[int, VideoChunk]]:
    """Yield each chunk of selected files, preceded by its first file's index in `recording`."""
    chunk_ids = [
        chunk_id if file.selected_range else None
        for file, chunk_id in zip(recording, assign_chunk_ids(recording), strict=True)
    ]
    for chunk_id, group in groupby(range(len(recording)), chunk_ids.__getitem__):
        if chunk_id is not None:
            indices = list(group)
            yield indices[0], VideoChunk(tuple(recording[index] for index in indices))


@dataclass
class ChunkFile:
    """The state of a file that is being read or has been read."""

    reader: Reader
    """Closed after the file's last frame, and then retains no decoder or frames."""
    first_frame: int
    offset_s: float
    """The time of the file's frame 0 in the chunk."""
    duration_s: float = 0.0
    """The duration, which is set after the file's last frame."""


class VideoChunkReader:
    """Reads a chunk with frame indices and times that continue across file boundaries."""

    def __init__(
        self,
        chunk: VideoChunk,
        fps: float,
        threads: int = 1,
        exact_index_files: Container[int] = (),
        start_position: tuple[int, float] = (0, 0.0),
        context_file_count: int = 0,
        skip_idle: bool = False,
    ) -> None:
        """`exact_index_files` are the indices of files that must be read without seeking.

        Seeking invalidates frame indices. `start_position` is the first frame's index and time.
        The first `context_file_count` files last exactly as long as their headers state, so that
        the start time of the next file is known in advance. `skip_idle` enables the activity gate.
        """
        self._chunk, self._fps, self._threads = chunk, fps, threads
        self._exact_index_files, self._context_file_count = exact_index_files, context_file_count
        self._skip_idle = skip_idle
        self.finished_count = 0
        """The number of files that have been read without an error."""
        self.files: list[ChunkFile] = []
        """The files that have been opened so far."""
        self.next_position = start_position
        """The frame index and time at which the next file starts."""

    def get_file_index(self, row: Sequence[Any]) -> int:
        """Return the index of the file that contains frame `row[0]`, which has been read."""
        return bisect_right(self.files, row[0], key=lambda file: file.first_frame) - 1

    def __iter__(self) -> Iterator[Frame]:
        ended_early = False
        for file_index, file in enumerate(self._chunk.files):
            start_s, end_s = file.selected_range or FULL_RANGE
            clip, is_context = file.clip, file_index < self._context_file_count
            stop_s = min(end_s, file.metadata.duration_s) if is_context else end_s
            with (
                wrap_unexpected_errors(clip.path),
                clip.open(self._fps, self._threads, self._skip_idle) as reader,
            ):
                self.files.append(state := ChunkFile(reader, *self.next_position))
                frames: Iterable[Frame] = reader
                if (
                    start_s > _MIN_SEEK_DISTANCE_S
                    and clip.has_frame_rate
                    and file_index not in self._exact_index_files
                ):
                    frames = reader.seek_frames(start_s)
                follows_gap = ended_early or (start_s > 0 and file_index > 0)
                has_started, time, previous_time = False, 0.0, 0.0
                for frame in frames:
                    if frame.time >= stop_s:
                        break
                    time, previous_time = frame.time, time
                    if time >= start_s:
                        if not has_started:
                            has_started = frame.is_file_start = True
                            frame.follows_discontinuity |= follows_gap
                        frame.index += state.first_frame
                        frame.time += state.offset_s
                        yield frame
                reader.gaps = [gap for gap in reader.gaps if gap.end_s > start_s]
                ended_early = end_s < math.inf
                last_frame_s = min(time - previous_time, _MAX_LAST_FRAME_DURATION_S)
                uses_header = ended_early or is_context
                state.duration_s = file.metadata.duration_s if uses_header else time + last_frame_s
            self.next_position = (
                state.first_frame + reader.frame_count,
                state.offset_s + state.duration_s,
            )
            self.finished_count += 1
