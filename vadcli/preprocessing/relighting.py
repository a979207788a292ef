"""Bring color samples toward the nearest illumination that a model has learned."""

from dataclasses import replace

import numpy as np

from vadcli.preprocessing.backgrounds import BackgroundModel
from vadcli.preprocessing.frame_batch import FrameBatch
from vadcli.preprocessing.illumination import (
    apply_illumination_change,
    estimate_illumination_change,
)

_TOLERATED_LOG_RATIO = 0.1
"""Illumination that differs from a view by less than this is left as training has seen it."""


def relight_color_images(batch: FrameBatch, backgrounds: BackgroundModel) -> FrameBatch:
    if not len(batch.color_images):
        return batch
    rows, images = batch.has_color, batch.color_images.copy()
    indices = backgrounds.find_nearest(batch.bandpass_maps[rows], batch.gains[rows])
    views = (backgrounds.views[indices] / backgrounds.gains[indices, None, None]).astype(np.uint8)
    for image, cells, view in zip(images, batch.cells[rows], views, strict=True):
        change = estimate_illumination_change(cells, view, len(cells) // 3 | 1)
        excess = change - change.clip(-_TOLERATED_LOG_RATIO, _TOLERATED_LOG_RATIO)
        if excess.any():
            image[:] = apply_illumination_change(image, excess)
    return replace(batch, color_images=images)
