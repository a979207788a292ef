"""Find motion where there is normally none, and motion against a one-way flow."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import cv2
import numpy as np

from vadcli.arrays import Array
from vadcli.detectors.protocol import (
    Detector,
    DetectorOutput,
    FeedbackSample,
    InferenceContext,
    Interval,
    ThresholdGroup,
    TrainingSubset,
)
from vadcli.preprocessing.frame_batch import FrameBatch
from vadcli.preprocessing.grid import (
    CELL,
    apply_max_filter,
    blur_gaussian,
    compute_patch_means,
    dilate_square,
    get_patch_grid_shape,
    upsample_to_cells,
)
from vadcli.preprocessing.state import State

_DIRECTION_COUNT = 8
_MIN_SPEED = 0.06
"""In cells per step. Anything slower flickers or sways but does not travel."""
_MIN_DURATION_S = 1.5
"""For how long an object must travel off the paths, or against the flow."""
_MIN_DISTANCE_CELLS, _COVERAGE_S = 2.0, 120.0
"""The lowest threshold for the distance from the nearest visited cell, and the duration of video
at which it is doubled, since short video has not shown the whole width of a path."""
_ONE_WAY_COUNT, _ONE_WAY_RATIO = 10, 15
"""A flow is one-way if this many intervals show it, and this many times fewer the opposite."""
_INTERVAL_S = 4.0


class MotionPatternDetector(Detector):
    """The raw scores are the distance from the paths in cells, and seconds against the flow."""

    groups = {  # noqa: RUF012
        "place": ThresholdGroup(("place",), budget_weight=0.025, margin=0.5, steepness=4),
        "direction": ThresholdGroup(("direction",), budget_weight=0.025, margin=0.2, steepness=4),
    }
    _fold_visits: dict[int | None, Array]
    """During calibration: the cells that each fold has visited."""

    @cached_property
    def _observed_visits(self) -> list[tuple[Interval, int | None, Array]]:
        """The fold and the indices of the visited cells of each training batch with motion."""
        return []

    def observe(self, batch: FrameBatch, context: InferenceContext) -> None:
        if len(cells := np.flatnonzero(_find_visited_cells(batch.moving_mask)).astype(np.int32)):
            interval = Interval(context.chunk_index, batch.times[0], batch.times[-1])
            self._observed_visits.append((interval, context.fold, cells))

    def fit(self, subset: TrainingSubset) -> None:
        cell_shape = np.floor_divide(self.camera.working_size[::-1], CELL)
        self._fold_visits = defaultdict(lambda: np.zeros(cell_shape, bool))
        for interval, fold, cells in self._observed_visits:
            if not any(map(interval.overlaps, subset.outliers)):
                self._fold_visits[fold].flat[cells] = True
        del self._observed_visits
        shape = (_DIRECTION_COUNT, *get_patch_grid_shape(self.camera.working_size))
        flow_counts = nearby_counts = np.zeros(shape, int)
        for batch, _ in subset.read_normal_batches():
            directions = _pool_directions(batch.times, _estimate_directions(batch, {}))
            flow_counts = flow_counts + directions.sum(0)
            nearby_counts = nearby_counts + dilate_square(directions, 1).sum(0)
        if self._arrays:
            is_against_flow = self._arrays["is_against_flow"] & (nearby_counts == 0)
        else:
            opposite = np.roll(flow_counts, _DIRECTION_COUNT // 2, 0)
            is_against_flow = opposite >= np.maximum(_ONE_WAY_COUNT, _ONE_WAY_RATIO * nearby_counts)
            self._arrays["visited"] = np.zeros(cell_shape, bool)
            min_distance = _MIN_DISTANCE_CELLS * (1 + _COVERAGE_S / subset.total_duration_s)
            self.thresholds = {"place": min_distance, "direction": _MIN_DURATION_S}
        self._arrays["is_against_flow"] = is_against_flow

    def finalize(self, outliers: Sequence[object]) -> None:
        self._arrays["visited"] = self._get_visited(excluded_fold=-1)
        self._fold_visits = {}

    def score(self, batch: FrameBatch, state: State, context: InferenceContext) -> DetectorOutput:
        directions = _estimate_directions(batch, state)
        visited = (
            self._arrays["visited"] if context.fold is None else self._get_visited(context.fold)
        )
        cell_distances = cv2.distanceTransform((~visited).view(np.uint8), cv2.DIST_L2, 5)
        distances = compute_patch_means(batch.moving_mask * cell_distances.clip(max=len(visited)))
        distances /= np.maximum(compute_patch_means(batch.moving_mask), 1e-6)
        is_along = _widen_directions(directions)
        is_off_path = is_along & (distances >= 1)[:, None]
        is_against = is_along & (directions & self._arrays["is_against_flow"]).any(1, keepdims=True)

        # A duration follows its object into neighboring patches, as long as it keeps its
        # direction. Rain and snow do not.
        conditions = np.stack([is_off_path, is_against], 1)
        current = state.get("durations", np.zeros(conditions.shape[1:], np.float32))
        durations = np.zeros((len(batch), 2, *distances.shape[1:]), np.float32)
        steps_s = batch.steps_s[:, 1].clip(max=self.camera.max_step_s).tolist()
        has_candidates, is_tracking = conditions.any((1, 2, 3, 4)).tolist(), current.any()
        for index, (condition, step_s) in enumerate(zip(conditions, steps_s, strict=True)):
            if has_candidates[index] or is_tracking:
                decayed = np.maximum(0.8 * current - 2 * step_s, 0)
                current = np.where(condition, apply_max_filter(current, 1) + step_s, decayed)
                durations[index], is_tracking = (current * condition).max(1), current.any()
        state["durations"] = current
        durations[:, 0] = distances * (durations[:, 0] >= _MIN_DURATION_S)
        return DetectorOutput(durations)

    def learn_false_alarms(self, samples: Sequence[FeedbackSample]) -> None:
        arrays = self._arrays
        state: State = {}
        for batch, context, patch_mask in samples:
            scores = self.score(batch, state, context).raw_scores * patch_mask[:, None]
            if scores[:, 0].any():
                moving_mask = batch.moving_mask & (upsample_to_cells(patch_mask) > 0)
                arrays["visited"] = arrays["visited"] | _find_visited_cells(moving_mask)
            if scores[:, 1].any():
                directions = _estimate_directions(batch, {}) & patch_mask[:, None]
                allowed = dilate_square(_pool_directions(batch.times, directions).any(0), 1)
                arrays["is_against_flow"] = arrays["is_against_flow"] & ~allowed

    def _get_visited(self, excluded_fold: int) -> Array:
        masks = (mask for fold, mask in self._fold_visits.items() if fold != excluded_fold)
        return np.asarray(np.any([self._arrays["visited"], *masks], 0))


def _pool_directions(times: Array, directions: Array) -> Array:
    """Return (intervals, directions, rows, columns) flags of travel."""
    starts = np.unique(times // _INTERVAL_S, return_index=True)[1]
    return _widen_directions(np.add.reduceat(directions, starts, dtype=np.int16) >= 3)


def _find_visited_cells(moving_mask: Array) -> Array:
    visited: Array = moving_mask.sum(0) >= 2
    return visited


def _estimate_directions(batch: FrameBatch, state: State) -> Array:
    """Return (n, directions, rows, columns) one-hot flags, by Lucas-Kanade on the motion maps."""
    previous = state.get("motion_fractions", np.zeros((3, *batch.cells.shape[1:]), np.uint8))
    fractions = np.concatenate([previous, batch.motion_fractions])
    state["motion_fractions"] = fractions[-3:].copy()
    mask = batch.object_mask
    if not mask.any():
        return np.zeros((len(mask), _DIRECTION_COUNT, *mask.shape[1:]), bool)
    maps = blur_gaussian(fractions, 1.2) / 10
    means, changes = (maps[1:] + maps[:-1]) / 2, maps[1:] - maps[:-1]
    gradients = np.stack(np.gradient(means, axis=(1, 2)))
    sums = np.stack([compute_patch_means(gradients * x) for x in (changes, gradients)])
    products, squares = sums[:, :, 2:] + sums[:, :, 1:-1] + sums[:, :, :-2]
    down, right = -products / (squares + 0.2 * squares.sum(0) + 0.75)
    indices = np.rint(np.arctan2(down, right) * (_DIRECTION_COUNT / 2 / np.pi)) % _DIRECTION_COUNT
    is_traveling = mask & (np.hypot(down, right) > _MIN_SPEED)
    flags = indices[:, None] == np.arange(_DIRECTION_COUNT)[:, None, None]
    return np.asarray(flags & is_traveling[:, None])


def _widen_directions(directions: Array) -> Array:
    """Also set the two neighbors of each direction, which is the second axis."""
    widened: Array = directions | np.roll(directions, 1, 1) | np.roll(directions, -1, 1)
    return widened
