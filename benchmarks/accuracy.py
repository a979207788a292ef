"""Accuracy with anomalies in the training video, after feedback, and of every method."""

import argparse
import time
from pathlib import Path

import numpy as np

import vadcli
from benchmarks.common import create_video_parser, parse_arguments, print_header, print_row
from benchmarks.runs import (
    FRAME_METRICS,
    UMN_CAMERAS,
    ensure_default_model,
    evaluate_model,
    get_frame_metrics,
    train_model,
)
from vadcli.evaluation.matching import match_labels
from vadcli.evaluation.metrics import count_events


def measure_contaminated_training(options: argparse.Namespace) -> None:
    """Two entirely anomalous test clips are added to the normal ones: 300 of 2,850 frames."""
    ped2, directory = options.data / "ped2", options.work / "accuracy" / "ped2"
    paths = [ped2 / "train", ped2 / "test" / "Test008.mp4", ped2 / "test" / "Test009.mp4"]
    print_header("Ped2, 10% anomalous in training", *FRAME_METRICS.values())
    rows = []
    for seed in options.seeds:
        model_path = train_model(options, paths, directory / f"dirty{seed}.safetensors", seed=seed)
        evaluation = evaluate_model(options, "ped2", model_path, model_path.with_suffix(""))
        rows.append(get_frame_metrics(evaluation))
    print_row("mean", *np.mean(rows, 0))


def measure_feedback(options: argparse.Namespace) -> None:
    """Mark the events that overlap no labeled frame as false, update, and score again."""
    directory = options.work / "accuracy" / "feedback"
    model_path, results_directory = ensure_default_model(options, "ped1"), directory / "before"
    before = evaluate_model(options, "ped1", model_path, results_directory)
    if not before.false_events:  # feedback needs a false event
        sensitive_path = directory / "sensitive.safetensors"
        vadcli.update(model_path, model=sensitive_path, threshold=0.8, overwrite=True)
        model_path = sensitive_path
        before = evaluate_model(options, "ped1", model_path, results_directory)
    verdicts_path, updated_path = directory / "verdicts.csv", directory / "updated.safetensors"
    write_verdicts(verdicts_path, options.data / "ped1" / "labels", results_directory)
    start_time = time.perf_counter()
    vadcli.update(
        model_path,
        model=updated_path,
        verdicts=verdicts_path,
        scores=results_directory,
        device=options.device,
        overwrite=True,
    )
    update_s = time.perf_counter() - start_time
    after = evaluate_model(options, "ped1", updated_path, directory / "after")

    print_header("Ped1", "False events", "Labeled events found", *FRAME_METRICS.values())
    for title, evaluation in (("before", before), (f"after an update of {update_s:.0f} s", after)):
        labeled_count = evaluation.labelled_events
        recall = f"{labeled_count - len(evaluation.missed)}/{labeled_count}"
        print_row(title, evaluation.false_events, recall, *get_frame_metrics(evaluation))


def write_verdicts(path: Path, label_directory: Path, results_directory: Path) -> None:
    lines = ["clip,start_frame,end_frame,verdict"]
    for clip in match_labels(label_directory, vadcli.load_results(results_directory)).clips:
        result = clip.result
        counts = count_events(result.scores, clip.ground_truth, result.events)
        for event, is_false_alarm in zip(result.events, counts.is_false_alarm, strict=True):
            lines.append(
                f"{result.clip},{event.start_frame},{event.end_frame},{not is_false_alarm}"
            )
    path.write_text("\n".join(lines))


def compare_methods(options: argparse.Namespace) -> None:
    """ulsif uses the test clips, without their labels, as its unlabeled set."""
    variants = {
        "rd": {"method": "rd"},
        "rd-paper": {"method": "rd-paper"},
        "rd-paper-dx": {"method": "rd-paper", "score": "dx"},
        "svdd": {"method": "svdd"},
        "ulsif": {"method": "ulsif"},
    }
    print_header("Method", "Ped2 AUC", "Ped2 EER", "UMN AUC", "UMN EER")
    for name, settings in variants.items():
        rows = []
        for camera in ("ped2", *UMN_CAMERAS):
            data_directory = options.data / camera
            output_directory = options.work / "accuracy" / camera / name
            if name == "rd":
                model_path = ensure_default_model(options, camera)
            else:
                model_path = train_model(
                    options,
                    data_directory / "train",
                    output_directory.with_suffix(".safetensors"),
                    seed=options.seeds[0],
                    unlabeled=data_directory / "test" if name == "ulsif" else (),
                    **settings,
                )
            evaluation = evaluate_model(options, camera, model_path, output_directory)
            rows.append((evaluation.frame_auc, evaluation.frame_eer))
        print_row(" ".join(settings.values()), *rows[0], *np.mean(rows[1:], 0))


def main() -> None:
    parts = {
        "dirty": measure_contaminated_training,
        "feedback": measure_feedback,
        "methods": compare_methods,
    }
    options = parse_arguments(create_video_parser(__doc__, list(parts)))
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
