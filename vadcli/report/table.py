"""Write report.csv, which has one row for each entry of the page."""

from collections.abc import Mapping
from pathlib import Path

from vadcli.errors import wrap_errors
from vadcli.evaluation.annotation_matching import MatchedAnnotations
from vadcli.files import check_regular_file, create_foreign_file_error, replace_file_atomically
from vadcli.report.media import Media
from vadcli.report.ranking import ReportEntry
from vadcli.results.tables import write_csv
from vadcli.text import escape_csv_cell, format_iso_time

_HEADER_PREFIX = "id,camera,start_time,clip,start_s,duration_s,peak_score,reason"
_HEADER = f"{_HEADER_PREFIX},is_event,repeat_of,verdict,video"


def check_table_replaceable(path: Path) -> None:
    """Raise a `VadError` if `path` exists and was not written by `write_table`."""
    if path.exists():
        check_regular_file(path)
        with wrap_errors(path), path.open("rb") as file:
            if not file.readline(1024).startswith(_HEADER_PREFIX.encode()):
                raise create_foreign_file_error(path)


def write_table(
    path: Path, entries: Mapping[ReportEntry, Media], annotations: MatchedAnnotations
) -> None:
    rows = (
        [
            entry.first_event.id,
            escape_csv_cell(entry.result.camera),
            format_iso_time(entry.first_event.start_time),
            escape_csv_cell(entry.result.clip),
            f"{entry.first_event.start_s:.4f}",
            f"{entry.merged_event.duration_s:.4f}",
            f"{entry.peak_event.peak_score:.4f}",
            entry.peak_event.reason,
            int(entry.is_event),
            entry.repeat_of.first_event.id if entry.repeat_of else "",
            annotations.get_verdict(
                (segment.result, segment.event) for segment in entry.merged_event.segments
            ),
            media.video or "",
        ]
        for entry, media in entries.items()
    )
    with replace_file_atomically(path) as temporary_path:
        write_csv(temporary_path, _HEADER.split(","), rows)
