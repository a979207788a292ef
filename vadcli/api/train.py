"""Train a model on normal video or stills."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from vadcli.api.error_collector import ErrorCollector
from vadcli.api.inputs import Paths, TimeOptions, select_training_chunks, validate_paths
from vadcli.errors import UsageError, VadError
from vadcli.events.roi import RoiConfig, Zone
from vadcli.files import StrPath, check_signature, check_writable, delete_stale_partial_files
from vadcli.methods import DEFAULT_METHOD, validate_method_settings
from vadcli.models.model import Model, VideoModel
from vadcli.networks.devices import find_devices, wrap_out_of_memory
from vadcli.rendering.contact_sheets import write_reconstructions
from vadcli.settings import (
    DEFAULT_DEVICE,
    DEFAULT_EVENTS_PER_DAY,
    DEFAULT_FPS,
    DEFAULT_MODEL,
    DEFAULT_SEED,
    DEFAULT_THRESHOLD,
    EventRules,
    check_events_per_day,
    check_fps,
)
from vadcli.training.config import FitResult, Outlier, TrainingConfig
from vadcli.training.images import train_image_model
from vadcli.training.video import create_camera_profile, train_video_model
from vadcli.video.selection import TimeBound


@dataclass(frozen=True)
class Training:
    """The summary of a `train` or `update` call."""

    path: Path
    model_id: str
    stills: bool
    training_amount: float
    """The amount of normal data in this call: seconds of video, or the number of stills."""
    held_out_amount: float = 0
    """The amount that was scored by a model fitted on the rest, in the same unit."""
    false_alarm_rate: float | None = None
    """The fraction of the held-out data that reaches the threshold."""
    motion_duration_s: float = 0
    """The duration of the video that contains motion."""
    events_per_day: float | None = None
    """The expected event count of a normal day. Estimating it needs hours of video."""
    total_duration_s: float = 0
    """The duration of all video that the model was trained on, including updates."""
    doubts: Sequence[Outlier] = ()
    """The intervals that were excluded from training as outliers."""
    reconstructions_path: Path | None = None
    """An image of samples next to their reconstructions, if the method reconstructs."""
    learned_false_alarm_count: int = 0


def train(
    normal: Paths,
    model: StrPath = DEFAULT_MODEL,
    *,
    method: str = DEFAULT_METHOD,
    stills: bool = False,
    unlabeled: Paths = (),
    reference: Paths = (),
    watch: Sequence[Zone] = (),
    ignore: Sequence[Zone] = (),
    skip: Sequence[str] = (),
    backbone: str | None = None,
    events_per_day: float | None = None,
    threshold: float = DEFAULT_THRESHOLD,
    since: TimeBound = None,
    until: TimeBound = None,
    exclude: Sequence[str] = (),
    utc: bool = False,
    start_time: str | datetime | None = None,
    fps: float | None = None,
    seed: int = DEFAULT_SEED,
    device: str = DEFAULT_DEVICE,
    overwrite: bool = False,
    **settings: Any,
) -> Training:
    """Train on the video or stills at `normal`. `settings` are the options of `method`."""
    normal = validate_paths("normal", normal)
    unlabeled = validate_paths("unlabeled", unlabeled)
    reference = validate_paths("reference", reference)
    check_events_per_day(events_per_day)
    if backbone:
        settings["backbone"] = backbone
    method_settings = validate_method_settings(
        method, stills, {"unlabeled": unlabeled, "reference": reference}, settings
    )
    if stills and (watch or ignore or skip or fps or events_per_day):
        raise UsageError(
            "--watch, --ignore, --skip, --events-per-day and --fps are for video, not --stills"
        )
    check_fps(fps)
    time_options = TimeOptions.parse(since, until, utc, start_time)
    if stills:
        time_options.check_unset_for_stills()
    config = TrainingConfig(
        method, method_settings, EventRules(threshold).threshold, seed, find_devices(device)[0]
    )
    errors = ErrorCollector()
    clips = errors.find_clips(normal, stills, exclude)
    errors.raise_if_empty(clips)
    output_path = check_output_path(model, overwrite)
    auxiliary_clips = [
        errors.find_clips(paths, stills, exclude) for paths in (unlabeled, reference)
    ]
    for paths, dataset_clips in zip((unlabeled, reference), auxiliary_clips, strict=True):
        errors.raise_if_empty(dataset_clips or not paths)

    with seed_random_state(seed):
        if stills:
            fit_result = train_image_model(config, clips, auxiliary_clips, errors)
        else:
            frame_rate = fps or DEFAULT_FPS
            normal_chunks = select_training_chunks(clips, frame_rate, time_options, errors)
            unlabeled_chunks = select_training_chunks(
                auxiliary_clips[0], frame_rate, TimeOptions.parse(utc=utc), errors
            )
            camera = create_camera_profile(normal_chunks, unlabeled_chunks, fps)
            fit_result = train_video_model(
                config,
                camera,
                normal_chunks,
                unlabeled_chunks,
                fps=frame_rate,
                roi=RoiConfig(camera.source_size).with_overrides(watch, ignore, skip),
                events_per_day=events_per_day or DEFAULT_EVENTS_PER_DAY,
            )
    check_output_path(model, overwrite)  # another run may have finished meanwhile
    training = summarize_training(
        fit_result, output_path, save_model(fit_result.model, output_path)
    )
    if fit_result.reconstructions:
        image_path = output_path.with_suffix(".png")
        training = replace(training, reconstructions_path=image_path)
        check_signature(image_path)
        write_reconstructions(image_path, *fit_result.reconstructions)
    return errors.raise_if_failed(training)


def summarize_training(fit_result: FitResult, path: Path, model_id: str) -> Training:
    model = fit_result.model
    return Training(
        path=path,
        model_id=model_id,
        stills=not isinstance(model, VideoModel),
        training_amount=fit_result.input_size,
        held_out_amount=fit_result.held_out_size,
        false_alarm_rate=fit_result.anomalous_fraction,
        motion_duration_s=fit_result.active_s,
        events_per_day=fit_result.events_per_day,
        total_duration_s=model.history.duration_s if isinstance(model, VideoModel) else 0,
        doubts=fit_result.outliers,
    )


def save_model(model: Model, path: Path) -> str:
    """Write `model` to `path`, or to its target if it is a symlink, and return the model id."""
    path = path.resolve() if path.is_symlink() else path
    delete_stale_partial_files(path)
    return model.save(path)


def check_output_path(model: StrPath, overwrite: bool) -> Path:
    path = Path(model)
    if path.is_dir():
        raise VadError(f"{path} is a directory; --model must name a file")
    if path.exists() and not overwrite:
        raise VadError(f"{path} exists; add --overwrite, or name another file with --model")
    check_writable((path.resolve() if path.is_symlink() else path).parent)
    return path


@contextmanager
def seed_random_state(seed: int) -> Iterator[None]:
    """Seed torch deterministically within the block, then restore the caller's RNG state."""
    if not 0 <= seed < 2**63:
        raise UsageError(f"--seed must be an integer from 0 to 2**63 - 1, not {seed}")
    # Reading a GPU's RNG state would initialize CUDA, even for work on the CPU.
    is_cuda_initialized = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    gpu_indices = range(torch.cuda.device_count() if is_cuda_initialized else 0)
    with (
        torch.random.fork_rng(gpu_indices),
        torch.backends.cudnn.flags(True, deterministic=True),
        wrap_out_of_memory(),
    ):
        torch.manual_seed(seed)
        yield
