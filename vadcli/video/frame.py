"""Decoded frames, and the base class of all frame readers."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter

from vadcli.arrays import Array, Size
from vadcli.errors import VadError
from vadcli.text import format_time_range

MAX_PIXELS = 8192 * 8192


class _ReformatterCache(threading.local):
    """One reformatter per thread and pixel format, as creating one costs more than using it."""

    def __init__(self) -> None:
        self.by_format = {name: VideoReformatter() for name in ("gray", "yuv420p", "rgb24")}


_reformatters = _ReformatterCache()


def get_planes(image: av.VideoFrame) -> list[Array]:
    """Return a uint8 (rows, columns) view of each plane."""
    return list(map(_get_plane_view, image.planes))


def _get_plane_view(plane: Any) -> Array:
    return np.ndarray((plane.height, plane.width), np.uint8, plane, strides=(plane.line_size, 1))


def to_video_frame(pixels: Array) -> av.VideoFrame:
    """Convert uint8 gray (rows, columns) or RGB (rows, columns, 3) pixels."""
    image = av.VideoFrame.from_ndarray(pixels, "gray" if pixels.ndim == 2 else "rgb24")
    image.color_range = ColorRange.JPEG
    return image


@dataclass(slots=True)
class Frame:
    """A decoded frame. Its pixels are scaled and converted on demand."""

    index: int
    time: float
    """Seconds from the start of the clip."""
    image: av.VideoFrame
    quarter_turns: int = 0
    """The number of 90-degree counterclockwise rotations that make the image upright."""
    is_undamaged: bool = True
    """False if the frame was predicted from a corrupt frame and may contain artifacts."""
    follows_discontinuity: bool = False
    is_file_start: bool = False
    """Whether this is the first frame that was read from a file of a recording."""
    is_skipped: bool = False
    """Whether the activity gate skipped this frame's GOP. `image` is then the GOP's keyframe."""

    def to_gray(self, size: Size) -> Array:
        """Return full-range luma as uint8 (rows, columns)."""
        image, pixel_format = self.image, self.image.format.name
        is_downscaled = size.width < 0.9 * image.width or size.height < 0.9 * image.height
        if is_downscaled or self.quarter_turns or pixel_format not in ("yuv420p", "yuvj420p"):
            return self._rotate(self._reformat(size, "gray").to_ndarray())
        # In the remaining cases, OpenCV is several times faster than FFmpeg's scaler.
        luma = cv2.resize(_get_plane_view(image.planes[0]), size)
        if pixel_format == "yuvj420p" or image.color_range == ColorRange.JPEG:
            return luma
        return cv2.addWeighted(luma, 255 / 219, luma, 0, -16 * 255 / 219)

    def to_rgb(self, size: Size) -> Array:
        """Return full-range RGB as uint8 (rows, columns, 3)."""
        return self._rotate(self._reformat(size, "rgb24", "JPEG").to_ndarray())

    def to_yuv_planes(self, size: Size) -> list[Array]:
        """Return limited-range 4:2:0 Y, U and V planes, which may alias the decoder's buffers."""
        planes = get_planes(self._reformat(size, "yuv420p", "MPEG"))
        return [self._rotate(plane) for plane in planes]

    def _reformat(
        self, size: Size, pixel_format: str, color_range: str | None = None
    ) -> av.VideoFrame:
        width, height = size[::-1] if self.quarter_turns % 2 else size
        return _reformatters.by_format[pixel_format].reformat(
            self.image,
            width,
            height,
            pixel_format,
            interpolation="AREA",
            src_color_range=self.image.color_range if color_range else None,
            dst_color_range=color_range,
            threads=1,
        )

    def _rotate(self, pixels: Array) -> Array:
        if not self.quarter_turns:
            return pixels
        return np.ascontiguousarray(np.rot90(pixels, self.quarter_turns))


@dataclass(frozen=True)
class Gap:
    """An interval of a clip that could not be scored."""

    start_s: float
    end_s: float
    cause: str

    def __str__(self) -> str:
        return f"{self.cause} at {format_time_range(self.start_s, self.end_s)}"


class Reader(ABC):
    """A single pass over a clip. Iteration updates `gaps` and the frame count."""

    size: Size
    """The display size: upright, with square pixels."""
    expected_frame_count: int | None = None
    """The frame count that the header declares. It is reliable enough only for progress bars."""
    expected_duration_s: float | None = None
    """The duration that the header declares. It is reliable enough only for planning."""
    creation_time: datetime | None = None
    """The creation time in the container's metadata."""
    seekable = True
    """Whether seeking gives correct frame times. It is final only after the last frame."""

    def __init__(self) -> None:
        self.gaps: list[Gap] = []
        self.frame_count = 0
        """The number of frames read so far, including damaged and lost ones."""
        self._frames: Iterator[Frame] = iter(())

    def __iter__(self) -> Iterator[Frame]:
        return self._frames

    @abstractmethod
    def seek_frames(self, time: float) -> Iterator[Frame]:
        """Seek to `time` or slightly earlier. Frame times remain correct, but indices do not."""

    def close(self) -> None:
        """Release the decoder and all buffered frames. The public attributes remain readable."""
        # The generator refers back to the reader, so only a garbage collection would free it.
        self._frames = iter(())

    def record_gap(self, start_s: float, end_s: float, cause: str) -> None:
        """Append a gap, or extend the last one if it is adjacent and has the same `cause`."""
        if self.gaps and self.gaps[-1].cause == cause and start_s <= self.gaps[-1].end_s + 1e-3:
            start_s = self.gaps.pop().start_s
        self.gaps.append(Gap(round(start_s, 3), round(end_s, 3), cause))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def check_size(name: object, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise VadError(f"{name}: {width}x{height} pixels is over the limit of 8192x8192")
