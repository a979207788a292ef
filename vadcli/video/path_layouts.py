"""Parse the start time and the camera from the paths that recorders write.

A path is matched against `_LAYOUTS` first, and otherwise against the general rule: it contains
one date and one time of day that can be read in only one way. An ambiguous path has no timestamp.
All paths are POSIX paths without the file suffix.
"""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta, timezone
from typing import NamedTuple

_YEAR, _MONTH, _DAY = r"(?P<year>(?:19|20)\d\d)", r"(?P<month>[01]\d)", r"(?P<day>[0-3]\d)"
_HOUR, _MINUTE, _SECOND = r"(?P<hour>[0-2]\d)", r"(?P<minute>[0-5]\d)", r"(?P<second>[0-5]\d)"
_DATE = rf"{_YEAR}(?P<date_separator>[-_./]?){_MONTH}(?P=date_separator){_DAY}"
_ISO_DATE = rf"{_YEAR}-{_MONTH}-{_DAY}"
_COMPACT_DATE, _COMPACT_TIME = _YEAR + _MONTH + _DAY, _HOUR + _MINUTE + _SECOND
_ZONEMINDER_FILE = r"(?:\d+-video|incomplete)(?:\.\w+)*"


class _Layout(NamedTuple):
    pattern: str
    """Matches the last components of a path. Only the groups `directory` and `label` identify the
    camera: they are a directory's name and a part of the file name."""
    is_utc: bool = False
    omits_idle_video: bool = False


_LAYOUTS = {
    # 2026-03-14/21/yard/30.00
    "Frigate": _Layout(
        rf"{_ISO_DATE}/{_HOUR}/(?P<directory>[^/]+)/{_MINUTE}\.{_SECOND}",
        is_utc=True,
        omits_idle_video=True,
    ),
    # 2026-03-14/21/30.00
    "hour directories": _Layout(rf"{_DATE}/{_HOUR}/(?:(?P<directory>[^/]+)/)?{_MINUTE}\.{_SECOND}"),
    # 2026-03-14/001/dav/21/21.30.00-21.59.59[M][0@0][0]
    "Dahua": _Layout(
        rf"{_ISO_DATE}/(?P<directory>\d+)/dav/\d\d/{_HOUR}\.{_MINUTE}\.{_SECOND}-[^/]+"
    ),
    # RecM02_DST20260314_213000_213132_2B14808_32F1DF
    "Reolink": _Layout(
        rf"(?P<label>Rec[MS]\w\w)_(?:DST)?{_COMPACT_DATE}_{_COMPACT_TIME}_\d{{6}}_[^/]+"
    ),
    # 20260314PM/Porch-20260314-213000-1773520200123-1
    "Synology": _Layout(
        rf"\d{{8}}[AP]M/(?P<label>[^/]*?)-?{_COMPACT_DATE}-{_COMPACT_TIME}(?:[-_]\d+)*"
    ),
    # 01-2-20260314213005: an optional camera id, and an event counter
    "Motion": _Layout(rf"(?:(?P<label>\d+)-)?\d+-{_COMPACT_DATE}{_COMPACT_TIME}"),
    # 26/03/14/21/30/00/100-video
    "ZoneMinder, deep scheme": _Layout(
        rf"(?P<year>\d\d)/{_MONTH}/{_DAY}/{_HOUR}/{_MINUTE}/{_SECOND}/{_ZONEMINDER_FILE}"
    ),
}
_LAYOUT_PATTERNS = [
    (re.compile(rf"(?<![^/]){layout.pattern}$"), layout) for layout in _LAYOUTS.values()
]
_EVENT_DIRECTORY = re.compile(rf"(?:/{_ISO_DATE})?/(?P<event_id>\d+)/{_ZONEMINDER_FILE}$")
"""ZoneMinder's medium and shallow schemes, which have an event id and no time of day."""

