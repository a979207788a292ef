"""Select video by time: --since and --until."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from vadcli.errors import UsageError
from vadcli.video.timestamps import add_seconds

TimeBound = str | datetime | float | None
"""A clock time, a duration before now such as `12h`, or an offset in seconds or as `0:10:00`."""
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}


@dataclass(frozen=True)
class TimeRange:
    """Each bound is a clock time, or an offset in seconds from the start of each file."""

    since: datetime | float = 0.0
    until: datetime | float = math.inf

    @classmethod
    def parse(cls, since: TimeBound, until: TimeBound) -> Self:
        lower = 0.0 if since is None else _parse_bound("--since", since)
        upper = math.inf if until is None else _parse_bound("--until", until)
        if type(lower) is type(upper) and not lower < upper:  # type: ignore[operator]
            raise UsageError("--since must be before --until")
        return cls(lower, upper)

    @property
    def needs_clock(self) -> bool:
        return isinstance(self.since, datetime) or isinstance(self.until, datetime)

    def intersect_file(
        self, start_time: datetime | None, duration_s: float
    ) -> tuple[float, float] | None:
        """Return the selected range of a file as offsets in seconds, or None if it is empty."""
        if self.needs_clock and not start_time:
            return None
        lower, upper = (
            (bound - start_time).total_seconds()
            if isinstance(bound, datetime) and start_time
            else bound
            for bound in (self.since, self.until)
        )
        assert not isinstance(lower, datetime) and not isinstance(upper, datetime)  # noqa: PT018
        lower, upper = max(lower, 0.0), min(upper, duration_s)
        return (lower, upper) if lower < upper else None


def parse_clock_time(option: str, value: str | datetime) -> datetime:
    """Parse an ISO 8601 time, which is local unless it specifies a time zone."""
    try:
        return (datetime.fromisoformat(value) if isinstance(value, str) else value).astimezone()
    except (ValueError, OverflowError):
        raise UsageError(f'{option} takes a time such as "2026-03-14 21:30", not {value}') from None


def _parse_bound(option: str, value: str | datetime | float) -> datetime | float:
    if isinstance(value, datetime):
        return value.astimezone()
    text = str(value).strip()
    with suppress(UsageError, KeyError, OverflowError):
        if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]+)", text):
            return add_seconds(datetime.now(), -float(match[1]) * _SECONDS_PER_UNIT[match[2]])
        if re.fullmatch(r"(\d+:){0,2}\d{1,7}(\.\d+)?", text):
            return sum(float(part) * 60.0**n for n, part in enumerate(reversed(text.split(":"))))
        return parse_clock_time(option, text)
    raise UsageError(
        f'{option} takes a clock time ("2026-03-14 21:30"), a duration before now (12h), '
        f"or an offset into each file (0:21:30, or seconds), not {text}"
    )
