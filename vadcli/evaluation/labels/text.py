"""Parse text label files, both generated and hand-written."""

import re
from pathlib import Path

import numpy as np

from vadcli.errors import VadError, wrap_errors
from vadcli.evaluation.labels.label import Label, NotLabelsError, infer_clip_names
from vadcli.evaluation.labels.table import Table, read_text
from vadcli.results.manifest import EVENTS, Manifest
from vadcli.results.tables import EVENTS_HEADER
from vadcli.text import unescape_csv_cell
from vadcli.video.clips import MANIFEST_FILE_NAME

_FALSE_PATTERN = re.compile(r"0([.,]0+)?(e\+0+)?|false|no|normal")
_TRUE_PATTERN = re.compile(r"1([.,]0+)?(e\+0+)?|true|yes|real|anomalous|anomaly|abnormal")
_VALID_VALUES = {"label": "0 (normal) or 1 (anomalous)", "verdict": "real, false or empty"}
_SUPPORTED_COLUMNS = {*EVENTS_HEADER.split(","), *_VALID_VALUES, "footage", "alone", "marked"}
_UCF_CRIME_PATTERN = re.compile(r"(\S+)\s+[A-Za-z]+((?:\s+-?\d{1,9}\s+-?\d{1,9})+)")
_SCIENTIFIC_PATTERN = re.compile(r"\d(\.\d+)?[eE][+-]?0\d")  # The default of numpy.savetxt.


def read_text_labels(path: Path) -> list[Label]:
    """Read a label CSV, a column of 0 and 1, or UCF-Crime's annotation file."""
    text = read_text(path)
    if table := Table.detect(path, text, "clip"):
        return _parse_range_table(table)
    lines = [line for raw_line in text.splitlines() if (line := raw_line.strip(' \t,;"'))]
    values = lines[1:] if lines and re.fullmatch(r"[A-Za-z_ ]+", lines[0]) else lines
    if values and all(re.fullmatch(r"[\d.]+(e\+0+)?", value) for value in set(values)):
        with wrap_errors(path, ValueError):
            return [Label.from_flags(path, infer_clip_names(path), np.array(values, float))]
    if lines and all(matches := [_UCF_CRIME_PATTERN.fullmatch(line) for line in lines]):
        return [_parse_ucf_crime_row(path, *match.groups()) for match in matches if match]
    raise NotLabelsError(
        f"{path}: found no header such as clip,start_frame,end_frame or clip,start_s,end_s, "
        "and it is not a column of 0 and 1"
    )


def read_image_labels(path: Path) -> dict[str, bool]:
    """Return, for each image name in a file,label CSV, whether it is anomalous."""
    table = Table.detect(path, read_text(path), "file")
    if not table or "label" not in table.columns:
        raise VadError(f"{path}: labels of stills need the header file,label")
    table.log_unused_columns({"file", "label"})
    labels: dict[str, bool] = {}
    for location, row in table.iterate_rows():
        if (is_anomalous := parse_boolean(location, row, "label")) is None:
            raise VadError(f"{location}: the label must be {_VALID_VALUES['label']}, not empty")
        if labels.setdefault(unescape_csv_cell(row["file"]), is_anomalous) != is_anomalous:
            raise VadError(f"{location}: {row['file']} is labeled both 0 and 1")
    return labels


