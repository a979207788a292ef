"""Find activity at a time of day at which that part of the view is always idle."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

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
from vadcli.preprocessing.grid import apply_max_filter, dilate_square, get_patch_grid_shape
from vadcli.preprocessing.sampling import CameraProfile
from vadcli.preprocessing.state import TIME_TOLERANCE_S, State

_SLOT_COUNT, _SLOT_S = 96, 900
_MIN_DAYS = 1.6
"""A time of day is scored only if it was observed for this many days."""
_MIN_IDLE_HOURS = 0.75
"""It must also be this far from any time at which the position was active."""
_MIN_THRESHOLD = 0.5
_RETENTION_DAYS = 60.0
"""Activity that has not recurred in this many days of updates is dropped."""
_MIN_DURATION_S = 1.0
"""For how long an object must move, which an insect does not."""
_HOLD_S, _VISIT_GAP_S = 20.0, 900.0
"""An event continues for this long without motion. The next one needs a pause of this long."""


class _Visit(NamedTuple):
    interval: Interval
    fold: int | None
    slot: int
    patch_mask: Array


class TimeOfDayDetector(Detector):
    """The raw score is the square root of the product of the idle hours before, the idle hours
    after, and the fraction of the day in which the position is active.

    The array `days` holds for each slot of the day for how many days it was observed. `active` is
    (slots, rows, columns): 1 where there was activity, falling to 0 over the retention time.
    """

    groups = {"hour": ThresholdGroup(("hour",), budget_weight=0.2, margin=0)}  # noqa: RUF012

    def __init__(self, camera: CameraProfile, arrays: Mapping[str, Array], settings: None = None):
        shape = (_SLOT_COUNT, *get_patch_grid_shape(camera.working_size))
        empty = {"days": np.zeros(_SLOT_COUNT, np.float32), "active": np.zeros(shape, np.float32)}
        super().__init__(camera, arrays or empty)
        self._observed_s = Counter[tuple[int | None, int]]()
        """Until `finalize`: the seconds of new video, by fold and slot."""
        self._visits: list[_Visit] = []
        self._slot_scores: dict[int | None, Array] = {}

    def observe(self, batch: FrameBatch, context: InferenceContext) -> None:
        if context.start_time is None:
            return
        slot, (first, last) = _get_slot(context.start_time + batch.times[0]), batch.times[[0, -1]]
        self._observed_s[context.fold, slot] += last - first + self.camera.step_s
        if (patch_mask := batch.object_mask.sum(0) >= 2).any():
            interval = Interval(context.chunk_index, first, last)
            self._visits.append(_Visit(interval, context.fold, slot, patch_mask))

    def fit(self, subset: TrainingSubset) -> None:
        self.thresholds, self._slot_scores = self.thresholds or {"hour": _MIN_THRESHOLD}, {}

    def finalize(self, outliers: Sequence[Interval]) -> None:
        self._visits = [v for v in self._visits if not any(map(v.interval.overlaps, outliers))]
        self._arrays = self._merge_observations(excluded_fold=-1)
        self._observed_s, self._visits, self._slot_scores = Counter(), [], {}

    def score(self, batch: FrameBatch, state: State, context: InferenceContext) -> DetectorOutput:
        objects, threshold = batch.object_mask, self.thresholds["hour"]
        scores, foreground_mask = np.zeros(objects.shape, "f4"), np.zeros_like(batch.moving_mask)
        if context.start_time is None:
            return DetectorOutput(scores[:, None], foreground_mask=foreground_mask)
        if context.fold not in self._slot_scores:
            self._slot_scores[context.fold] = self._compute_slot_scores(context.fold)
        state.setdefault("durations", scores[0].copy())
        state.setdefault("event_time", -math.inf)
        steps_s = batch.steps_s[:, 1].clip(max=self.camera.max_step_s).tolist()
        has_objects = objects.any((1, 2)).tolist()
        for index, (time_s, step_s) in enumerate(zip(batch.times.tolist(), steps_s, strict=True)):
            is_active = time_s - state["event_time"] <= _HOLD_S
            if has_objects[index] or np.count_nonzero(state["durations"]):
                extended = (
                    np.minimum(apply_max_filter(state["durations"], 1), _MIN_DURATION_S) + step_s
                )
                decayed = np.maximum(state["durations"] - step_s, 0)
                durations = state["durations"] = np.where(objects[index], extended, decayed)
                slot_scores = self._slot_scores[context.fold][
                    _get_slot(context.start_time + time_s)
                ]
                is_sustained = objects[index] & (durations >= _MIN_DURATION_S - TIME_TOLERANCE_S)
                if (peak_scores := slot_scores * is_sustained).max() >= threshold:
                    if is_active or time_s - state.get("visit_time", -math.inf) > _VISIT_GAP_S:
                        state.update(
                            event_time=time_s, scores=peak_scores, mask=batch.moving_mask[index]
                        )
                        is_active = True
                    state["visit_time"] = time_s
                scores[index] = np.minimum(peak_scores, 0.9 * threshold)
            if is_active:
                scores[index], foreground_mask[index] = state["scores"], state["mask"]
        return DetectorOutput(scores[:, None], foreground_mask=foreground_mask)

    def learn_false_alarms(self, samples: Sequence[FeedbackSample]) -> None:
        active = self._arrays["active"] = self._arrays["active"].copy()
        for batch, context, patch_mask in samples:
            if context.start_time is not None:
                slot = _get_slot(context.start_time + batch.times[0])
                active[slot][(batch.object_mask & patch_mask).any(0)] = 1
        self._slot_scores = {}

    def _merge_observations(self, excluded_fold: int | None) -> dict[str, Array]:
        new_days = np.zeros(_SLOT_COUNT, np.float32)
        for (fold, slot), duration_s in self._observed_s.items():
            new_days[slot] += duration_s / _SLOT_S * (fold != excluded_fold)
        active = np.maximum(self._arrays["active"] - new_days[:, None, None] / _RETENTION_DAYS, 0)
        for _, fold, slot, patch_mask in self._visits:
            active[slot][patch_mask & (fold != excluded_fold)] = 1
        return {"days": self._arrays["days"] + new_days, "active": active}

    def _compute_slot_scores(self, fold: int | None) -> Array:
        """Return (slots, rows, columns): the score that activity would have, without `fold`."""
        arrays = self._merge_observations(fold)
        is_observed = arrays["days"] >= _MIN_DAYS - (fold is not None)
        is_active = dilate_square(arrays["active"] > 0, 1)
        is_normal = is_active | ~is_observed[:, None, None]
        before, after = _count_idle_hours(is_normal), _count_idle_hours(is_normal[::-1])[::-1]
        scores = np.sqrt(before * after * is_active.mean(0))
        return np.asarray(scores * (np.minimum(before, after) >= _MIN_IDLE_HOURS), np.float32)


def _count_idle_hours(is_normal: Array) -> Array:
    """Return the hours from the end of the latest normal slot to the middle of each slot."""
    slots = np.arange(2 * _SLOT_COUNT)[:, None, None]
    latest = np.maximum.accumulate(np.concatenate([is_normal, is_normal]) * slots)
    hours: Array = np.maximum((slots - latest)[_SLOT_COUNT:] - 0.5, 0) * _SLOT_S / 3600
    return hours


def _get_slot(unix_time: float) -> int:
    local = time.localtime(unix_time)
    return (3600 * local.tm_hour + 60 * local.tm_min) // _SLOT_S
