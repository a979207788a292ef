"""From patch scores to cell scores and bounding boxes of the objects that caused them."""

from typing import NamedTuple

import cv2
import numpy as np

from vadcli.arrays import Array, Box, Size
from vadcli.events.anomaly_map import AnomalyMap
from vadcli.preprocessing.grid import apply_max_filter, upsample_to_cells

_PEAK_RADIUS_CELLS = 4
"""The radius within which a cell's local peak score is taken."""
_MIN_PEAK_FRACTION = 0.45
"""A foreground cell with this fraction of its local peak belongs to the peak's object."""
_MIN_BOX_CELLS = 5
"""A smaller box beside a larger one is dropped: typically a pedestrian's foot in the same patch."""


class ScoredBox(NamedTuple):
    box: Box
    score: float


def compute_cell_scores(anomaly_map: AnomalyMap, patches: Array | None = None) -> Array:
    """Return (cell rows, cell columns) scores: 0 in the background, at most `anomaly_map.score`.

    The boolean mask `patches` restricts them to one region. All cells of an object get the same
    score, so that a threshold keeps or drops the object as a whole.
    """
    scores = anomaly_map.maps.max(0).astype(np.float32)
    scores *= anomaly_map.score / np.maximum(scores.max(), 1e-6)
    if patches is not None:
        scores *= patches
    kernel = np.ones((3, 3), np.uint8)
    foreground_mask = cv2.morphologyEx(
        anomaly_map.foreground_mask.view(np.uint8), cv2.MORPH_CLOSE, kernel
    )
    cell_scores = upsample_to_cells(scores) * foreground_mask
    peaks = apply_max_filter(cell_scores, _PEAK_RADIUS_CELLS)
    object_scores = np.where(cell_scores >= _MIN_PEAK_FRACTION * peaks, peaks, cell_scores / 2)
    scaled: Array = object_scores * np.float32(scores.max() / max(object_scores.max(), 1e-6))
    return scaled


def find_scored_boxes(cell_scores: Array, threshold: float, size: Size) -> list[ScoredBox]:
    """Return the objects that reach `threshold`, highest score first, in an image of `size`."""
    mask = cell_scores >= threshold
    # Dilation connects the parts of one object, such as a rider and the wheels.
    label_count, labels = cv2.connectedComponents(apply_max_filter(mask.view(np.uint8), 1))
    components = [(labels == label) & mask for label in range(1, label_count)]
    boxes = [
        ScoredBox(compute_bounding_box(component, size), float(cell_scores[component].max()))
        for component in components
    ]
    min_area = min(
        _MIN_BOX_CELLS * size.width * size.height / cell_scores.size,
        max((scored.box.area for scored in boxes), default=0),
    )
    boxes = [scored for scored in boxes if scored.box.area >= min_area]
    return sorted(boxes, key=lambda scored: (-scored.score, -scored.box.area))


def compute_bounding_box(cell_mask: Array, size: Size) -> Box:
    """Return the box around the true cells of `cell_mask`, in an image of `size`."""
    x, y, width, height = cv2.boundingRect(cell_mask.view(np.uint8))
    x_scale, y_scale = size.width / cell_mask.shape[1], size.height / cell_mask.shape[0]
    left, top = round(x * x_scale), round(y * y_scale)
    right, bottom = round((x + width) * x_scale), round((y + height) * y_scale)
    return Box(left, top, right - left, bottom - top)
