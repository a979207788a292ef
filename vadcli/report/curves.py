"""Downsample each result's scores, since a day of per-frame scores is too large for a page."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vadcli.rendering.timeline import downsample_peak_scores
from vadcli.report.selection import get_scored_range
from vadcli.results.result import Result
from vadcli.results.tables import Scores
from vadcli.video.frame import Gap

_TOTAL_BIN_COUNT = 150_000
_MIN_BIN_COUNT = 4
_MAX_BIN_COUNT = 1200
_MIN_GAP_S = 0.5
"""Shorter runs of unscored frames are displayed only if the manifest lists them as gaps."""


class DownsampledScores(NamedTuple):
    peaks: list[float]
    """The maximum score in each equal-width bin of the scored range."""
    max_score: float
    last_frame_s: float
    gaps: list[Gap]
    """The unscored intervals. `peaks` is interpolated there, so the page draws over it."""


def choose_bin_counts(results: Collection[Result]) -> dict[Result, int]:
    """Divide `_TOTAL_BIN_COUNT` among `results` in proportion to their durations."""
    bins_per_second = _TOTAL_BIN_COUNT / (sum(result.duration_s for result in results) or 1)
    return {
        result: min(max(round(bins_per_second * result.duration_s), _MIN_BIN_COUNT), _MAX_BIN_COUNT)
        for result in results
    }


def read_downsampled_scores(result: Result, bin_count: int) -> DownsampledScores:
    scores = replace(result).scores  # Read through a copy, so that `result` does not cache them.
    peaks = np.round(downsample_peak_scores(scores, *get_scored_range(result), bin_count), 2)
    gaps = [*result.manifest.gaps, *_find_unlisted_gaps(result, scores)]
    return DownsampledScores(
        peaks=peaks.tolist(),
        max_score=float(scores.score.max()),
        last_frame_s=float(scores.time_s[-1]),
        gaps=sorted(gaps, key=lambda gap: gap.start_s),
    )


def _find_unlisted_gaps(result: Result, scores: Scores) -> Iterator[Gap]:
    """Yield the intervals of frames without a score that the manifest's gaps do not cover."""
    range_start_s, range_end_s = get_scored_range(result)
    frames = np.concatenate([[-1], scores.frame, [result.manifest.frame_count]])
    times = np.concatenate([[range_start_s], scores.time_s, [range_end_s]])
    listed_gaps = sorted((gap.start_s, gap.end_s) for gap in result.manifest.gaps)
    for index in np.flatnonzero((np.diff(frames) > 1) & (np.diff(times) >= _MIN_GAP_S)):
        start_s, end_s = times[index : index + 2].tolist()
        for listed_start_s, listed_end_s in [*listed_gaps, (end_s, end_s)]:
            if (unlisted_end_s := min(listed_start_s, end_s)) - start_s >= _MIN_GAP_S:
                yield Gap(start_s, unlisted_end_s, "frames could not be scored")
            start_s = max(start_s, listed_end_s)
