import numpy as np
import pytest

from vadcli.arrays import Size
from vadcli.events.anomaly_map import AnomalyMap, ScoredFrame
from vadcli.events.tracks import find_events
from vadcli.settings import EventRules

ANOMALY_TYPES, SIZE = ("fast", "lingering", "turned"), Size(360, 240)


def track_objects(*objects, frame_count=100):
    """Each object is (anomaly type, score, top left patch by frame)."""
    rows = []
    for frame in range(frame_count):
        maps, foreground_mask = np.zeros((3, 15, 23), np.float32), np.zeros((48, 72), bool)
        for anomaly_type, score, positions in objects:
            if frame in positions:
                row, column = positions[frame]
                maps[ANOMALY_TYPES.index(anomaly_type), row : row + 2, column : column + 2] = score
                foreground_mask[3 * row + 2 : 3 * row + 7, 3 * column + 2 : 3 * column + 7] = True
        peak = float(maps.max())
        rows.append(
            ScoredFrame(
                frame, frame / 10, peak, AnomalyMap(frame, frame / 10, peak, maps, foreground_mask)
            )
        )
    return find_events(rows, EventRules(), ANOMALY_TYPES, SIZE)


def summarize_events(events):
    return [
        (event.start_frame, event.end_frame, event.peak_score, event.reason) for event in events
    ]


BAG = ("lingering", 1.25, dict.fromkeys(range(10, 100), (7, 10)))


@pytest.mark.parametrize("row", [1, 7], ids=["far from it", "right over it"])
def test_runner_passing_a_bag_gives_two_independent_events(row):
    runner = ("fast", 3, {frame: (row, (frame - 30) // 2) for frame in range(30, 72)})
    bag, fast = events = track_objects(BAG, runner)
    assert [(event.start_frame, event.end_frame, event.reason) for event in events] == [
        (10, 99, "object left or person down"),
        (30, 71, "too fast"),
    ]
    assert (bag.box, fast.peak_score) == ((160, 115, 25, 25), 3)
    assert row > 1 or (bag.peak_score, fast.box.y) == (1.25, 25)


def test_crossing_objects_keep_their_tracks():
    right = ("fast", 2, {frame: (6, frame // 3) for frame in range(60)})
    left = ("fast", 2, {frame: (7, 21 - frame // 3) for frame in range(45)})
    assert [(event.box.x < 150, event.end_frame) for event in track_objects(right, left)] == [
        (True, 59),
        (False, 44),
    ]


def test_fall_followed_by_lying_still_is_one_event():
    fall = ("fast", 2, dict.fromkeys(range(5), (6, 10)))
    assert summarize_events(track_objects(fall, BAG)) == [(0, 99, 2, "object left or person down")]


def test_tamper_event_does_not_absorb_an_object_event():
    displacement = ("turned", 1.5, dict.fromkeys(range(40, 50), (7, 10)))
    assert summarize_events(track_objects(BAG, displacement)) == [
        (10, 99, 1.25, "object left or person down"),
        (40, 49, 1.5, "camera turned"),
    ]
