"""Read a clip's size, frame rate, duration and boundary frames without decoding all of it."""

from collections import deque
from collections.abc import Iterable
from datetime import datetime
from itertools import islice, pairwise
from statistics import median
from typing import NamedTuple

import av
import cv2

from vadcli.arrays import Array, Size
from vadcli.errors import wrap_errors, wrap_unexpected_errors
from vadcli.video.clips import Clip
from vadcli.video.frame import Frame

_BOUNDARY_FRAME_COUNT = 6
_THUMBNAIL_SIZE = Size(64, 48)
_NOISE_LEVEL = 8
"""Differences of up to this many gray levels are ignored."""
_MAX_DIFFERENCE_RATIO = 1.6
"""The limit on the difference across a file boundary, relative to the differences next to it."""
_KEYFRAME_TOLERANCE = 20
"""The additional difference that a new keyframe may cause."""


class BoundaryFrame(NamedTuple):
    """A clip's first or last frame."""

    thumbnail: Array
    max_difference: float
    """The largest difference between consecutive frames near the boundary."""


class VideoMetadata(NamedTuple):
    size: Size
    frame_period_s: float
    """The interval between frames, in seconds."""
    duration_s: float
    creation_time: datetime | None = None
    """The creation time in the container's metadata."""
    boundaries: tuple[BoundaryFrame, BoundaryFrame] | None = None


def probe_clip(clip: Clip, fps: float, read_boundaries: bool = False) -> VideoMetadata:
    with (
        wrap_unexpected_errors(clip.path),
        wrap_errors(clip.path, av.FFmpegError),
        clip.open(fps) as reader,
    ):
        head = list(islice(reader, _BOUNDARY_FRAME_COUNT))
        period_s = median(current.time - previous.time for previous, current in pairwise(head))
        tail, duration_s = deque(head, _BOUNDARY_FRAME_COUNT), reader.expected_duration_s
        if not duration_s:
            tail.extend(reader)
            duration_s = tail[-1].time + period_s
        elif read_boundaries:
            tail_start_s = duration_s - 2 * _BOUNDARY_FRAME_COUNT * period_s
            tail.extend(reader.seek_frames(tail_start_s) if tail_start_s > 10 else reader)
        boundaries = None
        if read_boundaries:
            boundaries = _summarize_boundary(head), _summarize_boundary(reversed(tail))
        return VideoMetadata(reader.size, period_s, duration_s, reader.creation_time, boundaries)


def is_visually_continuous(previous: BoundaryFrame, current: BoundaryFrame) -> bool:
    baseline = max(previous.max_difference, current.max_difference)
    difference = _compute_difference(previous.thumbnail, current.thumbnail)
    return difference <= _MAX_DIFFERENCE_RATIO * baseline + _KEYFRAME_TOLERANCE


def _summarize_boundary(frames: Iterable[Frame]) -> BoundaryFrame:
    """`frames` start at the boundary."""
    thumbnails = [frame.to_gray(_THUMBNAIL_SIZE) for frame in frames]
    max_difference = max(_compute_difference(*pair) for pair in pairwise(thumbnails))
    return BoundaryFrame(thumbnails[0].copy(), max_difference)  # a view would retain its frame


def _compute_difference(previous: Array, current: Array) -> float:
    clipped = cv2.absdiff(previous, current).clip(_NOISE_LEVEL)
    return float(clipped.sum()) - _NOISE_LEVEL * previous.size
