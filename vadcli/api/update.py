"""Update a model with more normal video, reviewed false alarms, or new settings."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from vadcli.api.error_collector import ErrorCollector
from vadcli.api.inputs import Paths, TimeOptions, select_training_chunks, validate_paths
from vadcli.api.tabulate import find_source_clip
from vadcli.api.train import (
    Training,
    check_output_path,
    save_model,
    seed_random_state,
    summarize_training,
)
from vadcli.errors import StaleResultError, UsageError
from vadcli.evaluation.review import read_review
from vadcli.events.roi import Zone
from vadcli.files import StrPath
from vadcli.methods import DEFAULT_BACKBONE
from vadcli.models.model import VideoModel, load_model
from vadcli.networks.devices import find_devices
from vadcli.networks.thread_limits import limit_to_one_thread
from vadcli.results.result import load_results
from vadcli.settings import (
    DEFAULT_DEVICE,
    DEFAULT_RESULTS,
    DEFAULT_SEED,
    EventRules,
    check_events_per_day,
    check_fps,
)
from vadcli.text import format_count
from vadcli.training import thresholds
from vadcli.training.config import FitResult
from vadcli.training.feedback import ClipFeedback, apply_feedback
from vadcli.training.video import update_video_model
from vadcli.video.chunks import VideoChunk
from vadcli.video.selection import TimeBound

log = logging.getLogger(__name__)


def update(
    base: StrPath,
    normal: Paths = (),
    model: StrPath | None = None,
    *,
    verdicts: StrPath | None = None,
    scores: StrPath = DEFAULT_RESULTS,
    threshold: float | None = None,
    events_per_day: float | None = None,
    watch: Sequence[Zone] | None = None,
    ignore: Sequence[Zone] | None = None,
    skip: Sequence[str] | None = None,
    backbone: str | None = None,
    since: TimeBound = None,
    until: TimeBound = None,
    exclude: Sequence[str] = (),
    utc: bool = False,
    start_time: str | datetime | None = None,
    fps: float | None = None,
    seed: int = DEFAULT_SEED,
    device: str = DEFAULT_DEVICE,
    overwrite: bool = False,
) -> Training:
    """Update the model `base` and write it to `model`, which defaults to `base` itself.

    It learns as normal the video at `normal`, and the events that are marked false in the CSV
    `verdicts`, whose results are in `scores`. Replacing an existing file needs `overwrite`.
    Each of `threshold`, `events_per_day`, `watch`, `ignore` and `skip` replaces the model's.
    A model that has no appearance memory gets one from `normal` and `backbone`.
    """
    normal = validate_paths("normal", normal)
    video_options = (events_per_day, watch, ignore, skip, normal or None, verdicts)
    if all(option is None for option in (threshold, *video_options)):
        raise UsageError(
            "--from needs --normal PATH, --verdicts FILE, or a new --threshold, --events-per-day, "
            "--watch, --ignore or --skip"
        )
    check_fps(fps)
    time_options = TimeOptions.parse(since, until, utc, start_time)
    check_events_per_day(events_per_day)
    updated_model = load_model(base)
    base_id = updated_model.id
    if threshold is not None:
        updated_model = replace(updated_model, threshold=EventRules(threshold).threshold)
    output_path, errors = check_output_path(model or base, overwrite), ErrorCollector()
    if not isinstance(updated_model, VideoModel):
        if any(option is not None for option in video_options):
            raise UsageError("for a model of stills, --from can change only --threshold")
        return summarize_training(
            FitResult(updated_model, 0), output_path, save_model(updated_model, output_path)
        )
    if (
        (normal or verdicts)
        and updated_model.motion
        and not updated_model.motion.build_network().supports_update
    ):
        raise UsageError("--from works only with video models of the default method")
    if backbone and ("appearance" in updated_model.detectors or not normal):
        raise UsageError("--backbone cannot be changed with --from; train from scratch")
    roi = updated_model.roi.with_overrides(watch, ignore, skip)
    updated_model = replace(
        updated_model, roi=roi, history=updated_model.history.add_ancestor(base_id)
    )
    if events_per_day is not None:
        updated_model = replace(
            updated_model, history=replace(updated_model.history, events_per_day=events_per_day)
        )
    fit_result, false_alarm_count = FitResult(updated_model, 0), 0
    frame_rate = fps or updated_model.camera.fps
    chunks: list[VideoChunk] = []

    with seed_random_state(seed):
        if normal or verdicts:
            updated_model.to(find_devices(device)[0])
        if verdicts:
            feedback, false_alarm_count = _load_feedback(
                updated_model, verdicts, scores, fps, errors
            )
            with limit_to_one_thread():
                fit_result = FitResult(updated_model := apply_feedback(updated_model, feedback), 0)
        if normal:
            backbone = backbone or (DEFAULT_BACKBONE if updated_model.needs_memory_bank else None)
            errors.raise_if_empty(clips := errors.find_clips(normal, False, exclude))
            chunks = select_training_chunks(
                clips, frame_rate, time_options, errors, None if backbone else updated_model.history
            )
        if chunks:
            fit_result = update_video_model(updated_model, chunks, frame_rate, seed, backbone)
        elif events_per_day is not None:
            if not updated_model.history.duration_s:
                raise UsageError("this model has no event rate estimate yet; add --normal PATH")
            thresholds.set_thresholds(updated_model)
            expected_event_count = thresholds.estimate_events_per_day(updated_model)
            fit_result = replace(fit_result, events_per_day=expected_event_count)
    model_id = save_model(fit_result.model, check_output_path(output_path, overwrite))
    training = summarize_training(fit_result, output_path, model_id)
    return errors.raise_if_failed(replace(training, learned_false_alarm_count=false_alarm_count))


def _load_feedback(
    model: VideoModel,
    verdicts: StrPath,
    scores: StrPath,
    fps: float | None,
    errors: ErrorCollector,
) -> tuple[list[ClipFeedback], int]:
    """Return the feedback for each clip, and the number of events with the verdict false."""
    feedback, false_alarm_count, missing_source_errors = [], 0, []
    for result, false_alarms, true_events, event_count, matches_stored_events in read_review(
        verdicts, load_results(scores, errors)
    ):
        manifest = result.manifest
        try:
            clip = find_source_clip(manifest)
        except StaleResultError as error:
            missing_source_errors += [error] if false_alarms else []
            continue
        frame_rate = fps or manifest.fps or model.camera.fps
        is_from_ancestor = matches_stored_events and manifest.model_id in model.history.ancestors
        feedback.append(
            ClipFeedback(
                clip,
                frame_rate,
                false_alarms,
                true_events,
                is_from_ancestor,
                manifest.get_clock_time(0),
            )
        )
        false_alarm_count += event_count
    if missing_source_errors and not false_alarm_count:
        raise missing_source_errors[0]
    if missing_source_errors:  # annotations outlive the files that a recorder deletes
        log.warning(
            "skipping %s whose video is missing, such as %s",
            format_count(len(missing_source_errors), "marked clip"),
            missing_source_errors[0],
        )
    return feedback, false_alarm_count
