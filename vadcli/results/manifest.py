"""The manifest: the metadata file whose presence makes a directory a complete result."""

import hashlib
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Self

from vadcli.arrays import Box, Size
from vadcli.errors import UsageError, VadError, wrap_errors
from vadcli.events.roi import RoiConfig
from vadcli.files import check_regular_file, replace_file_atomically
from vadcli.results import schema
from vadcli.results.paths import check_inside
from vadcli.settings import EventRules
from vadcli.video.clips import MANIFEST_FILE_NAME, Clip, Fingerprint
from vadcli.video.frame import Gap
from vadcli.video.timestamps import add_seconds

SCORES, EVENTS, MAPS = "scores.csv", "events.csv", "maps.npz"
OVERLAY, CONTACT_SHEET = "overlay.mp4", "unusual.jpg"
JOINED_LIVE = "live"
"""The join signature of live segments, whose events were tracked across files in real time."""
JOIN_PENDING = "pending"
"""The join signature of a result whose last scores have changed since its events were tracked."""


@dataclass(frozen=True)
class Manifest:
    """The in-memory form of manifest.vad.json. `schema.ManifestRecord` is the stored form."""

    clip: str
    """The result's path relative to the results directory."""
    source: str
    fingerprint: Fingerprint
    model_id: str
    rules: EventRules
    is_image_set: bool = False
    fps: float | None = None
    """The assumed frame rate, if the source has none."""
    size: Size = Size(0, 0)  # noqa: RUF009
    frame_count: int = 0
    """The frame count, including damaged frames."""
    is_seekable: bool = False
    anomaly_types: tuple[str, ...] = ()
    """The anomaly type of each channel of the stored maps."""
    has_outdated_media: bool = False
    """Whether the images and videos show earlier rules because they could not be rendered again."""
    gaps: tuple[Gap, ...] = ()
    warnings: tuple[str, ...] = ()
    checksums: dict[str, str] = field(default_factory=dict)
    """The checksum of each other file of the result, by relative path."""
    source_hash: str = ""
    """The source's hash. Empty in format 1."""
    is_source_replaced: bool = False
    """Whether a different video was scored under this name before."""
    scorer_version: int = 1
    """The version of the scorer."""
    roi: RoiConfig = RoiConfig(Size(0, 0))  # noqa: RUF009
    """The zones and skipped reasons applied to the CSV files. The maps are stored unfiltered."""
    camera: str = ""
    start_time: str = ""
    """The wall-clock time of second 0 in ISO 8601. Empty if unknown."""
    duration_s: float = 0.0
    """The source's duration. 0 in format 1."""
    continued_file: str = ""
    """The source that this one continues, relative to this source's directory."""
    event_video_ranges_s: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The time range of each event video. It may extend into the adjacent files."""
    previous_file: str = ""
    """The previous file of the series, whether or not this one continues it."""
    header_duration_s: float = 0.0
    """The duration in the source's header, cached so that a later run need not open the file."""
    header_creation_time: str = ""
    """The creation time in the source's header, cached for the same reason."""
    since_s: float = 0.0
    """The start of the scored range."""
    until_s: float | None = None
    """The end of the scored range. None if it is the end of the source."""
    active_range_s: tuple[float, float] | None = None
    """The time range in which an event may be open: see `tables.write_scores`."""
    join_signature: str = ""
    """The signature of the files across which events were tracked. Empty for a single file."""
    source_tail_hash: str = ""
    """The hash of the source's last bytes."""
    previous_source_hashes: tuple[str, ...] = ()
    """The hashes that the source had when it was shorter."""
    context_s: float = 0
    """Seconds of continuous video that the scorer had read before this file."""
    lookahead_s: float = 0
    """Seconds of continuous video after this file that the scorer read for its last scores."""

    def get_clock_time(self, offset_s: float) -> datetime | None:
        """Return the local time at `offset_s` into the source, or None if it is unknown."""
        if not self.start_time:
            return None
        return add_seconds(datetime.fromisoformat(self.start_time), offset_s)

    @property
    def video_ids(self) -> list[str]:
        """The ids by which annotations may refer to the source, most reliable first."""
        fingerprint_hash = hashlib.sha256(str(self.fingerprint).encode()).hexdigest()[:16]
        digests = (self.source_hash, fingerprint_hash, *self.previous_source_hashes)
        # The prefix keeps a spreadsheet from parsing an id as a number.
        return [f"id-{digest}" for digest in digests if digest]

    def matches_clip(self, clip: Clip, trust_mtime: bool = False) -> bool:
        """Return whether `clip` has the content that was scored, whatever its path and mtime."""
        fingerprint = clip.compute_fingerprint()
        if not self.source_hash or (trust_mtime and fingerprint == self.fingerprint):
            return fingerprint == self.fingerprint
        return (
            fingerprint.size_bytes == self.fingerprint.size_bytes
            and clip.hash_content() == self.source_hash
        )

    def write(self, directory: Path) -> None:
        """Write the current format. A manifest that `read` would reject is never written."""
        path = directory / MANIFEST_FILE_NAME
        check_inside(path, directory)
        with wrap_errors(f"{self.source}: invalid manifest", *schema.DECODE_ERRORS):
            content = schema.encode_record(self._to_record())
            schema.decode_manifest(content)
        with replace_file_atomically(path) as temporary_path:
            temporary_path.write_text(content, "utf-8")

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read any format. An invalid value raises a VadError that names the file and field."""
        path = directory / MANIFEST_FILE_NAME
        check_regular_file(path)
        try:
            with wrap_errors(f"{path}: damaged; delete its directory", *schema.DECODE_ERRORS):
                return cls._from_record(schema.decode_manifest(path.read_bytes()))
        except schema.NewerFormatError as error:
            raise VadError(f"{path}: written by a newer vad; upgrade to use it: {error}") from error

    def _to_record(self) -> schema.ManifestRecord:
        rules, roi = self.rules, self.roi
        return schema.ManifestRecord(
            format=schema.FORMAT,
            clip=self.clip,
            camera=self.camera,
            source_path=self.source,
            source_fingerprint=str(self.fingerprint),
            source_hash=self.source_hash,
            source_tail_hash=self.source_tail_hash,
            previous_source_hashes=self.previous_source_hashes,
            is_source_replaced=self.is_source_replaced,
            is_image_set=self.is_image_set,
            is_seekable=self.is_seekable,
            frame_size=self.size,
            frame_count=self.frame_count,
            assumed_fps=self.fps,
            duration_s=self.duration_s,
            header_duration_s=self.header_duration_s,
            header_creation_time=self.header_creation_time,
            start_time=self.start_time,
            previous_file=self.previous_file,
            continued_file=self.continued_file,
            scored_start_s=self.since_s,
            scored_end_s=self.until_s,
            context_s=self.context_s,
            lookahead_s=self.lookahead_s,
            model_id=self.model_id,
            scorer_version=self.scorer_version,
            anomaly_types=self.anomaly_types,
            event_rules=schema.EventRulesRecord(
                rules.threshold, rules.min_length, rules.merge_gap, rules.padding
            ),
            roi=schema.RoiRecord(roi.size, roi.watch, roi.ignore, roi.skip),
            active_range_s=self.active_range_s,
            join_signature=self.join_signature,
            event_video_ranges_s=self.event_video_ranges_s,
            has_outdated_media=self.has_outdated_media,
            gaps=tuple(schema.GapRecord(gap.start_s, gap.end_s, gap.cause) for gap in self.gaps),
            warnings=self.warnings,
            checksums=self.checksums,
        )

    @classmethod
    def _from_record(cls, record: schema.ManifestRecord) -> Self:
        return cls(
            clip=record.clip,
            camera=record.camera,
            source=record.source_path,
            fingerprint=Fingerprint.parse(record.source_fingerprint),
            source_hash=record.source_hash,
            source_tail_hash=record.source_tail_hash,
            previous_source_hashes=record.previous_source_hashes,
            is_source_replaced=record.is_source_replaced,
            is_image_set=record.is_image_set,
            is_seekable=record.is_seekable,
            size=Size(*record.frame_size),
            frame_count=record.frame_count,
            fps=record.assumed_fps,
            duration_s=record.duration_s,
            header_duration_s=record.header_duration_s,
            header_creation_time=record.header_creation_time,
            start_time=record.start_time,
            previous_file=record.previous_file,
            continued_file=record.continued_file,
            since_s=record.scored_start_s,
            until_s=record.scored_end_s,
            context_s=record.context_s,
            lookahead_s=record.lookahead_s,
            model_id=record.model_id,
            scorer_version=record.scorer_version,
            anomaly_types=record.anomaly_types,
            rules=_create_rules(record.event_rules),
            roi=RoiConfig(
                size=Size(*record.roi.size),
                watch=tuple(Box(*zone) for zone in record.roi.watch),
                ignore=tuple(Box(*zone) for zone in record.roi.ignore),
                skip=record.roi.skip,
            ),
            active_range_s=record.active_range_s,
            join_signature=record.join_signature,
            event_video_ranges_s=record.event_video_ranges_s,
            has_outdated_media=record.has_outdated_media,
            gaps=tuple(Gap(gap.start_s, gap.end_s, gap.cause) for gap in record.gaps),
            warnings=record.warnings,
            checksums=record.checksums,
        )


@cache
def _create_rules(record: schema.EventRulesRecord) -> EventRules:
    """Cached because thousands of manifests share the same rules."""
    try:
        return EventRules(record.threshold, record.min_length, record.merge_gap, record.padding)
    except UsageError as error:
        raise ValueError(f"invalid event_rules: {error}") from error
