"""An event's thumbnail with its box, and the most similar training image for comparison."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from vadcli.arrays import Array, Box, Size
from vadcli.events.anomaly_map import APPEARANCE_TYPES, REASONS, AnomalyMap
from vadcli.events.tracks import Event
from vadcli.rendering.overlay import OverlayRenderer, convert_to_rgb, convert_to_yuv

_MAX_SIZE = (320, 240)
_MAX_REFERENCE_DISTANCE = 1.5
"""The distance in patches from an event's box within which a reference image applies to it."""


class ThumbnailWriter:
    def __init__(self, renderer: OverlayRenderer, source_size: Size, image_size: Size) -> None:
        """Boxes are in pixels of `source_size`. `renderer` draws on images of `image_size`."""
        self._renderer, self._source_size, self._image_size = renderer, source_size, image_size

    def write(
        self,
        event: Event,
        planes: list[Array],
        anomaly_map: AnomalyMap | None,
        thumbnail_path: Path,
        reference_path: Path,
    ) -> None:
        """`planes` and `anomaly_map` belong to `event.box_frame`."""
        relative_box = np.divide(event.box, [*self._source_size] * 2)
        planes = [plane.copy() for plane in planes]
        self._write_image(planes, relative_box, event.reason, thumbnail_path)
        if anomaly_map and event.reason in {REASONS[name] for name in APPEARANCE_TYPES}:
            relative_box[:2] = np.maximum(relative_box[:2] - anomaly_map.offset, 0)
            if jpeg := _find_reference_image(anomaly_map, relative_box):
                image = Image.open(io.BytesIO(jpeg)).convert("RGB").resize(self._image_size)
                planes = convert_to_yuv(np.asarray(image))
                self._write_image(planes, relative_box, "normal", reference_path)

    def _write_image(
        self, planes: list[Array], relative_box: Array, label: str, path: Path
    ) -> None:
        box = Box(*np.rint(relative_box * ([*self._image_size] * 2)).astype(int).tolist())
        self._renderer.draw_box(planes, box, label)
        thumbnail = Image.fromarray(convert_to_rgb(planes))
        thumbnail.thumbnail(_MAX_SIZE)
        thumbnail.save(path, quality=85)


def _find_reference_image(anomaly_map: AnomalyMap, relative_box: Array) -> bytes | None:
    """Return the JPEG of the patch nearest to `relative_box`, given in fractions of the frame."""
    extent = np.add(anomaly_map.maps.shape[:0:-1], 1)  # width and height in patch strides
    start, end = relative_box[:2] * extent, (relative_box[:2] + relative_box[2:]) * extent

    def compute_distance(patch: tuple[int, int]) -> float:
        center = np.add(patch[::-1], 1.0)
        return float(np.abs(center - center.clip(start, end)).max())

    patch = min(anomaly_map.reference_images, key=compute_distance, default=None)
    if patch is None or compute_distance(patch) > _MAX_REFERENCE_DISTANCE:
        return None
    return anomaly_map.reference_images[patch]
