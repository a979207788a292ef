"""File checks, and atomic writes that leave either the old or the new file after a crash."""

import glob
import os
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vadcli.errors import VadError, wrap_errors

StrPath = str | os.PathLike[str]

SIGNATURE = "written by vad"
"""Marks pages and images that vad may replace. It appears in their first kilobyte."""
_STALE_PARTIAL_AGE_S = 10


def check_writable(directory: Path) -> None:
    """Create `directory` and test a write, so that long work does not fail at its end."""
    with wrap_errors(f"cannot write to {directory}"):
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory, buffering=0) as probe:
            probe.write(b"\0")


def check_regular_file(path: Path) -> os.stat_result:
    """Return the status of a regular file. Opening a pipe or device could block forever."""
    with wrap_errors(path):
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise VadError(f"{path}: is not a regular file")
    return status


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def replace_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds.

    An existing file's mode and owner are kept. A symlink at `path` is replaced, not followed.
    """
    partial_path = path.with_name(f".{uuid.uuid4().hex[:8]}.partial{path.suffix}")
    with wrap_errors(f"cannot write {path}"):
        previous_status = path.stat() if path.is_file() and not path.is_symlink() else None
        try:
            if previous_status:  # a private file's new contents must never be readable by others
                partial_path.touch(mode=0o600, exist_ok=False)
            yield partial_path
            flush_to_disk(partial_path)
            if previous_status:
                _apply_permissions(partial_path, previous_status)
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)


def _apply_permissions(path: Path, status: os.stat_result) -> None:
    if sys.platform != "win32":
        with suppress(OSError):  # changing the owner needs root
            os.chown(path, status.st_uid, status.st_gid)
    with suppress(OSError):  # some file systems have no modes
        path.chmod(stat.S_IMODE(status.st_mode) & 0o777)


def delete_stale_partial_files(path: Path) -> None:
    """Delete the temporary files that killed `replace_file_atomically` calls left next to `path`.

    Recently modified ones are kept, because another process may still be writing them.
    """
    pattern = f".{'[0-9a-f]' * 8}.partial{glob.escape(path.suffix)}"
    for partial_path in path.parent.glob(pattern):
        with suppress(OSError):
            if time.time() - partial_path.lstat().st_mtime > _STALE_PARTIAL_AGE_S:
                partial_path.unlink()


def check_signature(path: Path) -> None:
    """Raise VadError if `path` exists and lacks SIGNATURE."""
    if path.exists():
        check_regular_file(path)
        with wrap_errors(path), path.open("rb") as file:
            if SIGNATURE.encode() not in file.read(1024):
                raise create_foreign_file_error(path)


def create_foreign_file_error(path: Path) -> VadError:
    return VadError(f"{path} was not written by vad and will not be overwritten; move it")
