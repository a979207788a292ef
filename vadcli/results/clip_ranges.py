"""The file names of a result's videos and images, and the time range of each video."""

from collections.abc import Sequence
from typing import NamedTuple

from vadcli.events.tracks import Event
from vadcli.results.manifest import OVERLAY, Manifest
from vadcli.results.tables import Scores

MAX_CLIP_DURATION_S = 120.0
"""An event's video ends after this long, even if the event continues."""


class ClipExportRange(NamedTuple):
    """A video to render: its path in the result directory and its time range in the source."""

    name: str
    start_s: float
    end_s: float


def get_clip_name(event_number: int) -> str:
    return f"events/{event_number:04d}.mp4"


def get_thumbnail_name(event_number: int) -> str:
    return f"events/{event_number:04d}.jpg"


def get_reference_image_name(event_number: int) -> str:
    return f"events/{event_number:04d}.normal.jpg"


def get_overlay_range(scores: Scores, manifest: Manifest) -> ClipExportRange:
    """Return the overlay's range, which includes unscored frames at the end of the source."""
    end_s = float(scores.time_s[-1])
    if scores.frame[-1] < manifest.frame_count - 1:
        # The margin excludes the first frame after the scored range.
        end_s = max(end_s, (manifest.until_s or manifest.duration_s) - 2e-3)
    return ClipExportRange(OVERLAY, 0, end_s)


def compute_event_ranges(
    events: Sequence[Event], scores: Scores, padding: float
) -> list[ClipExportRange]:
    """Return each event's range. It starts on a frame, so that its times map to the source's."""
    times, ranges = scores.time_s, []
    for event_number, event in enumerate(events, 1):
        start_index = times[:-1].searchsorted(event.start_s - padding - 1e-4)
        start_s = float(times[start_index])
        end_s = min(event.end_s + padding, start_s + MAX_CLIP_DURATION_S, float(times[-1]))
        ranges.append(ClipExportRange(get_clip_name(event_number), start_s, end_s))
    return ranges
