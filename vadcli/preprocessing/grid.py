"""The working image: cells of 5x5 pixels, and patches of 30x30 pixels that overlap by half."""

from functools import cache

import cv2
import numpy as np

from vadcli.arrays import Array, Size
from vadcli.errors import VadError

CELL, STRIDE, PATCH = 5, 15, 30
MAX_SHORT_SIDE, MAX_LONG_SIDE = 240, 720
_ASPECT_RATIO_TOLERANCE = 0.04


def compute_working_size(source: Size) -> Size:
    """Return the downscaled size of `source`, rounded so that patches cover it exactly."""
    scale = min(1, MAX_SHORT_SIDE / min(source), MAX_LONG_SIDE / max(source))
    return Size(*(max(4, round(side * scale / STRIDE)) * STRIDE for side in source))


def has_same_aspect_ratio(a: Size, b: Size) -> bool:
    return abs(a.width * b.height / (a.height * b.width) - 1) < _ASPECT_RATIO_TOLERANCE


def check_aspect_ratio(clip: object, size: Size, expected: Size, reference: object) -> None:
    if not has_same_aspect_ratio(size, expected):
        raise VadError(
            f"{clip}: its frames are {size}, a different aspect ratio from the {expected} of "
            f"{reference}; each camera needs its own model"
        )


def resize_image(image: Array, size: Size) -> Array:
    """Resize with antialiasing. OpenCV averages fastest over integer factors, so that is first."""
    if (factor := min(image.shape[1] // size.width, image.shape[0] // size.height)) > 1:
        image = cv2.resize(image, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
    is_downscaling = image.shape[1] > 1.1 * size.width and image.shape[0] > 1.1 * size.height
    interpolation = cv2.INTER_AREA if is_downscaling else cv2.INTER_LINEAR
    return cv2.resize(image, size, interpolation=interpolation)


def downsample_to_cells(image: Array) -> Array:
    """Return the mean of each cell of one image, in the image's dtype."""
    return cv2.resize(image, None, fx=1 / CELL, fy=1 / CELL, interpolation=cv2.INTER_AREA)


def get_patch_grid_shape(working_size: Size) -> tuple[int, int]:
    return working_size.height // STRIDE - 1, working_size.width // STRIDE - 1


def compute_patch_means(cells: Array, stride: int = STRIDE) -> Array:
    """Return the mean of (..., rows, columns) cell maps over each patch."""
    rows, columns = cells.shape[-2:]
    means: Array = _get_pooling(rows, stride) @ cells @ _get_pooling(columns, stride).T
    return means


def upsample_to_cells(patches: Array) -> Array:
    """Interpolate (..., rows, columns) patch maps between patch centers, to a value per cell."""
    rows, columns = patches.shape[-2:]
    cells: Array = _get_upsampling(rows) @ patches @ _get_upsampling(columns).T
    return cells


def blur_gaussian(maps: Array, sigma: float) -> Array:
    rows, columns = maps.shape[-2:]
    blurred: Array = _get_blur(rows, sigma) @ maps @ _get_blur(columns, sigma).T
    return blurred


def apply_max_filter(maps: Array, radius: int) -> Array:
    """Return the maximum of (..., rows, columns) `maps` over a square. Values must be >= 0."""
    if maps.ndim == 2:
        return cv2.dilate(maps, np.ones((2 * radius + 1, 2 * radius + 1), np.uint8))
    # One call filters all maps if they are stacked vertically with padding between them.
    rows, columns = maps.shape[-2:]
    padded = np.zeros((*maps.shape[:-2], rows + radius, columns), maps.dtype)
    padded[..., :rows, :] = maps
    filtered = apply_max_filter(padded.reshape(-1, columns), radius) if maps.size else padded
    return filtered.reshape(padded.shape)[..., :rows, :]


def dilate_square(mask: Array, radius: int) -> Array:
    return apply_max_filter(mask.view(np.uint8), radius).view(bool)


# Separable filters are matrices, so that two matrix products filter a whole batch.


@cache
def _get_pooling(cell_count: int, stride: int) -> Array:
    width = PATCH // CELL
    offsets = np.arange(cell_count) - np.arange(0, cell_count - width + 1, stride // CELL)[:, None]
    return ((offsets >= 0) & (offsets < width)).astype(np.float32) / width


@cache
def _get_upsampling(patch_count: int) -> Array:
    patch_centers = np.arange(patch_count) * STRIDE + PATCH / 2
    cell_centers = np.arange(CELL / 2, (patch_count + 1) * STRIDE, CELL)
    columns = [np.interp(cell_centers, patch_centers, unit) for unit in np.eye(patch_count)]
    return np.stack(columns, 1, dtype=np.float32)


@cache
def _get_blur(length: int, sigma: float) -> Array:
    distances = np.abs(np.arange(length) - np.arange(length)[:, None]) / sigma
    weights = np.exp(-0.5 * distances**2) * (distances <= 3)
    normalized: Array = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    return normalized
