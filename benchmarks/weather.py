"""Illumination changes, weather and camera shake for RGB frames. None of them is an event."""

from collections.abc import Callable

import cv2
import numpy as np

Effect = Callable[[np.ndarray, float], np.ndarray]
"""Maps a float RGB frame and its time in seconds to the edited frame."""


def _get_coordinates(frame: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's x and y in [0, 1], in shapes that broadcast with `frame`."""
    rows, columns = frame.shape[:2]
    xs, ys = (np.linspace(0, 1, count, dtype="f4") for count in (columns, rows))
    return xs[None, :, None], ys[:, None, None]


def _compute_glow(frame: np.ndarray, x: float, y: float, radius: float) -> np.ndarray:
    xs, ys = _get_coordinates(frame)
    return np.exp(-((xs - x) ** 2 + (ys - y) ** 2) / radius**2)


def _add_precipitation(
    frame: np.ndarray, time_s: float, count: int, length: int, width: int
) -> np.ndarray:
    rng, (rows, columns) = np.random.default_rng(round(1000 * time_s)), frame.shape[:2]
    opacity, scale = np.zeros((rows, columns), "f4"), rows / 240
    for x, y in rng.integers((columns, rows), size=(count, 2)).tolist():
        streak_length = round(rng.uniform(0.4, 1) * length * scale)
        cv2.line(
            opacity,
            (x, y),
            (x - streak_length // 4, y + streak_length),
            rng.uniform(0.2, 0.7),
            width,
        )
    return frame + (255 - frame) * cv2.GaussianBlur(opacity, (0, 0), 0.8 * scale)[..., None]


def _displace_camera(frame: np.ndarray, dx: float, dy: float, degrees: float) -> np.ndarray:
    rows, columns = frame.shape[:2]
    transform = cv2.getRotationMatrix2D((columns / 2, rows / 2), degrees, 1)
    transform[:, 2] += np.array([dx, dy]) * rows / 240
    return cv2.warpAffine(frame, transform, (columns, rows), borderMode=cv2.BORDER_REFLECT)


def _add_shadow(frame: np.ndarray, time_s: float, softness: float) -> np.ndarray:
    xs, ys = _get_coordinates(frame)
    return frame * (0.85 - 0.15 * np.tanh((0.25 * time_s - 0.4 - xs + 0.3 * ys) / softness))


EFFECTS: dict[str, Effect] = {
    "lamp": lambda f, t: f * (1 + 0.5 * (t > 2.5) * _compute_glow(f, 0.7, 0.5, 0.3)),
    "headlights": lambda f, t: f * (1 + 0.6 * _compute_glow(f, 2.5 - 0.6 * t, 0.7, 0.22)),
    "cloud": lambda f, t: _add_shadow(f, t, 0.15),
    "sharp shadow": lambda f, t: _add_shadow(f, t, 0.01),
    "beacon": lambda f, t: (
        f * (1 + (t % 1 < 0.3) * _compute_glow(f, 0.2, 0.3, 0.25) * np.array([0.6, 0.3, 0], "f4"))
    ),
    "lightning": lambda f, t: f * (2.5 if t % 3 > 2.75 else 1),
    "dusk": lambda f, t: f * np.interp(t, [1, 8], [1, 0.3]),
    "rain": lambda f, t: _add_precipitation(f, t, 30, 35, 1),
    "snow": lambda f, t: _add_precipitation(f, t, 40, 3, 2),
    "wind": lambda f, t: _displace_camera(
        f, 1.5 * np.sin(9 * t), 1.5 * np.sin(12 * t), 0.2 * np.sin(7 * t)
    ),
    "aimed differently": lambda f, _: _displace_camera(f, -9, 6, 1),
}


def apply_effect(effect: str, frames: np.ndarray, fps: float) -> np.ndarray:
    edited_frames = (
        EFFECTS[effect](frame.astype("f4"), index / fps) for index, frame in enumerate(frames)
    )
    return np.stack([frame.clip(0, 255).round().astype(np.uint8) for frame in edited_frames])
