"""Estimate and undo changes of illumination: exposure, lamps, headlights and clouds."""

import cv2
import numpy as np

from vadcli.arrays import Array

_DARK_OFFSET = 8
"""Added to gray levels before a ratio is taken, so that noise in dark regions has little effect."""
_LOG_LEVELS = np.log(np.arange(256, dtype=np.float32) + _DARK_OFFSET)
_QUANTIZATION = 128
"""OpenCV's median filter takes only bytes at large sizes, so log ratios are scaled by this."""
_TARGET_BRIGHTNESS = 115
_GAIN_RANGE = (0.5, 4.0)


def compute_gain(cells: Array) -> float:
    """Return the factor that normalizes the mean brightness of an image."""
    gain = _TARGET_BRIGHTNESS / (cv2.mean(cells)[0] + 1e-3)
    return min(max(gain, _GAIN_RANGE[0]), _GAIN_RANGE[1])


def estimate_illumination_change(previous: Array, current: Array, kernel_size: int) -> Array:
    """Return the log illumination ratio from `previous` to `current`, two uint8 cell maps.

    The ratio is median-filtered over `kernel_size` x `kernel_size` cells to exclude objects.
    """
    ratios = cv2.LUT(current, _LOG_LEVELS) - cv2.LUT(previous, _LOG_LEVELS)
    offset = 128 - round(float(ratios.mean()) * _QUANTIZATION)
    quantized = cv2.addWeighted(ratios, _QUANTIZATION, ratios, 0, offset, dtype=cv2.CV_8U)
    change: Array = cv2.medianBlur(quantized, kernel_size).astype(np.float32) - offset
    return change / np.float32(_QUANTIZATION)


def apply_illumination_change(image: Array, change: Array) -> Array:
    """Return the uint8 `image` with the log ratio `change`, given per cell, applied to it."""
    factors = cv2.resize(np.exp(change), image.shape[1::-1])
    if image.ndim == 3:
        factors = cv2.merge([factors] * 3)
    scaled = cv2.multiply(image, factors, dtype=cv2.CV_32F)
    return cv2.addWeighted(scaled, 1, factors, _DARK_OFFSET, -_DARK_OFFSET, dtype=cv2.CV_8U)
