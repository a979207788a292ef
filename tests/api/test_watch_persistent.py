"""Alerts for an object that stays in view. The scores are synthetic, at 1 frame per second."""

import gc
import threading
import time
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import vadcli
from benchmarks.common import write_video
from tests.helpers import SAMPLE_MODEL_PATH
from vadcli.api.tabulate import join_results, write_tables
from vadcli.api.watch_directory import _DirectoryWatcher
from vadcli.arrays import Size
from vadcli.events.anomaly_map import AnomalyMap, ScoredFrame
from vadcli.events.roi import RoiConfig
from vadcli.live.alerts import OutputSinks
from vadcli.live.camera import CameraConfig, create_output_directory, load_video_model
from vadcli.live.stream import _StreamSession
from vadcli.results.manifest import MAPS, Manifest
from vadcli.results.maps import MapWriter
from vadcli.results.recordings import merge_event_segments
from vadcli.results.result import Result
from vadcli.results.store import open_transaction
from vadcli.settings import EventRules
from vadcli.text import format_iso_time
from vadcli.video.clips import find_clips
from vadcli.video.frame import Frame, to_video_frame
from vadcli.video.packet_buffer import PacketEncoder

START_TIME = datetime(2026, 3, 14, 21, 30).astimezone()
SIZE = Size(60, 60)
APPEARS_AT_S, PERSISTENT_AT_S = 5, 65
FILE_DURATION_S = 20


@pytest.fixture
def camera():
    model = load_video_model(SAMPLE_MODEL_PATH)
    return CameraConfig(
        name="yard",
        source="yard",
        redacted_source="yard",
        log_name="yard",
        model_path=SAMPLE_MODEL_PATH,
        model=model,
        roi=RoiConfig(SIZE),
        rules=EventRules(),
    )


@pytest.fixture
def sinks():
    return OutputSinks(Path("results"), Mock(), Mock(), threading.Event())


def make_row(camera, index, time_s, visible_until_s):
    """Return the row at frame `index` of a file or connection, and at `time_s` of the scene."""
    maps = np.zeros((len(camera.model.anomaly_types), 3, 3), np.float32)
    persistent_scores = None
    if APPEARS_AT_S <= time_s < PERSISTENT_AT_S:
        maps[0] = 2
    elif PERSISTENT_AT_S <= time_s < visible_until_s:
        persistent_scores = np.full((3, 3), 2, np.float32)
    score, foreground_mask = float(maps.max()), np.ones((12, 12), bool)
    anomaly_map = AnomalyMap(
        index, float(index), score, maps, foreground_mask, persistent_scores=persistent_scores
    )
    return ScoredFrame(index, float(index), score, anomaly_map)


def get_alerts(sinks):
    return [call.args[0] for call in sinks.emit_alert.call_args_list]


def get_notifications(sinks):
    return [
        item for call in sinks.notifier.enqueue_notifications.call_args_list for item in call.args
    ]


def run_stream_session(camera, sinks, rows):
    frame = Frame(0, 0.0, to_video_frame(np.zeros(SIZE, np.uint8)))
    connection = Mock(
        size=SIZE,
        latest_frame=frame,
        to_datetime=lambda time_s: START_TIME + timedelta(seconds=time_s),
        pop_gaps=lambda *_: (),
    )

    class SyntheticSession(_StreamSession):
        def _score_frames(self):
            encoder = PacketEncoder(self._video_size, frame)
            for row in rows:
                self._unscored_packets.append(encoder(replace(frame, time=row.time)))
                yield row

    SyntheticSession(camera, connection, sinks, batch_size=1).run()
    return vadcli.load_results("results")


