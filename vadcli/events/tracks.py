"""Track regions over time. A track that lasts `min_length` is an event: one for each object."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

import cv2
import numpy as np

from vadcli.arrays import Array, Box, Size
from vadcli.events.anomaly_map import (
    REASON_WEIGHTS,
    REASONS,
    TAMPER_TYPES,
    AnomalyMap,
    ScoredFrame,
    has_persistent_object,
)
from vadcli.events.regions import Region, RegionFinder, scale_to_frame_score
from vadcli.preprocessing.grid import compute_patch_means, dilate_square
from vadcli.settings import EventRules

MAX_OCCLUSION_S = 30.0
"""A persistent event ends when its object has been undetected for this long."""
_MIN_SEARCH_RADIUS = 2.3
"""The distance in patches within which a region continues a track that was just observed."""
_MAX_SEARCH_RADIUS = 6.0
"""The limit in patches to which the search radius grows while a track is unobserved."""
_MAX_SPEED = 3.0
"""The rate in patches per second at which the search radius grows."""
_VELOCITY_SMOOTHING = 0.3
"""The weight of a new measurement in the exponential moving average of a track's velocity."""
_MERGE_AFTER_S = 3.0
"""Tracks that share a region for this long are one object."""
_VISIBILITY_PATCH_COUNT = 6
"""An object that fills this many patches is fully visible. Its box comes from such a frame."""


@dataclass(frozen=True)
class Event:
    start_frame: int
    end_frame: int
    """Inclusive."""
    start_s: float
    end_s: float
    peak_score: float
    box: Box
    """The object's bounding box in `box_frame`, in source pixels."""
    reason: str
    box_frame: int
    start_time: datetime | None = None
    """The wall-clock time with its time zone, if the video has one."""
    id: str = ""
    """The same in each file that the event spans."""
    is_persistent: bool = False
    """Whether the object stayed in view after its frames had stopped being anomalous."""


@dataclass(eq=False)
class Track:
    first_row: ScoredFrame
    last_row: ScoredFrame
    region: Region
    """The latest region."""
    isolated_region: Region
    """The latest region that no other track shared. Positions are predicted from it."""
    is_tamper: bool
    run_start_s: float
    """The start of the current uninterrupted run of observations."""
    foreign_patches: Array
    """Boolean mask of the persistent objects that were present before this track."""
    score: float = 0.0
    """The score in the latest frame."""
    peak_score: float = 0.0
    is_event: bool = False
    """Whether a run has reached `min_length`."""
    is_persistent: bool = False
    """Whether the track is kept open by persistent scores and no longer matches regions."""
    overlap_s: float = 0.0
    """For how long the track has shared its region with another."""
    velocity: Array = field(default_factory=lambda: np.zeros(2))
    """(rows, columns) in patches per second."""
    frame_counts: Counter[int] = field(default_factory=Counter)
    """The number of frames by anomaly type index."""
    peak_visibility_by_type: dict[int, tuple[float, Region]] = field(default_factory=dict)
    """The highest visibility and its region, by anomaly type index."""
    resumed_event: Event | None = None
    """The stored event that this track continues, which supplies its id, reason and box."""

    def predict_center(self, time: float) -> Array:
        region = self.isolated_region
        center: Array = region.center + self.velocity * (time - region.anomaly_map.time)
        return center


