"""rd-paper on video: the metrics and reject regions of D(R(x)) and D(x), for each seed."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import vadcli
from benchmarks.common import create_video_parser, parse_arguments, print_header, print_row
from benchmarks.runs import UMN_CAMERAS, evaluate_model, train_model
from vadcli.evaluation.matching import match_labels
from vadcli.models.storage import read_model_file, write_model_file

DATASETS = {"ped2": ("ped2",), "umn": UMN_CAMERAS}
SCORES = {"drx": "D(R(x))", "dx": "D(x)"}


def compute_reject_fraction(ground_truth: np.ndarray, scores: np.ndarray) -> float:
    """Return the fraction of samples in the score range where the classes overlap.

    Outside it, a decision misses at most 5% of the anomalies and flags at most 5% of the rest.
    """
    low, high = np.quantile(scores[ground_truth], 0.05), np.quantile(scores[~ground_truth], 0.95)
    return float(((low <= scores) & (scores <= high)).mean())


def write_score_variant(model_path: Path, score: str) -> Path:
    """Copy a model with another `score` setting. Ranks are valid, but the threshold is not."""
    (contents, _), variant_path = read_model_file(model_path), model_path.with_stem("variant")
    contents.header.method.settings["score"] = score
    write_model_file(variant_path, contents)
    return variant_path


def measure_camera(
    options: argparse.Namespace, camera: str, seed: int, **settings: float
) -> list[float]:
    """Return the CPU seconds of training, then the AUC, EER and reject fraction of each score."""
    data_directory, name = options.data / camera, "-".join(map(str, [seed, *settings]))
    model_path = options.work / "published" / camera / f"{name}.safetensors"
    output_directory, start_time = model_path.with_name("results"), time.process_time()
    train_model(
        options, data_directory / "train", model_path, method="rd-paper", seed=seed, **settings
    )
    metrics = [time.process_time() - start_time]
    for score in SCORES:
        variant_path = write_score_variant(model_path, score)
        evaluation = evaluate_model(options, camera, variant_path, output_directory)
        clips = match_labels(data_directory / "labels", vadcli.load_results(output_directory)).clips
        ground_truth = np.concatenate([clip.ground_truth for clip in clips])
        scores = np.concatenate([clip.result.scores.score for clip in clips])
        reject_fraction = compute_reject_fraction(ground_truth, scores)
        metrics += [evaluation.frame_auc, evaluation.frame_eer, reject_fraction]
    return metrics


def measure_dataset(
    options: argparse.Namespace, name: str, seeds: Sequence[int], **settings: float
) -> None:
    columns = (f"{score} {x}" for score in SCORES.values() for x in ("AUC", "EER", "reject"))
    print_header(f"{name} {settings or ''}", "Seed", "CPU s", *columns)
    for seed in seeds:
        rows = []
        for camera in DATASETS[name]:
            rows.append(measure_camera(options, camera, seed, **settings))
            print_row(camera, seed, *rows[-1])
        if len(rows) > 1:
            print_row("mean", seed, *np.mean(rows, 0))


def main() -> None:
    options = parse_arguments(create_video_parser(__doc__, [*DATASETS, "unwarped"]))
    for part in options.parts:
        if part == "unwarped":
            for name in DATASETS:
                measure_dataset(options, name, options.seeds[:1], warp=0)
        else:
            measure_dataset(options, part, options.seeds)


if __name__ == "__main__":
    main()
