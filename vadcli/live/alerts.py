"""JSON alerts, event notifications, and the outputs that all cameras share."""

import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from vadcli.events.tracks import Event
from vadcli.live.camera import CameraConfig
from vadcli.notifications.notifier import Notifier
from vadcli.text import format_iso_time

Alert = dict[str, Any]


@dataclass(frozen=True)
class OutputSinks:
    results_root: Path
    emit_alert: Callable[[Alert], None]
    notifier: Notifier
    stop: threading.Event


def build_start_alert(camera: CameraConfig, event: Event, end_time: datetime | None) -> Alert:
    """`event.id` and `event.start_time` must have been assigned."""
    return {
        "event": "start",
        "id": event.id,
        "camera": camera.name,
        "source": camera.redacted_source,
        **asdict(event),
        "box": event.box._asdict(),
        "time": format_iso_time(datetime.now().astimezone()),
        "start_time": format_iso_time(event.start_time) or None,
        "end_time": format_iso_time(end_time) or None,
    }


def build_end_alert(
    camera: CameraConfig, event: Event, end_time: datetime | None, video_path: Path
) -> Alert:
    end_fields = {"event": "end", "video": str(video_path) if video_path.exists() else None}
    return build_start_alert(camera, event, end_time) | end_fields


def describe_persistence(event: Event) -> str:
    """Return the description for the notification that an event has become persistent."""
    return f"{event.reason}, still there"
