"""Train or update a model of video: read it once, fit the detectors, and set their thresholds."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace

import numpy as np

from vadcli.arrays import Size
from vadcli.detectors import DETECTORS
from vadcli.detectors.appearance import AppearanceDetector
from vadcli.detectors.appearance_model import AppearanceSettings
from vadcli.detectors.appearance_trainer import create_initial_arrays
from vadcli.detectors.motion import MotionDetector, MotionSettings
from vadcli.detectors.protocol import Detector, Interval, TrainingSubset
from vadcli.errors import VadError
from vadcli.events.roi import RoiConfig
from vadcli.inference.pipeline import extract_features
from vadcli.methods import METHODS, NO_BACKBONE
from vadcli.models.history import CalibrationHistory
from vadcli.models.model import VideoModel
from vadcli.networks.patch_dataset import Block
from vadcli.networks.thread_limits import limit_to_one_thread
from vadcli.preprocessing.backgrounds import BackgroundModel
from vadcli.preprocessing.grid import check_aspect_ratio
from vadcli.preprocessing.sampling import CameraProfile, choose_step
from vadcli.settings import DEFAULT_FPS
from vadcli.training import thresholds
from vadcli.training.batch_cache import BatchCache
from vadcli.training.config import FitResult, Outlier, TrainingConfig
from vadcli.training.cross_validation import cross_validate
from vadcli.training.scene_check import create_mismatch_error, find_scene_mismatches
from vadcli.training.video_pass import FOLD_COUNT, VideoPass
from vadcli.video.chunks import VideoChunk
from vadcli.video.prefetch import prefetch

log = logging.getLogger(__name__)
_MIN_STEP_COUNT, _RECOMMENDED_DURATION_S = 75, 120
_MAX_MOTION_STEP_S = 0.95
"""A camera with a longer frame period shows no motion that could be learned."""
_MAX_MISMATCH_FRACTION = 0.2
"""Of a recorder's timed files, this fraction may not show the scene, as through a fogged lens."""


def create_camera_profile(
    normal: Sequence[VideoChunk], unlabeled: Sequence[VideoChunk], fps: float | None
) -> CameraProfile:
    files = [file for chunk in normal for file in chunk.files]
    if not fps and not all(file.clip.has_frame_rate for file in files):
        log.warning("video without a frame rate is taken as %g fps; see --fps", DEFAULT_FPS)
    size = Counter(file.metadata.size for file in files).most_common(1)[0][0]
    _check_aspect_ratios([*normal, *unlabeled], size, "the other video")
    period_s = float(np.median([file.metadata.frame_period_s for file in files]))
    return CameraProfile(size, fps or float(f"{1 / period_s:.5g}"), choose_step(period_s))


def train_video_model(
    config: TrainingConfig,
    camera: CameraProfile,
    chunks: Sequence[VideoChunk],
    unlabeled: Sequence[VideoChunk],
    *,
    fps: float,
    roi: RoiConfig,
    events_per_day: float,
) -> FitResult:
    motion = MotionDetector(camera, {}, MotionSettings(config.method, asdict(config.settings)))
    detectors: dict[str, Detector] = {"motion": motion}
    if METHODS[config.method].get_network_class(False).uses_other_detectors:
        detectors |= {name: DETECTORS[name](camera, {}) for name in ("traffic", "camera")}
        detectors = _add_detectors(detectors, camera, chunks, motion.settings.options["backbone"])
    if camera.step_s >= _MAX_MOTION_STEP_S:
        cause = (
            f"{chunks[0].path}: its frames are {camera.step_s:g} s apart, so motion is not scored"
        )
        if "appearance" not in detectors:
            raise VadError(f"{cause}; such video needs the default --method and a --backbone")
        log.warning("%s: only appearance and camera faults are, not speed, paths or hours", cause)
        detectors = {name: detectors[name] for name in ("appearance", "camera")}
    unlabeled_blocks = []
    if unlabeled:
        unlabeled_pass = VideoPass(unlabeled, camera, {}, fps, config.seed)
        for _ in unlabeled_pass:
            pass
        _check_duration(unlabeled_pass, camera, "unlabeled")
        unlabeled_blocks = unlabeled_pass.block_sampler.get_blocks()
    empty = BackgroundModel(np.zeros((0, 1, 1), "f4"), np.zeros(0, "f4"), np.zeros(0, "f4"))
    model = VideoModel(
        config.threshold, camera, empty, detectors, roi, CalibrationHistory(events_per_day)
    )
    result = _fit_model(model.to(config.device), chunks, fps, config.seed, True, unlabeled_blocks)
    return replace(result, reconstructions=motion.reconstructions)


def update_video_model(
    model: VideoModel, chunks: Sequence[VideoChunk], fps: float, seed: int, backbone: str | None
) -> FitResult:
    """Add `chunks` to what `model` knows. With `backbone`, it also gets an appearance detector."""
    _check_aspect_ratios(chunks, model.camera.source_size, "the model")
    detectors = _add_detectors(model.detectors, model.camera, chunks, backbone or NO_BACKBONE)
    updated = replace(model, detectors=detectors, needs_memory_bank=False).to(model.device)
    return _fit_model(updated, chunks, fps, seed, is_first_training=bool(backbone))


