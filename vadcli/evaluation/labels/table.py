"""Read text files and the CSV dialects that spreadsheets export."""

import csv
import io
import logging
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Self

from vadcli.errors import VadError, wrap_errors
from vadcli.evaluation.labels.label import NotLabelsError
from vadcli.files import check_regular_file

log = logging.getLogger(__name__)

MAX_BYTES = 100_000_000
_HEADER_SEARCH_LINES = 30
_COLUMN_ALIASES = {
    **dict.fromkeys(("video", "clip_name"), "clip"),
    **dict.fromkeys(("filename", "file_name"), "file"),
    **dict.fromkeys(("labels", "anomalous", "anomaly", "is_anomaly", "abnormal"), "label"),
    **dict.fromkeys(("verdicts", "verdict_real_false", "verdict_real_or_false"), "verdict"),
}


def read_text(path: Path) -> str:
    check_regular_file(path)
    with wrap_errors(path):
        if path.stat().st_size > MAX_BYTES:
            raise VadError(f"{path}: over the limit of {MAX_BYTES // 10**6} MB for text labels")
        try:
            return path.read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise NotLabelsError(f"{path}: is not UTF-8 text; save it as CSV UTF-8") from None


class Table:
    """A CSV file with any common delimiter. Title lines may precede the header."""

    def __init__(
        self, path: Path, text: str, delimiter: str, header_index: int, headers: list[str]
    ) -> None:
        self.path, self.delimiter = path, delimiter
        self.columns = list(map(_normalize_header, headers))
        self._text, self._header_index, self._headers = text, header_index, headers

    @classmethod
    def detect(cls, path: Path, text: str, key_column: str) -> Self | None:
        """Return the table whose header is the first line of `text` with `key_column`, if any."""
        lines = text.split("\n", _HEADER_SEARCH_LINES)[:_HEADER_SEARCH_LINES]
        for line_index, line in enumerate(lines):
            for delimiter in ",;\t|":
                with wrap_errors(path, csv.Error, error_class=NotLabelsError):
                    headers = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                table = cls(path, text, delimiter, line_index, headers)
                columns = [column for column in table.columns if column]
                if key_column in columns and len(columns) > 1:
                    if duplicates := [column for column in columns if columns.count(column) > 1]:
                        raise VadError(f"{path}: has two columns named {duplicates[0]}")
                    return table
        return None

    def log_unused_columns(self, used_columns: Container[str]) -> None:
        """A silently ignored column could be the one that labels rows as normal."""
        unused_headers = [
            header.strip()
            for header, column in zip(self._headers, self.columns, strict=True)
            if column not in used_columns and header.strip()
        ]
        if unused_headers:
            log.warning("%s: columns that are not used: %s", self.path, ", ".join(unused_headers))

    def iterate_rows(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield the location (path and line number) and the cells of each non-empty row."""
        file = io.StringIO(self._text)
        for _ in range(self._header_index + 1):
            file.readline()
        reader = csv.reader(file, delimiter=self.delimiter, skipinitialspace=True)
        with wrap_errors(self.path, csv.Error):
            for raw_cells in reader:
                cells = [cell.strip() for cell in raw_cells]
                location = f"{self.path}, line {self._header_index + 1 + reader.line_num}"
                if any(cells[len(self.columns) :]):
                    raise VadError(f"{location}: more values than the header has columns")
                if any(cells):
                    cells += [""] * len(self.columns)
                    yield location, dict(zip(self.columns, cells, strict=False))


def _normalize_header(header: str) -> str:
    """Drop the hint of `Verdict (real/false)` or `Label?`, but not the unit of `start (s)`."""

    def to_column_name(text: str) -> str:
        name = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")
        return _COLUMN_ALIASES.get(name, name)

    without_hint = to_column_name(re.split(r"[(\[:?]", header)[0])
    return without_hint if without_hint in ("label", "verdict") else to_column_name(header)
