"""Read independent images as small square samples."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from vadcli.arrays import Array
from vadcli.errors import VadError
from vadcli.video.images import estimate_white_level, open_image, to_pixels


def read_stills(
    paths: Sequence[Path], side_length: int, errors: list[VadError]
) -> Iterator[tuple[Path, Array]]:
    """Yield each image as RGB (3, side_length, side_length). Append failures to `errors`."""
    white_level = estimate_white_level(paths)
    for path in paths:
        try:
            with open_image(path) as image:
                image.draft(None, (4 * side_length, 4 * side_length))  # faster JPEG decoding
                pixels = to_pixels(image, white_level)
        except VadError as error:
            errors.append(error)
            continue
        is_downscaled = max(pixels.shape[:2]) > side_length
        interpolation = cv2.INTER_AREA if is_downscaled else cv2.INTER_LINEAR
        square = np.atleast_3d(
            cv2.resize(pixels, (side_length, side_length), interpolation=interpolation)
        )
        yield path, np.broadcast_to(square.transpose(2, 0, 1), (3, side_length, side_length))
