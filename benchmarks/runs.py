"""Train, score and evaluate one camera through the public API."""

import argparse
import shutil
from pathlib import Path

import vadcli
from benchmarks.caches import cache_backbone_features, cache_rd_weights
from benchmarks.common import get_model_path

UMN_CAMERAS = ("umn/lawn", "umn/indoor", "umn/plaza")
FRAME_METRICS = {
    "frame_auc": "AUC",
    "frame_eer": "EER",
    "hit_rate": "Hits",
    "false_alarm_rate": "False alarms",
}
"""The column title of each attribute of `Evaluation`."""


def train_model(
    options: argparse.Namespace, normal: object, model_path: Path, **settings: object
) -> Path:
    """Train on `normal`, unless `--reuse` is set and `model_path` exists."""
    if settings.get("method", "rd") == "rd":
        settings["backbone"] = options.backbone
    if not (options.reuse and model_path.exists()):
        vadcli.train(normal, model_path, device=options.device, overwrite=True, **settings)
    return model_path


def train_default_model(options: argparse.Namespace, camera: str, seed: int) -> Path:
    """Train the scoreboard's model, with cached R and D weights and backbone features."""
    with (
        cache_rd_weights(options.work / "weights" / camera / f"seed{seed}", options.retrain),
        cache_backbone_features(get_feature_cache_path(options, camera)),
    ):
        model_path = get_model_path(options, camera, seed)
        return train_model(options, options.data / camera / "train", model_path, seed=seed)


def ensure_default_model(options: argparse.Namespace, camera: str) -> Path:
    """Return the scoreboard's model for the first seed, and train it if there is none."""
    model_path = get_model_path(options, camera, options.seeds[0])
    if options.retrain or not model_path.exists():
        train_default_model(options, camera, options.seeds[0])
    return model_path


def get_feature_cache_path(options: argparse.Namespace, camera: str) -> Path:
    return options.work / "features" / f"{camera}.sqlite"


def score_videos(
    options: argparse.Namespace,
    path: Path,
    model_path: Path,
    output_directory: Path,
    **settings: object,
) -> list[vadcli.Result]:
    """Empty `output_directory` first, so that no result of an earlier run is reused."""
    shutil.rmtree(output_directory, ignore_errors=True)
    return vadcli.score(
        path, model_path, output_directory, overlay=False, device=options.device, **settings
    )


def evaluate_model(
    options: argparse.Namespace, camera: str, model_path: Path, output_directory: Path
) -> vadcli.Evaluation:
    score_videos(options, options.data / camera / "test", model_path, output_directory)
    return vadcli.evaluate(options.data / camera / "labels", output_directory)


def get_frame_metrics(evaluation: vadcli.Evaluation) -> list[float]:
    return [getattr(evaluation, name) for name in FRAME_METRICS]
