"""The labels of one clip, independent of the file format."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from vadcli.arrays import Array, find_true_ranges
from vadcli.errors import VadError


class NotLabelsError(VadError):
    """A file is not in any label format, such as a README in a label directory."""


@dataclass
class Label:
    path: Path
    """The label file or mask directory."""
    names: tuple[str, ...] = ()
    """The candidate clip names. Empty if the file identifies the clip only by position."""
    frame_ranges: list[tuple[int, int]] = field(default_factory=list)
    """The anomalous ranges, zero-based and inclusive."""
    time_ranges: list[tuple[float, float]] = field(default_factory=list)
    """The anomalous ranges that are given in seconds."""
    frame_count: int | None = None
    """The length of the clip, if the file has an entry for each frame."""
    read_mask: Callable[[int], Array] | None = None
    """Maps a frame index to a boolean (height, width) mask of its anomalous pixels."""
    false_alarms: "Label | None" = None
    """The ranges with the verdict false."""
    video_id: str = ""
    """The ID of the reviewed video, if the file has one."""

    @classmethod
    def from_flags(cls, path: Path, names: tuple[str, ...], flags: Array) -> Self:
        """Create a label from one 0 or 1 per frame."""
        if flags.dtype.kind not in "biuf" or not np.isin(flags, (0, 1)).all():
            raise VadError(f"{path}: frame labels must be 0 or 1")
        return cls(path, names, frame_ranges=find_true_ranges(flags), frame_count=len(flags))

    @classmethod
    def from_masks(cls, path: Path, frame_count: int, read_mask: Callable[[int], Array]) -> Self:
        flags = np.array([read_mask(frame).any() for frame in range(frame_count)])
        return cls(
            path,
            infer_clip_names(path),
            frame_ranges=find_true_ranges(flags),
            frame_count=frame_count,
            read_mask=read_mask,
        )


def infer_clip_names(path: Path) -> tuple[str, ...]:
    """Return the candidate clip names for a label file or mask directory, most likely first.

    For example, Avenue's 8_label.mat labels 08.avi.
    """
    stem = path.name if path.is_dir() else path.stem
    base_name = stem
    for suffix in ("_gt", "_label", "_labels", "_mask", "_masks"):
        if stem.lower().endswith(suffix):
            base_name = stem[: -len(suffix)]
    parent_name = path.absolute().parent.name
    return tuple(dict.fromkeys((f"{parent_name}/{base_name}", stem, base_name, base_name.zfill(2))))
