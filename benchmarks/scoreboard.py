"""Accuracy on every camera with default settings, as the mean over the seeds.

R and D are trained once per camera and seed, so a rerun takes minutes after a change to the
detectors or thresholds. After a change to the networks or their inputs, pass --retrain.
"""

import argparse
import csv
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

import vadcli
from benchmarks.caches import cache_backbone_features
from benchmarks.common import (
    create_video_parser,
    parse_arguments,
    print_header,
    print_row,
    suppress_warnings,
)
from benchmarks.runs import (
    FRAME_METRICS,
    UMN_CAMERAS,
    get_feature_cache_path,
    score_videos,
    train_default_model,
)
from vadcli.detectors import DETECTORS
from vadcli.evaluation.metrics import compute_roc
from vadcli.models.model import load_model
from vadcli.results.recordings import merge_event_segments

type Metrics = dict[str, Any]
CAMERAS = (
    *("ped2", "ped1", *UMN_CAMERAS, "avenue", "falls", "fights"),
    *("outdoor/cloud", "outdoor/tree", "room"),
)
LOCALIZATION_METRICS = {
    "pixel_auc": "pixel AUC",
    "pixel_eer": "pixel EER",
    "rbdc": "RBDC",
    "tbdc": "TBDC",
}


def get_metrics_path(options: argparse.Namespace, camera: str, seed: int) -> Path:
    suffix = f"-without-{options.without}" if options.without else ""
    return options.work / "scoreboard" / camera / f"seed{seed}{suffix}.json"


def measure_camera(options: argparse.Namespace, camera: str, seed: int) -> Metrics:
    data_directory = options.data / camera
    run_directory = get_metrics_path(options, camera, seed).with_suffix("")
    start_time = time.perf_counter()
    model_path = train_default_model(options, camera, seed)
    metrics: Metrics = {
        "training_s": time.perf_counter() - start_time,
        "model_bytes": model_path.stat().st_size,
    }
    if options.without:
        model = load_model(model_path)
        detectors = {name: x for name, x in model.detectors.items() if name != options.without}
        model_path = run_directory.with_suffix(".safetensors")
        replace(model, detectors=detectors).save(model_path)

    def score_directory(directory: Path) -> list[vadcli.Result]:
        # Worker processes would bypass the feature cache.
        with cache_backbone_features(get_feature_cache_path(options, camera)):
            output_directory = run_directory / directory.name
            return score_videos(options, directory, model_path, output_directory, workers=1)

    results = score_directory(data_directory / "test")
    if (clip_label_path := data_directory / "labels" / "clips.csv").exists():
        metrics |= measure_clips(clip_label_path, results)
    elif (data_directory / "labels").exists():
        metrics |= measure_frames(data_directory / "labels", run_directory / "test")
    else:
        metrics["events"] = [describe_event(event) for x in results for event in x.events]
    days = sorted(data_directory.glob("later/*/"))
    metrics["days"] = {day.name: measure_day(score_directory(day)) for day in days}
    return metrics | {"total_s": time.perf_counter() - start_time}


def measure_frames(label_directory: Path, results_directory: Path) -> Metrics:
    evaluation = vadcli.evaluate(label_directory, results_directory)
    names = (*FRAME_METRICS, *LOCALIZATION_METRICS, "false_events", "normal_s")
    return {name: getattr(evaluation, name) for name in names} | {
        "labeled_events": evaluation.labelled_events,
        "detected_events": evaluation.labelled_events - len(evaluation.missed),
        "missed": [f"{x.clip} {x.start_s:.0f}-{x.end_s:.0f} s" for x in evaluation.missed],
    }


def measure_clips(label_path: Path, results: Sequence[vadcli.Result]) -> Metrics:
    """Compute the metrics of `FRAME_METRICS` on clips, each represented by its peak score."""
    rows = csv.DictReader(label_path.read_text().splitlines())
    labels = {row["clip"]: row["anomalous"] == "1" for row in rows}
    peak_scores = {result.clip: float(result.scores.score.max()) for result in results}
    ground_truth = np.array(list(labels.values()))
    scores = np.array([peak_scores[clip] for clip in labels])
    roc, is_anomalous = compute_roc(ground_truth, scores), scores >= 1
    return {
        "frame_auc": roc.auc,
        "frame_eer": roc.eer,
        "hit_rate": is_anomalous[ground_truth].mean(),
        "false_alarm_rate": is_anomalous[~ground_truth].mean(),
        "peak_scores": peak_scores,
    }


def measure_day(results: Sequence[vadcli.Result]) -> Metrics:
    reasons = Counter(event.segments[0].event.reason for event in merge_event_segments(results))
    scores = np.concatenate([result.scores.score for result in results])
    return {
        "events": reasons.total(),
        "camera_faults": sum(n for reason, n in reasons.items() if reason.startswith("camera ")),
        "flagged_fraction": np.mean(scores >= 1),
        "reasons": dict(reasons),
    }


