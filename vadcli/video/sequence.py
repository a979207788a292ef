"""Read a directory of frames, or a multi-page TIFF, as a clip."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise
from pathlib import Path

import numpy as np

from vadcli.arrays import Array, Size
from vadcli.errors import VadError
from vadcli.video.frame import Frame, Reader, to_video_frame
from vadcli.video.images import estimate_white_level, open_image, to_pixels


class SequenceReader(Reader):
    def __init__(self, source: Path, files: Sequence[Path], fps: float) -> None:
        """Read `files`, or the pages of `source` if `files` is empty."""
        super().__init__()
        self._source, self._files, self._fps = source, files, fps
        self._white_level = estimate_white_level(files or [source])
        self.expected_frame_count = len(files) or None
        self.expected_duration_s = len(files) / fps or None
        frames = self.seek_frames(0)
        first_frames = list(islice(frames, 6))
        if len(first_frames) < 2:
            raise VadError(
                f"{source}: has fewer than 2 readable images, but scoring motion requires at "
                "least 2 (a model trained with --stills scores single images)"
            )
        if _are_unrelated(first_frames):
            raise VadError(
                f"{source}: these images are not frames of one camera; "
                "to treat each as an independent sample, train with --stills"
            )
        image = first_frames[0].image
        self.size = Size(image.width, image.height)
        self._frames = chain(first_frames, frames)

    def seek_frames(self, time: float) -> Iterator[Frame]:
        self.frame_count = start_index = int(time * self._fps)
        read_images = self._read_files if self._files else self._read_pages
        for index, pixels in read_images(start_index):
            if index > self.frame_count:
                self.record_gap(self.frame_count / self._fps, index / self._fps, "missing frames")
            self.frame_count = index + 1
            if pixels is None:
                self.record_gap(index / self._fps, (index + 1) / self._fps, "damage")
                continue
            yield Frame(index, index / self._fps, to_video_frame(pixels))

    def _read_files(self, start_index: int) -> Iterator[tuple[int, Array | None]]:
        for path, index in zip(self._files, parse_frame_indices(self._files), strict=True):
            if index >= start_index:
                pixels = None
                with suppress(VadError), open_image(path) as image:
                    pixels = to_pixels(image, self._white_level)
                yield index, pixels

    def _read_pages(self, start_index: int) -> Iterator[tuple[int, Array | None]]:
        with open_image(self._source) as image:
            for index in range(start_index, getattr(image, "n_frames", 1)):
                pixels = None
                with suppress(OSError):
                    image.seek(index)
                    pixels = to_pixels(image.copy(), self._white_level)
                yield index, pixels


def parse_frame_indices(files: Sequence[Path]) -> Sequence[int]:
    """Return each file's zero-based frame index, skipping those of missing numbered files."""
    digit_groups = [re.findall(r"\d+", path.stem) for path in files]
    if all(digit_groups):
        indices = [int(groups[-1]) - int(digit_groups[0][-1]) for groups in digit_groups]
        steps = [current - previous for previous, current in pairwise(indices)] or [1]
        is_time_of_day = 41 in steps  # HHMMSS, as from 120059 to 120100
        if (
            min(steps) > 0
            and steps.count(1) > 0.7 * len(steps)
            and max(steps) < 10**4
            and not is_time_of_day
        ):
            return indices
    return range(len(files))


def _are_unrelated(frames: list[Frame]) -> bool:
    """Return whether consecutive images typically differ by a large fraction of their contrast."""
    if len({(frame.image.width, frame.image.height) for frame in frames}) > 2:
        return True
    thumbnails = [frame.to_gray(Size(32, 32)).astype(np.float32) for frame in frames]
    relative_differences = [
        np.abs(current - previous).mean() / (np.abs(previous).mean() + 10)
        for previous, current in pairwise(image - image.mean() for image in thumbnails)
    ]
    return bool(np.median(relative_differences) > 0.3)
