"""Read a directory with one mask image per frame, in which anomalous pixels are white."""

from pathlib import Path

import numpy as np

from vadcli.arrays import Array
from vadcli.errors import VadError
from vadcli.evaluation.labels.label import Label
from vadcli.video.images import open_image
from vadcli.video.sequence import parse_frame_indices


def are_mask_images(files: list[Path]) -> bool:
    """Masks have very few gray levels, unlike the video frames that can be stored beside them."""
    with open_image(files[len(files) // 2]) as image:
        histogram = np.array(image.convert("L").histogram())
    has_few_levels = np.sort(histogram)[-4:].sum() > 0.97 * histogram.sum()
    return bool(has_few_levels and histogram.argmax() in (0, 255))


def read_mask_directory(directory: Path, files: list[Path]) -> Label:
    if parse_frame_indices(files)[-1] != len(files) - 1:
        raise VadError(f"{directory}: the mask files are not numbered consecutively")

    def read_mask(frame: int) -> Array:
        with open_image(files[frame]) as image:
            threshold = 127 if image.format == "JPEG" else 0
            mask: Array = np.asarray(image.convert("L")) > threshold
            return mask

    return Label.from_masks(directory, len(files), read_mask)
