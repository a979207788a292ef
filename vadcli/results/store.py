"""Transactions on a results directory, safe against crashes and concurrent writers.

A clip's files are written to a staging directory, the manifest last. Writing the manifest commits
the transaction: if the writer then crashes, the next holder of the clip's lock applies it.
Nothing is written, moved or deleted outside the results directory, whatever that contains.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from filelock import FileLock

from vadcli.errors import VadError, wrap_errors
from vadcli.files import create_foreign_file_error, flush_to_disk
from vadcli.results.checksums import compute_checksum, is_intact
from vadcli.results.manifest import Manifest
from vadcli.results.paths import check_inside, is_inside
from vadcli.video.clips import MANIFEST_FILE_NAME

log = logging.getLogger(__name__)
_WORK_DIRECTORY = ".vad"


class ResultTransaction:
    """One clip's result directory and staging directory, while its lock is held."""

    def __init__(self, directory: Path, staging_directory: Path) -> None:
        self.directory, self.staging_directory = directory, staging_directory

    @property
    def manifest(self) -> Manifest | None:
        return (
            Manifest.read(self.directory)
            if (self.directory / MANIFEST_FILE_NAME).exists()
            else None
        )

    def find_intact_files(self) -> set[str]:
        """Return the names of the manifest's files that match their checksums."""
        manifest = self.manifest
        checksums = manifest.checksums if manifest else {}
        return {name for name in checksums if is_intact(self.directory / name, checksums[name])}

    def check_writable(self, *names: str) -> None:
        """Raise if writing `names` would overwrite a user's file or leave the result directory."""
        manifest = self.manifest
        for name in names:
            check_inside((self.directory / name).parent, self.directory)
            if (self.directory / name).exists() and not (manifest and name in manifest.checksums):
                raise create_foreign_file_error(self.directory / name)

    def archive_files(self, names: Iterable[str]) -> Path:
        """Move files to a new subdirectory `earlier-N`, which is never modified again."""
        candidates = (self.directory / f"earlier-{index}" for index in count(1))
        archive_directory = next(path for path in candidates if not os.path.lexists(path))
        paths = [self.directory / name for name in names if self._contains(name)]
        for path in paths:
            _check_closed(path)
        for path in paths:
            path.rename(_create_parent(archive_directory / path.relative_to(self.directory)))
            self._remove_if_empty(path.parent)
        return archive_directory

    def commit(self, manifest: Manifest, keep: set[str], flush: bool = True) -> Manifest:
        """Replace the result with the staged files and the existing files named in `keep`.

        Without `flush`, a power failure may corrupt the new files, which their checksums detect.
        """
        staged_names = self._list_staged_files()
        self.check_writable(*staged_names)
        checksums = {name: manifest.checksums[name] for name in keep}
        for name in staged_names:
            if flush:
                flush_to_disk(self.staging_directory / name)
            checksums[name] = compute_checksum(self.staging_directory / name)
        manifest = replace(manifest, checksums=checksums)
        self.directory.parent.mkdir(parents=True, exist_ok=True)
        manifest.write(self.staging_directory)
        self.finish()
        return manifest

    def finish(self) -> None:
        """Apply the staging directory if it is committed, then remove it."""
        if self.staging_directory.is_symlink():
            self.staging_directory.unlink()
        elif (self.staging_directory / MANIFEST_FILE_NAME).exists():
            self._apply_staged_files(Manifest.read(self.staging_directory))
        shutil.rmtree(self.staging_directory, ignore_errors=True)

    def _apply_staged_files(self, new_manifest: Manifest) -> None:
        if not self.directory.exists():
            with suppress(OSError):  # renaming fails across file systems
                self.staging_directory.replace(_create_parent(self.directory))
                return
        staged_names = self._list_staged_files()
        for name in staged_names:
            check_inside((self.directory / name).parent, self.directory)
        if old_manifest := self.manifest:
            intact_names = self.find_intact_files()
            retained_names = new_manifest.checksums.keys() - staged_names
            obsolete_names = old_manifest.checksums.keys() - retained_names - {MANIFEST_FILE_NAME}
            obsolete_names = set(filter(self._contains, obsolete_names))
            for name in [*obsolete_names, MANIFEST_FILE_NAME]:
                _check_closed(self.directory / name)
            for name in obsolete_names:
                self._remove_file(self.directory / name, name in intact_names)
            (self.directory / MANIFEST_FILE_NAME).unlink()
        for name in [*staged_names, MANIFEST_FILE_NAME]:
            # A staged symbolic link is moved as a link, and may redirect a later name.
            check_inside((self.directory / name).parent, self.directory)
            (self.staging_directory / name).replace(_create_parent(self.directory / name))

    def _list_staged_files(self) -> list[str]:
        paths = (
            path
            for path in self.staging_directory.rglob("*")
            if path.is_file() and path.name != MANIFEST_FILE_NAME
        )
        return [path.relative_to(self.staging_directory).as_posix() for path in paths]

    def _contains(self, name: str) -> bool:
        """Return whether `name` is a file, or a link to one, whose entry is in this result."""
        path = self.directory / name
        return path.is_file() and is_inside(path.parent, self.directory)

    def _remove_if_empty(self, directory: Path) -> None:
        if directory != self.directory:
            with suppress(OSError):
                directory.rmdir()

    def _remove_file(self, path: Path, is_unmodified: bool) -> None:
        """Delete `path`, or rename it if the user has modified it."""
        if is_unmodified:
            path.unlink()
            self._remove_if_empty(path.parent)
        else:
            candidates = (path.with_stem(f"{path.stem}.edited{index or ''}") for index in count())
            backup = path.replace(next(path for path in candidates if not os.path.lexists(path)))
            log.warning("%s was changed since vad wrote it; it is kept as %s", path, backup.name)


