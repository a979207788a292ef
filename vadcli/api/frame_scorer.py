"""Score frames that are already in memory, one at a time. No file is written."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

import numpy as np

from vadcli.arrays import Array, Size
from vadcli.errors import UsageError
from vadcli.events.anomaly_map import ScoredFrame
from vadcli.events.roi import RoiFilter, Zone
from vadcli.events.tracks import Event, Track, Tracker
from vadcli.files import StrPath
from vadcli.inference.scorer import Scorer
from vadcli.models.model import VideoModel, load_model
from vadcli.models.scene import check_frames
from vadcli.networks.devices import find_devices
from vadcli.networks.thread_limits import limit_to_one_thread
from vadcli.settings import (
    DEFAULT_DEVICE,
    DEFAULT_MODEL,
    EventRules,
    check_fps,
    validate_rule_overrides,
)
from vadcli.video.frame import Frame, to_video_frame
from vadcli.video.timestamps import add_seconds


class FrameScore(NamedTuple):
    frame: int
    time_s: float
    score: float
    anomalous: bool


class FrameScorer:
    """Scores one camera's frames in order, as `score` and `watch` do."""

    def __init__(
        self,
        model: StrPath = DEFAULT_MODEL,
        *,
        fps: float | None = None,
        start_time: datetime | None = None,
        threshold: float | None = None,
        min_length: float | None = None,
        merge_gap: float | None = None,
        watch: Sequence[Zone] | None = None,
        ignore: Sequence[Zone] | None = None,
        skip: Sequence[str] | None = None,
        device: str = DEFAULT_DEVICE,
    ) -> None:
        """`fps` sets the time of frames that are added without one. It defaults to the model's."""
        check_fps(fps)
        if not isinstance(loaded_model := load_model(model), VideoModel):
            raise UsageError(f"{model}: is a model of stills, not of video")
        self._model = loaded_model.to(find_devices(device)[0])
        rules = validate_rule_overrides(threshold, min_length, merge_gap, None)
        self._rules = replace(EventRules(loaded_model.threshold), **rules)
        self._roi_filter = RoiFilter(
            loaded_model.roi.with_overrides(watch, ignore, skip), loaded_model.anomaly_types
        )
        self._scorer = Scorer(loaded_model, batch_size=1, start_time=start_time)
        self._tracker = Tracker(
            self._rules, loaded_model.anomaly_types, loaded_model.camera.source_size
        )
        self._start_time, self._frame_interval_s = start_time, 1 / (fps or loaded_model.camera.fps)
        self._frame_count, self._previous_time_s = 0, -self._frame_interval_s
        self._is_finished = False
        self.events: list[Event] = []
        """The finished events, ordered by end time."""

    @property
    def ongoing(self) -> list[Event]:
        """The events that have started but not finished, as of the last returned score."""
        return self._create_events(self._tracker.ongoing_tracks)

    def add(self, pixels: Array, time_s: float | None = None) -> list[FrameScore]:
        """Add a uint8 frame, (height, width) or RGB (height, width, 3); return the new scores.

        A frame's score depends on up to two seconds of later frames, so it is returned that late.
        """
        if self._is_finished:
            raise UsageError("add() was called after finish(); create a new FrameScorer")
        if not isinstance(pixels, np.ndarray):
            raise UsageError(f"pixels must be a NumPy array, got {type(pixels).__name__}")
        if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,)):
            raise UsageError(
                "pixels must be uint8 with shape (height, width) or (height, width, 3), "
                f"got {pixels.dtype} with shape {pixels.shape}"
            )
        if time_s is None:
            time_s = self._previous_time_s + self._frame_interval_s
        if not self._previous_time_s < time_s < math.inf or time_s < 0:
            raise UsageError(
                f"time_s must be finite, >= 0 and greater than the previous frame's, got {time_s}"
            )
        frame = Frame(self._frame_count, time_s, to_video_frame(np.ascontiguousarray(pixels)))
        if not self._frame_count:
            size = Size(*pixels.shape[1::-1])
            check_frames(self._model, "the first frame", size, [frame])
            self._tracker = Tracker(self._rules, self._model.anomaly_types, size)
        self._frame_count, self._previous_time_s = self._frame_count + 1, time_s
        with limit_to_one_thread():
            return self._process_rows(self._scorer.add(frame))

    def finish(self) -> list[FrameScore]:
        """Return the remaining scores and finish all events. No frame can be added afterward."""
        if self._is_finished:
            return []
        self._is_finished = True
        with limit_to_one_thread():
            scores = self._process_rows(self._scorer.finish())
        self.events += self._create_events(self._tracker.finish())
        return scores

    def _process_rows(self, rows: Iterable[ScoredFrame]) -> list[FrameScore]:
        scores = []
        for row in map(self._roi_filter.filter_row, rows):
            self.events += self._create_events(self._tracker.add(row))
            scores.append(FrameScore(*row[:3], row.score >= self._rules.threshold))
        return scores

    def _create_events(self, tracks: Iterable[Track]) -> list[Event]:
        return [
            replace(
                event, start_time=self._start_time and add_seconds(self._start_time, event.start_s)
            )
            for event in map(self._tracker.build_event, tracks)
        ]
