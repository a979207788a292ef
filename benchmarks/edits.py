"""Edits of real, normal video: events that must be detected, and nuisances that must not be.

Training speeds up whole patches and pastes synthetic shapes and rigid crops. These edits are
independent of both: they replay real, articulated pedestrians, and move photographs.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np

Frames = np.ndarray
Box = tuple[int, int, int, int]


@dataclass
class Sprite:
    """A grayscale crop with an alpha mask, centered at pixel (`x`, `y`)."""

    pixels: np.ndarray
    alpha: np.ndarray
    x: float
    y: float

    def translate(self, dx: float, dy: float) -> "Sprite":
        return Sprite(self.pixels, self.alpha, self.x + dx, self.y + dy)


def iterate_foreground_masks(frames: Frames, background: np.ndarray) -> Iterator[np.ndarray]:
    for frame in frames:
        changed_mask = (cv2.absdiff(frame, background) > 22).astype(np.uint8)
        yield cv2.morphologyEx(changed_mask, cv2.MORPH_CLOSE, np.ones((5, 3), np.uint8))


def extract_pedestrian_tracks(clips: list[Frames], fps: int) -> list[list[Sprite]]:
    """Return the four tracks of isolated pedestrians with the largest displacement."""
    tracks = []
    for frames in clips:
        active_tracks: list[tuple[list[Sprite], float]] = []
        background = np.median(frames[:: fps // 5], 0).astype(np.uint8)
        for frame, mask in zip(frames, iterate_foreground_masks(frames, background), strict=True):
            _, labels, stats, _ = cv2.connectedComponentsWithStats(mask)
            continued_tracks = []
            for label, (x, y, width, height, area) in enumerate(stats):
                if (
                    label
                    and area > 60
                    and 16 <= height <= 70
                    and width < 0.9 * height
                    and min(x, y) > 1
                ):
                    region = np.s_[y - 1 : y + height + 1, x - 1 : x + width + 1]
                    alpha = cv2.GaussianBlur(
                        cv2.dilate((labels[region] == label).astype("f4"), np.ones((2, 2))),
                        (3, 3),
                        0.5,
                    )
                    sprite = Sprite(
                        frame[region].astype("f4"),
                        alpha,
                        x - 1 + alpha.shape[1] / 2,
                        y - 1 + alpha.shape[0] / 2,
                    )
                    nearby_tracks = (
                        track
                        for track, previous_area in active_tracks
                        if np.hypot(track[-1].x - sprite.x, track[-1].y - sprite.y) < 5
                        and 0.7 < area / previous_area < 1.4
                    )
                    if (track := next(nearby_tracks, None)) is None:
                        tracks.append(track := [])
                    track.append(sprite)
                    continued_tracks.append((track, area))
            active_tracks = continued_tracks

    def compute_displacement(track: list[Sprite]) -> float:
        return float(np.hypot(track[-1].x - track[0].x, track[-1].y - track[0].y))

    return sorted(
        (track for track in tracks if len(track) >= 2 * fps), key=compute_displacement, reverse=True
    )[:4]


def extend_track(track: list[Sprite], frame_count: int) -> list[Sprite]:
    """Repeat `track` end to end in both directions, to `frame_count` sprites."""
    dx, dy = track[-1].x - track[0].x, track[-1].y - track[0].y
    repetitions = (
        divmod(n - (frame_count - len(track)) // 2, len(track) - 1) for n in range(frame_count)
    )
    return [
        track[offset].translate(repetition * dx, repetition * dy)
        for repetition, offset in repetitions
    ]


def mirror_track(track: list[Sprite]) -> list[Sprite]:
    """Return `track` in the opposite direction, with the sprites flipped to face it."""
    x, y = track[0].x + track[-1].x, track[0].y + track[-1].y
    return [
        Sprite(sprite.pixels[:, ::-1], sprite.alpha[:, ::-1], x - sprite.x, y - sprite.y)
        for sprite in track
    ]


def create_photo_track(photo: np.ndarray, side_length: int, path: list[Sprite]) -> list[Sprite]:
    pixels = cv2.resize(
        cv2.cvtColor(photo, cv2.COLOR_RGB2GRAY), (side_length, side_length * 3 // 4)
    ).astype("f4")
    row_terms, column_terms = (np.linspace(-1, 1, length) ** 4 for length in pixels.shape)
    alpha = np.clip(4 * (1 - row_terms[:, None] - column_terms), 0, 1)
    xs, ys = (
        np.linspace(getattr(path[0], axis), getattr(path[-1], axis), len(path)) for axis in "xy"
    )
    return [Sprite(pixels, alpha, x, y) for x, y in zip(xs, ys, strict=True)]


def paste_sprites(frames: Frames, start_frame: int, sprites: list[Sprite]) -> dict[int, Box]:
    """Draw one sprite per frame in place, and return the visible ones' boxes by frame index."""
    boxes, size = {}, frames.shape[:0:-1]
    for index, sprite in zip(range(start_frame, len(frames)), sprites, strict=False):
        height, width = sprite.alpha.shape
        left, top = sprite.x - width / 2, sprite.y - height / 2
        shift = np.array([[1, 0, left], [0, 1, top]])
        alpha = cv2.warpAffine(sprite.alpha.astype("f4"), shift, size)
        if index >= 0 and alpha.any():
            pixels = cv2.warpAffine((sprite.pixels * sprite.alpha).astype("f4"), shift, size)
            frames[index] = frames[index] * (1 - alpha) + pixels + 0.5
            boxes[index] = (round(left), round(top), width, height)
    return boxes


