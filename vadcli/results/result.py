"""One clip's stored result, read lazily."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from vadcli.errors import StaleResultError, VadError
from vadcli.events.anomaly_map import ScoredFrame, has_persistent_object
from vadcli.events.interpolation import interpolate_stored_scores
from vadcli.events.roi import RoiConfig, RoiFilter
from vadcli.events.tracks import Event, find_events
from vadcli.files import StrPath
from vadcli.results import tables
from vadcli.results.checksums import is_intact
from vadcli.results.clip_ranges import ClipExportRange, compute_event_ranges
from vadcli.results.identity import assign_event_ids_and_times
from vadcli.results.manifest import EVENTS, MAPS, SCORES, Manifest
from vadcli.results.maps import MapReader
from vadcli.results.store import (
    ResultTransaction,
    find_result_directories,
    get_root_and_name,
    open_transaction,
)
from vadcli.text import get_natural_sort_key
from vadcli.video.images import IMAGE_SUFFIXES

_EMPTY_EVENTS_CHECKSUM_PREFIX = f"{len(tables.EVENTS_HEADER) + 1}:"
"""Identifies by size an events.csv with only a header. Most are, and need not be opened."""


@dataclass(frozen=True, eq=False)
class Result:
    folder: Path
    manifest: Manifest = field(repr=False)
    is_reused: bool = False
    """Whether the scores existed before this run."""
    previous_manifest: Manifest | None = field(default=None, repr=False)
    """The previous manifest, if this run changed the rules or the ROI."""
    archive_directory: Path | None = None
    """The directory to which this run moved the images and videos of a replaced source."""
    render_warning: str = field(default="", repr=False)
    """Why outdated images and videos could not be rendered again."""
    search_root: Path | None = field(default=None, repr=False)
    """The directory that the user named, if the result was found by searching it."""

    @property
    def clip(self) -> str:
        return self.manifest.clip

    @property
    def camera(self) -> str:
        return self.manifest.camera or Path(self.manifest.source).parent.name

    @property
    def duration_s(self) -> float:
        """The source's duration."""
        return self.manifest.duration_s or float(self.scores.time_s[-1])

    @property
    def image_directory(self) -> Path:
        """The directory to which the paths of stills are relative."""
        source = Path(self.manifest.source)
        return source.parent if source.suffix.lower() in IMAGE_SUFFIXES else source

    @cached_property
    def scores(self) -> tables.Scores:
        """The index, time and score of each scored frame, as arrays. Not available for stills."""
        return tables.read_scores(self._get_intact_path(SCORES), self.manifest.frame_count)

    @cached_property
    def events(self) -> list[Event]:
        manifest = self.manifest
        checksum = manifest.checksums.get(EVENTS, "")
        if manifest.is_image_set or checksum.startswith(_EMPTY_EVENTS_CHECKSUM_PREFIX):
            return []
        if self.has_intact_file(EVENTS):
            events = tables.read_events(self.folder / EVENTS)
        else:  # users may edit or delete events.csv; the maps give the same events
            rows = self.iterate_rows(maps_from=manifest.rules.threshold)
            events = find_events(rows, manifest.rules, manifest.anomaly_types, manifest.size)
        return assign_event_ids_and_times(events, manifest)

    @cached_property
    def event_video_ranges(self) -> list[ClipExportRange]:
        """The name and time range of each event's video, whether or not it has been rendered."""
        return [
            ClipExportRange(name, *self.manifest.event_video_ranges_s.get(name, (start_s, end_s)))
            for name, start_s, end_s in compute_event_ranges(
                self.events, self.scores, self.manifest.rules.padding
            )
        ]

    @cached_property
    def stills(self) -> list[tables.Still]:
        return (
            tables.read_stills(self._get_intact_path(SCORES)) if self.manifest.is_image_set else []
        )

    def maps(self) -> MapReader:
        """Open the unfiltered anomaly maps."""
        return self._open_maps(self.manifest.roi)

    def iterate_rows(
        self, maps_from: float = 0, roi: RoiConfig | None = None
    ) -> Iterator[ScoredFrame]:
        """Yield the scored frames, filtered by `roi` or by default by the manifest's ROI.

        To save decompression, `anomaly_map` may be None where both the frame's score and its
        persistent scores are under `maps_from`.
        """
        manifest = self.manifest
        roi = roi or manifest.roi
        roi_filter = RoiFilter(roi, manifest.anomaly_types)
        frames, times, scores = (column.tolist() for column in self.scores)
        with self._open_maps(roi) as maps:
            has_new_roi = roi != manifest.roi  # the stored scores are filtered by the old one
            if has_new_roi and not RoiFilter(manifest.roi, manifest.anomaly_types).is_passthrough:
                scores = interpolate_stored_scores(times, maps)
            may_be_persistent = np.zeros(len(frames), bool)
            for frame_range in maps.find_persistent_ranges():
                start, stop = self.scores.frame.searchsorted([frame_range.start, frame_range.stop])
                may_be_persistent[start:stop] = True
            for index, (frame, time, score) in enumerate(zip(frames, times, scores, strict=True)):
                if (
                    score >= maps_from
                    or (has_new_roi and not roi_filter.is_passthrough)
                    or (
                        may_be_persistent[index]
                        and has_persistent_object(maps.get_map(frame), maps_from)
                    )
                ):
                    if not (anomaly_map := maps.get_map(frame)):
                        yield ScoredFrame(frame, time, 0.0, None)
                    elif has_new_roi:
                        yield roi_filter.filter_row(ScoredFrame(frame, time, score, anomaly_map))
                    else:
                        yield ScoredFrame(frame, time, score, roi_filter(anomaly_map))
                else:
                    yield ScoredFrame(frame, time, score, None)

    def has_intact_file(self, name: str) -> bool:
        """Return whether the file `name` exists and matches its checksum."""
        return is_intact(self.folder / name, self.manifest.checksums.get(name, ""))

    def open_transaction(self) -> AbstractContextManager[ResultTransaction]:
        return open_transaction(*get_root_and_name(self.folder, self.manifest, self.search_root))

    def _open_maps(self, roi: RoiConfig) -> MapReader:
        grid_shape = roi.grid_shape if roi.has_zones else None
        return MapReader(self._get_intact_path(MAPS), len(self.manifest.anomaly_types), grid_shape)

    def _get_intact_path(self, name: str) -> Path:
        path = self.folder / name
        if not self.has_intact_file(name):
            raise StaleResultError(
                f"{path}: not as vad wrote it; score {self.manifest.source} again"
            )
        return path


def load_results(root: StrPath, damaged: list[VadError] | None = None) -> list[Result]:
    """Return every complete result at or below `root`, in the natural order of their sources.

    An unreadable manifest raises a VadError, or appends it to `damaged` if that is given.
    """
    if not (directories := find_result_directories(Path(root))):
        raise VadError(f"{root}: no results there; run `vad score` first")
    results, search_root = [], Path(root).absolute()
    for directory in directories:
        try:
            results.append(Result(directory, Manifest.read(directory), search_root=search_root))
        except VadError as error:
            if damaged is None:
                raise
            damaged.append(error)
    return sorted(results, key=lambda result: get_natural_sort_key(result.manifest.source))
