"""Read image files of any bit depth and color mode."""

import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vadcli.arrays import Array
from vadcli.errors import VadError, wrap_errors
from vadcli.files import check_regular_file
from vadcli.video.frame import check_size

IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_DECODING_ERRORS = (
    ValueError,
    SyntaxError,
    EOFError,
    TypeError,
    LookupError,
    struct.error,
    Image.DecompressionBombError,
)

# Pillow warns about a corrupt file before it raises an error that gives the same information.
warnings.filterwarnings("ignore", module=r"PIL\.")


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    check_regular_file(path)
    with wrap_errors(f"{path}: damaged image", *_DECODING_ERRORS), Image.open(path) as image:
        check_size(path, *image.size)
        yield image


def estimate_white_level(paths: Sequence[Path]) -> float:
    """Return the pixel value of white. A 16-bit file may contain 10, 12, 14 or 16 bits of data."""
    max_value = 0.0
    for path in paths[:: len(paths) // 8 + 1]:
        try:
            with open_image(path) as image:
                if not _has_high_bit_depth(image):
                    break
                max_value = max(max_value, float(np.asarray(image).max()))
        except VadError:
            continue
    return next((level for level in (1, 255, 1023, 4095, 16383) if max_value <= level), 65535)


def to_pixels(image: Image.Image, white_level: float) -> Array:
    """Return upright uint8 pixels: gray (rows, columns) or RGB (rows, columns, 3)."""
    ImageOps.exif_transpose(image, in_place=True)
    if _has_high_bit_depth(image):
        return np.asarray(np.clip(np.asarray(image) * (255 / white_level) + 0.5, 0, 255), np.uint8)
    return np.asarray(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"))


def _has_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))
