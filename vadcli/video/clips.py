"""Find the clips at user-provided paths."""

import hashlib
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from vadcli.errors import VadError, wrap_errors, wrap_unexpected_errors
from vadcli.files import StrPath, check_regular_file
from vadcli.text import get_natural_sort_key, redact_url
from vadcli.video.frame import Reader
from vadcli.video.images import IMAGE_SUFFIXES, open_image
from vadcli.video.path_layouts import has_date, parse_path_timestamp
from vadcli.video.sequence import SequenceReader
from vadcli.video.video import open_video

_ELEMENTARY_STREAM_SUFFIXES = {".264", ".265", ".h264", ".h265", ".hevc", ".mjpeg", ".mjpg"}
VIDEO_SUFFIXES = _ELEMENTARY_STREAM_SUFFIXES | {
    *(".3gp", ".asf", ".avi", ".dav", ".flv", ".gif", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4"),
    *(".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv", ".y4m"),
}
IGNORE_MARKER = ".not-footage"
"""Marks a directory of clips that vad recorded, which discovery skips."""
MANIFEST_FILE_NAME = "manifest.vad.json"
"""Marks a result directory, which discovery skips."""
MASK_DIRECTORY = re.compile(r"(.*_)?(gt|masks)", re.IGNORECASE)
_TAIL_BYTES = 1 << 16
_SYSTEM_DIRECTORIES = {
    "__MACOSX",
    "@eaDir",
    "lost+found",
    "$RECYCLE.BIN",
    "System Volume Information",
}


class Fingerprint(NamedTuple):
    """File system metadata that identifies a clip without reading its content."""

    file_count: int
    size_bytes: int
    mtime_ns: int
    """The sum of the files' modification times."""

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*map(int, text.split(":")))

    def __str__(self) -> str:
        return ":".join(map(str, self))


