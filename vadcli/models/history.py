"""What a model has learned from, and the scores from which its thresholds are set."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

from vadcli.arrays import Array
from vadcli.settings import DEFAULT_EVENTS_PER_DAY
from vadcli.video.recordings import MAX_FILE_GAP_S, RecordingFile

_MAX_ANCESTORS, _MAX_RANGES = 200, 2000


@dataclass(frozen=True)
class CalibrationHistory:
    events_per_day: float = DEFAULT_EVENTS_PER_DAY
    duration_s: float = 0.0
    """Of all video that the model has learned."""
    calibrated_s: float = 0.0
    """Of the part that was scored in cross-validation."""
    discarded_s: float = 0.0
    """Of the oldest part of that, whose peaks have been discarded."""
    min_thresholds: dict[str, float] = field(default_factory=dict)
    """The lowest raw threshold of each threshold group."""
    baselines: dict[str, float] = field(default_factory=dict)
    """The median of each group's positive raw scores."""
    top_scores: dict[str, list[float]] = field(default_factory=dict)
    """Each group's highest raw scores of single seconds, in descending order."""
    peaks: dict[str, Array] = field(default_factory=dict)
    """Each group's rows of an event's raw peak and the `calibrated_s` after its training."""
    ancestors: list[str] = field(default_factory=list)
    """The ids of the latest models that this one is an update of."""
    learned_ranges: list[tuple[float, float]] = field(default_factory=list)
    """The start and end, in Unix time, of the latest timed video that it has learned."""

    def add_learned_files(self, files: Iterable[RecordingFile]) -> Self:
        new_ranges = [
            (
                start := file.start_time.timestamp() + file.selected_range[0],
                start + file.selected_duration_s,
            )
            for file in files
            if file.start_time and file.selected_range
        ]
        ranges: list[tuple[float, float]] = []
        for start, end in sorted(self.learned_ranges + new_ranges):
            if ranges and start <= ranges[-1][1] + MAX_FILE_GAP_S:
                ranges[-1] = ranges[-1][0], max(ranges[-1][1], end)
            else:
                ranges.append((start, end))
        return replace(self, learned_ranges=ranges[-_MAX_RANGES:])

    def trim_learned_range(self, file: RecordingFile) -> RecordingFile:
        """Return `file` without the start of its selected range, as far as that is learned."""
        if not (file.start_time and file.selected_range):
            return file
        origin, (first, last) = file.start_time.timestamp(), file.selected_range
        ends = (
            end - origin for start, end in self.learned_ranges if start <= origin + first + 1e-3
        )
        if (learned_s := max(ends, default=first)) <= first + MAX_FILE_GAP_S:
            return file
        has_remainder = learned_s < min(last, file.metadata.duration_s) - MAX_FILE_GAP_S
        return replace(file, selected_range=(learned_s, last) if has_remainder else None)

    def add_ancestor(self, model_id: str) -> Self:
        return replace(self, ancestors=[*self.ancestors, model_id][-_MAX_ANCESTORS:])
