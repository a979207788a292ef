"""Format notifications as human-readable messages."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from vadcli.text import escape_control_characters, format_clock_time

_MAX_LINES = 12
"""Chat services limit a message to about 2,000 characters."""


class Notification(NamedTuple):
    """An event, or a change in a camera's state."""

    camera: str
    time: datetime | str
    """The clock time, or a description of the position in a video that has no clock time."""
    description: str
    score: float = 0.0
    jpeg: bytes = b""


class Message(NamedTuple):
    title: str
    body: str
    jpeg: bytes


def build_message(notifications: Sequence[Notification]) -> Message:
    """Return one line per camera and description, with the image of the highest score."""
    by_key: dict[tuple[str, str], list[Notification]] = {}
    for notification in notifications:
        by_key.setdefault((notification.camera, notification.description), []).append(notification)
    groups = sorted(by_key.values(), key=lambda group: -max(item.score for item in group))
    lines = [escape_control_characters(_format_line(group)) for group in groups[:_MAX_LINES]]
    if omitted_count := sum(map(len, groups[_MAX_LINES:])):
        lines.append(f"And {omitted_count:,} more.")
    cameras = ", ".join(dict.fromkeys(group[0].camera for group in groups))
    jpeg = max(notifications, key=lambda item: (bool(item.jpeg), item.score)).jpeg
    return Message(escape_control_characters(cameras), "\n".join(lines), jpeg)


def _format_line(group: list[Notification]) -> str:
    first, last = group[0], group[-1]
    repeats = f", {len(group):,} times until {_format_time(last.time)}" if group[1:] else ""
    return f"{first.camera}, {_format_time(first.time)}: {first.description}{repeats}."


def _format_time(time: datetime | str) -> str:
    return time if isinstance(time, str) else format_clock_time(time)
