"""Turn samples into a `FrameBatch`."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from vadcli.arrays import Array
from vadcli.preprocessing.backgrounds import BackgroundModel
from vadcli.preprocessing.change import (
    ACTIVE_FRACTION,
    MIN_CHANGE,
    compute_change_fractions,
    denoise_image,
    match_image,
)
from vadcli.preprocessing.frame_batch import FrameBatch
from vadcli.preprocessing.grid import CELL, compute_patch_means, downsample_to_cells
from vadcli.preprocessing.illumination import compute_gain
from vadcli.preprocessing.registration import IDENTITY, measure_displacement, warp_image
from vadcli.preprocessing.sampling import REFRESH_INTERVAL_S, CameraProfile, Sample
from vadcli.preprocessing.state import TIME_TOLERANCE_S, State

_ABRUPT_CHANGE_FRACTION = 0.12
"""If this fraction of the cells changes in one step, the camera may have moved."""
_DISPLACEMENT_PIXELS = 6.0
"""A camera that moves this far at once is reported as displaced."""
_TOGGLE_FRACTION = 0.15
"""The fraction of a cell that changes with a digit of a burnt-in clock."""
_MAX_EXPOSURE_RATIO = 1.35
"""Motion is not scored across a larger change of brightness, which clips the gray levels."""


def preprocess_samples(
    samples: Sequence[Sample],
    state: State,
    camera: CameraProfile,
    backgrounds: BackgroundModel | None,
) -> FrameBatch:
    """Without `backgrounds`, the samples are not registered."""
    rows = [_preprocess_sample(sample, state, camera, backgrounds) for sample in samples]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    differences, images = columns.pop("differences"), columns.pop("center_image")
    color_images = [image for image in columns.pop("color_image") if image is not None]

    fractions = np.array(columns.pop("change_fractions"))
    empty = np.zeros((2, *fractions.shape[1:]), np.uint8)
    fractions = np.concatenate([state.get("change_fractions", empty), fractions])
    state["change_fractions"] = fractions[-2:].copy()
    patch_fractions = compute_patch_means(fractions)
    is_moving = np.minimum(patch_fractions[1:], patch_fractions[:-1]) > 255 * ACTIVE_FRACTION
    # The window in which an object disappears is scored too, or a brief event would have too few.
    active_mask = is_moving[1:] | is_moving[:-1]
    windows = np.empty((0, 3, *images[0].shape), np.uint8)
    if len(indices := np.flatnonzero(active_mask.any((1, 2)))):
        windows = np.array([_build_window(images[i], *differences[i]) for i in indices])
    return FrameBatch(
        **{name: np.array(values) for name, values in columns.items()},
        motion_fractions=np.minimum(fractions[2:], fractions[1:-1]),
        toggled_mask=(fractions[1:-1] > 255 * _TOGGLE_FRACTION)
        & (fractions[2:] == 0)
        & (fractions[:-2] == 0),
        active_mask=active_mask,
        windows=windows,
        color_images=np.array(color_images, np.uint8),
    )


def _preprocess_sample(
    sample: Sample, state: State, camera: CameraProfile, backgrounds: BackgroundModel | None
) -> dict[str, Any]:
    image, gain = denoise_image(sample.image), compute_gain(sample.cells)
    is_first = "image" not in state
    previous_image, previous_cells = state.get("image", image), state.get("cells", sample.cells)
    previous_transform = transform = state.get("transform", IDENTITY)
    refresh_index = math.floor((sample.time + TIME_TOLERANCE_S) / REFRESH_INTERVAL_S)
    changed_count = np.count_nonzero(cv2.absdiff(sample.cells, previous_cells) > MIN_CHANGE)
    if backgrounds and (
        refresh_index != state.get("refresh_index")
        or changed_count > _ABRUPT_CHANGE_FRACTION * sample.cells.size
    ):
        estimate = backgrounds.register_view(sample.cells, gain)
        transform = transform if estimate is None else estimate
    shape = sample.cells.shape
    is_displaced = (
        not (is_first or transform is previous_transform)
        and measure_displacement(transform, previous_transform, shape) * CELL > _DISPLACEMENT_PIXELS
    )
    is_shifted = transform is not IDENTITY and not np.array_equal(transform, IDENTITY)

    def register(values: Array) -> Array:
        return warp_image(values, transform, shape) if is_shifted else values

    # The frames are compared before registration, so that its errors do not look like motion.
    exposure_ratio = (cv2.mean(sample.cells)[0] + 1) / (cv2.mean(previous_cells)[0] + 1)
    is_comparable = 1 / _MAX_EXPOSURE_RATIO < exposure_ratio < _MAX_EXPOSURE_RATIO
    matched, shake = match_image(previous_image, image) if is_comparable else (previous_image, None)
    unregistered = cv2.addWeighted(image, gain, matched, -gain, 0, dtype=cv2.CV_16S)
    difference = forward_difference = register(unregistered)
    if shake is not None:  # a window is aligned with its center, which is the previous image
        inverse = cv2.invertAffineTransform(shake)
        forward_difference = register(warp_image(unregistered, inverse, image.shape))
    magnitude = cv2.convertScaleAbs(difference)
    cell_change, change_fractions = downsample_to_cells(magnitude), np.zeros(shape, np.uint8)
    max_change = cv2.norm(cell_change, cv2.NORM_INF)
    if max_change and is_comparable and not is_displaced and sample.step_s <= camera.max_step_s:
        change_fractions = compute_change_fractions(magnitude)

    offset = (0.0, 0.0)
    if is_shifted:
        offset = (transform - IDENTITY) @ [shape[1] / 2, shape[0] / 2, 1] / shape[::-1]
    scanlines = image[::4]
    row = {
        "frames": sample.frame,
        "times": sample.time,
        "steps_s": (state.get("step_s", math.inf), sample.step_s),
        "cells": register(sample.cells),
        "gains": np.float32(gain),
        "detail": gain * cv2.norm(scanlines[:, 2:], scanlines[:, :-2]) / math.sqrt(scanlines.size),
        "offsets": offset,
        "is_displaced": is_displaced,
        "max_change": 255 if is_first else max_change,
        "flicker_fraction": 1 if is_first else cv2.countNonZero(cell_change) / cell_change.size,
        "is_skipped": sample.is_skipped,
        "change_fractions": change_fractions,
        "center_image": register(cv2.convertScaleAbs(previous_image, alpha=gain)),
        "differences": (state.get("difference", difference), forward_difference),
        "has_color": sample.color_image is not None,
        "color_image": None if sample.color_image is None else register(sample.color_image),
    }
    state.update(image=image, cells=sample.cells, difference=difference, transform=transform)
    state.update(step_s=sample.step_s, refresh_index=refresh_index)
    return row


def _build_window(center: Array, first_difference: Array, second_difference: Array) -> list[Array]:
    before = cv2.subtract(center, first_difference, dtype=cv2.CV_8U)
    return [before, center, cv2.add(center, second_difference, dtype=cv2.CV_8U)]