def get_work_path(root: Path, key: str) -> Path:
    """Return the path in `root`/.vad for the locks and staged files of `key`, in any process."""
    check_inside(root / _WORK_DIRECTORY, root)
    return root / _WORK_DIRECTORY / hashlib.sha256(os.fsencode(key)).hexdigest()[:16]


def acquire_lock(path: Path) -> AbstractContextManager[object]:
    """Return a context that holds the lock file `path`. Locking truncates it, so a link goes."""
    if path.is_symlink():
        path.unlink(missing_ok=True)
    return FileLock(path)


@contextmanager
def open_transaction(root: Path, clip: str) -> Iterator[ResultTransaction]:
    """Wait for the lock on `root`/`clip`, and yield a transaction with no staged files."""
    transaction = ResultTransaction(root / clip, get_work_path(root, clip.casefold()))
    check_inside(transaction.directory, root)
    with (
        wrap_errors(f"cannot write to {transaction.directory}"),
        acquire_lock(transaction.staging_directory.with_suffix(".lock")),
    ):
        transaction.finish()
        transaction.staging_directory.mkdir()
        try:
            yield transaction
        finally:
            transaction.finish()


def find_result_directories(root: Path) -> list[Path]:
    """Return the directories at or below `root` that hold a complete result.

    Transactions that were committed but not applied are applied first.
    """
    directories = []
    for directory, subdirectories, file_names in root.walk():
        if _WORK_DIRECTORY in subdirectories:
            subdirectories.remove(_WORK_DIRECTORY)
            if _recover_transactions(directory, subdirectories):
                _, subdirectories[:], file_names = next(directory.walk())
                subdirectories.remove(_WORK_DIRECTORY)
        if MANIFEST_FILE_NAME in file_names:
            directories.append(directory)
    return directories


def get_root_and_name(
    directory: Path, manifest: Manifest, search_root: Path | None = None
) -> tuple[Path, str]:
    """Return the results directory and name under which the result in `directory` is written.

    The results directory that `manifest.clip` implies is untrusted. It is returned only if it
    has a work directory or is inside `search_root`, the directory that the user named.
    Otherwise the result is its own results directory.
    """
    directory, parts = directory.absolute(), Path(manifest.clip).parts
    if directory.parts[-len(parts) :] == parts:
        root, name = directory.parents[len(parts) - 1], manifest.clip
    else:  # the result was moved or renamed
        root, name = directory.parent, directory.name
    is_trusted = (root / _WORK_DIRECTORY).is_dir() or (search_root and is_inside(root, search_root))
    return (root, name) if is_trusted and is_inside(directory, root) else (directory, os.curdir)


def _recover_transactions(root: Path, subdirectories: list[str]) -> bool:
    """Apply the committed transactions in `root`/.vad, and return whether there were any."""
    staging_directories = [
        path.parent for path in (root / _WORK_DIRECTORY).glob(f"*/{MANIFEST_FILE_NAME}")
    ]
    for staging_directory in staging_directories:
        with suppress(VadError):  # reported when a command writes to that result
            # A result that was renamed is staged under its directory's name, not under `clip`.
            for name in (Manifest.read(staging_directory).clip, os.curdir, *subdirectories):
                if get_work_path(root, name.casefold()) == staging_directory:
                    with open_transaction(root, name):
                        break
    return bool(staging_directories)


def _check_closed(path: Path) -> None:
    """Windows cannot move a file that another program has open. Detect that before any move."""
    try:
        path.replace(path)
    except PermissionError as error:
        raise VadError(
            f"{path}: is open in another program, or protected; close it and run the command again"
        ) from error


def _create_parent(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
