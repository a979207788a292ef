"""Format times, and escape or redact user-provided text for terminals and spreadsheets."""

import re
import unicodedata
from collections.abc import Iterable
from datetime import datetime
from pathlib import PurePath

STREAM_SCHEMES = {"rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "rtp", "srt", "tcp", "udp"}
_FORMULA = re.compile(r"'*\s*[=+\-@]")
_URL_ARGUMENT = re.compile(r"(?:--[\w-]+=)?(.*://.*|[^/\\:]{2,}:.*@.*)", re.DOTALL)


def format_timecode(seconds: float, decimals: int = 1) -> str:
    """Return `H:MM:SS.d`. Rounding comes first, so that the seconds field is never 60."""
    total_s, fraction = divmod(round(seconds * 10**decimals), 10**decimals)
    timecode = f"{total_s // 3600}:{total_s // 60 % 60:02d}:{total_s % 60:02d}"
    return f"{timecode}.{fraction:0{decimals}d}" if decimals else timecode


def format_time_range(start: float, end: float) -> str:
    return f"{format_timecode(start)}-{format_timecode(end)}"


def format_iso_time(timestamp: datetime | None) -> str:
    return timestamp.isoformat(timespec="milliseconds") if timestamp else ""


def format_clock_time(timestamp: datetime) -> str:
    return f"{timestamp:%Y-%m-%d %H:%M:%S}"


def format_duration(seconds: float) -> str:
    """Return a rounded duration in seconds, minutes, hours or days."""
    for unit, unit_s in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= (3 if unit == "day" else 2) * unit_s:
            return format_count(round(seconds / unit_s), unit)
    return format_count(round(seconds), "second")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def escape_control_characters(text: object) -> str:
    """Escape control characters and undecodable bytes, which a terminal would interpret."""
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cs") else char
        for char in str(text)
    )


def escape_csv_cell(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    text = escape_control_characters(text)
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_csv_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def get_natural_sort_key(name: object) -> list[int | str]:
    """Return a case-insensitive sort key that orders 2 before 10."""
    parts = re.split(r"(\d+)", str(name).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def redact_url(url: str) -> str:
    """Return `url` without credentials or query parameters, except for a channel number."""
    scheme, separator, rest = url.rpartition("://") if url.count("://") < 2 else ("", "", "/@")
    if separator and scheme.lower() not in STREAM_SCHEMES:  # an Apprise host may be a token
        return f"{scheme}{separator}..."
    host, tail = re.split(r"(?=[/?#])|$", rest, maxsplit=1)
    if "@" in tail:  # a password with a slash, or in the query: any part may be secret
        return f"{scheme}{separator}camera"
    path = re.split(r"[?#]|[^/?#]*=", tail, maxsplit=1)[0]
    channel = "&".join(
        re.findall(r"(?i)(?<=[?&/])(?:channel|camera|stream|subtype)=\d+(?=&|$)", tail)
    )
    return f"{scheme}{separator}{host.rpartition('@')[2]}{path}{'?' * bool(channel)}{channel}"


def redact_secrets(message: str, arguments: Iterable[str]) -> str:
    """Redact each URL among `arguments` in `message`: verbatim, as a repr or as a path."""
    urls = [match[1] for match in map(_URL_ARGUMENT.fullmatch, arguments) if match]
    for url in sorted(urls, key=len, reverse=True):
        for variant in (url, repr(url)[1:-1], str(PurePath(url))):
            message = message.replace(variant, redact_url(url))
    return message
