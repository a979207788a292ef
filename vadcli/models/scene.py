"""Check whether video shows a known scene."""

from collections.abc import Iterable
from itertools import islice

import numpy as np

from vadcli.arrays import Array, Size
from vadcli.models.model import VideoModel
from vadcli.preprocessing.backgrounds import compute_bandpass, correlate_maps
from vadcli.preprocessing.grid import check_aspect_ratio, downsample_to_cells, has_same_aspect_ratio
from vadcli.video.clips import Clip
from vadcli.video.frame import Frame

_MIN_CORRELATION = 0.52
"""With one of the model's backgrounds. A cropped or turned view has far less."""
_MAX_CHECKED_FRAMES = 25


def check_frames(model: VideoModel, name: object, size: Size, frames: Iterable[Frame]) -> None:
    """Video of another aspect ratio, such as a squeezed substream, must show the model's scene.

    This consumes some of `frames`.
    """
    source_size = model.camera.source_size
    if not has_same_aspect_ratio(size, source_size) and not any(
        _matches_background(model, frame) for frame in islice(frames, _MAX_CHECKED_FRAMES)
    ):
        check_aspect_ratio(name, size, source_size, "the model's camera")


def check_source(model: VideoModel, clip: Clip, size: Size, fps: float) -> None:
    if not has_same_aspect_ratio(size, model.camera.source_size):
        with clip.open(fps) as reader:
            check_frames(model, clip.path, size, reader)


def _matches_background(model: VideoModel, frame: Frame) -> bool:
    cells = downsample_to_cells(frame.to_gray(model.camera.working_size)).astype(np.float32)
    maps = compute_bandpass(cells)[None], model.backgrounds.bandpass_maps
    return bool(correlate_maps(*map(_remove_lines, maps)).max() >= _MIN_CORRELATION)


def _remove_lines(maps: Array) -> Array:
    """Subtract what spans the whole image, such as a curb, which cropping leaves in place."""
    maps = maps - maps.mean(1, keepdims=True)
    return np.asarray(maps - maps.mean(2, keepdims=True))
