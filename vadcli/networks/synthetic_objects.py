"""Generate synthetic objects to paste into patches as anomalies."""

import cv2
import numpy as np

from vadcli.arrays import Array

_SIDE_LENGTH = 64
_SOLID_FRACTION = 0.6


def generate_objects(count: int, rng: np.random.Generator) -> Array:
    """Return float32 (count, 2, side, side): premultiplied gray level and alpha."""
    objects = np.zeros((count, 2, _SIDE_LENGTH, _SIDE_LENGTH), np.float32)
    for canvas in objects:
        is_solid = rng.random() < _SOLID_FRACTION
        masks = (
            [_generate_solid_mask(rng)]
            if is_solid
            else [_generate_part_mask(rng) for _ in range(rng.integers(1, 5))]
        )
        for mask in masks:
            gray = _generate_texture(rng) if is_solid else rng.uniform(0, 255)
            alpha = cv2.GaussianBlur(mask, (0, 0), 0.8) / 255
            canvas *= 1 - alpha
            canvas += np.stack([alpha * gray, alpha])
    return objects


def _generate_solid_mask(rng: np.random.Generator) -> Array:
    """Return one large rectangle or ellipse, which resembles a cart or an animal."""
    mask = np.zeros((_SIDE_LENGTH, _SIDE_LENGTH), np.uint8)
    box = ((_SIDE_LENGTH / 2, _SIDE_LENGTH / 2), rng.uniform(14, 44, 2).tolist(), rng.normal(0, 20))
    if rng.random() < 0.5:
        return cv2.fillConvexPoly(mask, cv2.boxPoints(box).astype(np.int32), 255)
    return cv2.ellipse(mask, box, 255, -1)


def _generate_part_mask(rng: np.random.Generator) -> Array:
    """Return an ellipse, a line or a rectangle. Several together resemble a bicycle."""
    mask = np.zeros((_SIDE_LENGTH, _SIDE_LENGTH), np.uint8)
    center, shape_selector = (_SIDE_LENGTH // 2 + rng.integers(-9, 10, 2)).tolist(), rng.random()
    if shape_selector < 0.55:
        axes, thickness = rng.integers(3, 15, 2).tolist(), int(rng.choice([-1, 1, 2]))
        return cv2.ellipse(mask, center, axes, rng.uniform(0, 180), 0, 360, 255, thickness)
    if shape_selector < 0.8:
        end = (_SIDE_LENGTH // 2 + rng.integers(-18, 19, 2)).tolist()
        return cv2.line(mask, center, end, 255, int(rng.integers(1, 4)))
    box = (center, rng.uniform(6, 34, 2).tolist(), rng.normal(0, 20))
    return cv2.fillConvexPoly(mask, cv2.boxPoints(box).astype(np.int32), 255)


def _generate_texture(rng: np.random.Generator) -> Array:
    """Return gray levels made of coarse and fine value noise."""
    noises = (
        rng.normal(0, 1, rng.integers(4, max_resolution, 2).tolist()) for max_resolution in (12, 32)
    )
    grain = np.add(
        *(
            cv2.resize(noise, (_SIDE_LENGTH, _SIDE_LENGTH), interpolation=cv2.INTER_CUBIC)
            for noise in noises
        )
    )
    texture: Array = np.clip(rng.uniform(40, 200) + rng.uniform(10, 50) * grain, 0, 255)
    return texture
