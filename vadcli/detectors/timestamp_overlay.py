"""Locate a burnt-in clock, whose digits of the date and the hour never occurred in training."""

import math

import cv2
import numpy as np

from vadcli.arrays import Array
from vadcli.preprocessing.frame_batch import FrameBatch
from vadcli.preprocessing.grid import dilate_square
from vadcli.preprocessing.state import State

_BAND_FRACTION = 0.15
"""A clock is looked for within this fraction of the image's top and bottom."""
_LINE_SHAPE = (7, 61)
"""The cells of a line of text, around a digit that changes."""
_TIMEOUT_S = 15.0
"""A clock is taken to be present for this long after its last tick."""
_SEARCH_S = 3.2
"""Two ticks take up to this long to see. Until then, a clock may be anywhere in its bands."""


def locate_timestamp_overlay(batch: FrameBatch, state: State) -> Array:
    """Return (n, rows, columns): the cells of a line that changes once a second and only then."""
    shape = batch.cells.shape[1:]
    band = max(1, round(_BAND_FRACTION * shape[0]))
    toggled = batch.toggled_mask.copy()
    toggled[:, band:-band] = False
    toggle_times = state.setdefault("toggle_times", np.full(shape, -math.inf))
    tick_times = state.setdefault("tick_times", np.full(shape, -math.inf))
    line = np.ones((min(_LINE_SHAPE[0], 2 * band + 1), _LINE_SHAPE[1]), np.uint8)
    mask: Array = batch.times[:, None, None] - tick_times < _TIMEOUT_S
    for index in np.flatnonzero(toggled.any((1, 2))):
        time = batch.times[index]
        ticks = toggled[index] & (np.abs(time - toggle_times - 1) < 0.25)
        toggle_times[dilate_square(toggled[index], 1)] = time
        if ticks.any():
            tick_times[cv2.dilate(ticks.view(np.uint8), line) > 0] = time
            mask[index:] = batch.times[index:, None, None] - tick_times < _TIMEOUT_S
    is_searching = batch.times < state.setdefault("start_time", float(batch.times[0])) + _SEARCH_S
    mask[is_searching, :band] = mask[is_searching, -band:] = True
    return mask