def test_stream_notifies_once_and_retains_neither_video_nor_rows(camera, sinks):
    row_counts = []

    def generate_rows():
        for index in range(1000):
            if index % 300 == 0:
                row_counts.append(sum(type(item) is ScoredFrame for item in gc.get_objects()))
            yield make_row(camera, index, index, visible_until_s=940)

    segments = run_stream_session(camera, sinks, generate_rows())
    start, end = get_alerts(sinks)
    assert [(alert["event"], alert["is_persistent"]) for alert in (start, end)] == [
        ("start", False),
        ("end", True),
    ]
    assert (end["id"], end["start_s"], end["end_s"]) == (start["id"], APPEARS_AT_S, 939)
    first, second = get_notifications(sinks)
    assert (second.description, second.time) == (f"{start['reason']}, still there", first.time)
    assert second.jpeg.startswith(b"\xff\xd8")

    has_video = [Path(segment.manifest.source).exists() for segment in segments]
    assert has_video == [True] * 2 + [False] * 18
    assert max(row_counts) - row_counts[0] < 200
    (event,) = merge_event_segments(segments)
    assert (event.duration_s, event.segments[-1].event.is_persistent) == (939 - APPEARS_AT_S, True)


def test_unscored_stream_frames_have_no_rows(camera, sinks, caplog):
    rows = (
        ScoredFrame(index, float(index), 0.0, None)
        if 40 <= index < 110
        else make_row(camera, index, 0, visible_until_s=0)
        for index in range(150)
    )
    first, last = run_stream_session(camera, sinks, rows)
    assert first.scores.frame.tolist() == list(range(40))
    assert last.scores.frame.tolist() == list(range(10, 50))
    assert (first.manifest.frame_count, last.manifest.continued_file, caplog.text) == (50, "", "")


@pytest.mark.parametrize("restart_at", [None, 2, 6])
def test_directory_notifies_once_even_if_the_event_is_longer_than_the_context(
    camera, sinks, monkeypatch, restart_at
):
    output_directory = Path("results") / camera.output_subdirectory

    def score_synthetic(paths, *_, context, **options):
        (path,) = paths
        (clip,), _ = find_clips([path])
        index = int(path.stem)
        offset_s = FILE_DURATION_S * index
        manifest = Manifest(
            clip=path.stem,
            source=str(clip.absolute_path),
            fingerprint=clip.compute_fingerprint(),
            model_id=camera.model.id,
            rules=camera.rules,
            size=SIZE,
            frame_count=FILE_DURATION_S,
            duration_s=FILE_DURATION_S,
            anomaly_types=camera.model.anomaly_types,
            roi=camera.roi,
            start_time=format_iso_time(START_TIME + timedelta(seconds=offset_s)),
            continued_file=f"{index - 1}.mp4" if index else "",
        )
        rows = (
            make_row(camera, frame, offset_s + frame, visible_until_s=190)
            for frame in range(FILE_DURATION_S)
        )
        with open_transaction(output_directory, path.stem) as transaction:
            with MapWriter(transaction.staging_directory / MAPS) as map_writer:
                manifest = write_tables(
                    transaction.staging_directory, map_writer.store_rows(rows), manifest
                )
            transaction.commit(manifest, set())
        directories = [*(context or ()), transaction.directory]
        results = [Result(directory, Manifest.read(directory)) for directory in directories]
        return [[results[-1], *join_results(results)][-1]]

    monkeypatch.setattr("vadcli.api.watch_directory.score", score_synthetic)
    monkeypatch.setattr("vadcli.api.watch_directory._CONTEXT_S", 2 * FILE_DURATION_S)
    monkeypatch.setattr("vadcli.live.file_scanner.MIN_UNCHANGED_S", 0)
    create_output_directory(output_directory)
    Path("yard").mkdir()
    for index in range(14):
        if index in (0, restart_at):
            watcher = _DirectoryWatcher(camera, sinks, keep_days=None, device="cpu")
        write_video(Path(f"yard/{index}.mp4"), np.zeros((2, 32, 32)), 2 / FILE_DURATION_S)
        watcher._scan_directory(time.monotonic())

    start, *other_alerts = get_alerts(sinks)
    descriptions = [notification.description for notification in get_notifications(sinks)]
    assert descriptions == [start["reason"], f"{start['reason']}, still there"]
    if not restart_at:
        (end,) = other_alerts
        assert (start["is_persistent"], end["is_persistent"]) == (False, True)
        assert (end["event"], end["id"], end["end_s"]) == ("end", start["id"], 189)
    (event,) = merge_event_segments(vadcli.load_results("results"))
    assert (event.segments[0].event.id, event.duration_s) == (start["id"], 189 - APPEARS_AT_S)
