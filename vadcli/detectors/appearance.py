"""Find objects and scenes that look unlike anything in the normal video."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import cv2
import numpy as np

from vadcli.arrays import Array, Size
from vadcli.detectors.appearance_model import AppearanceModel, AppearanceSettings
from vadcli.detectors.filters import filter_moving_peaks
from vadcli.detectors.protocol import (
    Detector,
    DetectorOutput,
    FeedbackSample,
    InferenceContext,
    Interval,
    ThresholdGroup,
    TrainingSubset,
)
from vadcli.detectors.timestamp_overlay import locate_timestamp_overlay
from vadcli.preprocessing.frame_batch import FrameBatch
from vadcli.preprocessing.grid import PATCH, STRIDE, apply_max_filter, get_patch_grid_shape
from vadcli.preprocessing.illumination import (
    apply_illumination_change,
    estimate_illumination_change,
)
from vadcli.preprocessing.sampling import REFRESH_INTERVAL_S, CameraProfile
from vadcli.preprocessing.state import TIME_TOLERANCE_S, State, fill_forward, gather_history

if TYPE_CHECKING:
    from vadcli.detectors.appearance_trainer import AppearanceTrainer

_TYPES = ("novel", "lingering", "changed")
_MEDIAN_COUNT = 5
"""The number of color samples over which distances are filtered."""
_MEDIAN_RADIUS = 2
"""The number of grid positions that an object may move between color samples."""
_SUSTAINED_LAGS_S, _SUSTAINED_BONUS = (0.0, 2.0, 4.0, 6.0), 0.3
"""A distance that has also held at these earlier times counts this much more, once there is enough
video to know how long people normally stay."""
_PERSISTENCE_S = 270.0
"""After this long, an object that is still there becomes background for the frame score."""
_CHANGE_RATIO = 1.5
"""A position has changed if its distance has grown by this factor."""
_MAX_OBJECT_FRACTION = 0.2
"""The largest fraction of the view that an object or a person covers."""
_FOREGROUND_LEVELS = 14
"""Gray levels by which the cells of an object differ from the background."""
_MIN_DETAIL_SCORE = 0.4
"""The score from which outlines, reference images and persistent scores are computed."""
_UNFAMILIAR_VIEW_S = 60.0
"""A warning is given once most of the view has been unfamiliar for this long."""


class AppearanceDetector(Detector):
    """The raw scores are distances: their median for any object, and their minimum over time for
    a stationary one. The minimum ignores passers-by, so its threshold is lower in a busy scene."""

    settings: AppearanceSettings
    groups = {  # noqa: RUF012
        "novel": ThresholdGroup(_TYPES, budget_weight=0.2, margin=0.05, steepness=None),
        "stationary": ThresholdGroup(_TYPES, budget_weight=0.6, margin=0.08, steepness=None),
    }

    def __init__(
        self, camera: CameraProfile, arrays: Mapping[str, Array], settings: AppearanceSettings
    ) -> None:
        super().__init__(camera, {}, settings)
        self.model = AppearanceModel(settings, arrays, self.device)
        self.color_size = Size(settings.width, settings.height)
        self._lags_s = camera.color_interval_s * np.arange(_MEDIAN_COUNT)
        # A color sample stands for the steps after it, which adds one step on average.
        self.delay_s = float(self._lags_s.mean()) + (camera.color_interval_s - camera.step_s) / 2
        self._patch_starts = [
            _find_patch_starts(*counts)
            for counts in zip(
                settings.grid_shape, get_patch_grid_shape(camera.working_size), strict=True
            )
        ]

    def get_arrays(self) -> dict[str, Array]:
        return self.model.get_arrays()

    def to(self, device: str) -> None:
        if device != self.device:
            super().to(device)
            self.model = AppearanceModel(self.settings, self.model.arrays, device)

    def extract_features(self, batch: FrameBatch) -> FrameBatch:
        """This needs no state, so it can run ahead of `score` in other threads."""
        return replace(batch, embeddings=self.model.embed(batch.color_images))

    def observe(self, batch: FrameBatch, context: InferenceContext) -> None:
        self._trainer.builder.add(batch, context.fold or 0, context.chunk_index)

    def fit(self, subset: TrainingSubset) -> None:
        noise_distance = self._trainer.fit(subset.total_duration_s)
        self._load_trained_arrays()
        self.thresholds = self.thresholds or dict.fromkeys(self.groups, noise_distance)

    def finalize(self, outliers: Sequence[Interval]) -> None:
        self._trainer.finalize(outliers)
        self._load_trained_arrays()
        del self._trainer

    def score(self, batch: FrameBatch, state: State, context: InferenceContext) -> DetectorOutput:
        times, lags_s = batch.times, self._lags_s
        color_distances = (
            self.model.compute_distances(batch.embeddings)
            if context.fold is None
            else self._trainer.compute_distances(batch.embeddings, context.fold)
        )
        distances = fill_forward(state, "latest_distances", batch.has_color, color_distances)
        history = gather_history(state, "distances", times, distances, lags_s)
        persistent_levels, lowest_levels = _track_levels(state, times, history.min(0))
        if (overlay_mask := locate_timestamp_overlay(batch, state)).any():
            history *= _resize_maps(overlay_mask, self.settings.grid_shape) == 0
        is_persistent = history < _CHANGE_RATIO * persistent_levels
        new_history = history * ~is_persistent
        novel, stationary = filter_moving_peaks(new_history, _MEDIAN_RADIUS), new_history.min(0)
        elapsed_s = times - state.setdefault("start_time", float(times[0])) + TIME_TOLERANCE_S
        sustained = gather_history(state, "stationary", times, stationary, _SUSTAINED_LAGS_S).min(0)
        stationary[elapsed_s < self.delay_s] = sustained[elapsed_s < _SUSTAINED_LAGS_S[-1]] = 0
        weight = 1 + _SUSTAINED_BONUS * self.model.confidence
        raw_scores = self._pool_to_patches(
            np.stack([novel, np.maximum(stationary, weight * sustained)], 1)
        )
        if context.fold is not None:
            return DetectorOutput(raw_scores)

        thresholds = np.array([self.thresholds[name] for name in self.groups], np.float32)
        is_unfamiliar = np.median(history[_MEDIAN_COUNT // 2], (1, 2)) > 0.9 * min(
            self.thresholds.values()
        )
        raw_scores[is_unfamiliar] = raw_scores[is_unfamiliar].clip(
            max=0.99 * thresholds[:, None, None]
        )
        for time, flag in zip(times.tolist(), is_unfamiliar.tolist(), strict=True):
            if not flag or "familiar_time" not in state:
                state["familiar_time"] = time
            elif time - state["familiar_time"] >= _UNFAMILIAR_VIEW_S:
                state["was_unfamiliar"] = True

        # An object is stationary if its distance is stable and nothing moves there.
        is_moving = gather_history(state, "moving", times, batch.object_mask, lags_s).mean(0) > 0.5
        novel_peaks, stationary_peaks = (
            apply_max_filter(self._pool_to_patches(x), 1) for x in (novel, stationary)
        )
        is_stationary = (_CHANGE_RATIO * stationary_peaks > novel_peaks) & ~is_moving
        arrivals = self._pool_to_patches(stationary * (stationary > _CHANGE_RATIO * lowest_levels))
        extents = (stationary > 0.7 * stationary.max((1, 2), keepdims=True)).mean((1, 2))
        is_object = (apply_max_filter(arrivals, 1) >= stationary_peaks) & (
            extents[:, None, None] <= _MAX_OBJECT_FRACTION
        )
        type_indices = np.where(is_stationary, np.where(is_object, 1, 2), 0).astype(np.uint8)

        group_name = min(self.groups, key=self.thresholds.__getitem__)
        persistent = self._pool_to_patches((history * is_persistent)[_MEDIAN_COUNT // 2])
        persistent_scores = self.normalize(group_name, weight * persistent)
        persistent_scores *= (persistent_scores >= _MIN_DETAIL_SCORE) & ~is_unfamiliar[
            :, None, None
        ]
        foreground_mask, reference_indices = self._describe_objects(
            batch, state, context, self.normalize(group_name, weight * color_distances)
        )
        return DetectorOutput(
            raw_scores,
            np.stack([type_indices] * 2, 1),
            foreground_mask,
            persistent_scores,
            reference_indices,
        )

    def get_warnings(self, state: State) -> list[str]:
        message = (
            "most of the view is unfamiliar, as after a change of season, so only motion is "
            "scored reliably; add recent normal video: vad train --from MODEL --normal DIR"
        )
        return [message] if state.get("was_unfamiliar") else []

    def learn_false_alarms(self, samples: Sequence[FeedbackSample]) -> None:
        embeddings = np.concatenate([batch.embeddings for batch, _, _ in samples])
        masks = np.concatenate([mask[batch.has_color] for batch, _, mask in samples])
        # The border is included, since an object's distance spreads over its neighborhood.
        masks = (
            _resize_maps(apply_max_filter(masks.view(np.uint8), 1), self.settings.grid_shape) > 0
        )
        if (rows := masks.any((1, 2))).any():
            self._trainer.add_embeddings(embeddings[rows], masks[rows])
            self._load_trained_arrays()
            del self._trainer

    @cached_property
    def _trainer(self) -> "AppearanceTrainer":
        from vadcli.detectors.appearance_trainer import AppearanceTrainer  # imports torch

        return AppearanceTrainer(self.model)

    def _load_trained_arrays(self) -> None:
        self.model = AppearanceModel(self.settings, dict(self._trainer.arrays), self.device)

    def _describe_objects(
        self, batch: FrameBatch, state: State, context: InferenceContext, scores: Array
    ) -> list[Array]:
        """Return the foreground cells and reference image indices, from the color samples."""
        cell_shape, rows = batch.cells.shape[1:], np.flatnonzero(batch.has_color)
        masks = np.zeros((len(rows), *cell_shape), bool)
        indices = np.full((len(rows), *map(len, self._patch_starts)), -1, np.int16)
        for index in np.flatnonzero(scores.max((1, 2), initial=0) >= _MIN_DETAIL_SCORE):
            row, backgrounds = rows[index : index + 1], context.backgrounds
            view_index = backgrounds.find_nearest(batch.bandpass_maps[row], batch.gains[row])[0]
            view, levels = (
                x.astype(np.uint8) for x in (backgrounds.views[view_index], batch.levels[row[0]])
            )
            change = estimate_illumination_change(levels, view, cell_shape[0] // 3 | 1)
            difference = cv2.absdiff(apply_illumination_change(levels, change), view)
            peaks = apply_max_filter(scores[index], _MEDIAN_RADIUS)
            fractions = scores[index] / np.maximum(peaks, 1e-6) * (peaks >= _MIN_DETAIL_SCORE)
            fractions = cv2.resize(fractions, cell_shape[::-1])
            # An object may differ only in color, so its center is always included.
            masks[index] = ((fractions > 0.1) & (difference > _FOREGROUND_LEVELS)) | (
                fractions > 0.8
            )
            nearest = self.model.find_reference_images(batch.embeddings[index])
            indices[index] = nearest[np.ix_(*self._patch_starts)]
        return [
            gather_history(
                state,
                name,
                batch.times,
                fill_forward(state, f"latest_{name}", batch.has_color, values),
                [self._lags_s.mean()],
            )[0]
            for name, values in (("foreground", masks), ("references", indices))
        ]

    def _pool_to_patches(self, maps: Array) -> Array:
        """Give each patch the maximum of the grid positions that are nearest to it."""
        rows = np.maximum.reduceat(maps, self._patch_starts[0], -2)
        return np.maximum.reduceat(rows, self._patch_starts[1], -1)


def _track_levels(state: State, times: Array, distances: Array) -> tuple[Array, Array]:
    """Return per position the distance that has persisted for minutes, and the lowest recent one.

    The first comes from snapshots at fixed times, of which a few may be low because of occlusion.
    """
    occluded_count = 3
    count = round(_PERSISTENCE_S / REFRESH_INTERVAL_S) + occluded_count + 1
    snapshots, minima = (state.get(name, distances[:0]) for name in ("snapshots", "minima"))
    ticks = np.floor((times + TIME_TOLERANCE_S) / REFRESH_INTERVAL_S).astype(int)
    persistent, lowest = np.zeros_like(distances), np.zeros_like(distances)
    for tick, first, size in zip(
        *np.unique(ticks, return_index=True, return_counts=True), strict=True
    ):
        rows = slice(first, first + size)
        new_count = min(tick - state.get("snapshot_tick", tick - 1), occluded_count + 1)
        new = np.repeat(distances[first : first + 1], new_count, 0)
        snapshots = state["snapshots"] = np.concatenate([snapshots, new])[-count:]
        state["snapshot_tick"] = int(tick)
        minima = state["minima"] = np.concatenate([minima, new])[-count:]
        lowest[rows] = np.minimum(minima.min(0), np.minimum.accumulate(distances[rows]))
        minima[-1] = np.minimum(minima[-1], distances[rows].min(0))
        if (rank := len(snapshots) - count + occluded_count) >= 0:
            persistent[rows] = np.sort(snapshots, 0)[rank]
    return persistent, lowest


def _resize_maps(maps: Array, shape: tuple[int, int]) -> Array:
    resized = [cv2.resize(x.astype("f4"), shape[::-1], interpolation=cv2.INTER_AREA) for x in maps]
    return np.reshape(resized, (-1, *shape))


def _find_patch_starts(position_count: int, patch_count: int) -> Array:
    """Return, along one axis, the first grid position that belongs to each patch."""
    length = (patch_count - 1) * STRIDE + PATCH
    borders = (np.arange(patch_count) * STRIDE + (PATCH - STRIDE) / 2) / length
    starts: Array = np.minimum(np.rint(borders * position_count), position_count - 1).astype(int)
    starts[0] = 0
    return starts
