"""Score video or stills."""

import logging
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from vadcli.api.camera_settings import EventOptions, EventSettings, SettingsResolver
from vadcli.api.error_collector import ErrorCollector
from vadcli.api.inputs import Paths, TimeOptions, log_unreadable_files, validate_paths
from vadcli.api.postprocessing import PostprocessingPipeline
from vadcli.api.render import RenderOptions
from vadcli.api.schedule import Schedule
from vadcli.api.score_files import WorkerConfig
from vadcli.api.scoring_log import log_overlay_cost, log_result_warnings
from vadcli.api.workers import WorkerPool
from vadcli.arrays import Size
from vadcli.errors import UsageError, VadError
from vadcli.events.roi import RoiConfig, Zone
from vadcli.files import StrPath, check_writable
from vadcli.inference.scorer import SCORER_VERSION
from vadcli.models.model import VideoModel, load_model
from vadcli.networks.devices import find_devices
from vadcli.results.manifest import Manifest
from vadcli.results.result import Result
from vadcli.results.unread import UnreadFile, record_unread_files
from vadcli.settings import (
    DEFAULT_DEVICE,
    DEFAULT_MODEL,
    DEFAULT_RESULTS,
    EventRules,
    check_fps,
    validate_rule_overrides,
)
from vadcli.text import format_count, format_iso_time
from vadcli.video.clips import Fingerprint
from vadcli.video.recordings import RecordingFile, RecordingPlan, get_camera_name
from vadcli.video.selection import TimeBound

log = logging.getLogger(__name__)
_MAX_OVERLAY_DURATION_S = 2.1 * 3600
"""Nobody watches a longer overlay, so longer input gets only event clips by default."""


def score(
    paths: Paths,
    model: StrPath = DEFAULT_MODEL,
    out: StrPath = DEFAULT_RESULTS,
    *,
    overlay: bool | None = None,
    clips: bool = False,
    threshold: float | None = None,
    min_length: float | None = None,
    merge_gap: float | None = None,
    padding: float | None = None,
    watch: Sequence[Zone] | None = None,
    ignore: Sequence[Zone] | None = None,
    skip: Sequence[str] | None = None,
    since: TimeBound = None,
    until: TimeBound = None,
    exclude: Sequence[str] = (),
    utc: bool = False,
    start_time: str | datetime | None = None,
    camera: str | None = None,
    fps: float | None = None,
    device: str = DEFAULT_DEVICE,
    workers: int | None = None,
    scheduler: str | None = None,
    context: Sequence[Path] | None = None,
) -> list[Result]:
    """Score each clip at `paths` into a subdirectory of `out`.

    The event settings from `threshold` to `skip` are saved in `out` for the clips' cameras. Where
    one is None, the saved value applies, or else the model's. If `overlay` is None, up to two
    hours of video get overlays, and more gets `clips`. `context` lists the only subdirectories of
    `out` that may hold results of these clips or their neighbors; the others are then not read.

    If some clips fail, the others are finished first; then `IncompleteError` is raised.
    """
    input_paths = validate_paths("paths", paths)
    check_fps(fps)
    rules = validate_rule_overrides(threshold, min_length, merge_gap, padding)
    time_options = TimeOptions.parse(since, until, utc, start_time)
    if not scheduler:
        find_devices(device)
    loaded_model, out, errors = load_model(model), Path(out), ErrorCollector()
    if isinstance(loaded_model, VideoModel):
        warn_if_no_memory_bank(model, loaded_model)
        model_roi, fps = loaded_model.roi, fps or loaded_model.camera.fps
    elif watch or ignore or skip:
        raise UsageError("--watch, --ignore and --skip are for video, not for stills")
    else:
        time_options.check_unset_for_stills()
        model_roi = RoiConfig(Size(0, 0))
    template = Manifest(
        clip="",
        source="",
        fingerprint=Fingerprint(0, 0, 0),
        model_id=loaded_model.id,
        rules=EventRules(loaded_model.threshold),
        roi=model_roi,
        is_image_set=not isinstance(loaded_model, VideoModel),
        scorer_version=SCORER_VERSION,
        camera=camera or "",
    )
    settings = SettingsResolver(
        root=out,
        model_settings=EventSettings.from_manifest(template),
        model_mtime=Path(model).stat().st_mtime,
        options=EventOptions(rules, watch, ignore, skip),
        stills=template.is_image_set,
    )
    input_clips = errors.find_clips(input_paths, template.is_image_set, exclude)
    errors.raise_if_empty(input_clips)
    check_writable(out)

    config = WorkerConfig(out.absolute(), Path(model).absolute(), loaded_model.id, device, fps or 0)
    schedule = Schedule(config, template, settings, input_clips, out, errors, context)
    plan = RecordingPlan([], [])
    if isinstance(loaded_model, VideoModel):
        plan = schedule.add_videos(loaded_model, time_options)
        log_unreadable_files(plan, errors)
        if not (schedule.selected_files or errors or plan.unreadable_files):
            raise VadError("no video lies between --since and --until")
    else:
        schedule.add_stills()
    render_options = _choose_render_options(overlay, clips, schedule.selected_files)
    if schedule.tasks and overlay is not False:
        log_overlay_cost(schedule.selected_files, render_options.overlay)

    input_order = {str(clip.absolute_path): index for index, clip in enumerate(input_clips)}
    pipeline = _run_schedule(schedule, WorkerPool(scheduler, workers), errors)
    pipeline.render_media(
        lambda result: (
            render_options
            if result.manifest.source in input_order
            else schedule.previous_render_options.get(result.manifest.source)
            or RenderOptions.from_result(result)
        )
    )
    all_results = list(pipeline.iterate_results(out))
    results = [result for result in all_results if result.manifest.source in input_order]
    results.sort(key=lambda result: input_order[result.manifest.source])
    settings.save(result.camera for result in results)
    scored_sources = (result.manifest.source for result in results)
    record_unread_files(out, _collect_unread_files(plan, camera), scored_sources)
    if learned_count := sum(result.manifest.model_id != loaded_model.id for result in results):
        log.info(
            "Kept the results of %s that the model has since learned as normal. "
            "Use another --out to score them again.",
            format_count(learned_count, "clip"),
        )
    log_result_warnings(out, results, all_results)
    return errors.raise_if_failed(results)