@dataclass(frozen=True)
class Clip:
    path: Path
    name_part_count: int = 1
    """The number of trailing path components that form the clip's name."""
    files: tuple[Path, ...] = ()
    """The image files of a frame directory or a set of stills."""

    @cached_property
    def absolute_path(self) -> Path:
        """The absolute path. Symlinks are not resolved, because labels use the user's names."""
        return Path(os.path.abspath(self.path))  # noqa: PTH100

    @property
    def has_frame_rate(self) -> bool:
        return (
            not self.files
            and self.path.suffix.lower() not in IMAGE_SUFFIXES | _ELEMENTARY_STREAM_SUFFIXES
        )

    @property
    def size_bytes(self) -> int:
        """The total file size, as an estimate of the processing cost."""
        with suppress(VadError):  # the error is reported when the clip is opened
            return self.compute_fingerprint().size_bytes
        return 0

    def open(self, fps: float, threads: int = 1, skip_idle: bool = False) -> Reader:
        """Open a reader. `fps` applies only to a clip without a frame rate."""
        if self.files or self.path.suffix.lower() in IMAGE_SUFFIXES:
            return SequenceReader(self.path, self.files, fps)
        return open_video(self.path, threads, fps, skip_idle)

    def compute_fingerprint(self) -> Fingerprint:
        with wrap_errors(self.path):
            stats = (
                [path.stat() for path in self._list_regular_files()]
                if self.files
                else [check_regular_file(self.path)]
            )
        size_bytes = sum(stat.st_size for stat in stats)
        return Fingerprint(len(stats), size_bytes, sum(stat.st_mtime_ns for stat in stats))

    def hash_content(self, length: int = sys.maxsize) -> str:
        """Hash the first `length` bytes. Copying or moving the clip does not change the hash."""
        digest = hashlib.sha256()
        for path in self._list_regular_files():
            if self.files and length:  # file names determine frame indices
                digest.update(os.fsencode(path.name))
            # An unreadable file is reported when it is decoded.
            with suppress(OSError), path.open("rb") as file:
                while block := file.read(min(length, 1 << 20)):
                    digest.update(block)
                    length -= len(block)
        return digest.hexdigest()[:16]

    def hash_tail(self, length: int) -> str:
        """Hash the bytes just before offset `length`, which appending to the file does not change.

        The start of a file may change: for example, the Matroska header is written last.
        """
        start = max(length - _TAIL_BYTES, length // 2)
        with suppress(OSError), self.path.open("rb") as file:
            file.seek(start)
            return hashlib.sha256(file.read(length - start)).hexdigest()[:16]
        return ""

    def _list_regular_files(self) -> list[Path]:
        if self.files:
            return [path for path in self.files if path.is_file()]
        check_regular_file(self.path)
        return [self.path]


def find_clips(
    paths: Iterable[StrPath], stills: bool = False, exclude: Sequence[str] = ()
) -> tuple[list[Clip], list[VadError]]:
    """Return the distinct clips at `paths`, and an error for each path that has none.

    With `stills`, all images below a path form one clip.
    """
    clips: dict[str, Clip] = {}
    errors: list[VadError] = []
    for provided_path in paths:
        path = Path(provided_path)
        try:
            if "://" in str(provided_path):
                raise VadError(
                    f"{redact_url(str(provided_path))}: is not a file; use `vad watch` for streams"
                )
            with wrap_unexpected_errors(path):
                path.stat()
                path_clips = (
                    _find_stills(path, errors)
                    if stills
                    else _remove_snapshots(list(_find_video_clips(path, errors)))
                )
            if not path_clips:
                expected = "images" if stills else "videos or frames"
                raise VadError(f"{path}: no {expected} found there")
        except VadError as error:
            errors.append(error)
            continue
        for clip in _apply_excludes(path_clips, exclude) if exclude else path_clips:
            clips.setdefault(os.path.realpath(clip.path), clip)  # resolve() raises on symlink loops
    return list(clips.values()), errors


def _remove_snapshots(clips: list[Clip]) -> list[Clip]:
    """If there are timestamped videos, drop timestamped images as a recorder's snapshots."""
    snapshots = {
        clip
        for clip in clips
        if clip.files
        and (has_date(clip.path.as_posix()) or parse_path_timestamp(clip.files[0].stem))
    }
    video_paths = (
        clip.absolute_path.with_suffix("").as_posix() for clip in clips if not clip.files
    )
    if snapshots and any(map(parse_path_timestamp, video_paths)):
        return [clip for clip in clips if clip not in snapshots]
    return clips


def _apply_excludes(clips: list[Clip], globs: Sequence[str]) -> Iterator[Clip]:
    for clip in clips:
        files = tuple(file for file in clip.files if not is_excluded(file, globs))
        if not is_excluded(clip.path, globs) and (files or not clip.files):
            yield replace(clip, files=files)


def is_excluded(path: Path, globs: Sequence[str]) -> bool:
    """Return whether a glob matches the end of `path` or of one of its parents."""
    return any(
        candidate.match(glob) or candidate.absolute().match(glob)
        for glob in filter(lambda glob: Path(glob).parts, globs)
        for candidate in (path, *path.parents[:-1])
    )


def _find_video_clips(root: Path, errors: list[VadError]) -> Iterator[Clip]:
    if not root.is_dir():
        yield Clip(root)
        return
    for directory, files in walk_directories(root, errors):
        depth = len(directory.relative_to(root).parts)
        videos = [path for path in files if path.suffix.lower() in VIDEO_SUFFIXES]
        frames = select_frame_files(files)
        if frames and _is_multipage_tiff(frames[0]):
            videos, frames = videos + frames, []
        yield from (Clip(path, depth + 1) for path in videos)
        if len(frames) > 1 + 3 * len(videos):  # fewer images are thumbnails or snapshots
            yield Clip(directory, max(depth, 1), tuple(frames))


def _find_stills(root: Path, errors: list[VadError]) -> list[Clip]:
    files = (
        [path for _, paths in walk_directories(root, errors) for path in paths]
        if root.is_dir()
        else [root]
    )
    images = tuple(path for path in files if path.suffix.lower() in IMAGE_SUFFIXES)
    return [Clip(root, files=images)] if images else []


def walk_directories(
    root: Path, errors: list[VadError] | None = None, input_only: bool = True
) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each directory with its non-hidden files, in natural order.

    Mask and result directories are skipped by default. The error for an unreadable directory
    is appended to `errors`, or raised if `errors` is None.
    """

    def handle_error(error: OSError) -> None:
        failure = VadError(f"{error.filename}: {error.strerror}")
        if errors is None:
            raise failure
        errors.append(failure)

    visited = set()
    for name, subdirectories, files in os.walk(root, onerror=handle_error, followlinks=True):
        directory = Path(name)
        if directory.resolve() in visited or (
            input_only and {MANIFEST_FILE_NAME, IGNORE_MARKER} & {*files}
        ):
            subdirectories.clear()
            continue
        visited.add(directory.resolve())
        subdirectories[:] = [
            child
            for child in _sort_visible_names(subdirectories)
            if child not in _SYSTEM_DIRECTORIES
            and not (input_only and MASK_DIRECTORY.fullmatch(child))
        ]
        yield directory, [directory / file for file in _sort_visible_names(files)]


def select_frame_files(files: list[Path]) -> list[Path]:
    """Return the images in `files`, except outliers that break the dominant name pattern."""
    patterns = {
        path: re.sub(r"\d+", "#", path.name.lower())
        for path in files
        if path.suffix.lower() in IMAGE_SUFFIXES
    }
    for pattern, count in Counter(patterns.values()).most_common(1):
        if count >= 0.8 * len(patterns):
            return [path for path in patterns if patterns[path] == pattern]
    return list(patterns)


def _sort_visible_names(names: list[str]) -> list[str]:
    return sorted((name for name in names if not name.startswith(".")), key=get_natural_sort_key)


def _is_multipage_tiff(path: Path) -> bool:
    try:
        with open_image(path) as image:
            return image.format == "TIFF" and getattr(image, "n_frames", 1) > 2
    except VadError:
        return False
