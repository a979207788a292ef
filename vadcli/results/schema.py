"""The stored form of manifest.vad.json and unread.vad.json, and migration from earlier formats.

The field names here are the file format. They are independent of the in-memory attribute names.
JSON is parsed by the standard library because msgspec's parser rejects the lone surrogates that
represent undecodable bytes in file names.
"""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from vadcli.events.anomaly_map import REASONS
from vadcli.results.paths import is_safe_relative_path, is_valid_path

FORMAT = 3
DECODE_ERRORS = (ValueError, RecursionError, msgspec.ValidationError)

# These bounds exclude NaN and infinity, and keep date arithmetic and pixel masks from overflowing.
_MAX_SECONDS = 1e9
_MIN_YEAR, _MAX_YEAR = 1000, 9000
_MAX_SIDE_LENGTH = 2**15

Duration = Annotated[float, Meta(ge=0, le=_MAX_SECONDS)]
Offset = Annotated[float, Meta(ge=-_MAX_SECONDS, le=_MAX_SECONDS)]
Count = Annotated[int, Meta(ge=0)]
SideLength = Annotated[int, Meta(ge=0, le=_MAX_SIDE_LENGTH)]
Checksum = Annotated[str, Meta(pattern=r"^[0-9]+:[0-9a-f]{8}(:[0-9a-f]{8}:-?[0-9]+)?\Z")]
Rectangle = tuple[Count, Count, Count, Count]


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class EventRulesRecord(Record, frozen=True):
    threshold: float
    min_length: float
    merge_gap: float
    padding: float


class RoiRecord(Record, frozen=True):
    size: tuple[SideLength, SideLength]
    watch: tuple[Rectangle, ...]
    ignore: tuple[Rectangle, ...]
    skip: tuple[str, ...]


class GapRecord(Record, frozen=True):
    start_s: Offset
    end_s: Offset
    cause: str


class ManifestRecord(Record, frozen=True):
    """Format 3 of manifest.vad.json. `Manifest` and docs/formats.md describe the fields."""

    format: Annotated[int, Meta(ge=1)]
    clip: str
    camera: str
    source_path: str
    source_fingerprint: Annotated[str, Meta(pattern=r"^[0-9]{1,18}:[0-9]{1,18}:-?[0-9]{1,40}\Z")]
    source_hash: str
    source_tail_hash: str
    previous_source_hashes: tuple[str, ...]
    is_source_replaced: bool
    is_image_set: bool
    is_seekable: bool
    frame_size: tuple[SideLength, SideLength]
    frame_count: Annotated[int, Meta(ge=1, le=2**40)]
    assumed_fps: Annotated[float, Meta(ge=1e-6, le=1e6)] | None
    duration_s: Duration
    header_duration_s: Duration
    header_creation_time: str
    start_time: str
    previous_file: str
    continued_file: str
    scored_start_s: Duration
    scored_end_s: Duration | None
    context_s: Duration
    lookahead_s: Duration
    model_id: str
    scorer_version: Count
    anomaly_types: tuple[str, ...]
    event_rules: EventRulesRecord
    roi: RoiRecord
    active_range_s: tuple[Offset, Offset] | None
    join_signature: str
    event_video_ranges_s: dict[str, tuple[Offset, Offset]]
    has_outdated_media: bool
    gaps: tuple[GapRecord, ...]
    warnings: tuple[str, ...]
    checksums: dict[str, Checksum]

    def __post_init__(self) -> None:
        for field, value, is_valid, expected in self._iterate_checks():
            if not is_valid:
                raise ValueError(f"Expected {expected}, got {value!a:.80} - at `$.{field}`")

    def _iterate_checks(self) -> Iterator[tuple[str, object, bool, str]]:
        """Yield (field, value, is_valid, expected) for constraints that types cannot express."""
        for field, paths in (
            ("clip", [self.clip]),
            ("checksums", list(self.checksums)),
            ("event_video_ranges_s", list(self.event_video_ranges_s)),
        ):
            for path in paths:
                yield field, path, is_safe_relative_path(path), "a relative path without `..`"
        # These locate source files, which are only read and may be anywhere.
        for field in ("source_path", "previous_file", "continued_file"):
            yield field, getattr(self, field), is_valid_path(getattr(self, field)), "a path"
        yield "source_path", self.source_path, bool(self.source_path), "a path"
        for field in ("start_time", "header_creation_time"):
            yield field, getattr(self, field), _is_timestamp(getattr(self, field)), _TIMESTAMP
        for name in self.anomaly_types:
            yield "anomaly_types", name, name in REASONS, "a known anomaly type"
        for reason in self.roi.skip:
            yield "roi.skip", reason, reason in REASONS.values(), "a known reason"
        for field, bounds in (
            ("active_range_s", self.active_range_s),
            ("scored_end_s", (self.scored_start_s, self.scored_end_s or _MAX_SECONDS)),
            *(("event_video_ranges_s", bounds) for bounds in self.event_video_ranges_s.values()),
        ):
            yield field, bounds, not bounds or bounds[0] <= bounds[1], "start <= end"
        if not self.is_image_set:
            yield "anomaly_types", [], bool(self.anomaly_types), "at least one anomaly type"
            for field, size in (("frame_size", self.frame_size), ("roi.size", self.roi.size)):
                yield field, size, min(size) > 0, "a positive width and height"


