"""Consecutive results of a recording, read as one on a common frame and time axis."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate
from typing import Self

import numpy as np

from vadcli.events.anomaly_map import AnomalyMap, ScoredFrame
from vadcli.events.interpolation import FrameShifter
from vadcli.events.tracks import Event
from vadcli.results.maps import MapReader
from vadcli.results.result import Result
from vadcli.results.tables import Scores


class ConcatenatedResults:
    def __init__(self, results: Sequence[Result], reference_index: int = 0) -> None:
        """Frame 0 and second 0 are those of `results[reference_index]`."""
        self.results = results
        frames = list(accumulate((result.manifest.frame_count for result in results), initial=0))
        times = list(accumulate((result.manifest.duration_s for result in results), initial=0.0))
        self.frame_offsets = [frame - frames[reference_index] for frame in frames[:-1]]
        self.time_offsets = [time - times[reference_index] for time in times[:-1]]
        self._map_readers: dict[int, MapReader] = {}
        self._open_files = ExitStack()

    def get_file_index(self, frame: int) -> int:
        return bisect_right(self.frame_offsets, frame) - 1

    def read_scores(self) -> Scores:
        parts = [
            (result.scores.frame + frames, result.scores.time_s + seconds, result.scores.score)
            for result, frames, seconds in zip(
                self.results, self.frame_offsets, self.time_offsets, strict=True
            )
        ]
        return Scores(*map(np.concatenate, zip(*parts, strict=True)))

    def iterate_rows(self, file_index: int, maps_from: float) -> Iterator[ScoredFrame]:
        """Yield the `Result.iterate_rows` of one file on the common axis."""
        shifter = FrameShifter(self.frame_offsets[file_index], self.time_offsets[file_index])
        # Reading through a copy keeps the scores of a long recording from staying cached.
        return map(shifter, replace(self.results[file_index]).iterate_rows(maps_from))

    def get_map(self, frame: int) -> AnomalyMap | None:
        """Return the unfiltered map of `frame`, whose own frame and time are file-relative."""
        if (index := self.get_file_index(frame)) not in self._map_readers:
            self._map_readers[index] = self._open_files.enter_context(self.results[index].maps())
        return self._map_readers[index].get_map(frame - self.frame_offsets[index])

    def to_common_axis(self, event: Event, file_index: int) -> Event:
        return _shift_event(event, self.frame_offsets[file_index], self.time_offsets[file_index])

    def to_file_axis(self, event: Event, file_index: int) -> Event:
        return _shift_event(event, -self.frame_offsets[file_index], -self.time_offsets[file_index])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open_files.close()


def _shift_event(event: Event, frame_offset: int, offset_s: float) -> Event:
    return replace(
        event,
        start_frame=event.start_frame + frame_offset,
        end_frame=event.end_frame + frame_offset,
        box_frame=event.box_frame + frame_offset,
        # Adding 0.0 turns -0.0 into 0.0.
        start_s=round(event.start_s + offset_s, 4) + 0.0,
        end_s=round(event.end_s + offset_s, 4) + 0.0,
    )
