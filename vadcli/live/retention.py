"""Delete a camera's expired results, except for users' files and events annotated as real."""

import logging
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from vadcli.errors import UsageError, VadError, wrap_errors
from vadcli.evaluation.annotations import REVIEW_FILE_NAME, read_annotations
from vadcli.evaluation.sources import SourceIndex
from vadcli.live.camera import LIVE_DIRECTORY_NAME
from vadcli.results.manifest import Manifest
from vadcli.results.paths import is_inside
from vadcli.results.recordings import group_into_recordings
from vadcli.results.result import Result
from vadcli.results.store import (
    find_result_directories,
    get_root_and_name,
    get_work_path,
    open_transaction,
)
from vadcli.video.clips import MANIFEST_FILE_NAME, Clip, Fingerprint
from vadcli.video.path_layouts import parse_path_timestamp

log = logging.getLogger(__name__)
_ALERT_VIDEO_NAME = re.compile(r"(\d{8}-\d{6})-[0-9a-f]{4}\.mp4")
_TEMPORARY_VIDEO_NAME = re.compile(r"\.[0-9a-f]{8}\.partial\.mp4")
_MIN_VALID_TIMESTAMP = datetime(2001, 1, 1).timestamp()
_MAX_WRITE_DELAY_S = 366 * 86_400


def check_keep_days(days: float | None) -> None:
    if days is not None and not 0 < days <= 36_500:
        raise UsageError(f"--keep-days must be over 0 and at most 36500, not {days:g}")


def get_retention_cutoff(days: float) -> datetime:
    return datetime.now().astimezone() - timedelta(days=days)


def is_clock_reset(timestamp: float, fingerprint: Fingerprint) -> bool:
    """Return whether a video's Unix `timestamp` is from a clock that was reset to its default."""
    mtime = fingerprint.mtime_ns // max(fingerprint.file_count * 10**9, 1)
    return timestamp < _MIN_VALID_TIMESTAMP or mtime - timestamp > _MAX_WRITE_DELAY_S


def delete_expired_results(cutoff: datetime, camera_directory: Path) -> None:
    """If an annotation file is unreadable, raise a VadError before deleting anything."""
    results = _find_candidate_results(cutoff, camera_directory)
    protected = _find_protected_results(results, camera_directory) if results else set()
    for result in results:
        if result not in protected and _is_expired(result, cutoff):
            try:
                _delete_result(result, camera_directory)
            except VadError as error:
                log.warning("%s", error)
    for path in camera_directory.glob("*.mp4"):
        timestamp = _get_alert_video_timestamp(path)
        if timestamp < cutoff.timestamp() and not any(
            _contains_timestamp(result, timestamp) for result in protected
        ):
            with wrap_errors(path):
                path.unlink()


def _find_candidate_results(cutoff: datetime, camera_directory: Path) -> list[Result]:
    """Later days are not listed, because one camera has about 50,000 results per month."""
    results = []
    for subdirectory in camera_directory.glob("[!.]*/"):
        if not subdirectory.is_symlink() and not _has_later_name(subdirectory.name, cutoff):
            for directory in find_result_directories(subdirectory):
                with suppress(VadError):  # without a manifest, vad's files cannot be identified
                    results.append(Result(directory, Manifest.read(directory)))
    return results


def _has_later_name(name: str, cutoff: datetime) -> bool:
    """Return whether `name` is a date or a time that is later than `cutoff` in any time zone."""
    parsed = parse_path_timestamp(name) or parse_path_timestamp(f"{name} 00:00:00")
    return bool(parsed and parsed.timestamp.astimezone() > cutoff + timedelta(days=1))


