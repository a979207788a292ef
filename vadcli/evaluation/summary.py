"""Combine the frame, event and localization metrics into an `Evaluation`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

import numpy as np

from vadcli.arrays import Array
from vadcli.errors import VadError
from vadcli.evaluation.labels.text import read_image_labels
from vadcli.evaluation.localization import evaluate_localization
from vadcli.evaluation.matching import MatchedLabels, check_comparable
from vadcli.evaluation.metrics import Roc, compute_mean_or_none, compute_roc, count_events
from vadcli.evaluation.sources import SourceIndex
from vadcli.results.result import Result
from vadcli.video.clips import walk_directories


@dataclass(frozen=True)
class FrameMetrics:
    """The metrics of one clip or of all clips. Rates are fractions, or None if undefined."""

    frames: int
    anomalous_frames: int
    frame_auc: float | None
    frame_eer: float | None
    hit_rate: float | None
    """The fraction of anomalous frames with a score at or above the threshold."""
    false_alarm_rate: float | None
    """The fraction of normal frames with a score at or above the threshold."""


@dataclass(frozen=True)
class ErrorInterval:
    clip: str
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Evaluation(FrameMetrics):
    """The metrics of all clips concatenated. The field names are the keys of `vad eval --json`."""

    threshold: float
    clips: dict[str, FrameMetrics]
    left_out: dict[str, list[str]]
    """The names of the excluded clips, under the keys `without_labels` and `without_scores`."""
    unscored_frames: dict[str, int] = field(default_factory=dict)
    """For each labeled clip with any, the count of frames that have no score and are excluded."""
    stills: bool = False
    labelled_events: int | None = None
    event_recall: float | None = None
    mean_delay_s: float | None = None
    false_events: int | None = None
    false_events_per_hour: float | None = None
    normal_s: float | None = None
    missed: Sequence[ErrorInterval] = ()
    """The labeled events that no detected event overlaps."""
    unfounded: Sequence[ErrorInterval] = ()
    """The detected events that overlap no labeled frame."""
    pixel_auc: float | None = None
    pixel_eer: float | None = None
    rbdc: float | None = None
    tbdc: float | None = None
    picture: Path | None = None
    """The path of the plot, if it was written."""
    curve: Roc | None = field(default=None, repr=False)


def summarize_video(matched: MatchedLabels, include_localization: bool = True) -> Evaluation:
    clips = matched.clips
    samples = {clip.result.clip: (clip.ground_truth, clip.result.scores.score) for clip in clips}
    threshold = clips[0].result.manifest.rules.threshold
    all_counts = [
        count_events(clip.result.scores, clip.ground_truth, clip.result.events) for clip in clips
    ]
    delays_s = [delay_s for counts in all_counts for delay_s in counts.delays_s]
    detected_delays_s = np.array([delay_s for delay_s in delays_s if delay_s is not None])
    missed, false_alarms = [], []
    for clip, counts in zip(clips, all_counts, strict=True):
        name, false_events = clip.result.clip, compress(clip.result.events, counts.is_false_alarm)
        missed += [ErrorInterval(name, *interval) for interval in counts.missed_intervals]
        false_alarms += [ErrorInterval(name, event.start_s, event.end_s) for event in false_events]
    normal_s = sum(counts.normal_s for counts in all_counts)
    evaluation = replace(
        _evaluate_samples(samples, threshold, matched.unlabeled_names, matched.unscored_names),
        unscored_frames={
            clip.result.clip: count
            for clip in clips
            if (count := clip.result.manifest.frame_count - len(clip.ground_truth)) > 0
        },
        labelled_events=len(delays_s),
        event_recall=len(detected_delays_s) / len(delays_s) if delays_s else None,
        mean_delay_s=compute_mean_or_none(detected_delays_s),
        false_events=len(false_alarms),
        false_events_per_hour=3600 * len(false_alarms) / normal_s if normal_s else None,
        normal_s=normal_s,
        missed=missed,
        unfounded=false_alarms,
    )
    if include_localization and (clips_with_masks := [clip for clip in clips if clip.read_mask]):
        pixel_roc, rbdc, tbdc = evaluate_localization(clips_with_masks)
        auc, eer = (pixel_roc.auc, pixel_roc.eer) if pixel_roc else (None, None)
        return replace(evaluation, pixel_auc=auc, pixel_eer=eer, rbdc=rbdc, tbdc=tbdc)
    return evaluation


def summarize_images(label_path: Path, results: Sequence[Result]) -> Evaluation:
    check_comparable(results)
    images = [(result, image) for result in results for image in result.stills]
    sources = SourceIndex([f"{result.image_directory}/{image.file}" for result, image in images])
    ground_truth: dict[int, bool] = {}
    unscored_names = []
    for csv_path in _find_csv_files(label_path):
        for name, is_anomalous in read_image_labels(csv_path).items():
            if (index := sources.find_unique([name], csv_path)) is None:
                unscored_names.append(name)
            elif ground_truth.setdefault(index, is_anomalous) != is_anomalous:
                raise VadError(f"{csv_path}: {name} is labeled both 0 and 1")
    if not ground_truth:
        raise VadError(
            f"{label_path}: no file,label row names a scored image, such as {images[0][1].file}"
        )
    samples = {}
    for result in results:
        if indices := [index for index in ground_truth if images[index][0] is result]:
            samples[result.clip] = (
                np.array([ground_truth[index] for index in indices]),
                np.array([images[index][1].score for index in indices]),
            )
    unlabeled_names = [
        image.file for index, (_, image) in enumerate(images) if index not in ground_truth
    ]
    threshold = results[0].manifest.rules.threshold
    evaluation = _evaluate_samples(samples, threshold, unlabeled_names, unscored_names)
    return replace(evaluation, stills=True)


def _find_csv_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = (file for _, directory_files in walk_directories(path) for file in directory_files)
    return [file for file in files if file.suffix.lower() == ".csv"]


def _evaluate_samples(
    samples: dict[str, tuple[Array, Array]],
    threshold: float,
    unlabeled_names: list[str],
    unscored_names: list[str],
) -> Evaluation:
    """Compute the frame metrics. `samples` maps each clip name to its ground truth and scores."""
    ground_truth, scores = map(np.concatenate, zip(*samples.values(), strict=True))
    roc = compute_roc(ground_truth, scores)
    return Evaluation(
        **vars(_compute_frame_metrics(ground_truth, scores, threshold, roc)),
        threshold=threshold,
        clips={
            name: _compute_frame_metrics(*arrays, threshold, compute_roc(*arrays))
            for name, arrays in samples.items()
        },
        left_out={"without_labels": unlabeled_names, "without_scores": unscored_names},
        curve=roc,
    )


def _compute_frame_metrics(
    ground_truth: Array, scores: Array, threshold: float, roc: Roc | None
) -> FrameMetrics:
    above_threshold = scores >= threshold
    return FrameMetrics(
        frames=len(ground_truth),
        anomalous_frames=int(ground_truth.sum()),
        frame_auc=roc.auc if roc else None,
        frame_eer=roc.eer if roc else None,
        hit_rate=compute_mean_or_none(above_threshold[ground_truth]),
        false_alarm_rate=compute_mean_or_none(above_threshold[~ground_truth]),
    )
