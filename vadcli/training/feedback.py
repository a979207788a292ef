"""Make a model accept the events that a reviewer marked false, and keep those marked real."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import batched
from typing import NamedTuple

import numpy as np

from vadcli.arrays import Array
from vadcli.detectors.protocol import FeedbackSample, InferenceContext
from vadcli.errors import wrap_unexpected_errors
from vadcli.inference.pipeline import (
    BATCH_SIZE,
    create_sampler,
    extract_features,
    smooth_timestamps,
)
from vadcli.models.model import VideoModel
from vadcli.preprocessing.backgrounds import BackgroundModel
from vadcli.preprocessing.preprocessor import preprocess_samples
from vadcli.preprocessing.sampling import Sample
from vadcli.preprocessing.state import State
from vadcli.training.scene_check import create_mismatch_error, find_scene_mismatches
from vadcli.video.clips import Clip
from vadcli.video.frame import Frame

_CONTEXT_STEPS = 10
"""The steps before and after a marked frame that its score depends on."""


class ClipFeedback(NamedTuple):
    clip: Clip
    fps: float
    false_masks: Mapping[int, Array]
    real_masks: Mapping[int, Array]
    """For each frame of the events with that verdict, the patches that they cover."""
    allows_other_scene: bool
    """Whether the events are the model's own, so that a turned camera may be accepted."""
    start_time: datetime | None = None


def apply_feedback(model: VideoModel, feedback: Sequence[ClipFeedback]) -> VideoModel:
    backgrounds, camera = model.backgrounds, model.detectors.get("camera")
    frozen_threshold = camera.thresholds["frozen"] if camera else 0
    for item in feedback:
        if not (samples := _read_feedback_samples(model, item, item.false_masks)):
            continue
        views = [sample.batch.estimate_background() for sample in samples]
        if not item.allows_other_scene and find_scene_mismatches(
            [(0, x) for x in views], model.backgrounds
        ):
            raise create_mismatch_error([item.clip.path], "the model")
        # A false alarm about the whole image is a view that the camera may show.
        new_views = [
            sample.batch.estimate_background(is_full_frame)
            for sample in samples
            if (is_full_frame := sample.patch_mask.mean((1, 2)) > 0.9).any()
        ]
        if new_views:
            backgrounds = BackgroundModel.concatenate(
                [*new_views, backgrounds]
            ).merge_similar_views()
        for detector in model.detectors.values():
            detector.learn_false_alarms(samples)
    for item in feedback:
        if samples := _read_feedback_samples(model, item, item.real_masks):
            for detector in model.detectors.values():
                detector.preserve_true_events(samples)
    history = model.history
    if camera and camera.thresholds["frozen"] > frozen_threshold:
        # Later calibrations must not lower it again.
        min_thresholds = history.min_thresholds | {"frozen": camera.thresholds["frozen"]}
        history = replace(history, min_thresholds=min_thresholds)
    return replace(model, backgrounds=backgrounds, history=history)


def _read_feedback_samples(
    model: VideoModel, feedback: ClipFeedback, masks: Mapping[int, Array]
) -> list[FeedbackSample]:
    if not masks:
        return []
    marked, radius = (
        np.array(sorted(masks)),
        _CONTEXT_STEPS * model.camera.step_s * model.camera.fps,
    )
    context = InferenceContext(
        model.backgrounds, feedback.start_time.timestamp() if feedback.start_time else None
    )
    results = []
    state: State = {}
    with wrap_unexpected_errors(feedback.clip.path), feedback.clip.open(feedback.fps) as reader:
        for samples in batched(_sample_near(model, reader, marked, radius), BATCH_SIZE):
            batch = preprocess_samples(samples, state, model.camera, model.backgrounds)
            # The temporal filters spread a sample's score over its neighbors in time.
            ranges = marked.searchsorted(batch.frames[:, None] + [-radius / 2, radius / 2])
            empty = np.zeros_like(masks[min(masks)])
            patch_mask = np.array(
                [np.any([empty, *(masks[frame] for frame in marked[a:b])], 0) for a, b in ranges]
            )
            if patch_mask.any():
                batch = extract_features(model.detectors, batch, model.backgrounds)
                results.append(FeedbackSample(batch, context, patch_mask))
    return results


def _sample_near(
    model: VideoModel, frames: Iterable[Frame], marked: Array, radius: float
) -> Iterator[Sample]:
    """Yield samples of the frames within `radius` frames of a `marked` one."""
    sampler = create_sampler({}, model.camera, model.detectors, 2 * model.camera.step_s)
    is_skipping = False
    for frame, time in smooth_timestamps(frames, {}):
        first, last = marked.searchsorted([frame.index - radius, frame.index + radius])
        if first == len(marked):
            break
        frame.follows_discontinuity |= is_skipping
        sampler.request_color()  # a static scene has no color samples to learn from
        if not (is_skipping := first == last) and (sample := sampler.add(frame, time)):
            yield sample
