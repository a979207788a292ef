"""Estimate and undo a rigid motion of the camera."""

import cv2
import numpy as np

from vadcli.arrays import Array

IDENTITY = np.eye(2, 3, dtype=np.float32)
_CORNER_COUNT = 80
_ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-3)


def estimate_transform(reference: Array, image: Array, max_shift: int) -> Array | None:
    """Return the 2x3 rigid transform from `reference` to `image` coordinates, if one is found."""
    margin_x, margin_y = max_shift, min(max_shift, len(reference) // 4)
    template = reference[margin_y:-margin_y, margin_x:-margin_x]
    x, y = cv2.minMaxLoc(cv2.matchTemplate(image, template, cv2.TM_CCOEFF_NORMED))[3]
    start = np.array([[1, 0, x - margin_x], [0, 1, y - margin_y]], np.float32)
    try:
        return cv2.findTransformECC(reference, image, start, cv2.MOTION_EUCLIDEAN, _ECC_CRITERIA)[1]
    except cv2.error:  # ECC does not converge on unrelated or blank images
        return None


def estimate_shake(reference: Array, image: Array) -> Array | None:
    """Like `estimate_transform`, for small shifts. It follows most corners, not moving objects."""
    corners = cv2.goodFeaturesToTrack(reference, _CORNER_COUNT, 0.01, min(reference.shape) / 16)
    if corners is None or len(corners) < 3:
        return None
    tracked = cv2.calcOpticalFlowPyrLK(reference, image, corners, corners.copy(), maxLevel=1)[0]
    return cv2.estimateAffinePartial2D(corners, tracked, ransacReprojThreshold=0.5)[0]


def warp_image(image: Array, transform: Array, shape: tuple[int, ...]) -> Array:
    """Map `image` to the reference. `transform` was estimated on images of `shape`."""
    scale = np.divide(image.shape[1::-1], shape[::-1])
    rotation, shift = transform[:, :2], transform[:, 2]
    shift = (shift + (1 - rotation.sum(1)) / 2) * scale  # coordinates refer to pixel centers
    matrix = np.column_stack([rotation * scale[:, None] / scale, shift])
    flags = cv2.WARP_INVERSE_MAP | cv2.INTER_CUBIC
    return cv2.warpAffine(image, matrix, image.shape[1::-1], None, flags, cv2.BORDER_REPLICATE)


def measure_displacement(a: Array, b: Array, shape: tuple[int, ...]) -> float:
    """Return the largest distance between two transforms at the corners of an image of `shape`."""
    corners = np.array([[0, 0, shape[1], shape[1]], [0, shape[0], 0, shape[0]], [1, 1, 1, 1]])
    return float(np.hypot(*((a - b) @ corners)).max())
