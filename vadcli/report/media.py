"""The directory of the videos and images that the page displays.

A result's media files are renumbered whenever its events change. The files here are
content-addressed, so that a page that is still open never plays one event under another's caption.
"""

import base64
import hashlib
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from vadcli.errors import VadError, wrap_errors
from vadcli.events.tracks import Event
from vadcli.files import check_regular_file, replace_file_atomically
from vadcli.results import retained_media
from vadcli.results.clip_ranges import (
    ClipExportRange,
    compute_event_ranges,
    get_clip_name,
    get_reference_image_name,
    get_thumbnail_name,
)
from vadcli.results.paths import check_inside, is_inside
from vadcli.results.recordings import EventSegment
from vadcli.results.result import Result
from vadcli.video.clips import IGNORE_MARKER

MEDIA_DIRECTORY_NAME = "report.files"
_GENERATED_NAME_PATTERN = re.compile(r"[0-9a-f]{16}\.(mp4|mp4\.js|jpg|normal\.jpg)")
_IDENTITY_FILE_NAME = "identity.json"
_MAX_IDENTITY_BYTES = 100_000
_SCRIPT_TEMPLATE = b'document.currentScript.video = "%s";'
_MAX_SCRIPT_VIDEO_BYTES = 20_000_000
_NAME_GETTERS = (get_clip_name, get_thumbnail_name, get_reference_image_name)

type RenderFunction = Callable[[Result, Event, ClipExportRange, Path], bool]
"""Renders the media of one event into a directory, as event 1. Returns whether it succeeded."""


class Media(NamedTuple):
    """The media of one report entry. Paths are relative to the page."""

    time_range: tuple[float, float]
    """The seconds of the source that `video` covers."""
    original_names: list[str]
    """The names of these files in the result directory. Empty for a near miss."""
    video: str | None
    thumbnail: str | None
    reference_image: str | None
    video_script: str | None
    """A script that contains `video` in Base64, for downloading it from a file: URL."""


