"""Find a camera that is covered, blinded, defocused, turned or frozen."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vadcli.arrays import Array
from vadcli.detectors.protocol import (
    Detector,
    DetectorOutput,
    FeedbackSample,
    InferenceContext,
    ThresholdGroup,
    TrainingSubset,
)
from vadcli.preprocessing.backgrounds import BackgroundModel
from vadcli.preprocessing.frame_batch import FrameBatch
from vadcli.preprocessing.grid import compute_patch_means
from vadcli.preprocessing.state import State, gather_history

_COVERED, _BLINDED, _DEFOCUSED, _TURNED, _NO_FAULT = range(5)
MIN_FAULT_S = 2.4
"""For how long a fault must last, unless it lasted longer in the training video."""
_MAX_FAULT_S = 270.0
"""Durations stop growing here, so that the state does not depend on older video."""
_DISPLACEMENT_NOTICE_S = 1.5
_MIN_CORRELATION, _MIN_CONTRAST = 0.6, 0.3
"""A patch mismatches under this correlation with the background, and is blank under this fraction
of its contrast."""
_LOST_FRACTION_RANGE, _LOST_MARGIN = (0.5, 0.85), 0.2
"""The view is lost if a fraction of its textured patches in this range mismatches: the fraction
that normal traffic hides, plus this margin."""
_GLARE_RATIO = 1.25
"""A lost or saturated view that is this many times as bright as the background is blinded."""
_MIN_SHARPNESS = 0.68
"""The fraction of the background's sharpness under which the camera is defocused."""
_STATIC_FLICKER, _STATIC_CHANGE = 0.1, 2
"""An image is static if under this fraction of cells changes at all, by at most these levels."""
_STOPPED_CELL_COUNT, _STOPPED_LEVELS = 6, 20
"""An object has stopped if this many moving cells stay this far from the background."""


class ViewMatch(NamedTuple):
    view_indices: Array
    mismatch_mask: Array
    """(n, rows, columns): the patches that do not look like the background."""
    hidden_fractions: Array
    """The fraction of textured patches that mismatch."""
    blank_fractions: Array
    relative_sharpness: Array


