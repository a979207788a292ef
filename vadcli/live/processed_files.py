"""Record across restarts which files have been scored and which events have been notified."""

import json
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import Annotated

import msgspec

from vadcli.errors import wrap_errors
from vadcli.files import replace_file_atomically
from vadcli.results.paths import is_inside, is_safe_relative_path
from vadcli.video.clips import Fingerprint

log = logging.getLogger(__name__)
LOG_FILE_NAME = "watched.vad.jsonl"
_MAX_FILE_DURATION_S = 366 * 86_400


class ProcessedFileRecord(msgspec.Struct, array_like=True):
    """One line of the log, which stores the fields in this order."""

    file: str
    """Relative to the recorder's directory, so that the site can be moved."""
    size_bytes: Annotated[int, msgspec.Meta(ge=0)]
    result: str
    """Relative to the camera's output directory."""
    duration_s: Annotated[float, msgspec.Meta(ge=0, le=_MAX_FILE_DURATION_S)]
    notified_keys: list[str]
    """The keys of the notifications that have been sent for the file's events."""
    mtime_ns: int | None = None
    """This and the following fields are missing from the records of earlier releases."""
    content_hash: str = ""
    head_hash: str = ""
    tail_hash: str = ""
    is_continuation: bool = False
    """Whether the file continues the previous one without a gap."""
    is_backlog: bool = False
    """Whether the file's content existed when the directory was first watched."""

    def __post_init__(self) -> None:
        for name in (self.file, self.result):
            if name != os.curdir and not is_safe_relative_path(name):
                raise ValueError(f"expected a relative path without '..', got {name!r}")

    def matches(self, fingerprint: Fingerprint) -> bool:
        return (self.size_bytes, self.mtime_ns) == (fingerprint.size_bytes, fingerprint.mtime_ns)


class ProcessedFileLog:
    """The log may have been copied from another machine, so its content is untrusted."""

    def __init__(self, output_directory: Path) -> None:
        self._directory, self._path = output_directory, output_directory / LOG_FILE_NAME
        self.records: dict[str, ProcessedFileRecord] = {}
        """By file, in the order of scoring."""
        self.is_new = not os.path.lexists(self._path)
        errors = []
        with wrap_errors(self._path), suppress(FileNotFoundError), self._path.open("rb") as lines:
            for line in filter(bytes.strip, lines):
                try:
                    # Unlike msgspec's parser, `json` accepts the surrogates of non-UTF-8 names.
                    self.add(msgspec.convert(json.loads(line), ProcessedFileRecord))
                except (ValueError, RecursionError, msgspec.ValidationError) as error:
                    errors.append(str(error))
        if errors:
            log.warning("%s: ignored %d invalid record(s): %s", self._path, len(errors), errors[0])
        if self._path.is_symlink():  # appending would write to its target
            with wrap_errors(f"cannot write {self._path}"):
                self._path.unlink()
            self.append_to_file(self.records.values())

    def add(self, record: ProcessedFileRecord) -> None:
        """Add or replace a record in memory only."""
        self.records.pop(record.file, None)
        self.records[record.file] = record

    def append_to_file(self, records: Iterable[ProcessedFileRecord]) -> None:
        with (
            wrap_errors(f"cannot write {self._path}"),
            self._path.open("a", encoding="ascii") as file,
        ):
            file.write(_serialize_records(records))

    def prune_deleted_files(self, recorder_directory: Path) -> None:
        """Drop the oldest records while their files are missing.

        If all files are missing, the disk is assumed to be unmounted and nothing is dropped.
        """

        def is_deleted(record: ProcessedFileRecord) -> bool:
            # Path.exists raises for a name that is too long.
            return not os.path.exists(recorder_directory / record.file)  # noqa: PTH110

        remaining = list(dropwhile(is_deleted, self.records.values()))
        if 0 < len(remaining) < len(self.records):
            self.records = {record.file: record for record in remaining}
            self.rewrite_file()

    def rename(self, record: ProcessedFileRecord, file: str) -> None:
        """Change the file name of `record`, which keeps its position in the log."""
        record.file = file
        self.records = {record.file: record for record in self.records.values()}
        self.rewrite_file()

    def rewrite_file(self) -> None:
        with replace_file_atomically(self._path) as temporary_path:
            temporary_path.write_text(_serialize_records(self.records.values()), "ascii")

    def get_recent_records(self, duration_s: float) -> list[ProcessedFileRecord]:
        """Return the shortest non-empty suffix of the log that covers `duration_s` of video."""
        records = []
        for record in reversed(self.records.values()):
            records.append(record)
            if (duration_s := duration_s - record.duration_s) <= 0:
                break
        return records[::-1]

    def get_result_directories(self, records: Iterable[ProcessedFileRecord]) -> list[Path]:
        """Return the result directories, except those that a symlink redirects elsewhere."""
        paths = (self._directory / record.result for record in records)
        return [path for path in paths if is_inside(path, self._directory)]


def _serialize_records(records: Iterable[ProcessedFileRecord]) -> str:
    """Each record starts with a newline, so that it cannot extend a truncated line."""
    return "".join(f"\n{json.dumps(msgspec.structs.astuple(record))}" for record in records)