class MediaDirectory:
    def __init__(self, root: Path, render: RenderFunction) -> None:
        self._directory, self._render = root / MEDIA_DIRECTORY_NAME, render
        self._used_names: set[str] = set()
        check_inside(self._directory, root)
        with wrap_errors(f"cannot write to {self._directory}"):
            self._directory.mkdir(exist_ok=True)
            # Results are untrusted. With only regular files under our names, no later read or
            # write can follow a symbolic link out of the directory or block on a pipe.
            with os.scandir(self._directory) as entries:
                for entry in list(entries):
                    if _is_reserved_name(entry.name) and not entry.is_file(follow_symlinks=False):
                        Path(entry.path).unlink()
            (self._directory / IGNORE_MARKER).touch()

    def get_or_create_storage_id(self) -> str:
        """Return the ID under which browsers store the annotations of this results directory.

        A moved directory keeps its ID; a copy gets a new one.
        """
        resolved_path, record = str(self._directory.resolve()), _read_identity(self._directory)
        if record.get("folder") != resolved_path:
            needs_new_id = not record or _read_identity(Path(record["folder"])) == record
            storage_id = uuid.uuid4().hex if needs_new_id else record["id"]
            record = {"id": storage_id, "folder": resolved_path}
            with replace_file_atomically(self._directory / _IDENTITY_FILE_NAME) as temporary_path:
                temporary_path.write_text(json.dumps(record), "utf-8")
        return record["id"]

    def add_media(self, segment: EventSegment) -> Media:
        with wrap_errors(f"cannot write to {self._directory}"):
            if segment.event_number:
                exports = _find_stored_media(segment)
                video_export = exports[0]
                names = [self._link_file(segment.result, export.name) for export in exports]
                original_names = [
                    export.name for export, name in zip(exports, names, strict=True) if name
                ]
            else:
                (video_export, names), original_names = self._render_near_miss(segment), []
            names.append(self._write_video_script(names[0]))
        self._used_names.update(filter(None, names))
        paths = (name and f"{MEDIA_DIRECTORY_NAME}/{name}" for name in names)
        return Media((video_export.start_s, video_export.end_s), original_names, *paths)

    def delete_unused_media(self) -> None:
        for path in self._directory.iterdir():
            if _GENERATED_NAME_PATTERN.fullmatch(path.name) and path.name not in self._used_names:
                with suppress(OSError):  # Windows cannot delete a video that is being played.
                    path.unlink()

    def _link_file(self, result: Result, name: str) -> str | None:
        source, checksum = result.folder / name, result.manifest.checksums.get(name)
        if not (checksum and source.is_file() and is_inside(source, result.folder)):
            return None
        destination = self._directory / f"{_compute_digest(checksum)}{_get_suffix(name)}"
        if not destination.exists():
            try:
                os.link(source.resolve(), destination)
            except OSError:  # Some file systems do not support hard links.
                with replace_file_atomically(destination) as temporary_path:
                    shutil.copyfile(source, temporary_path)
        return destination.name

    def _render_near_miss(self, segment: EventSegment) -> tuple[ClipExportRange, list[str | None]]:
        """A near miss has no media in its result directory, so it is rendered here."""
        result, _, event = segment
        manifest = result.manifest
        (export,) = compute_event_ranges([event], result.scores, manifest.rules.padding)
        stem = _compute_digest(manifest.video_ids[0], manifest.model_id, manifest.rules, event)
        names = [get_name(1) for get_name in _NAME_GETTERS]
        paths = {name: self._directory / f"{stem}{_get_suffix(name)}" for name in names}
        if not paths[export.name].exists():
            with TemporaryDirectory(dir=self._directory) as staging_directory:
                if self._render(result, event, export, Path(staging_directory)):
                    for name, path in reversed(paths.items()):
                        with suppress(FileNotFoundError):
                            Path(staging_directory, name).replace(path)
        return export, [path.name if path.exists() else None for path in paths.values()]

    def _write_video_script(self, video_name: str | None) -> str | None:
        """A page at a file: URL cannot read or download a sibling file, but can load a script."""
        if not video_name:
            return None
        video_path, script_path = self._directory / video_name, self._directory / f"{video_name}.js"
        if (video_size := video_path.stat().st_size) > _MAX_SCRIPT_VIDEO_BYTES:
            return None
        # The size reveals an incomplete script, which avoids one fsync per script.
        expected_size = len(_SCRIPT_TEMPLATE % b"") + 4 * math.ceil(video_size / 3)
        if not script_path.exists() or script_path.stat().st_size != expected_size:
            script_path.unlink(missing_ok=True)  # It could be a hard link to another file.
            script_path.write_bytes(_SCRIPT_TEMPLATE % base64.b64encode(video_path.read_bytes()))
        return script_path.name


def _find_stored_media(segment: EventSegment) -> list[ClipExportRange]:
    """Return an event's video and images, or the retained ones if its source was deleted."""
    result, number, event = segment
    files, video_export = result.manifest.checksums, result.event_video_ranges[number - 1]
    exports = [video_export._replace(name=get_name(number)) for get_name in _NAME_GETTERS]
    if video_export.name in files:
        return exports
    return [
        retained_media.find_retained_media(event, files, _get_suffix(export.name)) or export
        for export in exports
    ]


def _read_identity(directory: Path) -> dict[str, str]:
    """Return {} unless the file is valid. `directory` can come from an untrusted identity file."""
    path = directory / _IDENTITY_FILE_NAME
    with suppress(VadError, OSError, ValueError, KeyError, TypeError, RecursionError):
        if check_regular_file(path).st_size <= _MAX_IDENTITY_BYTES:
            record = json.loads(path.read_bytes())
            return {key: str(record[key]) for key in ("id", "folder")}
    return {}


def _is_reserved_name(name: str) -> bool:
    is_generated = bool(_GENERATED_NAME_PATTERN.fullmatch(name.lower()))
    return is_generated or name.lower() in (_IDENTITY_FILE_NAME, IGNORE_MARKER)


def _compute_digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def _get_suffix(name: str) -> str:
    return ".normal.jpg" if name.endswith(".normal.jpg") else Path(name).suffix
