"""Generate rain, snow and blinking lights for augmentation.

Unlike objects, these are thin, blurred, translucent or temporally incoherent. Each effect
function draws into three frames in place and returns the sigma of the blur to apply.
"""

import cv2
import numpy as np

from vadcli.arrays import Array
from vadcli.preprocessing.grid import PATCH


def generate_weather(count: int, rng: np.random.Generator) -> Array:
    """Return float32 (count, 3 frames, height, width): the alpha of a white overlay."""
    alpha_masks = np.zeros((count, 3, PATCH, PATCH), np.float32)
    for frames in alpha_masks:
        draw_effect = (_draw_rain, _draw_rain, _draw_snow, _draw_blinking_light)[rng.integers(4)]
        blur_sigma = draw_effect(frames, rng)
        for frame in frames:
            frame[:] = cv2.GaussianBlur(frame, (0, 0), blur_sigma)
    return alpha_masks


def _sample_position(rng: np.random.Generator) -> Array:
    return rng.integers(-3, PATCH + 3, 2)


def _draw_streak(
    frame: Array, center: Array, half_extent: Array, alpha: float, thickness: int
) -> None:
    start, end = np.array([center - half_extent, center + half_extent], int).tolist()
    cv2.line(frame, start, end, alpha, thickness)


def _draw_rain(frames: Array, rng: np.random.Generator) -> float:
    slant, density = rng.uniform(-0.5, 0.5), rng.uniform(0.7, 2.5)
    for frame in frames:
        for _ in range(rng.poisson(density)):
            center, half_extent = _sample_position(rng), rng.uniform(4, 22) * np.array([slant, 1])
            _draw_streak(
                frame, center, half_extent, rng.uniform(0.15, 0.8), int(rng.choice([1, 1, 2]))
            )
    return rng.uniform(0.5, 1.1)


def _draw_snow(frames: Array, rng: np.random.Generator) -> float:
    radius, density = int(rng.choice([1, 1, 1, 2])), rng.uniform(0.7, 4)
    for frame in frames:
        for _ in range(rng.poisson(density / radius)):
            start = _sample_position(rng)
            end = start + rng.integers(-2 * radius, 2 * radius + 1, 2)
            cv2.line(frame, start.tolist(), end.tolist(), rng.uniform(0.3, 1), 2 * radius)
    return radius * rng.uniform(0.3, 0.7)


def _draw_blinking_light(frames: Array, rng: np.random.Generator) -> float:
    center, radius = _sample_position(rng).tolist(), int(rng.integers(2, 9))
    for frame in frames:
        cv2.circle(frame, center, radius, float(rng.choice([0, 0, 1, rng.random()])), -1)
    return rng.uniform(0.5, 4)