def _parse_range_table(table: Table) -> list[Label]:
    path, columns = table.path, set(table.columns)
    if not (columns >= {"start_frame", "end_frame"} or columns >= {"start_s", "end_s"}):
        raise VadError(f"{path}: needs the columns start_frame,end_frame or start_s,end_s")
    table.log_unused_columns(_SUPPORTED_COLUMNS)
    labels: dict[tuple[str, str], Label] = {}
    for location, row in table.iterate_rows():
        if not (clip := unescape_csv_cell(row["clip"])):
            raise VadError(f"{location}: the clip column is empty")
        video_id = row.get("footage", "").lower()
        label = labels.setdefault((clip, video_id), Label(path, (clip,), video_id=video_id))
        is_anomalous = parse_boolean(location, row, "label")
        is_real = parse_boolean(location, row, "verdict")
        if is_real is False:
            label.false_alarms = label = label.false_alarms or Label(path, (clip,))
        elif is_anomalous is False:
            if is_real:
                raise VadError(f"{location}: the label is normal, but the verdict is real")
            continue
        frame_cells = row.get("start_frame", ""), row.get("end_frame", "")
        time_cells = row.get("start_s", ""), row.get("end_s", "")
        if any(frame_cells):
            first, last = (parse_frame_index(location, cell) for cell in frame_cells)
            label.frame_ranges.append((first, last))
            is_reversed = last < first
        elif any(time_cells):
            start_s, end_s = (parse_seconds(location, cell, table.delimiter) for cell in time_cells)
            label.time_ranges.append((start_s, end_s))
            is_reversed = end_s < start_s
        elif is_anomalous:
            raise VadError(f"{location}: {clip} is labeled anomalous, but the row has no range")
        else:
            continue
        if is_reversed:
            raise VadError(f"{location}: the range of {clip} ends before it starts")
    directory = path.absolute().parent
    if path.name == EVENTS and (directory / MANIFEST_FILE_NAME).exists():
        # The clip name can match several sources, but the manifest has the full source path.
        manifest = Manifest.read(directory)
        label = labels.setdefault((manifest.clip, ""), Label(path))
        label.names = (manifest.source, manifest.clip)
        label.video_id = manifest.video_ids[0] if label.false_alarms else ""
    if not labels and path.name == EVENTS:
        return [Label(path, (directory.name,))]
    if not labels:
        raise VadError(f"{path}: has a header but no rows")
    return list(labels.values())


def parse_boolean(location: str, row: dict[str, str], column: str) -> bool | None:
    """Parse the `label` or `verdict` cell of `row`. An empty or absent cell gives None."""
    if not (value := row.get(column, "").lower()):
        return None
    if not (_TRUE_PATTERN.fullmatch(value) or _FALSE_PATTERN.fullmatch(value)):
        raise VadError(
            f"{location}: the {column} must be {_VALID_VALUES[column]}, not {value!r}; "
            "rename the column if it means something else"
        )
    return bool(_TRUE_PATTERN.fullmatch(value))


def parse_frame_index(location: str, cell: str) -> int:
    if _SCIENTIFIC_PATTERN.fullmatch(cell) and float(cell).is_integer():
        return int(float(cell))
    if match := re.fullmatch(r"\+?(\d{1,12})([.,]00?)?", cell):
        return int(match[1])
    if re.fullmatch(r"[1-9]\d{0,2}([,' \xa0\u202f]\d{3}){1,3}", cell):
        return int(re.sub(r"\D", "", cell))
    raise VadError(f"{location}: {cell!r} is not a frame number; expected an integer >= 0")


def parse_seconds(location: str, cell: str, delimiter: str) -> float:
    if _SCIENTIFIC_PATTERN.fullmatch(cell):
        return float(cell)
    if delimiter != ";" and re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise VadError(
            f"{location}: the comma in {cell!r} could separate thousands or decimals; use a point"
        )
    match = re.fullmatch(r"(\d{1,9}(?::[0-5]?\d){0,2})(?:[.,](\d*))?\s*s?", cell)
    if not match:
        raise VadError(f"{location}: {cell!r} is not a time such as 75.5, 1:15.5 or 00:01:15")
    fields = match[1].split(":")[::-1]
    integer_seconds = sum(int(field) * 60**power for power, field in enumerate(fields))
    return float(f"{integer_seconds}.{match[2] or 0}")


def _parse_ucf_crime_row(path: Path, clip: str, frame_numbers: str) -> Label:
    """The frame numbers are one-based, as in MATLAB. The value -1 denotes an absent range."""
    values = list(map(int, frame_numbers.split()))
    pairs = zip(values[::2], values[1::2], strict=True)
    frame_ranges = [(max(first - 1, 0), last - 1) for first, last in pairs if last > 0]
    return Label(path, (clip,), frame_ranges)