def _fit_model(
    model: VideoModel,
    chunks: Sequence[VideoChunk],
    fps: float,
    seed: int,
    is_first_training: bool,
    unlabeled_blocks: Sequence[Block] = (),
) -> FitResult:
    detectors, history, existing = model.detectors, model.history, model.backgrounds or None
    # An update is scored by what the model already knows, unless that is too little.
    is_single_fold = (
        not is_first_training and history.duration_s >= sum(x.duration_s for x in chunks) / 2
    )
    fold_count = 1 if is_single_fold else FOLD_COUNT
    video = VideoPass(chunks, model.camera, detectors, fps, seed, existing, fold_count)
    with limit_to_one_thread(), closing(BatchCache(video.total_s)) as cache:
        with prefetch(video, 4) as batches:
            for batch, context, elapsed_s in batches:
                batch = extract_features(detectors, batch, backgrounds=None)
                for detector in detectors.values():
                    detector.observe(batch, context)
                cache.add(batch, context, elapsed_s)
        _check_duration(video, model.camera, "normal", is_first_training)
        mismatches = _check_scene(video, chunks, existing)
        views = [view for index, view in video.views if index not in mismatches]
        backgrounds = BackgroundModel.concatenate(views).merge_similar_views()
        if existing:
            backgrounds = BackgroundModel.concatenate([backgrounds, existing]).merge_similar_views()
        subset = TrainingSubset(
            [x for x in video.block_sampler.get_blocks() if x.chunk_index not in mismatches],
            lambda: ((batch, x._replace(backgrounds=backgrounds)) for batch, x in cache),
            history.duration_s + video.duration_s,
            list(unlabeled_blocks),
            [
                Interval(index, 0, sum(file.metadata.duration_s for file in chunks[index].files))
                for index in mismatches
            ],
        )
        min_thresholds = dict(history.min_thresholds)
        for detector in detectors.values():
            detector.fit(subset)
            min_thresholds = detector.thresholds | min_thresholds
        held_out = cross_validate(detectors, subset, min_thresholds)

        calibrated_s = video.duration_s * cache.retained_fraction
        history = replace(
            history, duration_s=subset.total_duration_s, min_thresholds=min_thresholds
        )
        history = history.add_learned_files(file for chunk in chunks for file in chunk.files)
        history = thresholds.add_scores(history, held_out, calibrated_s)
        model = replace(model, backgrounds=backgrounds, history=history)
        thresholds.set_thresholds(model)
        outliers = subset.outliers + thresholds.find_stationary_outliers(model, held_out)
        for detector in detectors.values():
            detector.finalize(outliers)
    scores = np.max(thresholds.normalize_scores(model, held_out.scores), 0)
    return FitResult(
        model,
        input_size=video.duration_s,
        held_out_size=calibrated_s,
        anomalous_fraction=float(np.mean(scores >= model.threshold)),
        active_s=video.active_s,
        events_per_day=thresholds.estimate_events_per_day(model),
        outliers=[
            _locate_outlier(chunks[x.chunk_index], x)
            for x in sorted(outliers + subset.speed_outliers)
        ],
    )


def _add_detectors(
    detectors: dict[str, Detector],
    camera: CameraProfile,
    chunks: Sequence[VideoChunk],
    backbone: str,
) -> dict[str, Detector]:
    """Add the appearance detector if there is a `backbone`, and time of day if there is a clock."""
    detectors = dict(detectors)
    if backbone != NO_BACKBONE:
        settings = AppearanceSettings.for_source(camera.source_size)
        with limit_to_one_thread():
            arrays = create_initial_arrays(backbone)
        detectors["appearance"] = AppearanceDetector(camera, arrays, settings)
    if "traffic" in detectors and any(chunk.start_time for chunk in chunks):
        detectors.setdefault("hours", DETECTORS["hours"](camera, {}))
    return {name: detectors[name] for name in DETECTORS if name in detectors}


def _check_aspect_ratios(chunks: Sequence[VideoChunk], expected: Size, reference: str) -> None:
    for file in (file for chunk in chunks for file in chunk.files):
        check_aspect_ratio(file.clip.path, file.metadata.size, expected, reference)


def _check_duration(
    video: VideoPass, camera: CameraProfile, description: str, is_first_training: bool = True
) -> None:
    min_duration_s = _MIN_STEP_COUNT * camera.step_s
    if is_first_training and video.duration_s < 0.8 * min_duration_s:  # damage may cost a little
        raise VadError(
            f"only {video.duration_s:.0f} s of {description} video: training needs about "
            f"{min_duration_s:.0f} s, and several minutes are better"
        )
    if not video.block_sampler.get_blocks():
        raise VadError(f"the {description} video has no uninterrupted second to learn from")
    if is_first_training and description == "normal" and video.duration_s < _RECOMMENDED_DURATION_S:
        log.warning(
            "only %.0f s of normal video: whatever it lacks will raise alarms; "
            "several minutes are better",
            video.duration_s,
        )


def _check_scene(
    video: VideoPass, chunks: Sequence[VideoChunk], existing: BackgroundModel | None
) -> list[int]:
    """Return the few chunks of a recorder that do not show the scene. Others are an error."""
    mismatches = find_scene_mismatches(video.views, existing)
    others = [chunk for index, chunk in enumerate(chunks) if index not in mismatches]
    series = {chunk.files[0].series for chunk in others if chunk.start_time}
    if sum(
        chunks[index].duration_s for index in mismatches
    ) > _MAX_MISMATCH_FRACTION * video.total_s or any(
        chunks[index].files[0].series not in series for index in mismatches
    ):
        paths = [chunks[index].path for index in mismatches]
        raise create_mismatch_error(paths, "the model" if existing else others[0].path)
    return mismatches


def _locate_outlier(chunk: VideoChunk, interval: Interval) -> Outlier:
    file, offset_s = chunk.locate_time(interval.start_s)
    return Outlier(file.clip.path, offset_s, offset_s + interval.end_s - interval.start_s)
