"""Videos and thumbnails of earlier events, retained because they cannot be rendered again.

Their numbers no longer match events.csv, so each name includes the time range that it shows.
"""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from vadcli.events.tracks import Event
from vadcli.results.clip_ranges import (
    ClipExportRange,
    get_clip_name,
    get_reference_image_name,
    get_thumbnail_name,
)
from vadcli.results.result import Result

_RETAINED_NAME = re.compile(r"kept/\d+_(-?\d+\.\d+)-(\d+\.\d+)s([.\w]+)")


def stage_event_media(result: Result, intact_names: set[str], staging_directory: Path) -> set[str]:
    """Copy the event media in `intact_names` to `kept/`, and return their original names."""
    copied_names = set()
    for event_number, (_, start_s, end_s) in enumerate(result.event_video_ranges, 1):
        for name in intact_names & {
            get_clip_name(event_number),
            get_thumbnail_name(event_number),
            get_reference_image_name(event_number),
        }:
            suffix = "".join(Path(name).suffixes)
            path = staging_directory / f"kept/{event_number:04d}_{start_s:.3f}-{end_s:.3f}s{suffix}"
            path.parent.mkdir(exist_ok=True)
            shutil.copyfile(result.folder / name, path)
            copied_names.add(name)
    return copied_names


def find_retained_media(event: Event, names: Iterable[str], suffix: str) -> ClipExportRange | None:
    """Return the retained file in `names` with `suffix` that overlaps `event` the most."""

    def compute_overlap_s(media: ClipExportRange) -> float:
        return min(media.end_s, event.end_s) - max(media.start_s, event.start_s)

    candidates = (
        ClipExportRange(match[0], float(match[1]), float(match[2]))
        for match in map(_RETAINED_NAME.fullmatch, names)
        if match and match[3] == suffix
    )
    overlapping = (media for media in candidates if compute_overlap_s(media) >= 0)
    return max(overlapping, key=compute_overlap_s, default=None)
