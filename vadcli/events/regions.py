"""Regions of an anomaly map: each object's patches, score, anomaly type and box."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from vadcli.arrays import Array, Box, Size
from vadcli.events.anomaly_map import REASON_WEIGHTS, TAMPER_TYPES, AnomalyMap
from vadcli.events.boxes import compute_bounding_box, compute_cell_scores, find_scored_boxes
from vadcli.preprocessing.grid import dilate_square, upsample_to_cells

_HYSTERESIS_FRACTION = 0.7
"""A region extends over connected patches that reach this fraction of the threshold."""
_BOX_SCORE_FRACTION = 0.6
"""A region's box covers the objects that reach this fraction of the region's score."""


class Region(NamedTuple):
    anomaly_map: AnomalyMap
    patches: Array
    """(rows, columns) boolean mask."""
    score: float
    type_index: int
    """The channel of the anomaly type that best explains the region."""

    @property
    def center(self) -> Array:
        """The mean (row, column) of the patches."""
        center: Array = np.argwhere(self.patches).mean(0)
        return center

    def compute_box(self, size: Size) -> Box:
        """Return the object's bounding box in an unregistered frame of `size`."""
        cell_scores = compute_cell_scores(self.anomaly_map, self.patches)
        threshold = max(_BOX_SCORE_FRACTION * self.score, 1e-6)
        boxes = [scored.box for scored in find_scored_boxes(cell_scores, threshold, size)] or [
            compute_bounding_box(upsample_to_cells(self.patches.astype(np.float32)) >= 0.5, size)
        ]
        corners = np.array([(x, y, x + width, y + height) for x, y, width, height in boxes])
        shift = np.rint(np.multiply(self.anomaly_map.offset, size)).astype(int)
        left, top = (corners[:, :2].min(0) + shift).clip(0, np.subtract(size, 1)).tolist()
        right, bottom = (corners[:, 2:].max(0) + shift).clip((left + 1, top + 1), size).tolist()
        return Box(left, top, right - left, bottom - top)


def scale_to_frame_score(anomaly_map: AnomalyMap) -> Array:
    """Return `anomaly_map.maps` scaled so that their maximum is `anomaly_map.score`."""
    maps = anomaly_map.maps.astype(np.float32)
    maps *= anomaly_map.score / max(float(maps.max()), 1e-9)
    return maps


class RegionFinder:
    def __init__(self, anomaly_types: Sequence[str], threshold: float) -> None:
        self._threshold, self._is_tamper = threshold, np.isin(anomaly_types, TAMPER_TYPES)
        self._weights = np.array([REASON_WEIGHTS.get(name, 1) for name in anomaly_types])

    def __call__(self, anomaly_map: AnomalyMap) -> list[Region]:
        """Return the regions that reach the threshold, highest score first.

        The map nearest to an anomalous frame may be just under the threshold, so the peak is a
        region unless all scores are 0. All tampering is one region.
        """
        maps = scale_to_frame_score(anomaly_map)
        threshold = min(self._threshold, float(maps.max()))
        if threshold <= 0:
            return []
        tamper_scores = maps[self._is_tamper].max(0, initial=0)
        object_scores = maps[~self._is_tamper].max(0, initial=0)
        _, labels = cv2.connectedComponents(
            (object_scores >= _HYSTERESIS_FRACTION * threshold).view(np.uint8)
        )
        regions = [
            self.create_region(anomaly_map, labels == label)
            for label in np.unique(labels[object_scores >= threshold])
        ]
        if tamper_scores.max() >= threshold:
            tamper_map = anomaly_map._replace(
                maps=maps * self._is_tamper[:, None, None],
                score=float(tamper_scores.max()),
                foreground_mask=np.ones_like(anomaly_map.foreground_mask),
                offset=(0, 0),
            )
            type_index = int(tamper_map.maps.max((1, 2)).argmax())
            patches = tamper_scores >= threshold
            regions.append(Region(tamper_map, patches, tamper_map.score, type_index))
        return sorted(regions, key=lambda region: -region.score)

    def create_region(self, anomaly_map: AnomalyMap, patches: Array) -> Region:
        """Return the region of the object in the boolean mask `patches`."""
        maps = scale_to_frame_score(anomaly_map) * ~self._is_tamper[:, None, None]
        score, peaks = float(maps[:, patches].max()), maps[:, dilate_square(patches, 1)].max(1)
        weights = np.where(peaks >= min(self._threshold, score), self._weights, 0)
        type_index = int(np.where(weights == weights.max(), peaks, 0).argmax())
        if anomaly_map.maps[self._is_tamper].any():
            anomaly_map = anomaly_map._replace(maps=maps, score=float(maps.max()))
        return Region(anomaly_map, patches, score, type_index)
