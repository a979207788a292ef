"""The scorer's output types, which are also what stored results are read as."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from vadcli.arrays import Array

REASONS = {
    "fast": "too fast",
    "unfamiliar": "unfamiliar object",
    "novel": "unfamiliar object",
    "unusual": "unusual",
    "place": "where nobody goes",
    "direction": "wrong direction",
    "hour": "unusual hour",
    "lingering": "object left or person down",
    "changed": "looks different",
    "covered": "camera covered",
    "blinded": "camera blinded",
    "defocused": "camera defocused",
    "turned": "camera turned",
    "frozen": "camera frozen",
}
"""The user-facing reason for each anomaly type."""

TAMPER_TYPES = ("covered", "blinded", "defocused", "turned", "frozen")
"""The types that concern the camera, not an object in its view."""
APPEARANCE_TYPES = ("lingering", "changed", "novel")
STATIONARY_TYPES = ("lingering", "changed")
"""The types whose scores move to `AnomalyMap.persistent_scores` after some minutes."""
REASON_WEIGHTS = {"place": 3, "direction": 3, "lingering": 3, "changed": 3, "hour": 2, "novel": 0.5}
"""The priority of each type when a reason is selected; 1 if it is not listed.

The motion networks also respond to an object that is in an unusual position or lies still, but
cannot identify the cause. The specific types can, but their scores rise later.
"""

MAP_STEPS = 256
"""Patch scores are quantized to multiples of 1 / MAP_STEPS."""


def quantize_scores(maps: Array) -> Array:
    """Round to the stored precision, so that stored maps give the same events as fresh ones."""
    steps: Array = np.rint(maps * np.float32(MAP_STEPS), dtype=np.float32)
    return steps / MAP_STEPS


class AnomalyMap(NamedTuple):
    """The scores of one frame window."""

    frame: int
    time: float
    score: float
    maps: Array
    """(anomaly types, rows, columns) patch scores, registered to the training view."""
    foreground_mask: Array
    """(cell rows, cell columns) boolean mask of moving and stationary foreground."""
    is_segment_start: bool = False
    """Whether this is the first window of a continuous segment of video."""
    offset: tuple[float, float] = (0.0, 0.0)
    """The (x, y) displacement of the training view in the frame, as fractions of the frame size."""
    reference_images: Mapping[tuple[int, int], bytes] = {}
    """The most similar training image as JPEG, for some (row, column) patches."""
    persistent_scores: Array | None = None
    """(rows, columns) patch scores of stationary objects that have left `maps` and `score` but
    are still in view, quantized like `maps`. None if all are 0."""


class ScoredFrame(NamedTuple):
    frame: int
    time: float
    score: float
    anomaly_map: AnomalyMap | None
    """The map nearest in time. None if the frame is unscored or `Result.iterate_rows` omits it."""


def has_persistent_object(anomaly_map: AnomalyMap | None, threshold: float) -> bool:
    if anomaly_map is None or anomaly_map.persistent_scores is None:
        return False
    return bool(anomaly_map.persistent_scores.max() >= threshold)
