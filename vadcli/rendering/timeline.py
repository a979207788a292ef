"""The timeline below an overlay: the score curve, the threshold and the current time."""

from collections.abc import Callable
from datetime import datetime
from functools import cache, lru_cache

import cv2
import numpy as np

from vadcli.arrays import Array, Size
from vadcli.rendering.overlay import (
    ALARM_COLOR,
    Color,
    convert_to_yuv,
    draw_text,
    measure_text_width,
)
from vadcli.results.tables import Scores
from vadcli.text import format_clock_time, format_timecode

_BACKGROUND_COLOR: Color = (20, 23, 28)
_CURVE_COLOR: Color = (96, 140, 190)
_THRESHOLD_COLOR: Color = (170, 176, 186)
_HATCH_COLOR: Color = (84, 88, 96)
_UNSCORED_LABEL = "not scored"


def get_timeline_height(image_height: int) -> int:
    return max(44, image_height // 24 * 2)


def downsample_peak_scores(scores: Scores, start_s: float, end_s: float, bin_count: int) -> Array:
    """Return the maximum score in each of `bin_count` equal bins. Empty ones are interpolated."""
    edges = np.linspace(start_s, end_s, bin_count + 1)
    first_indices = np.minimum(np.searchsorted(scores.time_s, edges), len(scores.score) - 1)
    peaks = np.maximum.reduceat(scores.score[: first_indices[-1] + 1], first_indices[:-1])
    interpolated = np.interp((edges[:-1] + edges[1:]) / 2, scores.time_s, scores.score)
    return np.where(np.diff(first_indices) > 0, peaks, interpolated)


def find_unscored_bins(scores: Scores, start_s: float, end_s: float, bin_count: int) -> Array:
    """Return a mask of the bins that have no score and are not between consecutive frames."""
    edges = np.linspace(start_s, end_s, bin_count + 1)
    first_indices = np.searchsorted(scores.time_s, edges[:-1])
    is_empty = np.searchsorted(scores.time_s, edges[1:], "right") == first_indices
    follows_gap = np.concatenate([[True], np.diff(scores.frame) > 1, [True]])
    is_unscored: Array = is_empty & follows_gap[first_indices]
    return is_unscored


class ScoreTimelineRenderer:
    def __init__(
        self,
        size: Size,
        scores: Scores,
        threshold: float,
        start_s: float,
        end_s: float,
        get_clock_time: Callable[[float], datetime | None],
    ) -> None:
        self._get_clock_time = get_clock_time
        self._start_s, self._duration_s = start_s, max(end_s - start_s, 1e-3)
        self._font_size, self._padding = size.height // 4, size.height // 8
        widest_time = "0000-00-00 00:00:00" if get_clock_time(0) else "00:00:00.0"
        text_width = max(
            _render_line(text, self._font_size).shape[1] for text in (widest_time, _UNSCORED_LABEL)
        )
        self._plot_left = text_width + 2 * self._padding
        self._plot_width = size.width - self._plot_left - self._padding
        is_unscored = find_unscored_bins(scores, start_s, end_s, self._plot_width)
        curve = downsample_peak_scores(scores, start_s, end_s, self._plot_width) * ~is_unscored
        baseline_y = size.height - self._padding
        y_scale = (baseline_y - self._padding) / max(2 * threshold, curve.max())
        self._cursor_rows = slice(self._padding // 2, baseline_y + self._padding // 2)

        image = np.full((size.height, size.width, 3), _BACKGROUND_COLOR, np.uint8)
        plot = image[:baseline_y, self._plot_left : self._plot_left + self._plot_width]
        heights, columns = np.arange(baseline_y)[::-1, None], np.arange(self._plot_width)
        coverage = np.clip(curve * y_scale - heights, 0, 1)[..., None]
        colors = np.where(curve[:, None] >= threshold, ALARM_COLOR, _CURVE_COLOR)
        plot[:] = plot * (1 - coverage) + colors * coverage
        # Hatching distinguishes a break in the curve from a score of 0.
        plot[is_unscored & ((columns - heights) % 8 < 2)] = _HATCH_COLOR
        threshold_y = baseline_y - max(round(threshold * y_scale), 1)
        plot[threshold_y, columns // 4 % 2 == 0] = _THRESHOLD_COLOR
        label_size = max(8, self._font_size * 3 // 4)
        draw_text(image, "threshold", self._plot_left + 2, threshold_y - 3, label_size)
        self._background_planes = convert_to_yuv(image)

    def draw(self, planes: list[Array], time: float, score: float | None) -> None:
        """Draw the timeline with its cursor at `time`. `score` is None for an unscored frame."""
        for plane, background in zip(planes, self._background_planes, strict=True):
            plane[:] = background
        luma, padding = planes[0], self._padding
        progress = (time - self._start_s) / self._duration_s
        cursor_x = self._plot_left + round(progress * (self._plot_width - 1))
        luma[self._cursor_rows, cursor_x : cursor_x + 1 + len(luma) // 60] = 235
        if clock_time := self._get_clock_time(time):
            time_text = format_clock_time(clock_time)
        else:
            time_text = "-" * (time < 0) + format_timecode(abs(time))
        score_text = _UNSCORED_LABEL if score is None else f"score {score:.2f}"
        for line_index, text in enumerate((time_text, score_text)):
            glyphs = _render_line(text, self._font_size)[:, : self._plot_left - padding]
            top = padding + line_index * len(glyphs)
            luma[top : top + len(glyphs), padding : padding + glyphs.shape[1]] = glyphs


@lru_cache(256)
def _render_line(text: str, font_size: int) -> Array:
    return np.hstack([_render_glyph(character, font_size) for character in text])


@cache
def _render_glyph(character: str, font_size: int) -> Array:
    """Return the character's luma. Glyphs are cached because rasterizing each frame is slow."""
    shape = (font_size * 3 // 2, measure_text_width(character, font_size), 3)
    image = np.full(shape, _BACKGROUND_COLOR, np.uint8)
    draw_text(image, character, 0, font_size + font_size // 6, font_size)
    return cv2.convertScaleAbs(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), alpha=219 / 255, beta=16)
