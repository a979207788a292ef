"""Filters that several detectors apply to their score maps."""

import numpy as np

from vadcli.arrays import Array
from vadcli.preprocessing.grid import apply_max_filter


def filter_moving_peaks(history: Array, radius: int) -> Array:
    """Return the temporal median of (lags, n, rows, columns) maps, for objects that move.

    The result is the middle map, scaled so that each peak is the median of the peaks within
    `radius` of it. The other maps fill in an object that the middle one has missed.
    """
    levels = np.sort(apply_max_filter(history, radius), 0)[len(history) // 2]
    shapes = history[len(history) // 2] + history.max(0) / 8
    filtered: Array = shapes * (levels / np.maximum(apply_max_filter(shapes, radius), 1e-6))
    return filtered


def compute_spatial_support(scores: Array) -> Array:
    """Return for each patch the highest mean of a 2x2 square that contains it.

    Patches overlap by half, so a real object raises several of them.
    """
    pairs = scores[:, 1:] + scores[:, :-1]
    squares = np.pad((pairs[:, :, 1:] + pairs[:, :, :-1]) / 4, ((0, 0), (1, 1), (1, 1)))
    pairs = np.maximum(squares[:, 1:], squares[:, :-1])
    support: Array = np.maximum(pairs[:, :, 1:], pairs[:, :, :-1])
    return support
