"""Match results to their labels. Inconsistent labels raise an error, never give a wrong metric."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vadcli.arrays import Array
from vadcli.errors import VadError
from vadcli.evaluation.labels import read_labels
from vadcli.evaluation.labels.label import Label
from vadcli.evaluation.sources import SourceIndex
from vadcli.files import StrPath
from vadcli.results.result import Result
from vadcli.text import format_count, format_timecode

log = logging.getLogger(__name__)
_MAX_OVERRUN_FRAMES = 5
"""How far a range may extend past the end of its clip, as a few UCF-Crime ranges do."""
_TIME_TOLERANCE_S = 6e-4
"""Covers label times that were rounded to milliseconds."""


@dataclass(frozen=True)
class LabeledClip:
    result: Result
    ground_truth: Array
    """One boolean per row of `result.scores`: whether the frame is labeled anomalous."""
    read_mask: Callable[[int], Array] | None = None


@dataclass(frozen=True)
class MatchedLabels:
    clips: list[LabeledClip]
    unlabeled_names: list[str]
    unscored_names: list[str]


def match_labels(path: StrPath, results: Sequence[Result]) -> MatchedLabels:
    labels = read_labels(Path(path))
    sources = SourceIndex([result.manifest.source for result in results])
    labels_by_index: dict[int, list[Label]] = defaultdict(list)
    positional_labels: dict[Path, list[Label]] = defaultdict(list)
    unscored_names = []
    for label in labels:
        if (index := find_result_index(label, results, sources)) is not None:
            labels_by_index[index].append(label)
        elif not label.names or _is_concatenated(label, results, is_only_label=len(labels) == 1):
            positional_labels[label.path].append(label)
        else:
            unscored_names.append(label.names[len(label.names) > 1])

    has_name_matches = bool(labels_by_index)
    for file_labels in positional_labels.values():
        try:
            for index, label in enumerate(_assign_by_position(file_labels, results)):
                labels_by_index[index].append(label)
        except VadError as error:
            if not has_name_matches:
                raise
            log.warning("skipping %s", error)
    if not labels_by_index:
        raise VadError(
            f"{path}: no label names a scored clip: the labels have "
            f"{_abbreviate_names(unscored_names)}, "
            f"the results {_abbreviate_names([result.clip for result in results])}"
        )
    indices = sorted(labels_by_index)
    check_comparable([results[index] for index in indices])
    validate_label_ranges(
        (results[index], label) for index in indices for label in labels_by_index[index]
    )
    return MatchedLabels(
        clips=[_build_labeled_clip(results[index], labels_by_index[index]) for index in indices],
        unlabeled_names=[
            result.clip for index, result in enumerate(results) if index not in labels_by_index
        ],
        unscored_names=unscored_names,
    )


def check_comparable(results: Sequence[Result]) -> None:
    first = results[0]
    for other in results:
        if other.manifest.model_id != first.manifest.model_id:
            raise VadError(
                f"{first.clip} and {other.clip} were scored by different models; "
                "score them with one model, or use a separate results directory for each model"
            )
        if other.manifest.rules.threshold != first.manifest.rules.threshold:
            raise VadError(
                f"{first.clip} and {other.clip} have different thresholds; "
                "set a common one with `vad events --threshold`"
            )


def find_result_index(label: Label, results: Sequence[Result], sources: SourceIndex) -> int | None:
    """Return the index of the result that `label` refers to. A video ID overrides the name."""
    if not label.video_id:
        return sources.find_unique(label.names, label.path)
    id_matches = [
        index for index, result in enumerate(results) if label.video_id in result.manifest.video_ids
    ]
    if len(id_matches) == 1:
        return id_matches[0]
    name_match = sources.find_unique(label.names, label.path)
    if id_matches:
        return name_match if name_match in id_matches else id_matches[0]
    if name_match is not None:
        raise VadError(
            f"{label.path}: the rows for {label.names[0]} refer to a different video than the "
            f"current {results[name_match].manifest.source}; delete them, or review it again"
        )
    return None


def validate_label_ranges(pairs: Iterable[tuple[Result, Label]]) -> None:
    """Raise one error that lists every label whose length or range does not match its clip."""
    mismatches: dict[Path, list[str]] = defaultdict(list)
    overruns: dict[Path, list[str]] = defaultdict(list)
    for result, label in pairs:
        if mismatch := _describe_label_mismatch(result, label):
            mismatches[label.path].append(f"{result.clip} {mismatch}")
        elif (frame_count := _count_overrun_frames(result, label)) > 0:
            overruns[label.path].append(f"{result.clip} by {format_count(frame_count, 'frame')}")
    if mismatches:
        raise VadError(
            "; ".join(f"{path}: {'; '.join(messages)}" for path, messages in mismatches.items())
        )
    for path, messages in overruns.items():
        log.warning("%s: ranges past a clip's end were truncated: %s", path, ", ".join(messages))


def build_ground_truth(result: Result, label: Label) -> Array:
    """Return one boolean per row of `result.scores`: whether a range of `label` covers it."""
    frames, times, _ = result.scores
    ground_truth = _build_frame_flags(label, frames[-1] + 1)[frames]
    for start_s, end_s in label.time_ranges:
        start, stop = times.searchsorted([start_s - _TIME_TOLERANCE_S, end_s + _TIME_TOLERANCE_S])
        ground_truth[start:stop] = True
    return ground_truth


def _is_concatenated(label: Label, results: Sequence[Result], is_only_label: bool) -> bool:
    """Return whether per-frame flags that match no clip name cover all clips concatenated."""
    if label.frame_count is None or label.read_mask or len(results) < 2:
        return False
    return is_only_label or label.frame_count == sum(
        result.manifest.frame_count for result in results
    )


def _assign_by_position(labels: list[Label], results: Sequence[Result]) -> list[Label]:
    """Return one label per result, given the `labels` of a file that names no clips."""
    first, frame_counts = labels[0], [result.manifest.frame_count for result in results]
    if first.frame_count is None:
        if len(labels) != len(results):
            raise VadError(
                f"{first.path}: lists {len(labels)} clips by position, "
                f"but {len(results)} are scored"
            )
        return labels
    if first.frame_count != sum(frame_counts):
        raise VadError(
            f"{first.path}: names no scored clip, and has {first.frame_count} frames, but the "
            f"{len(results)} scored clips have {sum(frame_counts)} in total"
        )
    all_flags = _build_frame_flags(first, first.frame_count)
    clip_flags = np.split(all_flags, np.cumsum(frame_counts)[:-1])
    return [Label.from_flags(first.path, (), flags) for flags in clip_flags]


def _build_labeled_clip(result: Result, labels: list[Label]) -> LabeledClip:
    """If a clip has both ranges and masks, the masks are used only for localization."""
    ground_truth_by_path: dict[Path, Array] = {}
    mask_labels = [label for label in labels if label.read_mask]
    for label in labels:
        ground_truth = build_ground_truth(result, label)
        if not label.read_mask or len(mask_labels) == len(labels):
            ground_truth_by_path[label.path] = (
                ground_truth_by_path.get(label.path, False) | ground_truth
            )
    (path, ground_truth), *others = ground_truth_by_path.items()
    for other_path, other_ground_truth in others:
        if not np.array_equal(ground_truth, other_ground_truth):
            raise VadError(
                f"{path} and {other_path} disagree about {result.clip}; select one with --gt"
            )
    return LabeledClip(result, ground_truth, mask_labels[0].read_mask if mask_labels else None)


def _describe_label_mismatch(result: Result, label: Label) -> str | None:
    frames, times, _ = result.scores
    frame_count, is_truncated = result.manifest.frame_count, _is_truncated(result)
    covers_truncated_clip = is_truncated and (label.frame_count or 0) > frames[-1]
    if label.frame_count not in (None, frame_count) and not covers_truncated_clip:
        return f"has {frame_count} frames, but {label.frame_count} are labeled"
    overrun = _count_overrun_frames(result, label)
    if overrun > _MAX_OVERRUN_FRAMES or (overrun > 0 and max(label.frame_ranges)[0] >= frame_count):
        return f"ends at frame {frame_count - 1} (zero-based), not {frame_count - 1 + overrun}"
    label_end_s = max((end_s for _, end_s in label.time_ranges), default=0)
    frame_duration_s = times[-1] - times[-2:][0]
    clip_end_s = max(times[-1] + frame_duration_s, result.manifest.duration_s)  # May end unscored.
    if not is_truncated and label_end_s > math.ceil(clip_end_s - 1e-3):
        return f"ends at {format_timecode(times[-1])}, not {format_timecode(label_end_s)}"
    return None


def _count_overrun_frames(result: Result, label: Label) -> int:
    last_frame = max((last for _, last in label.frame_ranges), default=0)
    return 0 if _is_truncated(result) else last_frame + 1 - result.manifest.frame_count


def _is_truncated(result: Result) -> bool:
    """Return whether the video ends in a gap, so that its true frame count is unknown."""
    gaps = result.manifest.gaps
    return bool(gaps and gaps[-1].end_s > result.scores.time_s[-1])


def _build_frame_flags(label: Label, frame_count: int) -> Array:
    flags = np.zeros(frame_count, bool)
    for first, last in label.frame_ranges:
        flags[first : last + 1] = True
    return flags


def _abbreviate_names(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
