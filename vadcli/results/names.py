"""Allocate a unique result directory name to each source."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from vadcli.errors import VadError, wrap_errors
from vadcli.results.manifest import Manifest
from vadcli.results.paths import is_safe_relative_path
from vadcli.results.store import (
    ResultTransaction,
    acquire_lock,
    find_result_directories,
    get_work_path,
    open_transaction,
)
from vadcli.text import escape_control_characters
from vadcli.video.clips import Clip, Fingerprint
from vadcli.video.recordings import get_series


@contextmanager
def open_source_transaction(root: Path, clip: Clip, name: str) -> Iterator[ResultTransaction]:
    """Yield the transaction of `clip`: that of `name`, unless a concurrent run chose another.

    Runs that reach a source through different arguments allocate different names for it. They
    therefore lock the source, and the first records its name in a `.name` file.
    """
    source = str(clip.absolute_path)
    name_file = get_work_path(root, source).with_suffix(".name")
    with (
        wrap_errors(f"cannot write to {root}"),
        acquire_lock(name_file.with_suffix(".source.lock")),
    ):
        recorded_name = _read_name_file(name_file)
        if recorded_name and recorded_name != name:
            with open_transaction(root, recorded_name) as transaction:
                if (manifest := transaction.manifest) and manifest.source == source:
                    name = recorded_name
        while True:
            with open_transaction(root, name) as transaction:
                manifest = transaction.manifest
                if not manifest or manifest.source == source or _has_moved(manifest, clip):
                    if not manifest or manifest.source != source:
                        name_file.unlink(missing_ok=True)  # never write through a symbolic link
                        name_file.write_text(name, "utf-8")
                    yield transaction
                    return
            name = ResultNameAllocator(root).allocate_names([clip])[0]


class ResultNameAllocator:
    """Maps sources to result names. Names are case-insensitive, as on some file systems."""

    def __init__(self, root: Path, directories: Sequence[Path] | None = None) -> None:
        """Read the results in `directories`, or by default all results below `root`."""
        self._sources_by_name: dict[str, Path] = {}
        self._names_by_source: dict[Path, str] = {}
        self._manifests_by_fingerprint: dict[Fingerprint, list[Manifest]] = {}
        self._min_depths: dict[Path, int] = {}
        """The number of parent directories that a source's name must include."""
        self.stored_manifests: dict[str, Manifest] = {}
        """The existing manifests by result name."""
        for directory in find_result_directories(root) if directories is None else directories:
            with suppress(VadError):  # reported if a clip is written to that directory
                manifest = Manifest.read(directory)
                name = directory.relative_to(root).as_posix()
                self._assign_name(name, Path(manifest.source))
                self.stored_manifests[name] = manifest
                self._manifests_by_fingerprint.setdefault(manifest.fingerprint, []).append(manifest)

    def allocate_names(self, clips: Sequence[Clip]) -> list[str]:
        """Return each clip's name. New clips whose names collide all get longer ones."""
        collisions: dict[str, list[Clip]] = {}
        for clip in (clip for clip in clips if clip.absolute_path not in self._names_by_source):
            _, timestamp = get_series(clip)
            part_count = max(clip.name_part_count, timestamp.part_count if timestamp else 1)
            self._min_depths[clip.absolute_path] = part_count - 1
            collisions.setdefault(next(self._iterate_names(clip)).casefold(), []).append(clip)
        for group in collisions.values():
            parents = {clip.absolute_path.parts[:-1] for clip in group}
            depth = self._min_depths[group[0].absolute_path]
            while len({parts[::-1][:depth] for parts in parents}) < len(parents):
                depth += 1
            self._min_depths |= {clip.absolute_path: depth for clip in group}
        return [self.allocate_name(clip) for clip in clips]

    def allocate_name(self, clip: Clip) -> str:
        """Return the clip's name, allocating one if it has none."""
        if clip.absolute_path not in self._names_by_source and self._manifests_by_fingerprint:
            with suppress(VadError):  # reported when the clip is opened
                matches = self._manifests_by_fingerprint.get(clip.compute_fingerprint(), [])
                if moved := next((match for match in matches if _has_moved(match, clip)), None):
                    matches.remove(moved)
                    self._assign_name(self._names_by_source[Path(moved.source)], clip.absolute_path)
        if clip.absolute_path not in self._names_by_source:
            names = self._iterate_names(clip)
            unused_names = (name for name in names if name.casefold() not in self._sources_by_name)
            self._assign_name(next(unused_names), clip.absolute_path)
        return self._names_by_source[clip.absolute_path]

    def _assign_name(self, name: str, source: Path) -> None:
        self._sources_by_name[name.casefold()], self._names_by_source[source] = source, name

    def _iterate_names(self, clip: Clip) -> Iterator[str]:
        """Yield candidate names in order of preference."""
        source = clip.absolute_path
        parents, stem = source.parts[1:-1], source.name if source.is_dir() else source.stem
        min_depth = min(self._min_depths.get(source, clip.name_part_count - 1), len(parents))
        depths = range(min_depth, len(parents) + 1)

        def build_name(depth: int, base_name: str) -> str:
            return escape_control_characters(
                "/".join([*parents[len(parents) - depth :], base_name.strip(". ") or "_"])
            )

        yield build_name(min_depth, stem)
        if self._sources_by_name[build_name(min_depth, stem).casefold()].parent != source.parent:
            yield from (build_name(depth, stem) for depth in depths[1:])
        yield from (build_name(depth, source.name) for depth in depths)
        for index in range(2, len(self._sources_by_name) + 3):
            yield build_name(min_depth, f"{source.name}-{index}")


def _has_moved(manifest: Manifest, clip: Clip) -> bool:
    """Return whether `clip` is the manifest's source, in a directory that has been renamed."""
    return (
        manifest.source.endswith(os.sep + clip.absolute_path.name)
        and manifest.fingerprint == clip.compute_fingerprint()
        and not Path(manifest.source).exists()
    )


def _read_name_file(path: Path) -> str | None:
    """Return the recorded result name, or None if it is missing or unsafe."""
    if path.is_symlink() or not path.is_file():
        return None
    name = path.read_text("utf-8", errors="replace")
    return name if is_safe_relative_path(name) else None