def _find_protected_results(results: list[Result], camera_directory: Path) -> set[Result]:
    """Return the results that contain an event annotated as real, or part of its video."""
    # A report may cover the whole site, this camera, or one of its days.
    directories = *camera_directory.parents[:2], camera_directory, *camera_directory.glob("*/")
    annotations = [
        annotation
        for directory in directories
        if (directory / REVIEW_FILE_NAME).exists()
        for annotation in read_annotations(directory / REVIEW_FILE_NAME)
        if annotation.verdict == "real"
    ]
    # Match by name as well as by video id, because the id changes when a file grows.
    video_ids = {annotation.video_id for annotation in annotations}
    sources = SourceIndex([result.manifest.source for result in results])
    annotated = {
        results[index] for annotation in annotations for index in sources.find_all(annotation.clip)
    }
    annotated |= {result for result in results if video_ids.intersection(result.manifest.video_ids)}
    return _expand_to_adjacent_results(annotated, results)


def _expand_to_adjacent_results(annotated: set[Result], results: Iterable[Result]) -> set[Result]:
    """Return every result that shares an event with `annotated`, and one more on each side."""
    event_ids, expanded = {event.id for result in annotated for event in result.events}, set()
    for recording in group_into_recordings(results):
        if annotated.isdisjoint(recording):
            continue
        for index, result in enumerate(recording):
            if result in annotated or any(event.id in event_ids for event in result.events):
                expanded.update(recording[max(index - 1, 0) : index + 2])
    return expanded


def _is_expired(result: Result, cutoff: datetime) -> bool:
    end_time = result.manifest.get_clock_time(result.manifest.duration_s)
    if end_time and not is_clock_reset(end_time.timestamp(), result.manifest.fingerprint):
        return end_time < cutoff
    return (result.folder / MANIFEST_FILE_NAME).stat().st_mtime < cutoff.timestamp()


def _contains_timestamp(result: Result, timestamp: float) -> bool:
    """The tolerance is 1 s, the resolution of an alert video's name."""
    start_time = result.manifest.get_clock_time(0)
    return bool(
        start_time and -1 <= timestamp - start_time.timestamp() <= result.manifest.duration_s + 1
    )


def _delete_result(result: Result, camera_directory: Path) -> None:
    """Files that a user has added or modified are kept, and so are a recorder's videos."""
    manifest, directory = result.manifest, result.folder
    results_root = camera_directory.parent.parent.absolute()
    root, name = get_root_and_name(directory, manifest, results_root)
    # `manifest.clip` is untrusted, and could put `root` and its lock files anywhere above.
    if root != results_root:
        root, name = camera_directory, directory.relative_to(camera_directory).as_posix()
    with open_transaction(root, name) as transaction:
        segment_video = directory.with_name(f"{directory.name}.mp4")
        is_stream_segment = name.startswith(f"{LIVE_DIRECTORY_NAME}/")
        if (
            is_stream_segment
            and segment_video.is_file()
            and manifest.matches_clip(Clip(segment_video))
        ):
            segment_video.unlink()
        paths = [directory / file for file in transaction.find_intact_files()]
        paths = [path for path in paths if is_inside(path.parent, directory)]
        for path in (*paths, directory / MANIFEST_FILE_NAME):
            path.unlink(missing_ok=True)
    transaction.staging_directory.with_suffix(".lock").unlink(missing_ok=True)
    for suffix in (".name", ".source.lock"):
        get_work_path(root, manifest.source).with_suffix(suffix).unlink(missing_ok=True)
    subdirectories = {path.parent for path in paths} - {directory}
    for candidate in (*subdirectories, directory, *directory.parents):
        if candidate == camera_directory:
            break
        with suppress(OSError):  # the directory is not empty
            candidate.rmdir()


def _get_alert_video_timestamp(path: Path) -> float:
    """Return an alert video's start time, a temporary file's mtime, or else infinity."""
    if _TEMPORARY_VIDEO_NAME.fullmatch(path.name):
        return path.lstat().st_mtime
    with suppress(ValueError):
        if match := _ALERT_VIDEO_NAME.fullmatch(path.name):
            return datetime.strptime(match[1], "%Y%m%d-%H%M%S").timestamp()
    return math.inf