_TIME = r"""
    (?P<hour>[0-2]\d|\d(?=\D)) (?P<separator>[-_.:h]?) (?P<minute>[0-5]\d)
    (?:
        (?:(?P=separator)|m) (?P<second>[0-5]\d) (?:s(?![a-z]))?
        (?:[-_.,]?\d{3}|[-_.,]\d{6}|\.\d{1,9})?  # a fraction
      | (?![-_.:]\d)  # otherwise the digits may be a channel, followed by the time
    )
    (?!\d)
    (?:[-_\s]?(?P<meridiem>(?i:[AP]M))(?![A-Za-z]))?
    (?P<zone>
        [_\s]?(?:GMT|UTC)(?:[+-]\d\d?(?:[:.]?[0-5]\d)?)?(?![A-Za-z\d])
      | \s?Z(?![A-Za-z\d])
      | \s?\+(?:0\d|1[0-4])(?:[-_.:]?[0-5]\d)?(?!\d)
      # A hyphen also precedes end times and counters, so only offsets that exist are accepted.
      | \s?-(?:(?:0[1-9]|1[0-2])[_.:]?00|0[239][_.:]?30)(?![_.:]?\d\d)(?!\d)
    )?
"""
_YEAR_LAST_DATE = (
    r"(?P<first_number>\d\d?)(?P<date_separator>[-_.])(?P<second_number>\d\d?)"
    r"(?P=date_separator)(?P<year>20\d\d)"
)
_DATE_TIME_SEPARATOR = r"(?P<infix>[-_T.\ ]|,\ |\ at\ |_-_|\ -\ )"
_DATE_TIME_PATTERNS = [
    re.compile(rf"(?:DST)?(?<!\d){pattern}(?=[^/]*$)", re.VERBOSE)
    for pattern in (
        rf"{_DATE}{_DATE_TIME_SEPARATOR}?{_TIME}",
        rf"{_YEAR_LAST_DATE}{_DATE_TIME_SEPARATOR}{_TIME}",
        r"(?<![A-Za-z])(?P<unix>1[4-9]\d{8})(?:\d{3})?(?![A-Za-z\d])",  # from 2014
    )
]
_TIME_OF_DAY = re.compile(rf"(?<![A-SU-Za-z\d]){_TIME}", re.VERBOSE)
_LAST_DATE_DIRECTORY = re.compile(rf".*(?<!\d)(?P<date>{_DATE})/")
_ANY_DATE = re.compile(rf"(?<!\d){_DATE}(?!\d)")
_DATE_IN_NAME = re.compile(r"(?<!\d)(?:19|20)\d\d(?:[-_.]\d|\d{4})|\d[-_.]20\d\d(?!\d)")
_VARIABLE_SUFFIX = re.compile(
    r"\d+(?:[-_.:]\d+)+|[0-9A-F]{4,}|\[.*\]|\(\d+\)|(?i:[AP]M)$|GMT[+-]\d+"
)
"""Text after the timestamp that varies between files: an end time, a size or a copy number."""
_DATE_DIRECTORY = re.compile(r"(?!\d{1,3}([_.-]\d{1,3}){3}$)[\d_.-]*\d[\d_.-]*|\d{8}[AP]M")
"""Digits and separators, except for an IPv4 address, or a half day."""


class PathTimestamp(NamedTuple):
    timestamp: datetime
    """Naive, unless the path or its layout specifies a time zone."""
    series: str
    """The path without its timestamp, which all files of one camera share."""
    part_count: int
    """The number of trailing path components that identify the time and the camera."""
    omits_idle_video: bool = False
    """Whether the recorder, by default, discards the files in which nothing moves."""


def parse_path_timestamp(path: str) -> PathTimestamp | None:
    """Return None if the date or the time of day is missing or ambiguous."""
    for pattern, layout in _LAYOUT_PATTERNS:
        if match := pattern.search(path):
            return _parse_layout(path, match, layout)
    if _EVENT_DIRECTORY.search(path):
        return None
    return _parse_date_and_time(path) or _parse_time_in_date_directory(path)


def parse_event_directory(path: str) -> tuple[str, str] | None:
    """Return the camera's directory and the event id, if each event has its own directory."""
    match = _EVENT_DIRECTORY.search(path)
    return (path[: match.start()], match["event_id"]) if match else None


def has_date(text: str) -> bool:
    return bool(_ANY_DATE.search(text))


def remove_date_directories(directories: list[str], is_below_date: bool = False) -> list[str]:
    """Return `directories` without dates and hours.

    Two digits are an hour below a date and a channel elsewhere. One or three are always a channel.
    """
    remaining = []
    for name in directories:
        is_channel = len(name) in (1, 3) or (len(name) == 2 and not is_below_date)
        if _DATE_DIRECTORY.fullmatch(name) and not is_channel:
            is_below_date = True
        else:
            remaining.append(name)
    return remaining


def _parse_layout(path: str, match: re.Match[str], layout: _Layout) -> PathTimestamp | None:
    if not (timestamp := _build_datetime(groups := match.groupdict(""))):
        return None
    directory = groups.get("directory")
    parsed = _build_path_timestamp(
        timestamp.replace(tzinfo=UTC) if layout.is_utc else timestamp,
        path,
        match.start(),
        subdirectories=[directory] if directory else [],
        label=groups.get("label", ""),
    )
    return parsed._replace(omits_idle_video=layout.omits_idle_video)