def compute_clearance(
    sprites: list[Sprite], distance_map: np.ndarray, dx: int = 0, dy: int = 0
) -> float:
    """Return the minimum of `distance_map` along the shifted track, or -1 near the border."""
    height, width = distance_map.shape
    margin = max(sprites[0].alpha.shape) // 2 + 10
    points = [
        (round(sprite.y + dy), round(sprite.x + dx))
        for sprite in sprites[:: max(1, len(sprites) // 6)]
    ]
    is_inside = all(
        margin <= y < height - margin and margin <= x < width - margin for y, x in points
    )
    return min(distance_map[point] for point in points) if is_inside else -1


def maximize_clearance(
    sprites: list[Sprite], distance_map: np.ndarray, background: np.ndarray
) -> list[Sprite]:
    """Translate `sprites` to the highest clearance at which they contrast with `background`."""
    height, width = distance_map.shape
    gray_level = float(np.average(sprites[0].pixels, weights=sprites[0].alpha))
    contrast_mask = np.abs(cv2.blur(background, (15, 15)) - gray_level) > 25
    usable_distances = distance_map * contrast_mask
    shifts = itertools.product(range(-width, width, 6), range(-height, height, 6))
    best_shift = max(shifts, key=lambda shift: compute_clearance(sprites, usable_distances, *shift))
    return [sprite.translate(*best_shift) for sprite in sprites]


def _map_frames(transform: Callable[[np.ndarray], np.ndarray]) -> Callable[[Frames], Frames]:
    return lambda frames: np.stack([transform(frame) for frame in frames])


def _compute_center_distance(frame: np.ndarray) -> np.ndarray:
    y_squared, x_squared = (np.linspace(-1, 1, length) ** 2 for length in frame.shape)
    return np.sqrt(y_squared[:, None] + x_squared)


def _rotate_camera(frame: np.ndarray) -> np.ndarray:
    rotation = cv2.getRotationMatrix2D((frame.shape[1] / 2, 2 * frame.shape[0]), 4, 1)
    return cv2.warpAffine(frame, rotation, frame.shape[::-1], borderMode=cv2.BORDER_REFLECT)


_DISK_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (9, 9)).astype("f4")
CAMERA_FAULTS: dict[str, Callable[[Frames], Frames]] = {
    "camera covered": _map_frames(
        lambda frame: np.where(
            _compute_center_distance(frame) < 1.05, 35 + 20 * _compute_center_distance(frame), frame
        )
    ),
    "camera blinded": _map_frames(
        lambda frame: (frame + 330 * np.exp(-(_compute_center_distance(frame) ** 2))).clip(0, 255)
    ),
    "camera defocused": _map_frames(
        lambda frame: cv2.filter2D(frame, -1, _DISK_KERNEL / _DISK_KERNEL.sum())
    ),
    "camera turned": _map_frames(_rotate_camera),
    "camera frozen": lambda frames: frames[[0] * len(frames)],
}


def generate_nuisances(frames: Frames, fps: int, seed: int) -> Iterator[tuple[str, dict]]:
    """Yield each nuisance's name and its keyword arguments for `write_video`."""
    rng, frame_count = np.random.default_rng(seed), len(frames)
    times, size = np.arange(frame_count) / fps, frames.shape[:0:-1]

    def create_arguments(images: Frames, rate: float = fps, **encoder_options: object) -> dict:
        return {"frames": images, "fps": rate, **encoder_options}

    def apply_gains(gains: np.ndarray) -> dict:
        return create_arguments(frames * gains.astype("f4")[:, None, None])

    def shake_frame(frame: np.ndarray) -> np.ndarray:
        shift = np.column_stack([np.eye(2), rng.uniform(-1, 1, 2)])
        return cv2.warpAffine(
            frame, shift, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
        )

    def draw_timestamp(frame: np.ndarray, time_s: float) -> np.ndarray:
        text = f"2026-03-14 09:{(57 + int(time_s)) // 60 + 19}:{(57 + int(time_s)) % 60:02d}"
        frame = frame.copy()
        for gray_level, thickness in ((0, 3), (255, 1)):
            cv2.putText(frame, text, (6, 16), cv2.FONT_HERSHEY_SIMPLEX, 0.45, gray_level, thickness)
        return frame

    yield "none", create_arguments(frames)
    yield (
        "brightness drift of 25%",
        apply_gains(np.linspace(1, 1.25 if seed % 2 else 0.75, frame_count)),
    )
    yield (
        "exposure steps of 20%",
        apply_gains(np.array([1, 1.2, 1, 0.8])[(times // 2.1).astype(int) % 4]),
    )
    yield (
        "sensor noise, sigma 6",
        create_arguments(frames + 6 * rng.standard_normal(frames.shape, "f4")),
    )
    yield (
        "crf 36, a key frame a second",
        create_arguments(frames, crf="36", g=str(fps), preset="veryfast"),
    )
    yield "shake of 1 pixel", create_arguments(_map_frames(shake_frame)(frames))
    yield (
        "burnt-in clock",
        create_arguments(
            np.stack([draw_timestamp(*pair) for pair in zip(frames, times, strict=True)])
        ),
    )
    yield (
        "twice the size",
        create_arguments(
            _map_frames(
                lambda frame: cv2.resize(frame, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
            )(frames)
        ),
    )
    yield "half the rate", create_arguments(frames[::2], fps / 2)
    yield "twice the rate", create_arguments(frames.repeat(2, 0), 2 * fps)
    retained_indices = np.union1d(0, np.flatnonzero(rng.random(frame_count) > 0.1))
    yield (
        "10% of frames dropped",
        create_arguments(frames[retained_indices], times=times[retained_indices]),
    )
    yield (
        "10% of frames repeated",
        create_arguments(
            frames[
                retained_indices[retained_indices.searchsorted(np.arange(frame_count), "right") - 1]
            ]
        ),
    )