class Tracker:
    """Takes one frame at a time, so files, live streams and stored maps give the same events.

    Its memory depends on the number of open tracks, not on their duration.
    """

    def __init__(self, rules: EventRules, anomaly_types: Sequence[str], size: Size) -> None:
        self._rules, self._anomaly_types, self._size = rules, anomaly_types, size
        self._region_finder = RegionFinder(anomaly_types, rules.threshold)
        self._previous_row: ScoredFrame | None = None
        self._previous_interval_s = 0.0
        self._matched_frame: int | None = None
        """Identifies the latest map. One at a file boundary is stored in both files."""
        self._matched_tracks: list[Track] = []
        self._persistent_times: Array = np.array(-np.inf)
        """When each patch last had a persistent object. A scalar until the first one."""
        self.open_tracks: list[Track] = []
        """All tracks that have not ended, oldest first."""
        self.observed_tracks: list[Track] = []
        """The tracks observed in the latest frame, including persistent ones."""

    @property
    def ongoing_tracks(self) -> list[Track]:
        """The open tracks that are events."""
        return [track for track in self.open_tracks if track.is_event]

    def add(self, row: ScoredFrame) -> list[Track]:
        """Process the next frame, and return the events that have ended."""
        previous_row, self._previous_row = self._previous_row, row
        interval_s = row.time - previous_row.time if previous_row else 0
        # A gap in the video does not count as the duration of a frame.
        period_s = min(interval_s, max(1, 1.5 * self._previous_interval_s))
        self._previous_interval_s = interval_s
        anomalous_map = row.anomaly_map if row.score >= self._rules.threshold else None
        has_persistent = has_persistent_object(row.anomaly_map, self._rules.threshold)
        is_active = anomalous_map is not None or has_persistent

        ended_tracks = self._close_expired_tracks(row.time - period_s * is_active)
        persistent_tracks = self._extend_persistent_tracks(row) if has_persistent else []
        if (map_frame := anomalous_map.frame if anomalous_map else None) != self._matched_frame:
            self._matched_frame = map_frame
            regions = self._region_finder(anomalous_map) if anomalous_map else []
            self._matched_tracks = self._match_regions(regions, row)
        matched_tracks = [track for track in self._matched_tracks if not track.is_persistent]
        max_score = max((track.region.score for track in matched_tracks), default=0)
        for track in matched_tracks:
            if track.last_row is not previous_row:
                track.run_start_s = row.time
            is_strongest = track.region.score == max_score
            track.score = round(
                row.score if is_strongest else min(track.region.score, row.score), 4
            )
            track.last_row, track.peak_score = row, max(track.peak_score, track.score)
            run_duration_s = row.time - track.run_start_s + period_s
            track.is_event |= run_duration_s >= self._rules.min_length - 1e-3
            track.frame_counts[track.region.type_index] += 1
        self.observed_tracks = matched_tracks + persistent_tracks
        return ended_tracks

    def resume(self, event: Event, anomaly_map: AnomalyMap) -> None:
        """Reopen a stored persistent event whose earlier frames are not available.

        Call it before `add`. `anomaly_map` is the map of `event.start_frame`.
        """
        cell_scale = np.divide(anomaly_map.foreground_mask.shape[::-1], self._size)
        corner = (event.box[:2] - np.multiply(anomaly_map.offset, self._size)).clip(0)
        left, top = (corner * cell_scale).astype(int)
        right, bottom = np.ceil((corner + event.box[2:]) * cell_scale).astype(int)
        cell_mask = np.zeros_like(anomaly_map.foreground_mask)
        cell_mask[top:bottom, left:right] = True
        coverage = compute_patch_means(cell_mask)
        region = self._region_finder.create_region(anomaly_map, coverage >= coverage.max() / 2)
        row = ScoredFrame(event.start_frame, event.start_s, anomaly_map.score, anomaly_map)
        track = self._start_track(region, row)
        track.resumed_event, track.peak_score = event, event.peak_score
        track.is_event, track.is_tamper = True, False
        track.is_persistent = region.score < self._rules.threshold

    def finish(self) -> list[Track]:
        """Close all tracks, and return those that are events."""
        ended_tracks, self.open_tracks = self.ongoing_tracks, []
        return ended_tracks

    def build_event(self, track: Track) -> Event:
        """Return the event of `track` up to its latest frame."""
        counts, first, last = track.frame_counts, track.first_row, track.last_row
        if track.resumed_event:
            return replace(track.resumed_event, end_frame=last.frame, end_s=last.time)
        type_index = max(
            counts,
            key=lambda index: counts[index] * REASON_WEIGHTS.get(self._anomaly_types[index], 1),
        )
        _, region = track.peak_visibility_by_type[type_index]
        return Event(
            start_frame=first.frame,
            end_frame=last.frame,
            start_s=first.time,
            end_s=last.time,
            peak_score=track.peak_score,
            box=region.compute_box(self._size),
            reason=REASONS[self._anomaly_types[type_index]],
            box_frame=min(max(region.anomaly_map.frame, first.frame), last.frame),
            is_persistent=track.is_persistent,
        )

    def _close_expired_tracks(self, time: float) -> list[Track]:
        """Close the tracks that are unobserved for too long, and return those that are events."""
        ended_tracks = []
        for track in list(self.open_tracks):
            timeout_s = max(self._rules.merge_gap, MAX_OCCLUSION_S * track.is_persistent)
            if track.last_row.time < time - timeout_s - 1e-6:
                self.open_tracks.remove(track)
                if track.is_event:
                    ended_tracks.append(track)
        return ended_tracks

    def _extend_persistent_tracks(self, row: ScoredFrame) -> list[Track]:
        """Extend to `row` the events with a persistent object at their last patches; return them.

        An object belongs to the oldest such event, and never to one that started after it became
        persistent, so that an event that merely ends beside it is not kept open.
        """
        anomaly_map, threshold = row.anomaly_map, self._rules.threshold
        assert anomaly_map
        assert anomaly_map.persistent_scores is not None
        unclaimed = anomaly_map.persistent_scores >= threshold
        self._persistent_times = np.where(unclaimed, row.time, self._persistent_times)
        extended_tracks = []
        for track in self.ongoing_tracks:
            if track.is_tamper:
                continue
            patches = unclaimed & dilate_square(track.region.patches, 1) & ~track.foreign_patches
            if not patches.any():
                continue
            unclaimed &= ~patches
            # An object may become persistent patch by patch. Until all have, it matches regions.
            if track.is_persistent or (
                scale_to_frame_score(anomaly_map)[:, track.region.patches].max() < threshold
            ):
                score = round(float(anomaly_map.persistent_scores[patches].max()), 4)
                track.is_persistent, track.last_row = True, row
                track.score = min(score, track.peak_score)
                extended_tracks.append(track)
        return extended_tracks

    def _match_regions(self, regions: list[Region], row: ScoredFrame) -> list[Track]:
        """Assign `regions` to tracks, start tracks for the rest, and return all that have one."""
        if not regions:
            return []
        candidates: list[list[Track]] = [[] for _ in regions]
        for track in self.open_tracks:
            costs = [self._compute_match_cost(track, region, row.time) for region in regions]
            if min(costs) < np.inf:
                candidates[int(np.argmin(costs))].append(track)
        matched_tracks: list[Track] = []
        for region, tracks in zip(regions, candidates, strict=True):
            if tracks:
                matched_tracks += self._split_region(region, tracks, row.time)
        for region, tracks in zip(regions, candidates, strict=True):
            if tracks:
                continue
            for track in matched_tracks:
                if (
                    not track.is_tamper
                    and self._compute_match_cost(track, region, row.time) < np.inf
                ):
                    # The region is another part of this track's object.
                    patches = track.region.patches | region.patches
                    _move_track(
                        track, self._region_finder.create_region(region.anomaly_map, patches)
                    )
                    break
            else:
                matched_tracks.append(self._start_track(region, row))
        return matched_tracks

    def _start_track(self, region: Region, row: ScoredFrame) -> Track:
        track = Track(
            first_row=row,
            last_row=row,
            region=region,
            isolated_region=region,
            is_tamper=self._is_tamper(region),
            run_start_s=row.time,
            foreign_patches=self._persistent_times >= row.time - MAX_OCCLUSION_S,
        )
        _move_track(track, region)
        self.open_tracks.append(track)
        return track

    def _is_tamper(self, region: Region) -> bool:
        return self._anomaly_types[region.type_index] in TAMPER_TYPES

    def _compute_match_cost(self, track: Track, region: Region, time: float) -> float:
        """Return the distance from the track's last patches plus that from its predicted center.

        The cost is infinite if `region` cannot continue `track`.
        """
        if track.is_persistent or track.is_tamper != self._is_tamper(region):
            return np.inf
        if track.is_tamper:
            return 0
        elapsed_s = max(time - track.region.anomaly_map.time, 0)
        distances = cv2.distanceTransform((~track.region.patches).view(np.uint8), cv2.DIST_L2, 3)
        distance = float(distances[region.patches].min())
        if distance > min(_MIN_SEARCH_RADIUS + _MAX_SPEED * elapsed_s, _MAX_SEARCH_RADIUS):
            return np.inf
        errors = np.linalg.norm(np.argwhere(region.patches) - track.predict_center(time), axis=1)
        return distance + float(errors.min())

    def _split_region(self, region: Region, tracks: list[Track], time: float) -> list[Track]:
        """Give each of `tracks` the patches nearest to its predicted center.

        Returns the tracks that received any.
        """
        primary, *others = sorted(tracks, key=lambda track: not track.is_event)
        tracks = [primary]
        for track in others:
            track.overlap_s += min(time - primary.region.anomaly_map.time, 1)
            if not track.is_event:
                self.open_tracks.remove(track)
            elif track.overlap_s < _MERGE_AFTER_S:
                tracks.append(track)
        if len(tracks) == 1:
            previous = primary.isolated_region
            if (elapsed_s := region.anomaly_map.time - previous.anomaly_map.time) > 0:
                velocity = (region.center - previous.center) / elapsed_s
                primary.velocity += _VELOCITY_SMOOTHING * (velocity - primary.velocity)
            primary.overlap_s = 0
            _move_track(primary, region)
            return tracks
        positions = np.moveaxis(np.indices(region.patches.shape), 0, -1)
        distances = [
            np.linalg.norm(positions - track.predict_center(time), axis=2) for track in tracks
        ]
        owners, matched_tracks = np.argmin(distances, 0), []
        for index, track in enumerate(tracks):
            if (patches := region.patches & (owners == index)).any():
                track.region = self._region_finder.create_region(region.anomaly_map, patches)
                if track.region.type_index != track.isolated_region.type_index:
                    # The other object's score and anomaly type must not become this track's.
                    track.region = track.isolated_region._replace(
                        anomaly_map=track.region.anomaly_map, patches=patches
                    )
                matched_tracks.append(track)
        return matched_tracks


def find_events(
    rows: Iterable[ScoredFrame], rules: EventRules, anomaly_types: Sequence[str], size: Size
) -> list[Event]:
    """Return the events of `rows` in the order of their starts."""
    tracker = Tracker(rules, anomaly_types, size)
    events = [tracker.build_event(track) for row in rows for track in tracker.add(row)]
    return sort_events([*events, *map(tracker.build_event, tracker.finish())])


def sort_events(events: Iterable[Event]) -> list[Event]:
    return sorted(events, key=lambda event: (event.start_frame, event.box))


def _move_track(track: Track, region: Region) -> None:
    """Make `region` the track's own, and remember it if the object is more visible than before."""
    track.region = track.isolated_region = region
    has_foreground = compute_patch_means(region.anomaly_map.foreground_mask) > 0
    scores = region.anomaly_map.maps[region.type_index] * (region.patches & has_foreground)
    visibility = float(np.sort(scores, None)[-_VISIBILITY_PATCH_COUNT:].sum(dtype=float))
    if visibility > track.peak_visibility_by_type.get(region.type_index, (-1,))[0]:
        track.peak_visibility_by_type[region.type_index] = (visibility, region)
