"""The empty scene under each illumination, and registration against it."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from vadcli.arrays import Array
from vadcli.preprocessing.grid import CELL, blur_gaussian
from vadcli.preprocessing.registration import (
    IDENTITY,
    estimate_transform,
    measure_displacement,
    warp_image,
)

_MAX_VIEW_COUNT = 48
_DISTINCT_LEVELS, _DISTINCT_LOG_RATIO = 12, 0.3
"""Two views are distinct if a fifth of their cells differ by this many gray levels, or their
gain or sharpness by this log ratio."""
_MAX_SHIFT_FRACTION, _MAX_ROTATION_DEGREES = 0.15, 3.0
"""A camera that moved by more than this fraction of its width, or this angle, is not registered."""
_MIN_SHIFT_PIXELS = 2.0
_MIN_CORRELATION, _ALIGNED_CORRELATION = 0.55, 0.9
"""A registration must reach the first correlation. None is attempted above the second."""


def compute_bandpass(levels: Array) -> Array:
    """Return a difference of Gaussians: cell maps without shading and without fine detail."""
    bandpass: Array = blur_gaussian(levels, 0.7) - blur_gaussian(levels, 2.5)
    return bandpass


def correlate_maps(a: Array, b: Array) -> Array:
    """Return the (len(a), len(b)) correlation coefficients of two stacks of maps."""
    rows = [maps.reshape(len(maps), -1) for maps in (a, b)]
    rows = [values - values.mean(1, keepdims=True) for values in rows]
    a, b = (values / (np.linalg.norm(values, axis=1, keepdims=True) + 1e-3) for values in rows)
    correlations: Array = a @ b.T
    return correlations


class BackgroundModel:
    def __init__(self, views: Array, gains: Array, sharpness: Array) -> None:
        self.views = views
        """(views, rows, columns): the gray level of each cell, multiplied by the view's gain."""
        self.gains, self.sharpness = gains, sharpness
        self.bandpass_maps = compute_bandpass(views)

    def __len__(self) -> int:
        return len(self.views)

    @property
    def arrays(self) -> dict[str, Array]:
        return {"views": self.views, "gains": self.gains, "sharpness": self.sharpness}

    @classmethod
    def concatenate(cls, models: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(m.arrays.values() for m in models), strict=True)))

    def merge_similar_views(self) -> Self:
        """Return the median of each group of similar views, which removes passing objects."""
        ratios = np.log([self.gains, self.sharpness + 0.1]).T / _DISTINCT_LOG_RATIO
        distances: dict[int, Array] = {}
        tolerance, remaining = 1.0, np.arange(len(self))
        groups: list[Array] = []
        while len(remaining):
            if len(groups) == _MAX_VIEW_COUNT:
                tolerance, remaining, groups = 1.3 * tolerance, np.arange(len(self)), []
            if (first := int(remaining[0])) not in distances:
                levels = np.quantile(np.abs(self.views - self.views[first]), 0.8, (1, 2))
                distances[first] = np.maximum(
                    levels / _DISTINCT_LEVELS, np.abs(ratios - ratios[first]).max(1)
                )
            is_similar = distances[first][remaining] < tolerance
            groups.append(remaining[is_similar])
            remaining = remaining[~is_similar]
        medians = ([np.median(v[group], 0) for group in groups] for v in self.arrays.values())
        return type(self)(*(np.array(values, np.float32) for values in medians))

    def find_nearest(self, bandpass_maps: Array, gains: Array) -> Array:
        """Return the index of the best view for each image: by structure, then by brightness."""
        gain_distances = np.abs(np.log(gains[:, None] / self.gains))
        similarity = correlate_maps(bandpass_maps, self.bandpass_maps) - 0.1 * gain_distances
        indices: Array = similarity.argmax(1)
        return indices

    def register_view(self, cells: Array, gain: float) -> Array | None:
        """Return the transform from the learned view to `cells`, or None if they do not match."""
        bandpass = compute_bandpass(cells.astype(np.float32))
        reference = self.bandpass_maps[self.find_nearest(bandpass[None], np.array([gain]))]
        correlation = float(correlate_maps(bandpass[None], reference)[0, 0])
        if correlation > _ALIGNED_CORRELATION:
            return IDENTITY
        max_shift = _MAX_SHIFT_FRACTION * cells.shape[1]
        transform = estimate_transform(reference[0], bandpass, round(max_shift))
        if transform is not None:
            shift = measure_displacement(transform, IDENTITY, cells.shape)
            warped = warp_image(bandpass, transform, cells.shape)
            if (
                _MIN_SHIFT_PIXELS / CELL <= shift <= max_shift
                and abs(math.degrees(transform[1, 0])) <= _MAX_ROTATION_DEGREES
                and correlate_maps(warped[None], reference)[0, 0]
                >= max(_MIN_CORRELATION, 1 - 0.75 * (1 - correlation))
            ):
                return transform
        return IDENTITY if correlation >= _MIN_CORRELATION else None