def warn_if_no_memory_bank(path: StrPath, model: VideoModel) -> None:
    if model.needs_memory_bank:
        log.warning(
            "%s has no appearance memory, so it cannot detect stationary objects; "
            "`vad train --from MODEL --normal DIR --overwrite` adds the memory",
            path,
        )


def _run_schedule(
    schedule: Schedule, pool: WorkerPool, errors: ErrorCollector
) -> PostprocessingPipeline:
    """Score the pending clips, and return a pipeline whose results have up-to-date tables."""
    # If this run fails, only the manifests mark these results as outdated for the next run.
    # Errors are discarded here, because rescoring either repairs or reports them.
    PostprocessingPipeline(WorkerPool(), []).update_tables(
        [(result, {"context_s": 0.0}) for result in schedule.invalidated_results]
    )
    pipeline = PostprocessingPipeline(pool, errors)
    pipeline.add(schedule.neighbor_results)
    pipeline.update_tables(schedule.reused_results)
    pipeline.add(pool.run(schedule.tasks, "Scoring"))
    pipeline.join_events()
    return pipeline


def _choose_render_options(
    overlay: bool | None, clips: bool, files: Sequence[RecordingFile]
) -> RenderOptions:
    if overlay is not None:
        return RenderOptions(overlay, clips)
    is_long = sum(file.selected_duration_s for file in files) > _MAX_OVERLAY_DURATION_S
    return RenderOptions(overlay=not is_long, clips=clips or is_long)


def _collect_unread_files(plan: RecordingPlan, camera: str | None) -> dict[str, UnreadFile]:
    """Return the unreadable files that leave a gap: those with a timestamp or in a recording."""
    recorder_series = {
        files[0].series for files in plan.recordings if files[0].start_time or files[1:]
    }
    return {
        str(file.clip.absolute_path): UnreadFile(
            camera or get_camera_name(file.series),
            format_iso_time(file.start_time),
            "was not finished" if file.is_newest else "could not be read",
        )
        for file in plan.unreadable_files
        if file.start_time or file.series in recorder_series
    }
