"""Parse the timestamps in container metadata, and add durations to clock times."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta


def parse_creation_time(text: str) -> datetime | None:
    """Parse a container's `creation_time`, which defaults to UTC."""
    with suppress(ValueError):
        timestamp = datetime.fromisoformat(text)
        if timestamp.year > 2000:  # a device whose clock was never set writes 1904 or 1970
            return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
    return None


def add_seconds(timestamp: datetime, offset_s: float) -> datetime:
    """Return the sum in local time, with the UTC offset that applies at the resulting time."""
    return (timestamp.astimezone() + timedelta(seconds=offset_s)).astimezone()