def describe_event(event: vadcli.Event) -> str:
    return (
        f"{event.start_s:.0f}-{event.end_s:.0f} s, {event.reason}, "
        f"score {event.peak_score:.2f}, box {tuple(event.box)}"
    )


def record_run(options: argparse.Namespace, run: tuple[str, int]) -> bool:
    """Write the metrics of a (camera, seed) as JSON, and return whether the run succeeded."""
    suppress_warnings()
    path = get_metrics_path(options, *run)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        metrics = measure_camera(options, *run)
        status = f"{metrics['total_s']:.0f} s"
        if "frame_auc" in metrics:
            status += "".join(f", {title} {metrics[x]:.3f}" for x, title in FRAME_METRICS.items())
    except Exception as error:  # one failure must not discard the other cameras' runs
        traceback.print_exc()
        metrics, status = {"error": f"{type(error).__name__}: {error}"}, "failed"
    path.write_text(json.dumps(metrics, indent=2))
    print(f"{run[0]}, seed {run[1]}: {status}", file=sys.stderr, flush=True)
    return "error" not in metrics


def print_table(options: argparse.Namespace) -> None:
    columns = ("Seeds", *FRAME_METRICS.values(), "Events found", "False events", "Notes")
    print_header(f"Without {options.without}" if options.without else "Camera", *columns)
    umn_means, details = [], []
    for camera in options.parts:
        runs = []
        for seed in options.seeds:
            if (path := get_metrics_path(options, camera, seed)).exists():
                metrics = json.loads(path.read_text())
                lines = [metrics["error"]] if "error" in metrics else metrics.get("events", [])
                details += [f"- {camera}, seed {seed}: {line}" for line in lines]
                if "error" not in metrics:
                    runs.append(metrics)
        if not runs or "frame_auc" not in runs[0]:
            notes = f"{format_mean(len(x['events']) for x in runs)} events" if runs else "no result"
            print_row(camera, len(runs), *[""] * (len(columns) - 2), notes)
            continue
        means = [fmean(run[name] for run in runs) for name in FRAME_METRICS]
        print_row(camera, len(runs), *means, *format_event_counts(runs), format_notes(runs))
        if camera in UMN_CAMERAS:
            umn_means.append(means)
            if len(umn_means) == len(UMN_CAMERAS):
                print_row("umn, mean", "", *np.mean(umn_means, 0), "", "", "")
        for day in runs[0]["days"]:
            days = [run["days"][day] for run in runs]
            event_count = format_mean(x["events"] for x in days)
            notes = f"{format_mean(x['camera_faults'] for x in days)} camera faults"
            anomalous_fraction = fmean(x["flagged_fraction"] for x in days)
            cells = ("", "", "", anomalous_fraction, "", event_count, notes)
            print_row(f"{camera}, {day}", len(runs), *cells)
    print("", *details, sep="\n")


def format_mean(counts: Iterable[int]) -> str:
    return f"{round(fmean(counts), 1):g}"


def format_event_counts(runs: Sequence[Metrics]) -> tuple[str, str]:
    if "labeled_events" not in runs[0]:
        return "", ""
    return (
        f"{format_mean(run['detected_events'] for run in runs)} of {runs[0]['labeled_events']}",
        f"{format_mean(run['false_events'] for run in runs)} in {runs[0]['normal_s']:.0f} s",
    )


def format_notes(runs: Sequence[Metrics]) -> str:
    notes = ["of clips, by peak score"] if "peak_scores" in runs[0] else []
    if len(runs) > 1:
        notes.append("AUC by seed " + " ".join(f"{run['frame_auc']:.3f}" for run in runs))
    for name, title in LOCALIZATION_METRICS.items():
        if runs[0].get(name) is not None:
            notes.append(f"{title} {fmean(run[name] for run in runs):.3f}")
    return "; ".join(notes)


def run_all(options: argparse.Namespace) -> list[bool]:
    runs = [(camera, seed) for seed in options.seeds for camera in options.parts]
    for run in runs:  # an interrupted scoreboard must not mix old metrics with new ones
        get_metrics_path(options, *run).unlink(missing_ok=True)
    if options.jobs == 1:
        return [record_run(options, run) for run in runs]
    os.environ["OMP_NUM_THREADS"] = str(max(1, os.cpu_count() // options.jobs))
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as executor:
        return list(executor.map(partial(record_run, options), runs))


def main() -> None:
    parser = create_video_parser(__doc__, CAMERAS)
    parser.add_argument("--jobs", type=int, default=1, help="the number of concurrent runs")
    parser.add_argument(
        "--without",
        choices=list(DETECTORS),
        help="remove this detector from each trained model; the others keep their thresholds",
    )
    parser.add_argument("--print-only", action="store_true", help="print the stored metrics")
    options = parse_arguments(parser)
    is_success = options.print_only or all(run_all(options))
    print_table(options)
    sys.exit(not is_success)


if __name__ == "__main__":
    main()
