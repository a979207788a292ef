"""The region of interest: watched and ignored zones, and skipped reasons."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Self

import cv2
import numpy as np

from vadcli.arrays import Array, Box, Size, find_true_ranges
from vadcli.errors import UsageError, VadError
from vadcli.events.anomaly_map import (
    REASON_WEIGHTS,
    REASONS,
    STATIONARY_TYPES,
    TAMPER_TYPES,
    AnomalyMap,
    ScoredFrame,
)
from vadcli.files import StrPath
from vadcli.preprocessing.grid import (
    CELL,
    apply_max_filter,
    compute_patch_means,
    compute_working_size,
    get_patch_grid_shape,
    has_same_aspect_ratio,
)
from vadcli.video.images import open_image

Zone = tuple[int, int, int, int] | StrPath
"""A rectangle (x, y, width, height) in pixels, or the path of a mask that is white in the zone."""
_MIN_WATCHED_FRACTION = 0.85
"""A patch counts if this fraction of its foreground is watched. The rest may cause its score."""
_SKIPPED_TYPE_WEIGHT = 1.5
"""The bias toward a skipped reason, since an object's reason varies from frame to frame."""


@dataclass(frozen=True)
class RoiConfig:
    size: Size
    """The frame size of the training video. Zones are in its pixels."""
    watch: tuple[Box, ...] = ()
    ignore: tuple[Box, ...] = ()
    skip: tuple[str, ...] = ()

    @property
    def has_zones(self) -> bool:
        return bool(self.watch or self.ignore)

    @property
    def grid_shape(self) -> tuple[int, int]:
        """The (rows, columns) of the patch maps to which the zones apply."""
        return get_patch_grid_shape(compute_working_size(self.size))

    def with_overrides(
        self,
        watch: Sequence[Zone] | None = None,
        ignore: Sequence[Zone] | None = None,
        skip: Sequence[str] | None = None,
    ) -> Self:
        """Return a validated copy in which each argument that is not None replaces its field."""
        roi = replace(
            self,
            watch=self.watch if watch is None else self._convert_zones(watch),
            ignore=self.ignore if ignore is None else self._convert_zones(ignore),
            skip=self.skip if skip is None else validate_reasons(skip),
        )
        if roi.has_zones and not roi.compute_cell_mask().any():
            raise UsageError("--watch and --ignore leave nothing of the frame to watch")
        return roi

    def compute_cell_mask(self) -> Array:
        """Return the mask of cells mostly inside `watch` (if not empty) and outside `ignore`."""
        pixel_mask = np.full(self.size[::-1], not self.watch)
        for boxes, is_watched in ((self.watch, True), (self.ignore, False)):
            for x, y, width, height in boxes:
                pixel_mask[y : y + height, x : x + width] = is_watched
        return self._downsample_mask(pixel_mask)

    def _downsample_mask(self, pixel_mask: Array) -> Array:
        cell_counts = [length // CELL for length in compute_working_size(self.size)]
        levels = cv2.resize(pixel_mask * np.uint8(255), cell_counts, interpolation=cv2.INTER_AREA)
        return levels > 127

    def _convert_zones(self, zones: Iterable[Zone]) -> tuple[Box, ...]:
        boxes, size = [], self.size
        for zone in zones:
            if not isinstance(zone, tuple):
                boxes += convert_mask_to_boxes(
                    self._downsample_mask(_read_mask(Path(zone), size)), size
                )
                continue
            x, y, width, height = zone
            if min(x, y) < 0 or min(width, height) < 1 or x >= size.width or y >= size.height:
                raise UsageError(f"the zone {x},{y},{width},{height} is not in the {size} frame")
            boxes.append(Box(*zone))
        return tuple(boxes)


class RoiFilter:
    """Removes from anomaly maps what the ROI excludes. A smaller zone never raises a score."""

    def __init__(self, roi: RoiConfig, anomaly_types: Sequence[str]) -> None:
        self._watched_cells = roi.compute_cell_mask() if roi.has_zones else None
        is_enabled = {name: REASONS[name] not in roi.skip for name in anomaly_types}
        weights = [REASON_WEIGHTS.get(name, 1) for name in anomaly_types]
        # These broadcast against (anomaly types, rows, columns).
        self._is_enabled = np.array([is_enabled[name] for name in anomaly_types])[:, None, None]
        self._is_tamper = np.isin(anomaly_types, TAMPER_TYPES)[:, None, None]
        self._weights = np.array(weights)[:, None, None]
        # Persistent scores have no type. They only extend events, so they are needed as long as
        # any stationary type can start one.
        stationary_flags = [is_enabled[name] for name in STATIONARY_TYPES if name in is_enabled]
        self._skips_persistent = bool(stationary_flags) and not any(stationary_flags)
        self._cached_pair: tuple[AnomalyMap, AnomalyMap] | None = None
        self.is_passthrough = not roi.has_zones and all(is_enabled.values())

    def filter_row(self, row: ScoredFrame) -> ScoredFrame:
        """Return `row` with its map filtered and its score scaled accordingly."""
        if self.is_passthrough or not (unfiltered := row.anomaly_map):
            return row
        filtered = self(unfiltered)
        score = round(row.score * filtered.score / (unfiltered.score or 1), 4)
        return ScoredFrame(row.frame, row.time, score, filtered)

    def __call__(self, anomaly_map: AnomalyMap) -> AnomalyMap:
        """Filter a map. Consecutive calls with the same map return the same object."""
        if self.is_passthrough:
            return anomaly_map
        if not self._cached_pair or self._cached_pair[0] is not anomaly_map:
            filtered = self._filter_scores(self._filter_persistent_scores(anomaly_map))
            self._cached_pair = anomaly_map, filtered
        return self._cached_pair[1]

    def _filter_persistent_scores(self, anomaly_map: AnomalyMap) -> AnomalyMap:
        if (scores := anomaly_map.persistent_scores) is None:
            return anomaly_map
        if self._watched_cells is not None:
            # Any overlap suffices, so that an event at the border of a zone does not end early.
            scores = scores * (compute_patch_means(self._watched_cells) > 0)
        is_removed = self._skips_persistent or not scores.any()
        return anomaly_map._replace(persistent_scores=None if is_removed else scores)

    def _filter_scores(self, anomaly_map: AnomalyMap) -> AnomalyMap:
        if not anomaly_map.score:
            return anomaly_map
        maps, foreground_mask = anomaly_map.maps, anomaly_map.foreground_mask
        if not self._is_enabled.all():
            # Remove all types where a skipped one dominates, or the object would be reported
            # under another reason.
            peaks = np.stack([apply_max_filter(channel, 2) for channel in maps * ~self._is_tamper])
            peaks *= np.where(self._is_enabled, 1, _SKIPPED_TYPE_WEIGHT)
            dominant_types = np.where(peaks >= 1, peaks * self._weights, peaks / 4).argmax(0)
            is_included = self._is_tamper | self._is_enabled[dominant_types, 0, 0]
            maps = maps * self._is_enabled * is_included
        if self._watched_cells is not None:
            watched_area = compute_patch_means(self._watched_cells)
            foreground_area = compute_patch_means(foreground_mask)
            foreground_mask = foreground_mask & self._watched_cells
            watched_fraction = np.where(
                foreground_area > 0,
                compute_patch_means(foreground_mask) / (foreground_area + 1e-9),
                watched_area,
            )
            maps = maps * np.where(
                self._is_tamper, watched_area > 0, watched_fraction >= _MIN_WATCHED_FRACTION
            )
        peak_ratio = float(maps.max()) / max(float(anomaly_map.maps.max()), 1e-9)
        return anomaly_map._replace(
            score=anomaly_map.score * peak_ratio, maps=maps, foreground_mask=foreground_mask
        )


def validate_reasons(reasons: Iterable[str]) -> tuple[str, ...]:
    """Return `reasons` normalized and sorted. An unknown one raises a UsageError."""
    valid_reasons = sorted(set(REASONS.values()))
    normalized = sorted({" ".join(reason.lower().replace("-", " ").split()) for reason in reasons})
    if unknown := [reason for reason in normalized if reason not in valid_reasons]:
        raise UsageError(f"--skip takes one of these, not {unknown[0]}: {', '.join(valid_reasons)}")
    return tuple(normalized)


def convert_mask_to_boxes(cell_mask: Array, size: Size) -> list[Box]:
    """Return the true cells of `cell_mask` as rectangles in an image of `size`."""
    tops, lefts = (
        np.linspace(0, length, cell_count + 1).round().astype(int).tolist()
        for length, cell_count in zip(size[::-1], cell_mask.shape, strict=True)
    )
    changed_rows = np.flatnonzero((cell_mask[1:] != cell_mask[:-1]).any(1)) + 1
    return [
        Box(lefts[first], tops[top], lefts[last + 1] - lefts[first], tops[bottom] - tops[top])
        for top, bottom in pairwise([0, *changed_rows.tolist(), len(cell_mask)])
        for first, last in find_true_ranges(cell_mask[top])
    ]


def _read_mask(path: Path, size: Size) -> Array:
    with open_image(path) as image:
        if not has_same_aspect_ratio(Size(*image.size), size):
            raise VadError(f"{path}: the mask is {Size(*image.size)}, but the video is {size}")
        gray, alpha = np.moveaxis(np.asarray(image.convert("LA").resize(size, 0)), -1, 0)
    pixel_mask: Array = (gray > gray.max() // 2) & (alpha > 127)
    if not pixel_mask.any():
        raise VadError(f"{path}: the mask has no white")
    return pixel_mask
