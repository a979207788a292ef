"""Render the sample videos: a synthetic courtyard, seen by a fixed camera from above.

python sample_videos/render.py
"""

import csv
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import av
import cv2
import numpy as np

WIDTH, HEIGHT, FPS = 480, 320, 10
SUPERSAMPLING = 2
"""Frames are drawn at this multiple of their size and then downscaled, for antialiasing."""
HORIZON_ROW = -170
LAWN_ROWS, PAVING_ROWS = (96, 150), (150, 320)

Color = tuple[int, int, int]


def get_pixels_per_meter(row: float) -> float:
    """Return the scale of an object that stands on `row`."""
    return (row - HORIZON_ROW) / 15


def generate_noise(rng: np.random.Generator, sigma: float, std: float) -> np.ndarray:
    noise = cv2.GaussianBlur(
        rng.normal(size=(HEIGHT * SUPERSAMPLING, WIDTH * SUPERSAMPLING)), (0, 0), sigma
    )
    return (noise * std / noise.std())[..., None]


def to_canvas(*values: float) -> tuple[int, ...]:
    return tuple(round(value * SUPERSAMPLING) for value in values)


def draw_courtyard() -> np.ndarray:
    rng = np.random.default_rng(0)
    rows, columns = np.mgrid[: HEIGHT * SUPERSAMPLING, : WIDTH * SUPERSAMPLING] / SUPERSAMPLING
    image = np.zeros((*rows.shape, 3))

    def shade_tiles(u: np.ndarray, v: np.ndarray, joint_width: float) -> np.ndarray:
        gray_offsets = rng.normal(0, 4, (97, 97))[
            np.floor(u).astype(int) % 97, np.floor(v).astype(int) % 97
        ]
        return (gray_offsets - 22 * ((u % 1 < joint_width) | (v % 1 < 1.6 * joint_width)))[
            ..., None
        ]

    brick_rows = rows / 4
    bricks = (150, 104, 86) + 1.6 * shade_tiles(
        columns / 11 + np.floor(brick_rows) / 2, brick_rows, 0.1
    )
    grass = np.add((84, 120, 62), generate_noise(rng, 0.9, 9)) + generate_noise(rng, 14, 5)
    joints = shade_tiles(
        (columns - 260) / get_pixels_per_meter(rows) / 1.3, 5200 / (rows - HORIZON_ROW), 0.025
    )
    slabs = np.add((172, 168, 160), joints)
    image[:] = bricks
    image[rows >= LAWN_ROWS[0]] = grass[rows >= LAWN_ROWS[0]]
    image[rows >= PAVING_ROWS[0]] = (
        slabs + generate_noise(rng, 20, 4) + generate_noise(rng, 0.7, 4)
    )[rows >= PAVING_ROWS[0]]
    image = image.clip(0, 255).astype(np.uint8)

    cv2.rectangle(
        image,
        to_canvas(0, PAVING_ROWS[0] - 2),
        to_canvas(WIDTH, PAVING_ROWS[0] + 1),
        (198, 196, 190),
        -1,
    )
    for left in range(22, WIDTH, 76):
        cv2.rectangle(
            image,
            to_canvas(left - 2, 16),
            to_canvas(left + 38, 62),
            (214, 210, 200),
            -1,
        )
        for pane in (left, left + 19):
            gray_level = int(rng.integers(50, 85))
            cv2.rectangle(
                image,
                to_canvas(pane, 18),
                to_canvas(pane + 17, 59),
                (gray_level, gray_level + 14, gray_level + 28),
                -1,
            )
    for _ in range(5000):  # a hedge
        x = rng.uniform(0, WIDTH)
        y = LAWN_ROWS[0] + 3 - rng.uniform(0, 17 + 5 * np.sin(x / 13))
        brightness = rng.uniform(0.5, 1.3)
        cv2.circle(
            image,
            to_canvas(x, y),
            3,
            (46 * brightness, 78 * brightness, 42 * brightness),
            -1,
            cv2.LINE_AA,
        )
    for x in (84, 392):  # lamps
        cv2.line(
            image,
            to_canvas(x, 143),
            to_canvas(x + 24, 137),
            (58, 86, 46),
            4,
            cv2.LINE_AA,
        )
        cv2.line(image, to_canvas(x, 143), to_canvas(x, 62), (44, 46, 50), 5, cv2.LINE_AA)
        cv2.circle(image, to_canvas(x, 58), 10, (232, 230, 214), -1, cv2.LINE_AA)
    return image


