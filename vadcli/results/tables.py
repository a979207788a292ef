"""Readers and writers of scores.csv and events.csv."""

import csv
import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vadcli.arrays import Array, Box
from vadcli.errors import StaleResultError, VadError, wrap_errors
from vadcli.events.anomaly_map import ScoredFrame, has_persistent_object
from vadcli.events.tracks import MAX_OCCLUSION_S, Event
from vadcli.text import escape_csv_cell, format_iso_time, unescape_csv_cell

SCORES_HEADER = "frame,time_s,score,anomalous\n"
EVENTS_HEADER = (
    "clip,start_frame,end_frame,start_s,end_s,peak_score,x,y,width,height,reason,box_frame,"
    "start_time,id,still_there"
)


class Scores(NamedTuple):
    """Arrays with one element for each scored frame. They are never empty."""

    frame: Array
    time_s: Array
    score: Array


class Still(NamedTuple):
    file: str
    """The image's path relative to the scored directory."""
    score: float
    class_name: str | None


class NoScoredFramesError(VadError):
    """Every frame of a clip is unscored, so the clip has no result."""


def write_scores(
    path: Path, rows: Iterable[ScoredFrame], threshold: float, *, all_scored: bool = False
) -> tuple[float, float] | None:
    """Write scores.csv, and return the time range in which an event may be open, if any.

    A row without an anomaly map is unscored and is omitted. `all_scored` disables that for
    rows from `Result.iterate_rows`, which also omits maps under its `maps_from`.
    The range covers all anomalous frames and persistent objects, and extends `MAX_OCCLUSION_S`
    past a persistent object. Raises NoScoredFramesError if no row is written.
    """
    start_s, end_s, is_empty = math.inf, -math.inf, True
    with path.open("w", encoding="ascii", newline="") as file:
        file.write(SCORES_HEADER)
        for row in rows:
            if row.anomaly_map is None and not all_scored:
                continue
            is_empty = False
            file.write(format_score_line(row, threshold))
            if has_persistent_object(row.anomaly_map, threshold):
                start_s, end_s = min(start_s, row.time), row.time + MAX_OCCLUSION_S
            elif row.score >= threshold:
                start_s, end_s = min(start_s, row.time), max(end_s, row.time)
    if is_empty:
        raise NoScoredFramesError("no frame could be scored: the video is too short or damaged")
    return (start_s, end_s) if start_s <= end_s else None


def format_score_line(row: ScoredFrame, threshold: float) -> str:
    return f"{row.frame},{row.time:.4f},{row.score:.4f},{row.score >= threshold:d}\n"


def read_scores(path: Path, frame_count: int) -> Scores:
    """Read scores.csv of a video with `frame_count` frames."""
    with _wrap_read_errors(path):
        with path.open(encoding="ascii") as file:
            file.readline()
            if not (lines := file.readlines()):
                raise ValueError("it has no rows")
        table = np.loadtxt(lines, delimiter=",", usecols=(0, 1, 2), ndmin=2).T.copy()
        frames, times, scores = table
        if not np.isfinite(table).all():
            raise ValueError("frame, time_s and score must be finite")
        if frames[0] < 0 or (np.diff(frames) <= 0).any() or (np.diff(times) < 0).any():
            raise ValueError("frame and time_s must be ascending from 0")
        if frames[-1] >= frame_count:
            raise ValueError(
                f"it has frame {frames[-1]:.0f}, but the manifest's frame_count is {frame_count}"
            )
    return Scores(frames.astype(np.int64), times, scores)


def write_events(path: Path, clip: str, events: Iterable[Event]) -> None:
    rows = (
        [
            escape_csv_cell(clip),
            event.start_frame,
            event.end_frame,
            f"{event.start_s:.4f}",
            f"{event.end_s:.4f}",
            f"{event.peak_score:.4f}",
            *event.box,
            event.reason,
            event.box_frame,
            format_iso_time(event.start_time),
            event.id,
            int(event.is_persistent),
        ]
        for event in events
    )
    write_csv(path, EVENTS_HEADER.split(","), rows)


def read_events(path: Path) -> list[Event]:
    """Format 1 lacks the last three columns, and format 2 the last one."""
    with _wrap_read_errors(path):
        return [
            Event(
                start_frame=int(row["start_frame"]),
                end_frame=int(row["end_frame"]),
                start_s=_parse_finite(row, "start_s"),
                end_s=_parse_finite(row, "end_s"),
                peak_score=_parse_finite(row, "peak_score"),
                box=Box(*(int(row[name]) for name in ("x", "y", "width", "height"))),
                reason=row["reason"],
                box_frame=int(row["box_frame"]),
                start_time=(
                    datetime.fromisoformat(row["start_time"]) if row.get("start_time") else None
                ),
                id=row.get("id", ""),
                is_persistent=row.get("still_there") == "1",
            )
            for row in _read_rows(path)
        ]


def write_stills(path: Path, stills: Sequence[Still], threshold: float) -> None:
    column_count = 4 if stills[0].class_name is not None else 3
    rows = (
        [
            escape_csv_cell(file),
            f"{score:.4f}",
            int(score >= threshold),
            escape_csv_cell(class_name or ""),
        ][:column_count]
        for file, score, class_name in stills
    )
    write_csv(path, ["file", "score", "anomalous", "class"][:column_count], rows)


def read_stills(path: Path) -> list[Still]:
    with _wrap_read_errors(path):
        if not (rows := _read_rows(path)):
            raise ValueError("it has no rows")
        return [
            Still(
                file=unescape_csv_cell(row["file"]),
                score=_parse_finite(row, "score"),
                class_name=row.get("class") and unescape_csv_cell(row["class"]),
            )
            for row in rows
        ]


def write_csv(path: Path, header: list[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)


def _read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def _parse_finite(row: dict[str, str], column: str) -> float:
    if not math.isfinite(value := float(row[column])):
        raise ValueError(f"{column} must be finite, got {value}")
    return value


def _wrap_read_errors(path: Path) -> AbstractContextManager[None]:
    return wrap_errors(
        f"{path}: damaged; delete it and score the clip again",
        *(ValueError, KeyError, TypeError, csv.Error),
        error_class=StaleResultError,
    )
