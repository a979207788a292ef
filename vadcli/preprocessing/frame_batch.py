"""The input of all detectors."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from vadcli.arrays import Array
from vadcli.preprocessing.backgrounds import BackgroundModel, compute_bandpass
from vadcli.preprocessing.grid import compute_patch_means

_MOVING_FRACTION, _SOLID_FRACTION = 0.1, 0.3
"""Of a cell's pixels, the fractions that change under a moving object and inside an opaque one."""
_COVERED_FRACTION = 0.06
"""The fraction of a patch's cells that a moving object covers."""


@dataclass(frozen=True)
class FrameBatch:
    """n consecutive samples, registered to the learned view. Maps are per cell unless noted.

    A sample's motion window consists of that sample and the two before it.
    """

    frames: Array
    times: Array
    steps_s: Array
    """(n, 2): the two intervals of each motion window. Infinite where there is no earlier frame."""
    cells: Array
    """uint8 gray levels."""
    gains: Array
    """The factor that normalizes each sample's brightness."""
    detail: Array
    """The RMS difference between nearby pixels of each sample, after the gain."""
    offsets: Array
    """(n, 2): how far right and down the camera shows the learned view, as image fractions."""
    is_displaced: Array
    """Whether the camera moved abruptly just before each sample."""
    max_change: Array
    """The largest mean change of any cell in the last step, in gray levels."""
    flicker_fraction: Array
    """The fraction of cells that changed at all in the last step, through noise too."""
    is_skipped: Array
    """Whether the activity gate replaced each sample by a keyframe, which hides its noise."""
    motion_fractions: Array
    """uint8: the fraction of each cell that changed in both steps, times 255."""
    toggled_mask: Array
    """The cells that changed in the window's first step and in neither step next to it."""
    active_mask: Array
    """Per patch: where something moves in the window, or moved in the previous one."""
    windows: Array
    """uint8 (m, 3, height, width): the motion windows of the m samples with an active patch."""
    has_color: Array
    color_images: Array
    """uint8 (k, height, width, 3), for the k samples that have one."""
    embeddings: Array = field(default_factory=lambda: np.zeros(0))
    """float16 (k, rows, columns, features), once the appearance detector has computed them."""

    def __len__(self) -> int:
        return len(self.times)

    @cached_property
    def levels(self) -> Array:
        """float32 gray levels after the gain."""
        levels: Array = np.minimum(self.cells * self.gains[:, None, None], np.float32(255))
        return levels

    @cached_property
    def bandpass_maps(self) -> Array:
        return compute_bandpass(self.levels)

    @cached_property
    def sharpness(self) -> Array:
        """The ratio of fine to coarse detail, which fog and dim light leave unchanged."""
        ratios: Array = self.detail / (np.sqrt(np.square(self.bandpass_maps).mean((1, 2))) + 0.5)
        return ratios

    @cached_property
    def moving_mask(self) -> Array:
        return self.motion_fractions > 255 * _MOVING_FRACTION

    @cached_property
    def object_mask(self) -> Array:
        """Per patch: where an opaque object moves. Rain and insects are too thin."""
        is_solid = compute_patch_means(self.motion_fractions > 255 * _SOLID_FRACTION) > 0
        mask: Array = is_solid & (compute_patch_means(self.moving_mask) > _COVERED_FRACTION)
        return mask

    def estimate_background(self, rows: Array | slice = slice(None)) -> BackgroundModel:
        """Return a model with one view: the median of the samples in `rows`."""
        columns = (self.levels[rows], self.gains[rows], self.sharpness[rows])
        return BackgroundModel(*(np.median(values, 0)[None].astype("f4") for values in columns))
