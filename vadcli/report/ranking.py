"""Rank the report's entries by score and group repeated events."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from vadcli.evaluation.localization import compute_iou
from vadcli.events.tracks import Event
from vadcli.report.persistence import is_persistent
from vadcli.results.recordings import MergedEvent
from vadcli.results.result import Result

_MAX_REPEAT_GAP_S = 1800
_MIN_REPEAT_IOU = 0.3


@dataclass(eq=False)
class ReportEntry:
    merged_event: MergedEvent
    is_event: bool
    """False for a near miss."""
    repeat_of: "ReportEntry | None" = None
    """The highest-ranked entry of this entry's group; None for that entry itself."""

    @property
    def result(self) -> Result:
        return self.merged_event.segments[0].result

    @property
    def first_event(self) -> Event:
        """The event of the first segment."""
        return self.merged_event.segments[0].event

    @property
    def peak_event(self) -> Event:
        """The event of the segment with the highest score."""
        return self.merged_event.peak_segment.event


def rank_entries(
    events: Iterable[MergedEvent],
    near_misses: Iterable[MergedEvent],
    timeline_offsets: Mapping[Result, float],
) -> list[ReportEntry]:
    """Return the events, then the near misses, each in descending order of score."""
    entries = [ReportEntry(event, is_event=True) for event in events]
    entries += [ReportEntry(near_miss, is_event=False) for near_miss in near_misses]
    entries.sort(key=_get_sort_key)
    by_timeline_and_reason: dict[object, list[ReportEntry]] = defaultdict(list)
    for entry in entries:
        # A persistent event must neither hide later events nor be collapsed under another.
        if not entry.is_event or is_persistent(entry.merged_event):
            continue
        # Without clock times, the interval between two files is unknown.
        timeline = entry.result.camera if entry.result.manifest.start_time else entry.result
        by_timeline_and_reason[timeline, entry.peak_event.reason].append(entry)
    for candidates in by_timeline_and_reason.values():
        for group in _group_repeats(candidates, timeline_offsets):
            top_entry, *repeats = sorted(group, key=candidates.index)
            for entry in repeats:
                entry.repeat_of = top_entry
    return entries


def _get_sort_key(entry: ReportEntry) -> tuple[bool, float, float]:
    return not entry.is_event, -entry.peak_event.peak_score, -entry.merged_event.duration_s


def _group_repeats(
    entries: list[ReportEntry], timeline_offsets: Mapping[Result, float]
) -> list[list[ReportEntry]]:
    """A repeat overlaps the box of its group's first entry and starts soon after its last."""

    def get_start(entry: ReportEntry) -> float:
        return timeline_offsets[entry.result] + entry.first_event.start_s

    def is_repeat(entry: ReportEntry, group: list[ReportEntry]) -> bool:
        gap_s = get_start(entry) - get_start(group[-1]) - group[-1].merged_event.duration_s
        return 0 < gap_s <= _MAX_REPEAT_GAP_S and (
            compute_iou(entry.first_event.box, group[0].first_event.box) >= _MIN_REPEAT_IOU
        )

    groups: list[list[ReportEntry]] = []
    for entry in sorted(entries, key=get_start):
        if group := next((group for group in groups if is_repeat(entry, group)), None):
            group.append(entry)
        else:
            groups.append([entry])
    return groups
