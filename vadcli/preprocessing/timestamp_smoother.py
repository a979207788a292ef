"""Correct timestamps that record when frames arrived rather than when they were captured."""

import math

from vadcli.preprocessing.state import State
from vadcli.video.frame import Frame

_STALL_PERIODS = 1.8
"""An interval of this many frame periods is a network stall."""
_BURST_PERIODS = 0.5
"""After a stall, frames that are closer than this many periods were delayed by it."""
_MAX_STALL_S = 1.5
_MAX_BUFFERED_FRAMES = 64


class TimestampSmoother:
    """Spreads the burst of frames that follows a stall evenly over the stall."""

    def __init__(self, state: State) -> None:
        self._state = state
        state.setdefault("time", -math.inf)
        state.setdefault("period", math.inf)
        self._burst: list[Frame] = []

    def add(self, frame: Frame) -> list[tuple[Frame, float]]:
        """Return the frames whose capture time is now known, each with that time."""
        state, burst = self._state, self._burst
        is_delayed = burst and frame.time - burst[-1].time < _BURST_PERIODS * state["period"]
        if is_delayed and len(burst) < _MAX_BUFFERED_FRAMES:
            burst.append(frame)
            return []
        timed_frames = self.flush() if burst else []
        interval = frame.time - state["time"]
        if interval <= _MAX_STALL_S:
            if interval > _STALL_PERIODS * state["period"] and not frame.follows_discontinuity:
                self._burst.append(frame)
                return timed_frames
            self._update_period(interval)
        state["time"] = frame.time
        return [*timed_frames, (frame, frame.time)]

    def flush(self) -> list[tuple[Frame, float]]:
        burst, start, self._burst = self._burst, self._state["time"], []
        if not burst:
            return []
        self._state["time"] = burst[-1].time
        self._update_period(interval := (burst[-1].time - start) / len(burst))
        return [(frame, start + index * interval) for index, frame in enumerate(burst, 1)]

    def _update_period(self, interval: float) -> None:
        self._state["period"] = 0.75 * min(self._state["period"], 4 * interval) + 0.25 * interval
