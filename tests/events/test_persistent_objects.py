"""An event stays open while its object is in `AnomalyMap.persistent_scores`."""

import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import vadcli
from tests.helpers import read_csv_rows
from vadcli.api.tabulate import join_results, write_tables
from vadcli.arrays import Size
from vadcli.events.anomaly_map import AnomalyMap, ScoredFrame
from vadcli.events.interpolation import FrameShifter
from vadcli.events.roi import RoiConfig, RoiFilter
from vadcli.events.tracks import find_events
from vadcli.results.clip_ranges import MAX_CLIP_DURATION_S
from vadcli.results.joining import join_events
from vadcli.results.manifest import MAPS, Manifest
from vadcli.results.maps import MapWriter
from vadcli.results.recordings import merge_event_segments
from vadcli.results.store import open_transaction
from vadcli.settings import EventRules
from vadcli.video.clips import Fingerprint

ANOMALY_TYPES, SIZE = ("fast", "lingering", "turned"), Size(360, 240)
LEFT_OBJECT = "object left or person down"


class Blob(NamedTuple):
    """2x2 patches in one channel, at one frame per second."""

    channel: str
    frames: range
    position: tuple[int, int] = (7, 10)
    score: float = 1.5


BAG = [Blob("lingering", range(10, 40)), Blob("persistent", range(40, 300))]
OCCLUDED_BAG = [BAG[0], Blob("persistent", range(40, 100)), Blob("persistent", range(128, 300))]


def make_rows(blobs, frames=range(400)):
    for frame in frames:
        channels, foreground_mask = np.zeros((4, 15, 23), np.float32), np.zeros((48, 72), bool)
        for channel, blob_frames, (row, column), score in blobs:
            if frame in blob_frames:
                index = (*ANOMALY_TYPES, "persistent").index(channel)
                channels[index, row : row + 2, column : column + 2] = score
                foreground_mask[3 * row + 2 : 3 * row + 7, 3 * column + 2 : 3 * column + 7] = True
        score = float(channels[:3].max())
        anomaly_map = AnomalyMap(frame, float(frame), score, channels[:3], foreground_mask)
        if channels[3].any():
            anomaly_map = anomaly_map._replace(persistent_scores=channels[3])
        yield ScoredFrame(frame, float(frame), score, anomaly_map)


def track_rows(rows):
    return find_events(rows, EventRules(), ANOMALY_TYPES, SIZE)


def summarize_events(events):
    return [(event.start_frame, event.end_frame, event.is_persistent) for event in events]


def store_recording(blobs, file_length=400, frame_count=400):
    for index, start in enumerate(range(0, frame_count, file_length)):
        name = f"{index:03d}"
        manifest = Manifest(
            clip=name,
            source=f"/video/{name}.mp4",
            fingerprint=Fingerprint(1, 0, 0),
            model_id="model",
            rules=EventRules(),
            size=SIZE,
            frame_count=file_length,
            duration_s=file_length,
            anomaly_types=ANOMALY_TYPES,
            roi=RoiConfig(SIZE),
            continued_file=f"{index - 1:03d}.mp4" if index else "",
        )
        rows = map(
            FrameShifter(-start, -start), make_rows(blobs, range(start, start + file_length))
        )
        with open_transaction(Path("results"), name) as transaction:
            with MapWriter(transaction.staging_directory / MAPS) as maps:
                manifest = write_tables(
                    transaction.staging_directory, maps.store_rows(rows), manifest
                )
            transaction.commit(manifest, set(), flush=False)
    return vadcli.load_results("results")


def test_event_stays_open_with_its_own_peak_box_and_reason():
    (event,) = track_rows(make_rows([BAG[0], BAG[1]._replace(score=3)]))
    (short_event,) = track_rows(make_rows(BAG[:1]))
    assert summarize_events([short_event]) == [(10, 39, False)]
    assert event == replace(short_event, end_frame=299, end_s=299, is_persistent=True)