class UnreadFileRecord(Record, frozen=True):
    source_path: str
    camera: str
    start_time: str
    cause: str

    def __post_init__(self) -> None:
        if not _is_timestamp(self.start_time):
            raise ValueError(f"Expected {_TIMESTAMP} in `start_time`, got {self.start_time!a:.80}")


class UnreadFilesRecord(Record, frozen=True):
    """Format 3 of unread.vad.json."""

    format: Annotated[int, Meta(ge=FORMAT)]
    files: tuple[UnreadFileRecord, ...]


class NewerFormatError(Exception):
    """The file's format is greater than `FORMAT`."""


_TIMESTAMP = f"an ISO 8601 time in the years {_MIN_YEAR} to {_MAX_YEAR}"
_FORMAT_3_NAMES = {
    "source": "source_path",
    "fingerprint": "source_fingerprint",
    "content": "source_hash",
    "ending": "source_tail_hash",
    "grown_from": "previous_source_hashes",
    "replaced_footage": "is_source_replaced",
    "stills": "is_image_set",
    "seekable": "is_seekable",
    "size": "frame_size",
    "frames": "frame_count",
    "fps": "assumed_fps",
    "seconds": "duration_s",
    "stated_seconds": "header_duration_s",
    "created": "header_creation_time",
    "neighbour": "previous_file",
    "follows": "continued_file",
    "since_s": "scored_start_s",
    "until_s": "scored_end_s",
    "model": "model_id",
    "scorer": "scorer_version",
    "kinds": "anomaly_types",
    "rules": "event_rules",
    "focus": "roi",
    "flagged": "active_range_s",
    "joined": "join_signature",
    "cuts": "event_video_ranges_s",
    "outdated_overlay": "has_outdated_media",
    "files": "checksums",
}
"""Maps the manifest's field names in formats 1 and 2 to those in format 3."""
_LEGACY_NAMES = {new: old for old, new in _FORMAT_3_NAMES.items()}
_LEGACY_DEFAULTS: dict[str, object] = {
    "camera": "",
    "source_hash": "",
    "source_tail_hash": "",
    "previous_source_hashes": (),
    "is_source_replaced": False,
    "duration_s": 0,
    "header_duration_s": 0,
    "header_creation_time": "",
    "start_time": "",
    "previous_file": "",
    "continued_file": "",
    "scored_start_s": 0,
    "scored_end_s": None,
    "context_s": 0,
    "lookahead_s": 0,
    "scorer_version": 1,
    "active_range_s": None,
    "join_signature": "",
    "event_video_ranges_s": {},
    "has_outdated_media": False,
}
"""Values of the fields that a manifest of format 1 or 2 may lack."""


def encode_record(record: Record) -> str:
    return json.dumps(record, default=msgspec.structs.asdict, indent=1)


def decode_manifest(content: bytes | str) -> ManifestRecord:
    """Parse and validate a manifest of any format. Errors name fields as the file does."""
    fields = _parse_object(content)
    if fields.get("format") not in (1, 2):
        return msgspec.convert(fields, ManifestRecord)
    # Format 1 has no ROI, because its zones were applied before the maps were stored.
    roi = {"size": fields.get("size"), "watch": (), "ignore": (), "skip": ()}
    migrated = {_FORMAT_3_NAMES.get(name, name): value for name, value in fields.items()}
    try:
        return msgspec.convert(
            _LEGACY_DEFAULTS | migrated | {"roi": migrated.get("roi", roi)}, ManifestRecord
        )
    except msgspec.ValidationError as error:
        message = re.sub(
            r"(?:(?<=`\$\.)|(?<=field `))\w+",
            lambda name: _LEGACY_NAMES.get(name[0], name[0]),
            str(error),
        )
        raise ValueError(message) from error


def decode_unread_files(content: bytes | str) -> UnreadFilesRecord:
    fields = _parse_object(content)
    if "format" not in fields:  # format 2 is an object keyed by absolute source path
        entries = msgspec.convert(fields, dict[str, dict[str, Any]])
        files = [{"source_path": path} | entry for path, entry in entries.items()]
        fields = {"format": FORMAT, "files": files}
    return msgspec.convert(fields, UnreadFilesRecord)


def _parse_object(content: bytes | str) -> dict[str, Any]:
    fields = msgspec.convert(json.loads(content), dict[str, Any])
    if isinstance(version := fields.get("format"), int) and version > FORMAT:
        raise NewerFormatError(f"format is {version}, but this version reads up to {FORMAT}")
    return fields


def _is_timestamp(text: str) -> bool:
    """An empty string is valid and means that the time is unknown."""
    try:
        return not text or _MIN_YEAR <= datetime.fromisoformat(text).year <= _MAX_YEAR
    except ValueError:
        return False
