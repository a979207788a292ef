"""Localization metrics: pixel-level ROC, and region- and track-based detection criteria."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

import cv2
import numpy as np

from vadcli.arrays import Array, Box, Size
from vadcli.evaluation.matching import LabeledClip
from vadcli.evaluation.metrics import Roc, compute_roc
from vadcli.events.boxes import compute_cell_scores, find_scored_boxes

_MIN_MASK_COVERAGE = 0.4
_MIN_REGION_IOU = 0.1
_MIN_TRACK_COVERAGE = 0.1
_THRESHOLD_COUNT = 40


class LocalizationMetrics(NamedTuple):
    pixel_roc: Roc | None
    rbdc: float | None
    tbdc: float | None


def evaluate_localization(clips: Sequence[LabeledClip]) -> LocalizationMetrics:
    scores = np.concatenate([clip.result.scores.score for clip in clips])
    thresholds = np.unique(np.linspace(0, scores.max(), _THRESHOLD_COUNT + 1)[1:])[::-1]
    return compute_localization_metrics(map(_iterate_scores_and_masks, clips), thresholds)


def compute_localization_metrics(
    clips: Iterable[Iterable[tuple[Array, Array]]], thresholds: Array
) -> LocalizationMetrics:
    """Compute the metrics at `thresholds`, which must be in descending order.

    Each of `clips` yields, per frame, the cell scores (rows, columns) and the boolean
    ground-truth mask (height, width).
    """
    ground_truth, pixel_scores, region_hits, track_ids = [], [], [], []
    false_positive_counts, unused_track_ids = np.zeros(len(thresholds)), count()
    for frames in clips:
        tracked_boxes: list[tuple[Box, int]] = []
        previous_cell_scores, predictions = None, []
        for cell_scores, mask in frames:
            size = Size(*mask.shape[::-1])
            ground_truth.append(mask.any())
            pixel_scores.append(compute_pixel_score(cell_scores, mask))
            if cell_scores is not previous_cell_scores:
                max_score, previous_cell_scores = cell_scores.max(), cell_scores
                predictions = [
                    find_scored_boxes(cell_scores, threshold, size)
                    if threshold <= max_score
                    else []
                    for threshold in thresholds
                ]
            true_boxes = _find_mask_boxes(mask)
            hits = np.zeros((len(true_boxes), len(thresholds)), bool)
            for threshold_index, regions in enumerate(predictions):
                for region in regions:
                    ious = np.array([compute_iou(region.box, box) for box in true_boxes])
                    is_matched = ious >= _MIN_REGION_IOU
                    hits[is_matched, threshold_index] = True
                    false_positive_counts[threshold_index] += not is_matched.any()
            region_hits += list(hits)
            tracked_boxes = [
                (box, _assign_track_id(box, tracked_boxes, unused_track_ids)) for box in true_boxes
            ]
            track_ids += [track_id for _, track_id in tracked_boxes]
    pixel_roc = compute_roc(np.array(ground_truth), np.array(pixel_scores))
    if not region_hits:
        return LocalizationMetrics(pixel_roc, None, None)
    is_region_detected, region_track_ids = np.array(region_hits), np.array(track_ids)
    is_track_detected = np.array(
        [
            is_region_detected[region_track_ids == track_id].mean(0) >= _MIN_TRACK_COVERAGE
            for track_id in set(track_ids)
        ]
    )
    false_positives_per_frame = false_positive_counts / len(ground_truth)
    return LocalizationMetrics(
        pixel_roc,
        rbdc=_integrate_detection_rate(false_positives_per_frame, is_region_detected.mean(0)),
        tbdc=_integrate_detection_rate(false_positives_per_frame, is_track_detected.mean(0)),
    )


def compute_pixel_score(cell_scores: Array, mask: Array) -> float:
    """Return the highest threshold that flags 40% of `mask`, or any pixel if `mask` is empty."""
    if not mask.any():
        return float(cell_scores.max())
    pixel_scores = cv2.resize(cell_scores, mask.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    masked_scores = pixel_scores[mask]
    min_pixel_count = int(np.ceil(_MIN_MASK_COVERAGE * len(masked_scores) - 1e-9))
    return float(np.sort(masked_scores)[-min_pixel_count])


def compute_intersection_area(a: Box, b: Box) -> int:
    width = min(a.x + a.width, b.x + b.width) - max(a.x, b.x)
    height = min(a.y + a.height, b.y + b.height) - max(a.y, b.y)
    return max(width, 0) * max(height, 0)


def compute_iou(a: Box, b: Box) -> float:
    intersection_area = compute_intersection_area(a, b)
    return intersection_area / (a.area + b.area - intersection_area) if intersection_area else 0.0


def _iterate_scores_and_masks(clip: LabeledClip) -> Iterator[tuple[Array, Array]]:
    assert clip.read_mask
    anomaly_map, cell_scores = None, np.zeros((1, 1), np.float32)
    for row in clip.result.iterate_rows():
        if row.anomaly_map is not anomaly_map:
            anomaly_map = row.anomaly_map
            cell_scores = (
                compute_cell_scores(anomaly_map) if anomaly_map else np.zeros_like(cell_scores)
            )
        yield cell_scores, clip.read_mask(row.frame)


def _find_mask_boxes(mask: Array) -> list[Box]:
    contours, _ = cv2.findContours(
        mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
    )
    return [Box(*cv2.boundingRect(contour)) for contour in contours]


def _assign_track_id(
    box: Box, previous_boxes: list[tuple[Box, int]], unused_track_ids: Iterator[int]
) -> int:
    """Masks have no track IDs, so `box` continues the previous frame's box of highest IoU."""
    iou, track_id = max(
        ((compute_iou(box, previous), track_id) for previous, track_id in previous_boxes),
        default=(0, 0),
    )
    return track_id if iou else next(unused_track_ids)


def _integrate_detection_rate(false_positives_per_frame: Array, detection_rates: Array) -> float:
    """Return the area under the detection rate from 0 to 1 false positives per frame."""
    order = np.argsort(false_positives_per_frame, kind="stable")
    x = np.concatenate([[0], false_positives_per_frame[order]])
    y = np.concatenate([[0], np.maximum.accumulate(detection_rates[order])])
    in_range = x < 1
    return float(np.trapezoid([*y[in_range], np.interp(1, x, y)], [*x[in_range], 1]))
