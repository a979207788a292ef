"""Score the training video as new video will be scored, each fold by what the others contain."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import scipy.ndimage

from vadcli.arrays import Array
from vadcli.detectors.protocol import TrainingSubset
from vadcli.inference.pipeline import Detectors, run_detectors
from vadcli.preprocessing.grid import apply_max_filter
from vadcli.preprocessing.state import State
from vadcli.progress import track_progress
from vadcli.settings import EventRules

_BIN_S = EventRules().merge_gap
"""Scores are pooled over this long, so that what would merge into one event is connected."""
_SECTION_S = 1200
"""Events are counted in sections of this length, which bounds the memory."""
_MAX_PEAKS_PER_SECTION = 20
_PEAK_RESOLUTION = 1.005


@dataclass(frozen=True)
class CrossValidationScores:
    peaks: dict[str, Array]
    """Per threshold group: the raw peak of each event above its lowest threshold."""
    chunk_indices: Array
    times: Array
    scores: dict[str, Array]
    """Per group: the highest raw score in each second that has a sample."""


def cross_validate(
    detectors: Detectors, subset: TrainingSubset, min_thresholds: dict[str, float]
) -> CrossValidationScores:
    groups = [name for detector in detectors.values() for name in detector.groups]
    peaks: dict[str, list[float]] = {name: [] for name in groups}
    tables = [np.zeros((0, 2 + len(groups)))]
    rows = track_progress(_score_batches(detectors, subset), "Setting thresholds", "batch")
    last_maps, last_key = np.zeros(0), None
    for key, section in groupby(rows, lambda row: (row[0], row[1][0] // _SECTION_S)):
        _, time_parts, map_parts = zip(*section, strict=True)
        times, maps = np.concatenate(time_parts), np.concatenate(map_parts)
        seconds, starts = np.unique(np.floor(times), return_index=True)
        scores = np.maximum.reduceat(maps.max((2, 3)), starts)
        tables.append(np.column_stack([np.full(len(seconds), key[0]), seconds, scores]))
        pooled = np.maximum.reduceat(maps, np.unique(times // _BIN_S, return_index=True)[1])
        is_continued = last_key == (key[0], key[1] - 1)
        pooled = np.insert(pooled, 0, last_maps if is_continued else 0, 0)
        for name, group_maps in zip(groups, pooled.swapaxes(0, 1), strict=True):
            peaks[name] += find_event_peaks(group_maps, min_thresholds[name])
        last_maps, last_key = pooled[-1], key
    chunk_indices, times, *group_scores = np.concatenate(tables).T
    return CrossValidationScores(
        {name: np.array(values) for name, values in peaks.items()},
        chunk_indices.astype(int),
        times,
        dict(zip(groups, group_scores, strict=True)),
    )


def find_event_peaks(maps: Array, min_threshold: float) -> list[float]:
    """Return the levels at which, from above, (bins, rows, columns) `maps` gain one more event.

    What is present in the first bin has been counted with the video before it.
    """
    is_raised = maps.max((1, 2)) >= min_threshold
    is_raised[0] = True
    # One low bin is kept after each raised range, to separate the ranges.
    maps = apply_max_filter(maps[is_raised | np.roll(is_raised, 1)], 1)
    steps = np.floor(np.log(maps[maps >= min_threshold] / min_threshold) / np.log(_PEAK_RESOLUTION))
    peaks: list[float] = []
    for level in min_threshold * _PEAK_RESOLUTION ** np.unique(steps)[::-1].astype(float):
        labels, count = scipy.ndimage.label(maps >= level, np.ones((3, 3, 3)))
        count -= np.count_nonzero(np.unique(labels[0]))
        peaks += [float(level * _PEAK_RESOLUTION)] * (count - len(peaks))
        if len(peaks) >= _MAX_PEAKS_PER_SECTION:
            break
    return peaks


def _score_batches(
    detectors: Detectors, subset: TrainingSubset
) -> Iterator[tuple[int, Array, Array]]:
    """Yield each batch's chunk index, times, and (n, groups, rows, columns) raw scores."""
    states: dict[str, State] = {}
    previous_index, chunk_start_s = -1, 0.0
    for batch, context in subset.read_batches():
        if context.chunk_index != previous_index:
            states, previous_index, chunk_start_s = {}, context.chunk_index, batch.times[0]
        outputs = run_detectors(detectors, batch, states, context)
        for name, output in outputs.items():
            # The first rows describe the time before the chunk.
            is_excluded = batch.times < chunk_start_s + detectors[name].delay_s - 1e-3
            outliers = subset.outliers + (subset.speed_outliers if name == "motion" else [])
            for chunk_index, start_s, end_s in outliers:
                if chunk_index == context.chunk_index:
                    is_excluded |= (start_s <= batch.times) & (batch.times <= end_s + _BIN_S)
            output.raw_scores[is_excluded] = 0
        maps = np.concatenate([output.raw_scores for output in outputs.values()], 1)
        yield context.chunk_index, batch.times, maps
