from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import make_scored_frames
from vadcli.arrays import Size
from vadcli.events.tracks import find_events
from vadcli.settings import EventRules
from vadcli.text import (
    escape_control_characters,
    escape_csv_cell,
    format_timecode,
    unescape_csv_cell,
)


def find_event_ranges(scores, **rules):
    events = find_events(make_scored_frames(scores), EventRules(**rules), ("fast",), Size(60, 60))
    return [(event.start_frame, event.end_frame, event.peak_score) for event in events]


def test_short_runs_are_dropped_and_close_runs_are_merged():
    assert find_event_ranges([0, 2, 2, 2, 0, 2, 2, 0]) == []
    assert find_event_ranges([0, 2, 2, 3, 2, *[0] * 20, 1, 0]) == [(1, 25, 3)]
    assert find_event_ranges([0, 2, 2, 3, 2, *[0] * 21, 1, 1, 1, 1]) == [(1, 4, 3), (26, 29, 1)]


@given(st.lists(st.sampled_from([0, 0.5, 1, 2]), max_size=80), st.integers(0, 6), st.integers(0, 6))
def test_events_match_a_reference_implementation(scores, gap, length):
    anomalous_frames = [frame for frame, score in enumerate(scores, 1) if score >= 1]
    groups = [[frame] for frame in anomalous_frames[:1]]
    for previous, frame in pairwise(anomalous_frames):
        groups[-1].append(frame) if frame - previous - 1 <= gap else groups.append([frame])
    expected = [
        (group[0], group[-1], max(scores[frame - 1] for frame in group))
        for group in groups
        if any(set(range(frame, frame + length)) <= set(group) for frame in group)
    ]
    assert find_event_ranges([0, *scores], merge_gap=gap / 10, min_length=length / 10) == expected


@pytest.mark.parametrize(
    ("seconds", "text"), [(59.9996, "0:01:00.0"), (3599.96, "1:00:00.0"), (75.54, "0:01:15.5")]
)
def test_timecode_rounding_carries_into_minutes(seconds, text):
    assert format_timecode(seconds) == text


@given(st.text("'=+-@ a\t\x1b", max_size=6))
def test_escaped_csv_cell_is_not_a_formula_and_round_trips(name):
    assert not escape_csv_cell(name).lstrip().startswith(("=", "+", "-", "@"))
    assert unescape_csv_cell(escape_csv_cell(name)) == escape_control_characters(name)