class TamperDetector(Detector):
    """The raw score is the duration of a fault in seconds."""

    groups = {  # noqa: RUF012
        "view": ThresholdGroup(("covered", "blinded", "defocused", "turned"), 0, margin=1),
        "frozen": ThresholdGroup(("frozen",), budget_weight=0, margin=2),
    }

    def fit(self, subset: TrainingSubset) -> None:
        hidden, flicker = [], []
        for batch, context in subset.read_normal_batches():
            hidden.append(match_view(batch, context.backgrounds).hidden_fractions.max())
            flicker.append(np.quantile(batch.flicker_fraction, 0.25))
        old = self._arrays
        self._arrays = {
            "hidden_fraction": np.array(
                max(old.get("hidden_fraction", 0), np.quantile(hidden or [0], 0.95))
            ),
            "has_noise": np.array(old.get("has_noise", True) and min(flicker, default=1) > 0.5),
        }
        self.thresholds = self.thresholds or dict.fromkeys(self.groups, MIN_FAULT_S)

    def score(self, batch: FrameBatch, state: State, context: InferenceContext) -> DetectorOutput:
        match = match_view(batch, context.backgrounds)
        faults = self._classify_faults(batch, match, context.backgrounds)
        has_fault = faults != _NO_FAULT
        is_frozen = self._detect_freeze(batch, state, context.backgrounds.views[match.view_indices])
        steps_s = np.where(
            np.isfinite(batch.steps_s[:, 1]), batch.steps_s[:, 1], self.camera.step_s
        )
        steps_s = np.maximum(steps_s, np.diff(batch.times, prepend=state.get("time", math.inf)))
        steps_s = steps_s.clip(max=2 * self.camera.color_interval_s)
        state["time"] = float(batch.times[-1])
        view_s = self._measure_durations(state, "view_s", has_fault, steps_s)
        frozen_s = self._measure_durations(state, "frozen_s", is_frozen & ~has_fault, steps_s)

        is_partial = np.isin(faults, (_COVERED, _BLINDED))[:, None, None]
        fault_mask = has_fault[:, None, None] & (match.mismatch_mask | ~is_partial)
        raw_scores = np.zeros((len(batch), 2, *fault_mask.shape[1:]), np.float32)
        raw_scores[:, 0], raw_scores[:, 1] = (
            view_s[:, None, None] * fault_mask,
            frozen_s[:, None, None],
        )
        type_indices = np.zeros(raw_scores.shape, np.uint8)
        type_indices[:, 0] = np.minimum(faults, _TURNED)[:, None, None]
        if context.fold is None:
            displaced_times = np.where(batch.is_displaced, batch.times, -math.inf)
            latest = np.maximum.accumulate(displaced_times).clip(
                state.get("displaced_time", -math.inf)
            )
            state["displaced_time"] = float(latest[-1])
            is_notice = (batch.times - latest < _DISPLACEMENT_NOTICE_S) & ~has_fault
            raw_scores[is_notice, 0] = 1.2 * self.thresholds["view"]
        state["turned_s"] = state.get("turned_s", 0) + float(steps_s @ (faults == _TURNED))
        state["total_s"] = state.get("total_s", 0) + float(steps_s.sum())

        # Through a turned camera, motion is valid again once the camera has come to rest.
        is_at_rest = (faults == _TURNED) & (view_s >= self.thresholds["view"])
        invalid_mask = fault_mask & ~is_at_rest[:, None, None]
        # A person in a frozen image has not fallen.
        invalid_mask |= (frozen_s > 0)[:, None, None] & (self.thresholds["frozen"] <= MIN_FAULT_S)
        invalid_mask |= _find_out_of_view(batch.offsets, fault_mask.shape[1:])
        return DetectorOutput(
            raw_scores, type_indices, invalid_mask=invalid_mask, is_view_lost=has_fault
        )

    def get_warnings(self, state: State) -> list[str]:
        message = (
            "this is not the scene that the model learned, so only motion was scored: it is from "
            "another camera, or the camera was turned, or the scene changed and needs training"
        )
        is_turned = state.get("turned_s", 0) > max(state.get("total_s", 0) / 2, MIN_FAULT_S)
        return [message] if is_turned else []

    def learn_false_alarms(self, samples: Sequence[FeedbackSample]) -> None:
        """Other views are learned by the background model. A static image must last longer."""
        state: State = {}
        max_duration_s = max(
            float(self.score(batch, state, context).raw_scores[:, 1].max())
            for batch, context, _ in samples
        )
        if max_duration_s >= self.thresholds["frozen"]:
            self.thresholds["frozen"] = max_duration_s * (1 + self.groups["frozen"].margin)

    def _measure_durations(self, state: State, name: str, holds: Array, steps_s: Array) -> Array:
        """Durations run back quickly when a fault pauses, so that a keyframe does not end it."""
        durations, duration_s = np.zeros(len(holds), np.float32), state.get(name, 0.0)
        if duration_s or holds.any():
            for index, (flag, step_s) in enumerate(zip(holds, steps_s.tolist(), strict=True)):
                if flag:
                    duration_s = durations[index] = min(duration_s + step_s, _MAX_FAULT_S)
                else:
                    duration_s = max(min(duration_s, 2 * MIN_FAULT_S) - 3 * self.camera.step_s, 0)
        state[name] = float(duration_s)
        return durations

    def _classify_faults(
        self, batch: FrameBatch, match: ViewMatch, backgrounds: BackgroundModel
    ) -> Array:
        limit = np.clip(self._arrays["hidden_fraction"] + _LOST_MARGIN, *_LOST_FRACTION_RANGE)
        is_lost = match.hidden_fractions > limit
        brightness = (backgrounds.views.mean((1, 2)) / backgrounds.gains)[match.view_indices]
        has_glare = batch.cells.mean((1, 2)) > _GLARE_RATIO * brightness
        is_saturated = (batch.cells > 240).mean((1, 2)) > 1 / 3
        conditions = {  # the first that holds is the fault
            _BLINDED: (is_lost | is_saturated) & has_glare,
            _COVERED: is_lost & (match.blank_fractions > match.hidden_fractions / 2),
            _TURNED: is_lost,
            _DEFOCUSED: match.relative_sharpness < _MIN_SHARPNESS,
        }
        return np.select(list(conditions.values()), list(conditions), _NO_FAULT)

    def _detect_freeze(self, batch: FrameBatch, state: State, views: Array) -> Array:
        """An idle scene can be static too, but it does not lose its noise or stop in mid-motion."""
        is_quiet = batch.max_change <= _STATIC_CHANGE
        is_static = is_quiet & (batch.flicker_fraction < _STATIC_FLICKER)
        was_static, is_frozen = np.zeros(len(batch), bool), np.zeros(len(batch), bool)
        for index, is_skipped in enumerate(batch.is_skipped):
            if is_skipped:  # the activity gate skips only GOPs that resemble the previous one
                is_static[index] = is_quiet[index] = state.get("was_frozen", False)
            was_static[index] = state.get("was_static", False)
            # A keyframe disturbs one step.
            is_frozen[index] = is_static[index] or (was_static[index] and is_quiet[index])
            state.update(was_static=bool(is_static[index]), was_frozen=bool(is_frozen[index]))
        if self._arrays["has_noise"]:
            return is_frozen
        lags_s = self.camera.step_s * np.arange(1, 5)
        was_moving = gather_history(state, "moving", batch.times, batch.moving_mask, lags_s)
        is_foreground = np.abs(batch.levels - views) > _STOPPED_LEVELS
        has_stopped = (was_moving & is_foreground).sum((2, 3)).max(0) >= _STOPPED_CELL_COUNT
        is_alive = (batch.max_change > 5 * _STATIC_CHANGE) | ~(is_static | was_static)
        for index, flags in enumerate(zip(is_alive, is_static & has_stopped, strict=True)):
            state["is_stopped"] = bool(not flags[0] and (flags[1] or state.get("is_stopped")))
            is_frozen[index] &= state["is_stopped"]
        return is_frozen


