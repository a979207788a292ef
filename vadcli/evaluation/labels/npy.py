"""Read a NumPy file with one flag (0 or 1) or one mask per frame."""

from pathlib import Path

import numpy as np

from vadcli.errors import VadError, wrap_errors
from vadcli.evaluation.labels.label import Label, infer_clip_names

MAX_FRAME_COUNT = 100_000_000


def read_npy(path: Path) -> list[Label]:
    with wrap_errors(f"{path}: cannot be read as a numeric array", ValueError, EOFError):
        values = np.lib.format.open_memmap(path, "r")  # Memory mapping never unpickles.
    if values.ndim == 3 and values.dtype.kind in "biuf":
        return [Label.from_masks(path, len(values), lambda frame: values[frame] > 0)]
    if values.size not in values.shape or values.size > MAX_FRAME_COUNT:
        raise VadError(
            f"{path}: expected the shape (frames,) or (frames, height, width), got {values.shape}"
        )
    return [Label.from_flags(path, infer_clip_names(path), np.array(values).ravel())]
