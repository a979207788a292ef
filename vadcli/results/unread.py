"""The list of files that could not be scored, so that their time is not reported as event-free."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from vadcli.errors import VadError, wrap_errors
from vadcli.files import replace_file_atomically
from vadcli.results import schema
from vadcli.results.paths import check_inside
from vadcli.results.store import acquire_lock, get_work_path

UNREAD = "unread.vad.json"


class UnreadFile(NamedTuple):
    camera: str
    start_time: str
    """ISO 8601. Empty if unknown."""
    cause: str


def read_unread_files(root: Path) -> dict[str, UnreadFile]:
    """Return the entries of `root`/unread.vad.json by source path."""
    if not (path := root / UNREAD).is_file():
        return {}
    try:
        with wrap_errors(f"{path}: damaged; delete it", *schema.DECODE_ERRORS):
            record = schema.decode_unread_files(path.read_bytes())
    except schema.NewerFormatError as error:
        raise VadError(f"{path}: written by a newer vad; upgrade to use it: {error}") from error
    return {
        file.source_path: UnreadFile(file.camera, file.start_time, file.cause)
        for file in record.files
    }


def record_unread_files(
    root: Path, unread_files: Mapping[str, UnreadFile], scored_sources: Iterable[str]
) -> None:
    """Add `unread_files` to the list and remove `scored_sources` from it."""
    path, scored = root / UNREAD, set(scored_sources)
    with (
        wrap_errors(f"cannot write {path}"),
        acquire_lock(get_work_path(root, UNREAD).with_suffix(".lock")),
    ):
        previous = read_unread_files(root)
        current = {source: file for source, file in previous.items() if source not in scored}
        current.update(unread_files)
        if not current:
            path.unlink(missing_ok=True)
        elif current != previous:
            check_inside(path, root)
            files = tuple(
                schema.UnreadFileRecord(source, file.camera, file.start_time, file.cause)
                for source, file in current.items()
            )
            content = schema.encode_record(schema.UnreadFilesRecord(schema.FORMAT, files))
            with replace_file_atomically(path) as temporary_path:
                temporary_path.write_text(content, "utf-8")
