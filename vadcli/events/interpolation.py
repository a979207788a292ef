"""Move scored frames along a recording's timeline, and recompute their scores from stored maps."""

from collections.abc import Iterable, Sequence

import numpy as np

from vadcli.events.anomaly_map import AnomalyMap, ScoredFrame


class FrameShifter:
    """Adds an offset to frame indices and times. Frames that shared a map still share one."""

    def __init__(self, frame_offset: int, time_offset_s: float) -> None:
        self._frame_offset, self._time_offset_s = frame_offset, time_offset_s
        self._original: AnomalyMap | None = None
        self._shifted: AnomalyMap | None = None

    def __call__(self, row: ScoredFrame) -> ScoredFrame:
        frame, time, score, anomaly_map = row
        if anomaly_map is not self._original:
            self._original = anomaly_map
            self._shifted = anomaly_map and anomaly_map._replace(
                frame=anomaly_map.frame + self._frame_offset,
                time=anomaly_map.time + self._time_offset_s,
            )
        time = round(time + self._time_offset_s, 4) + 0.0  # adding 0 turns -0.0 into 0.0
        return ScoredFrame(frame + self._frame_offset, time, score, self._shifted)


def interpolate_stored_scores(
    times: Sequence[float], anomaly_maps: Iterable[AnomalyMap]
) -> list[float]:
    """Return the scores at `times`, before any zone is applied."""
    map_times, map_scores = np.array([(item.time, item.score) for item in anomaly_maps]).T
    scores: list[float] = np.interp(times, map_times, map_scores).round(4).tolist()
    return scores
