"""Run one scorer over consecutive files, and assign its frames to the files.

The scorer's time 0 is the start of the chunk's first file, and its context has negative times.
The sampled frames therefore do not depend on how much context exists.
"""

import math
from bisect import bisect_right
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby, pairwise

from vadcli.errors import VadError
from vadcli.events.anomaly_map import ScoredFrame
from vadcli.events.interpolation import FrameShifter
from vadcli.inference.scorer import Scorer
from vadcli.models.model import VideoModel
from vadcli.preprocessing.sampling import IDLE_INTERVAL_S
from vadcli.preprocessing.state import State
from vadcli.progress import track_progress
from vadcli.video.chunks import ChunkFile, VideoChunk, VideoChunkReader
from vadcli.video.frame import Frame
from vadcli.video.recordings import FULL_RANGE, RecordingFile
from vadcli.video.timestamps import add_seconds

_LOOKAHEAD_INTERVALS = 3
"""A score is final after the longest detector delay and up to 2.5 intervals between samples."""


def compute_lookahead_s(model: VideoModel, files: Sequence[RecordingFile]) -> float:
    """Return how much video must follow a frame of `files` for its score to be final."""
    idle_interval_s = max(
        IDLE_INTERVAL_S, model.camera.step_s, *(file.metadata.frame_period_s for file in files)
    )
    delay_s = max(detector.delay_s for detector in model.detectors.values())
    return delay_s + _LOOKAHEAD_INTERVALS * idle_interval_s


def is_contiguous(file: RecordingFile, next_file: RecordingFile) -> bool:
    """Return whether the selected parts of two consecutive files leave no video out."""
    return (file.selected_range or FULL_RANGE)[1] == math.inf and (
        next_file.selected_range or FULL_RANGE
    )[0] == 0


def measure_context(files: Sequence[RecordingFile]) -> list[float]:
    """Return, for each of `files`, the seconds of uninterrupted video that are read before it."""
    contexts_s = [0.0]
    for file, next_file in pairwise(files):
        context_s = contexts_s[-1] + file.selected_duration_s
        contexts_s.append(context_s if is_contiguous(file, next_file) else 0.0)
    return contexts_s


def select_lookahead(
    files: Sequence[RecordingFile], index: int, duration_s: float
) -> list[RecordingFile]:
    """Return the files with up to `duration_s` of uninterrupted video after `files[index]`."""
    selected = []
    for next_index in range(index + 1, len(files)):
        if duration_s <= 0 or not is_contiguous(files[next_index - 1], file := files[next_index]):
            break
        end_s = (file.selected_range or FULL_RANGE)[1]
        if duration_s < file.metadata.duration_s:
            end_s = min(end_s, duration_s)
        selected.append(replace(file, selected_range=(0, end_s)))
        duration_s -= file.metadata.duration_s
    return selected


def measure_lookahead(files: Sequence[RecordingFile], index: int, max_duration_s: float) -> float:
    """Return the seconds of uninterrupted video after `files[index]`, up to `max_duration_s`."""
    return round(VideoChunk(tuple(select_lookahead(files, index, max_duration_s))).duration_s, 3)


class ChunkScorer:
    """One pass over `files[start:]`. All file indices are indices into `files`."""

    def __init__(
        self,
        model: VideoModel,
        files: Sequence[RecordingFile],
        *,
        start: int,
        context_file_count: int,
        offset_s: float,
        exact_indices: Collection[int],
        fps: float,
        thread_count: int,
        states: dict[str, State] | None = None,
    ) -> None:
        """`offset_s` is the scorer's time at the start of `files[context_file_count]`.

        The files at `exact_indices` get valid frame indices. `states` are those of `get_states`
        after a pass over `files[:start]`.
        """
        self._start, self._thread_count = start, thread_count
        states, durations_s = dict(states or {}), [file.metadata.duration_s for file in files]
        start_s = offset_s + sum(durations_s[:start]) - sum(durations_s[:context_file_count])
        self._earlier_positions = [(0, start_s)] * (start + 1)
        """The first frame index and time of each file up to and including `start`."""
        if stored := states.pop("reader", None):
            self._earlier_positions = list(
                zip(stored["first_frames"].tolist(), stored["first_times"].tolist(), strict=True)
            )
        self._chunk = VideoChunk(tuple(files[start:]))
        self._reader = VideoChunkReader(
            self._chunk,
            fps,
            thread_count,
            exact_index_files={index - start for index in exact_indices},
            start_position=self._earlier_positions[-1],
            context_file_count=context_file_count - start,
            skip_idle=True,
        )
        clock_time = files[context_file_count].start_time
        clock_time = clock_time and add_seconds(clock_time, -offset_s)
        self.scorer = Scorer(model, start_time=clock_time, states=states)
        self.read_error: VadError | None = None
        """The error that ended the pass early. It belongs to the file at `end_index`."""

    @property
    def end_index(self) -> int:
        """The index after the last file that has been read completely."""
        return self._start + self._reader.finished_count

    def get_file(self, index: int) -> ChunkFile:
        return self._reader.files[index - self._start]

    def get_states(self) -> dict[str, State]:
        """Return what resumes this pass, once it has ended."""
        positions = [(file.first_frame, file.offset_s) for file in self._reader.files]
        positions = [*self._earlier_positions[:-1], *positions, self._reader.next_position]
        frames, times = zip(*positions, strict=True)
        return self.scorer.states | {"reader": {"first_frames": frames, "first_times": times}}

    def score_files(self) -> Generator[tuple[int, Iterator[ScoredFrame]]]:
        """Yield each file's index and its frames, whose indices and times are the file's own.

        A resumed pass begins with the frames of earlier files that were provisional.
        """
        with closing(self._score_frames()) as rows:
            for index, file_rows in groupby(rows, self._find_file_index):
                if index < self._start:
                    first_frame, first_s = self._earlier_positions[index]
                else:
                    file = self.get_file(index)
                    first_frame, first_s = file.first_frame, file.offset_s
                yield index, map(FrameShifter(-first_frame, -first_s), file_rows)

    def _find_file_index(self, row: ScoredFrame) -> int:
        if row.frame >= self._earlier_positions[-1][0]:
            return self._start + self._reader.get_file_index(row)
        return bisect_right(self._earlier_positions, (row.frame, math.inf)) - 1

    def _score_frames(self) -> Generator[ScoredFrame]:
        files = self._chunk.files
        frame_count = round(self._chunk.duration_s / files[0].metadata.frame_period_s)
        with closing(self.scorer.score(self._read_frames(), self._thread_count)) as rows:
            yield from track_progress(rows, files[-1].clip.path.name, "frame", frame_count)
        yield from self.scorer.peek_remaining()

    def _read_frames(self) -> Iterator[Frame]:
        """The reader is ahead of the scores, so raising its error would fail an earlier file."""
        try:
            yield from self._reader
        except VadError as error:
            self.read_error = error