@dataclass
class Canvas:
    """Draws on `image` in meters, relative to the ground point at pixel (`x`, `y`)."""

    image: np.ndarray
    x: float
    y: float
    direction: int = 1

    def project_point(self, forward: float, up: float) -> tuple[int, ...]:
        pixels_per_meter = get_pixels_per_meter(self.y)
        return to_canvas(
            16 * (self.x + self.direction * forward * pixels_per_meter),
            16 * (self.y - up * pixels_per_meter),
        )

    def draw_polyline(self, points: list[tuple[float, float]], width: float, color: Color) -> None:
        line = np.array([self.project_point(*point) for point in points], np.int32)
        thickness = max(1, round(width * get_pixels_per_meter(self.y) * SUPERSAMPLING))
        cv2.polylines(self.image, [line], False, color, thickness, cv2.LINE_AA, 4)

    def fill_polygon(self, points: list[tuple[float, float]], color: Color) -> None:
        polygon = np.array([self.project_point(*point) for point in points], np.int32)
        cv2.fillPoly(self.image, [polygon], color, cv2.LINE_AA, 4)

    def draw_circle(
        self, forward: float, up: float, radius: float, width: float, color: Color
    ) -> None:
        angles = np.linspace(0, 2 * np.pi, 20)
        self.draw_polyline(
            [(forward + radius * np.cos(x), up + radius * np.sin(x)) for x in angles], width, color
        )


@dataclass
class Person:
    seed: int
    row: float
    start_s: float
    """The time at which the person enters the image."""
    speed: float = 1.3
    """In meters per second; negative is leftward."""
    is_cycling: bool = False
    colors: list[Color] = field(init=False)

    def __post_init__(self) -> None:
        rng = np.random.default_rng(self.seed)
        top_color, leg_color = rng.integers(20, 200, 3), rng.integers(25, 70) + np.array([0, 4, 16])
        skin_color = np.array([226, 178, 148]) * rng.uniform(0.5, 1)
        self.colors = [tuple(map(int, color)) for color in (top_color, leg_color, skin_color)]

    def get_position(self, time_s: float) -> tuple[float, float]:
        distance = self.speed * (time_s - self.start_s) * get_pixels_per_meter(self.row)
        row_offset = 0 if self.is_cycling else 4 * np.sin(time_s / 3 + self.seed)
        return (-20 if self.speed > 0 else WIDTH + 20) + distance, self.row + row_offset

    def draw(self, canvas: Canvas, time_s: float) -> None:
        top_color, leg_color, skin_color = self.colors
        canvas.direction = 1 if self.speed > 0 else -1
        phase = self.seed + time_s * (5 if self.is_cycling else 4.4 * abs(self.speed) ** 0.7)
        lean = 0.35 if self.is_cycling else 0.05 * abs(self.speed)
        if self.is_cycling:
            for hub in (-0.4, 0.65):
                canvas.draw_circle(hub, 0.33, 0.32, 0.05, (28, 28, 30))
            canvas.draw_polyline(
                [(-0.4, 0.33), (0, 0.85), (0.55, 0.85), (0.65, 0.33)], 0.06, (190, 40, 40)
            )
        for sign in (1, -1):
            swing = (
                sign
                * np.sin(phase)
                * min(0.22 * abs(self.speed), 0.5)
                * (0.3 if self.is_cycling else 1)
            )
            lift = 0.1 * max(0, sign * np.cos(phase)) + 0.2 * self.is_cycling
            canvas.draw_polyline(
                [(0, 0.9), (0.6 * swing + lift, 0.5), (swing, 0.05 + lift)], 0.14, leg_color
            )
            hand = (0.55, 0.95) if self.is_cycling else (-0.8 * swing, 0.85)
            canvas.draw_polyline(
                [(lean, 1.38), hand], 0.09, tuple(int(c * 0.75) for c in top_color)
            )
        canvas.draw_polyline([(0, 0.98), (lean, 1.34)], 0.3, top_color)
        canvas.draw_circle(1.2 * lean - 0.02, 1.65, 0.05, 0.13, (40, 30, 26))
        canvas.draw_circle(1.2 * lean + 0.02, 1.6, 0.04, 0.11, skin_color)


