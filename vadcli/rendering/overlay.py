"""Drawing on video frames in their Y, U and V planes, which leaves other pixels unchanged."""

from functools import lru_cache
from importlib.metadata import distribution
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from vadcli.arrays import Array, Box, Size
from vadcli.events.anomaly_map import REASONS, AnomalyMap
from vadcli.events.boxes import compute_cell_scores
from vadcli.events.regions import RegionFinder

Color = tuple[int, int, int]
ALARM_COLOR: Color = (235, 64, 52)
TEXT_COLOR: Color = (255, 255, 255)
_FONT_PATH = "matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf"
_MAX_BOXES = 8
_PLANE_SUBSAMPLING = (1, 2, 2)


def draw_text(
    image: Array, text: str, x: int, y: int, font_size: int, color: Color = TEXT_COLOR
) -> None:
    """Draw `text` on an RGB array in place, with its baseline starting at (x, y)."""
    canvas = Image.fromarray(image)
    font = _load_font(font_size)
    ImageDraw.Draw(canvas).text((x, y), text.replace("\n", " "), color, font, "ls")
    image[:] = np.asarray(canvas)


def measure_text_width(text: str, font_size: int) -> int:
    return round(_load_font(font_size).getlength(text))


@lru_cache(16)
def _load_font(font_size: int) -> ImageFont.FreeTypeFont:
    """Pillow's default font covers little more than ASCII."""
    return ImageFont.truetype(str(distribution("matplotlib").locate_file(_FONT_PATH)), font_size)


def convert_to_yuv(rgb: Array) -> list[Array]:
    """Return the Y, U and V planes of YUV 4:2:0."""
    rows, columns = rgb.shape[:2]
    packed = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)
    return [packed[:rows], *packed[rows:].reshape(2, rows // 2, columns // 2)]


def convert_to_rgb(planes: list[Array]) -> Array:
    packed = np.concatenate([plane.ravel() for plane in planes])
    return cv2.cvtColor(packed.reshape(-1, planes[0].shape[1]), cv2.COLOR_YUV2RGB_I420)


def paste_planes(canvas: list[Array], planes: list[Array], x: int, y: int) -> None:
    """Copy the image `planes` to (x, y) of `canvas`, clipped to its bounds."""
    for canvas_plane, plane, scale in zip(canvas, planes, _PLANE_SUBSAMPLING, strict=True):
        target = canvas_plane[y // scale :, x // scale :][: plane.shape[0], : plane.shape[1]]
        target[:] = plane[: target.shape[0], : target.shape[1]]


class _LabeledBox(NamedTuple):
    corners: tuple[int, int, int, int]
    """Left, top, right and bottom. All are even, to align with the chroma planes."""
    label: str


class OverlayRenderer:
    """Draws a heat map, a box and the reason on each anomalous object."""

    def __init__(self, size: Size, anomaly_types: tuple[str, ...], threshold: float) -> None:
        self._size, self._anomaly_types, self._threshold = size, anomaly_types, threshold
        self._region_finder = RegionFinder(anomaly_types, threshold)
        self._line_width = max(1, round(size.height / 360))
        alarm_planes = convert_to_yuv(np.full((2, 2, 3), ALARM_COLOR, np.uint8))
        self._alarm_yuv = [int(plane[0, 0]) for plane in alarm_planes]
        self._cached_map: AnomalyMap | None = None
        self._boxes: list[_LabeledBox] = []
        self._opacity: Array = np.zeros(0, np.float32)

    def draw(self, planes: list[Array], anomaly_map: AnomalyMap, event_reason: str = "") -> None:
        """A single object is labeled with `event_reason`, since per-frame reasons fluctuate."""
        if anomaly_map is not self._cached_map:
            self._cached_map, self._opacity = anomaly_map, self._compute_opacity(anomaly_map)
            regions = self._region_finder(anomaly_map)[:_MAX_BOXES]
            label = event_reason if len(regions) == 1 else ""
            self._boxes = [
                self._create_labeled_box(
                    region.compute_box(self._size),
                    label or REASONS[self._anomaly_types[region.type_index]],
                )
                for region in regions
            ]
        for (left, top, right, bottom), _ in self._boxes:
            # The heat map tints only the chroma planes, so the object keeps its contrast.
            window = np.s_[top // 2 : bottom // 2, left // 2 : right // 2]
            opacity = self._opacity[window]
            for plane, level in zip(planes[1:], self._alarm_yuv[1:], strict=True):
                area = plane[window]
                area[:] = cv2.blendLinear(np.full_like(area, level), area, opacity, 1 - opacity)
        self._draw_boxes(planes, self._boxes)

    def draw_box(self, planes: list[Array], box: Box, label: str) -> None:
        self._draw_boxes(planes, [self._create_labeled_box(box, label)])

    def _create_labeled_box(self, box: Box, label: str) -> _LabeledBox:
        margin, (width, height) = 2 * self._line_width, self._size
        left, top = (max(0, start - margin) // 2 * 2 for start in box[:2])
        right = min(width, box.x + box.width + margin + 1) // 2 * 2
        bottom = min(height, box.y + box.height + margin + 1) // 2 * 2
        return _LabeledBox((left, top, right, bottom), label)

    def _draw_boxes(self, planes: list[Array], boxes: list[_LabeledBox]) -> None:
        for (left, top, right, bottom), _ in boxes:
            for plane, level, scale in zip(
                planes, self._alarm_yuv, _PLANE_SUBSAMPLING, strict=True
            ):
                area = plane[top // scale : bottom // scale, left // scale : right // scale]
                width = -(-self._line_width // scale)
                area[:width] = area[-width:] = area[:, :width] = area[:, -width:] = level
        # Each label is drawn once, at the first box that has it.
        for (left, top, _, bottom), label in {box.label: box for box in boxes[::-1]}.values():
            label_planes = _render_label(label, max(10, self._size.height // 34))
            rows, columns = label_planes[0].shape
            fallback_y = bottom if bottom + rows <= self._size.height else top
            x = max(0, min(left, self._size.width - columns))
            paste_planes(planes, label_planes, x, top - rows if top >= rows else fallback_y)

    def _compute_opacity(self, anomaly_map: AnomalyMap) -> Array:
        """Return the heat map's opacity at the resolution of the chroma planes."""
        scores = compute_cell_scores(anomaly_map)
        threshold = max(min(self._threshold, float(scores.max())), 1e-6)
        opacity = (scores >= threshold) * np.clip(0.3 + 0.15 * scores / threshold, 0, 0.6)
        shift = np.column_stack([np.eye(2), np.multiply(anomaly_map.offset, scores.shape[::-1])])
        shifted = cv2.warpAffine(opacity.astype(np.float32), shift, scores.shape[::-1])
        return cv2.resize(shifted, (self._size.width // 2, self._size.height // 2))


@lru_cache(64)
def _render_label(text: str, font_size: int) -> list[Array]:
    padding = font_size // 3
    height = (font_size + 2 * padding) // 2 * 2
    width = (measure_text_width(text, font_size) + 2 * padding + 1) // 2 * 2
    image = np.full((height, width, 3), ALARM_COLOR, np.uint8)
    draw_text(image, text, padding, font_size + padding // 3, font_size)
    return convert_to_yuv(image)