@pytest.mark.parametrize(
    ("blobs", "expected"),
    [
        (OCCLUDED_BAG, [(10, 299, True)]),
        ([*OCCLUDED_BAG[:2], Blob("persistent", range(135, 300))], [(10, 99, True)]),
        ([BAG[0], BAG[1]._replace(position=(7, 12))], [(10, 299, True)]),
        ([BAG[0], BAG[1]._replace(position=(7, 13))], [(10, 39, False)]),
        ([BAG[0], BAG[1]._replace(score=0.75)], [(10, 39, False)]),
        ([BAG[0]._replace(channel="turned"), BAG[1]], [(10, 39, False)]),
        (BAG[1:], []),
        ([*BAG, Blob("lingering", range(10, 50), (7, 11))], [(10, 299, True)]),
        ([*BAG, Blob("fast", range(60, 65), (7, 11))], [(10, 299, True), (60, 64, False)]),
        ([*OCCLUDED_BAG, Blob("fast", range(120, 128))], [(10, 299, True), (120, 127, False)]),
        ([BAG[1], Blob("fast", range(60, 65), (7, 11))], [(60, 64, False)]),
        (
            [
                *BAG,
                Blob("lingering", range(60, 90), (7, 12)),
                Blob("persistent", range(90, 350), (7, 12)),
            ],
            [(10, 349, True), (60, 349, True)],
        ),
    ],
    ids=[
        "short occlusion",
        "long occlusion",
        "adjacent patches",
        "distant patches",
        "under the threshold",
        "tampering",
        "no event",
        "gradual transition",
        "new event beside it",
        "new event that occludes it",
        "event beside an untracked object",
        "second object beside it",
    ],
)
def test_persistent_tracking(blobs, expected):
    assert summarize_events(track_rows(make_rows(blobs))) == expected


def test_interpolated_score_at_the_transition_creates_no_event():
    rows = [row._replace(score=1.2) if row.frame == 40 else row for row in make_rows(BAG)]
    assert summarize_events(track_rows(rows)) == [(10, 299, True)]


def test_stored_maps_give_the_same_event():
    (result,) = store_recording(OCCLUDED_BAG)
    (event,) = result.events
    assert summarize_events([event]) == [(10, 299, True)]
    assert list(read_csv_rows("results/000/events.csv")[0].items())[-1] == ("still_there", "1")
    assert result.scores.score[40:].max() == 0
    assert (
        result.event_video_ranges[0].end_s - result.event_video_ranges[0].start_s
        == MAX_CLIP_DURATION_S
    )
    for stored_row, row in zip(result.iterate_rows(), make_rows(OCCLUDED_BAG), strict=True):
        assert np.array_equal(
            stored_row.anomaly_map.persistent_scores, row.anomaly_map.persistent_scores
        )
    assert vadcli.recut(padding=1)[0].events == [event]
    assert vadcli.recut(ignore=[(0, 0, 60, 60)])[0].events == [event]
    assert vadcli.recut(skip=["too fast"])[0].events == [event]
    assert vadcli.recut(skip=[LEFT_OBJECT])[0].events == []


@pytest.mark.parametrize(
    "roi", [RoiConfig(SIZE, ignore=((140, 95, 70, 70),)), RoiConfig(SIZE, skip=(LEFT_OBJECT,))]
)
def test_roi_removes_persistent_scores(roi):
    (row,) = make_rows(BAG, [50])
    assert RoiFilter(roi, ANOMALY_TYPES).filter_row(row).anomaly_map.persistent_scores is None


@pytest.mark.parametrize("file_length", [10, 40, 100])
def test_joined_files_give_the_events_of_one_file(file_length):
    blobs = [*OCCLUDED_BAG, Blob("fast", range(110, 113), (1, 1)), Blob("fast", range(200, 205))]
    store_recording(blobs, file_length)
    merged_events = merge_event_segments(vadcli.recut())
    assert [
        (merged.duration_s, merged.peak_segment.event.box, merged.segments[-1].event.is_persistent)
        for merged in merged_events
    ] == [
        (event.end_s - event.start_s, event.box, event.is_persistent)
        for event in track_rows(make_rows(blobs))
    ]
    assert merged_events[0].peak_segment is merged_events[0].segments[0]


def test_event_continues_when_its_first_files_are_unavailable():
    list(join_results(store_recording(BAG, file_length=20)[:5]))
    (first_event,) = vadcli.load_results("results")[0].events
    shutil.rmtree("results/000")
    for start in (0, 3, 6, 9):  # a sliding window, as when a recorder's directory is watched
        list(join_results(vadcli.load_results("results")[start : start + 6]))
    (merged,) = merge_event_segments(vadcli.load_results("results"))
    assert merged.duration_s == 279
    assert {(event.id, event.box, event.reason) for _, _, event in merged.segments} == {
        (first_event.id, first_event.box, LEFT_OBJECT)
    }


def test_joining_retains_no_maps_of_earlier_files():
    results = store_recording([BAG[0], Blob("persistent", range(40, 2000))], 50, 2000)

    def measure_peak_bytes(file_count):
        tracemalloc.start()
        try:
            assert all(join_events(results[:file_count]))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(40) < 1.5 * measure_peak_bytes(5)