@dataclass
class Bag:
    x: float
    row: float
    start_s: float

    def get_position(self, time_s: float) -> tuple[float, float]:
        return (self.x if time_s >= self.start_s else -1000), self.row

    def draw(self, canvas: Canvas, time_s: float) -> None:
        canvas.draw_circle(0, 0.5, 0.12, 0.04, (20, 20, 24))
        canvas.fill_polygon([(-0.35, 0), (0.35, 0), (0.32, 0.5), (-0.32, 0.5)], (36, 42, 78))


def generate_crowd(seed: int, duration_s: float) -> list[Person]:
    rng = np.random.default_rng(seed)
    start_times = np.cumsum(rng.exponential(2.0, 200)) - 25
    return [
        Person(
            int(rng.integers(10**6)),
            rng.uniform(172, 305),
            start_s,
            rng.choice([-1, 1]) * rng.uniform(1.0, 1.55),
        )
        for start_s in start_times[start_times < duration_s]
    ]


def render_frames(actors: list[Person | Bag], duration_s: float, seed: int) -> Iterator[np.ndarray]:
    background, rng = draw_courtyard(), np.random.default_rng(seed)
    for time_s in np.arange(0, duration_s, 1 / FPS):
        visible_actors = sorted(
            (actor for actor in actors if -40 < actor.get_position(time_s)[0] < WIDTH + 40),
            key=lambda actor: actor.row,
        )
        shadow = np.full(background.shape, 255, np.uint8)
        for actor in visible_actors:
            length = 0.3 if isinstance(actor, Bag) else 0.75
            Canvas(shadow, *actor.get_position(time_s)).draw_polyline(
                [(0, 0.03), (length, length / 4)], 0.24, (190, 192, 200)
            )
        image = cv2.multiply(background, cv2.blur(shadow, (5, 5)), scale=1 / 255)
        for actor in visible_actors:
            actor.draw(Canvas(image, *actor.get_position(time_s)), time_s)
        image = cv2.resize(image, (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA)
        gain = 1 + 0.03 * np.sin(time_s / 9 + seed)
        yield (
            (image * gain + rng.normal(0, 1.5, (HEIGHT, WIDTH, 1))).clip(0, 255).astype(np.uint8)
        )


def write_clip(path: Path, images: Iterator[np.ndarray]) -> None:
    path.parent.mkdir(exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS, {"crf": "25", "g": "50"})
        stream.width, stream.height = WIDTH, HEIGHT
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode(None))


def find_visible_range(actor: Person | Bag, duration_s: float) -> tuple[int, int]:
    indices = [
        index
        for index in range(round(duration_s * FPS))
        if 0 <= actor.get_position(index / FPS)[0] < WIDTH
    ]
    return indices[0], indices[-1]


def main(directory: Path) -> None:
    for seed in (1, 2, 3):
        write_clip(
            directory / "normal" / f"day{seed}.mp4",
            render_frames([*generate_crowd(seed, 50)], 50, seed),
        )
    events: dict[str, tuple[float, Person | Bag | None]] = {
        "runner": (14, Person(5, 235, 4, speed=3.6)),
        "cyclist": (14, Person(8, 270, 5, speed=-4.2, is_cycling=True)),
        "lawn": (16, Person(11, 122, 5)),
        "bag": (18, Bag(300, 250, 7)),
        "quiet": (16, None),
    }
    rows = [("clip", "start_frame", "end_frame")]
    for seed, (name, (duration_s, actor)) in enumerate(events.items(), 10):
        actors = [*generate_crowd(seed, duration_s), *([actor] if actor else [])]
        write_clip(directory / "test" / f"{name}.mp4", render_frames(actors, duration_s, seed))
        rows.append((name, *(find_visible_range(actor, duration_s) if actor else ("", ""))))
    (directory / "labels").mkdir(exist_ok=True)
    with (directory / "labels" / "labels.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main(Path(__file__).parent)
