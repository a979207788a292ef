"""Read and write review.csv. Each row is an annotation: a reviewer's verdict on one event."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from vadcli.arrays import Box
from vadcli.errors import VadError, wrap_errors
from vadcli.evaluation.labels.table import Table, read_text
from vadcli.evaluation.labels.text import parse_boolean, parse_frame_index, parse_seconds
from vadcli.files import replace_file_atomically
from vadcli.results.tables import write_csv
from vadcli.text import escape_csv_cell, format_iso_time, unescape_csv_cell

REVIEW_FILE_NAME = "review.csv"
"""The name of the annotation file in a results directory."""
_FRAME_COLUMNS = ("start_frame", "end_frame")
_TIME_COLUMNS = ("start_s", "end_s")
COLUMNS = (
    "clip",
    *_FRAME_COLUMNS,
    *_TIME_COLUMNS,
    "verdict",
    "footage",
    "reason",
    *Box._fields,
    "alone",
    "marked",
)
_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class Annotation:
    clip: str
    video_id: str
    """The ID of the reviewed video, or "" if the row has none."""
    frame_range: tuple[int, int] | None
    time_range: tuple[float, float] | None
    """In seconds from the start of the clip."""
    verdict: str
    """One of "real", "false" and ""."""
    reason: str
    box: Box | None
    is_isolated: bool
    """Whether no other event overlapped the annotated one in time."""
    timestamp: datetime = field(compare=False)
    extra_columns: Mapping[str, str] = field(compare=False)

    def to_row(self) -> dict[str, str]:
        values = (
            self.clip,
            *(self.frame_range or ("", "")),
            *(self.time_range or ("", "")),
            self.verdict,
            self.video_id,
            self.reason,
            *(self.box or [""] * 4),
            int(self.is_isolated),
            format_iso_time(self.timestamp),
        )
        return {**dict(zip(COLUMNS, map(str, values), strict=True)), **self.extra_columns}


def read_annotations(path: Path) -> list[Annotation]:
    table = Table.detect(path, read_text(path), "clip")
    columns = set(table.columns if table else ())
    has_range = columns.issuperset(_FRAME_COLUMNS) or columns.issuperset(_TIME_COLUMNS)
    if not (table and "verdict" in columns and has_range):
        raise VadError(f"{path}: needs the columns clip,start_frame,end_frame,verdict")
    modified_time = datetime.fromtimestamp(path.stat().st_mtime, UTC)
    return [
        _parse_annotation(location, row, table.delimiter, modified_time)
        for location, row in table.iterate_rows()
    ]


def write_annotations(path: Path, annotations: Iterable[Annotation]) -> None:
    rows = [annotation.to_row() for annotation in annotations]
    columns = list(dict.fromkeys([*COLUMNS, *(column for row in rows for column in row)]))
    cells = ([escape_csv_cell(row.get(column, "")) for column in columns] for row in rows)
    with replace_file_atomically(path) as temporary_path:
        write_csv(temporary_path, columns, cells)


def _parse_annotation(
    location: str, row: dict[str, str], delimiter: str, modified_time: datetime
) -> Annotation:
    def get_cells(columns: Iterable[str]) -> list[str]:
        cells = [row.get(column, "") for column in columns]
        return cells if any(cells) else []

    frames = [parse_frame_index(location, cell) for cell in get_cells(_FRAME_COLUMNS)]
    times = [parse_seconds(location, cell, delimiter) for cell in get_cells(_TIME_COLUMNS)]
    if not row["clip"]:
        raise VadError(f"{location}: the clip column is empty")
    if frames != sorted(frames) or times != sorted(times):
        raise VadError(f"{location}: the range of {row['clip']} ends before it starts")
    verdict = {True: "real", False: "false", None: ""}[parse_boolean(location, row, "verdict")]
    with wrap_errors(f"{location}: x,y,width,height must be numbers", ValueError, OverflowError):
        box = [round(float(cell.replace(",", "."))) for cell in get_cells(Box._fields)]
    # A row without a verdict or a timestamp must not supersede an earlier annotation.
    timestamp = modified_time if verdict else _EPOCH
    with suppress(ValueError, OverflowError):
        timestamp = datetime.fromisoformat(row.get("marked", "")).astimezone(UTC)
    return Annotation(
        clip=unescape_csv_cell(row["clip"]),
        video_id=row.get("footage", "").lower(),
        frame_range=(frames[0], frames[1]) if frames else None,
        time_range=(times[0], times[1]) if times else None,
        verdict=verdict,
        reason=row.get("reason", ""),
        box=Box(*box) if box else None,
        is_isolated=row.get("alone") == "1",
        timestamp=timestamp,
        extra_columns={
            column: unescape_csv_cell(cell)
            for column, cell in row.items()
            if column and column not in COLUMNS
        },
    )
