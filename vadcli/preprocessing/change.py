"""Find what changed between two frames, apart from illumination, camera shake and noise."""

import cv2
import numpy as np

from vadcli.arrays import Array
from vadcli.preprocessing.grid import downsample_to_cells
from vadcli.preprocessing.illumination import (
    apply_illumination_change,
    estimate_illumination_change,
)
from vadcli.preprocessing.registration import estimate_shake, warp_image

MIN_CHANGE = 10
"""Gray levels by which a pixel must differ to count as changed, if the video has little noise."""
_NOISE_FACTOR = 5
"""The multiple of the median difference by which it must differ in noisy video."""
ACTIVE_FRACTION = 0.02
"""A patch is active if this fraction of its pixels changes in two consecutive steps. A keyframe,
an exposure step or a burnt-in clock changes only one step."""
_ILLUMINATION_KERNEL_CELLS = 9
"""A change that covers most of a square of this side is illumination, not an object."""
_MIN_ILLUMINATION_CHANGE = 0.015
_SHAKE_EDGE_FRACTION = 0.3
"""Camera shake is suspected if this fraction of all edge pixels changes."""
_BLUR_WEIGHT = 0.6
"""A full blur would remove the limbs of distant people."""


def denoise_image(image: Array) -> Array:
    blurred = cv2.GaussianBlur(image, (3, 3), 0)
    return cv2.addWeighted(image, 1 - _BLUR_WEIGHT, blurred, _BLUR_WEIGHT, 0)


def match_image(image: Array, reference: Array) -> tuple[Array, Array | None]:
    """Return `image` with the illumination and the camera position of a nearby frame, and the
    transform from that frame to `image` if the camera has shaken."""
    cells, reference_cells = downsample_to_cells(image), downsample_to_cells(reference)
    if (
        np.count_nonzero(cv2.absdiff(cells, reference_cells) > 1)
        < _ILLUMINATION_KERNEL_CELLS**2 / 2
    ):
        return image, None
    change = estimate_illumination_change(cells, reference_cells, _ILLUMINATION_KERNEL_CELLS)
    if cv2.norm(change, cv2.NORM_INF) > _MIN_ILLUMINATION_CHANGE:
        image = apply_illumination_change(image, change)

    edges = cv2.morphologyEx(reference, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    edges = cv2.threshold(edges, 3 * MIN_CHANGE, 255, cv2.THRESH_BINARY)[1]

    def measure_edge_change(candidate: Array) -> float:
        is_changed = cv2.absdiff(candidate, reference) > MIN_CHANGE // 2
        return cv2.mean(is_changed.view(np.uint8), edges)[0]

    if (edge_change := measure_edge_change(image)) < _SHAKE_EDGE_FRACTION:
        return image, None
    if (transform := estimate_shake(reference, image)) is None:
        return image, None
    warped = warp_image(image, transform, image.shape)
    # A large moving object also changes many edges, but following it fits the background worse.
    return (warped, transform) if measure_edge_change(warped) < 0.8 * edge_change else (image, None)


def compute_change_fractions(difference: Array) -> Array:
    """Return the fraction of each cell that changed, times 255, from a uint8 absolute difference.

    Most of an image is background, so the median difference estimates the noise.
    """
    sparse = np.sort(difference[3::9, 3::9], None, kind="stable")
    limit = max(MIN_CHANGE, _NOISE_FACTOR * int(sparse[len(sparse) // 2]))
    return downsample_to_cells(cv2.threshold(difference, limit, 255, cv2.THRESH_BINARY)[1])