def match_view(batch: FrameBatch, backgrounds: BackgroundModel) -> ViewMatch:
    maps = batch.bandpass_maps
    indices = backgrounds.find_nearest(maps, batch.gains)
    references = compute_patch_means(np.square(backgrounds.bandpass_maps))
    energy, reference_energy = compute_patch_means(np.square(maps)), references[indices]
    products = compute_patch_means(maps * backgrounds.bandpass_maps[indices])
    is_blank = energy < _MIN_CONTRAST**2 * reference_energy
    mismatch_mask = is_blank | (
        products < _MIN_CORRELATION * np.sqrt(energy * reference_energy + 0.1)
    )
    is_textured = (references > np.median(references, (1, 2), keepdims=True).clip(2))[indices]
    hidden, blank = (
        (mask & is_textured).sum((1, 2)) / is_textured.sum((1, 2)).clip(1)
        for mask in (mismatch_mask, is_blank)
    )
    # A large plain object adds coarse detail without removing fine detail.
    excess = (energy.mean((1, 2)) + 0.25) / (reference_energy.mean((1, 2)) + 0.25)
    sharpness = batch.sharpness / (backgrounds.sharpness[indices] + 1e-6) * np.sqrt(excess.clip(1))
    return ViewMatch(indices, mismatch_mask, hidden, blank, sharpness)


def _find_out_of_view(offsets: Array, shape: tuple[int, ...]) -> Array:
    """Return the patches of the learned view that are in or near what a shifted camera misses."""
    rows, columns = (
        (
            ((np.arange(count) + 1) / (count + 1) + shifts[:, None] - 0.5)
            * np.sign(shifts[:, None])
            > 0.5 - 2.5 / (count + 1)
        )
        & (np.abs(shifts[:, None]) > 0.25 / count)
        for count, shifts in zip(shape, offsets.T[::-1], strict=True)
    )
    mask: Array = rows[:, :, None] | columns[:, None]
    return mask