def _parse_date_and_time(path: str) -> PathTimestamp | None:
    """Parse a date that the time directly follows, or a Unix time, in the file name."""
    for pattern in _DATE_TIME_PATTERNS:
        if match := pattern.search(path):
            groups = match.groupdict("")
            # Four digits without a separator may be a counter.
            is_counter = "hour" in groups and not (
                groups["second"] or groups["separator"] or groups["infix"] == "T"
            )
            if not is_counter and (timestamp := _build_datetime(groups)):
                label = _remove_variable_text(path[match.end() :])
                return _build_path_timestamp(timestamp, path, match.start(), [], label)
    return None


def _parse_time_in_date_directory(path: str) -> PathTimestamp | None:
    """Parse a file name that has a time of day and no date, below a directory with the date."""
    if not (date := _LAST_DATE_DIRECTORY.match(path)):
        return None
    *directories, name = path[date.end() :].split("/")
    matches = (_TIME_OF_DAY.match(name, index) for index in range(len(name)))
    times = [
        match
        for match in matches
        if match and int(match["hour"]) < 24 and (match["second"] or match[0] == name)
    ]
    if not times or _DATE_IN_NAME.search(name):
        return None
    time, *other_times = times
    if not time["second"] and (directories or not time["separator"]):
        return None  # minutes and seconds in an hour's directory, or a counter
    if not time["separator"] and (time.start() or time[0] in directories):
        return None  # a counter after a label, or an event id
    if other_times and not _is_time_range(times, date):
        return None
    if not (timestamp := _build_datetime(date.groupdict("") | time.groupdict(""))):
        return None
    directories = remove_date_directories(directories, is_below_date=True)
    return _build_path_timestamp(
        timestamp,
        path,
        date.start("date"),
        subdirectories=[directory for directory in directories if directory != "dav"],  # Dahua
        label=name[: time.start()] + _remove_variable_text(name[time.end() :]),
    )


def _is_time_range(times: list[re.Match[str]], date: re.Match[str]) -> bool:
    """Return whether `times` are a start and an end, and not a two-digit-year date and a time."""
    start, end = times[0], times[-1]
    start_numbers = sorted(start.group("hour", "minute", "second"))
    return (
        end.start() == start.end("second") + 1
        and end["separator"] == start["separator"]
        and start_numbers != sorted([date["year"][2:], date["month"], date["day"]])
    )


def _remove_variable_text(suffix: str) -> str:
    """A remaining single digit is a part number. Two digits are kept, as a channel."""
    remainder = _VARIABLE_SUFFIX.sub("", suffix).strip("-_. ")
    return "" if re.fullmatch(r"\d", remainder) else remainder


def _build_path_timestamp(
    timestamp: datetime, path: str, date_index: int, subdirectories: list[str], label: str
) -> PathTimestamp:
    """`subdirectories` and `label` identify the camera in the part of `path` from `date_index`."""
    *parents, prefix = path[:date_index].split("/")
    part_count = path.count("/", date_index) + 1
    camera_parts = [*subdirectories, label]
    needs_parent = part_count > 1 and not any(map(str.isalpha, "".join(camera_parts)))
    camera_parts[0] = prefix + camera_parts[0]
    camera_parts[-1] = camera_parts[-1].strip("-_. ")
    series = "/".join([*remove_date_directories(parents), *camera_parts])
    return PathTimestamp(timestamp, series, part_count + needs_parent)


def _build_datetime(groups: Mapping[str, str]) -> datetime | None:
    if "unix" in groups:
        return datetime.fromtimestamp(int(groups["unix"]), UTC)
    if "first_number" in groups:
        month, day = sorted(int(groups[name]) for name in ("first_number", "second_number"))
        if month != day <= 12:
            return None
    else:
        month, day = int(groups["month"]), int(groups["day"])
    year = int(groups["year"]) + (2000 if len(groups["year"]) == 2 else 0)
    hour, minute, second = (int(groups[name] or 0) for name in ("hour", "minute", "second"))
    if meridiem := groups.get("meridiem", "").upper():
        if hour > (23 if meridiem == "PM" else 12):
            return None
        hour = hour % 12 + 12 * (meridiem == "PM")
    zone = groups.get("zone", "")
    if re.fullmatch(r"-\d\d[_.]\d\d", zone) and groups.get("infix") != "T":
        return None  # either an offset or an end time
    try:
        return datetime(year, month, day, hour, minute, second, tzinfo=_parse_zone(zone))
    except ValueError:
        return None


def _parse_zone(zone: str) -> timezone | None:
    if match := re.search(r"([+-])(\d\d?)[-_.:]?(\d\d)?$", zone):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(-offset if match[1] == "-" else offset)
    return UTC if zone else None
