"""Select frames by timestamp, so that the frame rate does not change the apparent speed."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from vadcli.arrays import Array, Size
from vadcli.preprocessing.grid import compute_working_size, downsample_to_cells, resize_image
from vadcli.preprocessing.state import TIME_TOLERANCE_S, State
from vadcli.video.frame import Frame

DEFAULT_STEP_S = 0.2
"""The interval between samples. It is a multiple of most frame periods."""
COLOR_INTERVAL_S = 0.6
"""The interval between color samples, while the scene changes."""
IDLE_INTERVAL_S = 1.0
"""The interval between samples of an idle scene."""
REFRESH_INTERVAL_S = 10.0
"""Work that is skipped while nothing changes is redone at multiples of this time, so that no
state depends on older video."""
_IDLE_CHANGE = 5
"""A scene is idle while no cell changes by this many gray levels."""
_STRONG_CHANGE = 12
"""A cell that changes by this many gray levels shows a real change, not noise."""
_REPEAT_FRACTION, _MAX_REPEAT_S = 0.15, 0.55
"""After a strong change, a frame that differs by under this fraction of it is a repeat with which
a recorder pads its frame rate, unless the scene stays static for longer than this."""


@dataclass(frozen=True)
class CameraProfile:
    source_size: Size
    fps: float
    step_s: float
    """The interval between samples."""

    @property
    def working_size(self) -> Size:
        return compute_working_size(self.source_size)

    @property
    def color_interval_s(self) -> float:
        return max(COLOR_INTERVAL_S, self.step_s)

    @property
    def max_step_s(self) -> float:
        """The longest interval across which motion is scored."""
        return min(2.75 * self.step_s, 1.02)


class Sample(NamedTuple):
    frame: int
    time: float
    step_s: float
    """The time in which the change since the previous sample happened. Infinite after a gap."""
    image: Array
    """Grayscale, at the working size."""
    cells: Array
    color_image: Array | None
    is_skipped: bool = False


class FrameSampler:
    """Converts one frame per step, and drops most of those that show an idle scene."""

    def __init__(
        self,
        state: State,
        size: Size,
        step_s: float,
        color_interval_s: float = COLOR_INTERVAL_S,
        color_size: Size | None = None,
        idle_interval_s: float = IDLE_INTERVAL_S,
    ) -> None:
        self._state, self._size, self._step_s = state, size, step_s
        self._color_interval_s, self._color_size = color_interval_s, color_size
        self._idle_interval_s = idle_interval_s
        self._converted_keyframe: tuple[object, tuple[Array, Array, Array]] | None = None
        """The image that the frames of a skipped GOP repeat, and its conversion."""
        if not state:
            state |= {"is_continuous": False, "frame_time": -math.inf, "tick": 0, "idle_count": 0}

    def add(self, frame: Frame, time: float) -> Sample | None:
        state, step_s = self._state, self._step_s
        is_continuous = (
            state["is_continuous"] and frame.is_undamaged and not frame.follows_discontinuity
        )
        half_period = min(time - state["frame_time"], step_s / 2) / 2
        tick = math.floor((time + half_period + TIME_TOLERANCE_S) / step_s)
        state["frame_time"], state["is_continuous"] = time, is_continuous
        if not frame.is_undamaged or (is_continuous and tick <= state["tick"]):
            return None

        rgb, image, cells = self._convert_frame(frame)
        elapsed_s, change = math.inf, 0.0
        if is_continuous:
            elapsed_s, change = time - state["time"], cv2.norm(cells, state["cells"], cv2.NORM_INF)
            is_repeat = state["change"] >= max(_STRONG_CHANGE, change / _REPEAT_FRACTION)
            if is_repeat and elapsed_s < _MAX_REPEAT_S:
                return None  # the tick stays due, so the next new image is sampled at once

        def is_due(interval_s: float) -> bool:
            steps = max(1, round(interval_s / step_s))
            return not is_continuous or tick // steps > state["tick"] // steps

        is_idle_sample_due = is_due(self._idle_interval_s)
        needs_color = is_due(REFRESH_INTERVAL_S) or (
            is_due(self._color_interval_s) and self._has_changed(cells)
        )
        idle_count = state["idle_count"] + 1 if is_continuous and change < _IDLE_CHANGE else 0
        state.update(is_continuous=True, tick=tick, time=time, change=change, idle_count=idle_count)
        if idle_count > 2 and not (is_idle_sample_due or needs_color):  # two complete the windows
            return None
        state["cells"], color_image = cells, None
        if needs_color:
            state["color_cells"] = cells
            color_image = resize_image(rgb, self._color_size) if self._color_size else None
        return Sample(frame.index, time, elapsed_s, image, cells, color_image, frame.is_skipped)

    def _convert_frame(self, frame: Frame) -> tuple[Array, Array, Array]:
        """Return the RGB image, the gray image at the working size, and its cells."""
        if self._converted_keyframe and self._converted_keyframe[0] is frame.image:
            return self._converted_keyframe[1]
        rgb = _convert_to_rgb(frame)
        image = resize_image(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), self._size)
        arrays = rgb, image, downsample_to_cells(image)
        self._converted_keyframe = (frame.image, arrays) if frame.is_skipped else None
        return arrays

    def request_color(self) -> None:
        """Take the next color sample that is due, even if the scene has not changed."""
        self._state.pop("color_cells", None)

    def _has_changed(self, cells: Array) -> bool:
        """Return whether the scene differs from the last color sample."""
        if "color_cells" not in self._state:
            return True
        differences = cv2.absdiff(cells, self._state["color_cells"])
        return bool(np.count_nonzero(differences >= _STRONG_CHANGE) > 2)


def choose_step(frame_period_s: float) -> float:
    """Return the sampling interval for a camera with this frame period."""
    return round(frame_period_s, 3) if frame_period_s > 1.1 * DEFAULT_STEP_S else DEFAULT_STEP_S


def _convert_to_rgb(frame: Frame) -> Array:
    """Convert at full resolution, so that a file and its RGB arrays give identical samples."""
    width, height = frame.image.width, frame.image.height
    return frame.to_rgb(Size(height, width) if frame.quarter_turns % 2 else Size(width, height))
