import json
import os
import shutil
import threading
import time
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from unittest.mock import Mock

import pytest

import vadcli
from tests.helpers import SAMPLE_MODEL_PATH, get_sample_path, run_ffmpeg, wait_until
from tests.servers import NtfyServer
from vadcli.api.watch_directory import _DirectoryWatcher
from vadcli.live.alerts import OutputSinks
from vadcli.live.retention import delete_expired_results, get_retention_cutoff
from vadcli.live.site import read_site
from vadcli.live.threads import run_in_background
from vadcli.results.recordings import merge_event_segments

START = datetime.now().replace(microsecond=0).astimezone() - timedelta(hours=3)
LOG_PATH = Path("results/live/yard/watched.vad.jsonl")


@pytest.fixture(autouse=True)
def short_file_delay(monkeypatch):
    monkeypatch.setattr("vadcli.live.file_scanner.MIN_UNCHANGED_S", 0.2)
    Path("yard").mkdir()


@pytest.fixture(scope="module")
def sample_files(tmp_path_factory):
    """The runner sample in files of 3 s. The event spans those at indices 1 to 3."""
    directory = tmp_path_factory.mktemp("sample_files")
    codec_options = ("-crf", 12, "-preset", "ultrafast", "-g", 30)
    segment_options = ("-f", "segment", "-segment_time", 3, "-reset_timestamps", 1)
    run_ffmpeg(
        "-i", get_sample_path("runner"), *codec_options, *segment_options, directory / "%d.mp4"
    )
    return sorted(directory.iterdir())


def add_files(sample_files, *indices, start=START):
    for index in indices:
        name = f"yard/{start + timedelta(seconds=3 * index):%Y-%m-%d_%H-%M-%S}.mp4"
        shutil.copy(sample_files[index], name)
    return Path(name)


@contextmanager
def run_watcher(model=SAMPLE_MODEL_PATH, is_first_start=False, **options):
    """Unless `is_first_start`, a log exists, so files that were added before are new."""
    alerts, stop = [], threading.Event()
    if not is_first_start and not LOG_PATH.exists():
        LOG_PATH.parent.mkdir(parents=True)
        LOG_PATH.touch()

    def collect_alerts():
        for alert in vadcli.watch("yard", model, stop=stop, **options):
            alerts.append(alert)

    future = run_in_background(collect_alerts)
    try:
        yield alerts
    finally:
        stop.set()
        future.result()


def count_scored_files():
    return len(LOG_PATH.read_text().split("\n")[1:]) if LOG_PATH.exists() else 0


def test_event_across_incrementally_written_files_is_notified_once(sample_files, caplog):
    with NtfyServer() as ntfy, run_watcher(notify=ntfy.url) as alerts:
        add_files(sample_files, 0, 1)
        unfinished = add_files(sample_files, 2)
        unfinished.write_bytes(unfinished.read_bytes()[:9000])
        (message,) = wait_until(lambda: ntfy.messages)
        assert [alert["event"] for alert in alerts] == ["start"]
        add_files(sample_files, 2, 3, 4)
        start, end = wait_until(lambda: alerts[1:] and alerts)
    (merged_event,) = merge_event_segments(vadcli.load_results("results"))
    assert (start["id"], end["id"], end["camera"]) == (merged_event.segments[0].event.id,) * 2 + (
        "yard",
    )
    assert end["end_s"] - end["start_s"] == pytest.approx(4.8, abs=0.5)
    assert Path(end["video"]).exists()
    assert (
        message["message"] == f"yard, {START + timedelta(seconds=4):%Y-%m-%d %H:%M:%S}: too fast."
    )
    assert (message["attachment"]["type"], len(ntfy.messages)) == ("image/jpeg", 1)
    assert not [entry for entry in caplog.records if entry.levelname != "INFO"]


def test_restart_scores_the_backlog_without_repeating_alerts_even_with_a_new_model(sample_files):
    add_files(sample_files, 0, 1)
    with run_watcher() as first:
        wait_until(lambda: first)
    add_files(sample_files, 2, 3)
    with run_watcher() as second:
        wait_until(lambda: count_scored_files() == 4)
    assert ([alert["event"] for alert in first], second) == (["start", "end"], [])
    assert len(merge_event_segments(before := vadcli.load_results("results"))) == 1

    vadcli.update(SAMPLE_MODEL_PATH, model="new.safetensors", threshold=1.1)
    add_files(sample_files, 1, 2, start=START + timedelta(hours=1))
    with run_watcher("new.safetensors") as third:
        wait_until(lambda: count_scored_files() == 6)
    assert len({alert["id"] for alert in third} - {first[0]["id"]}) == 1 == len(third) / 2
    after = vadcli.load_results("results")
    assert [result.manifest for result in after[:4]] == [result.manifest for result in before]


def test_retention_deletes_expired_results_and_keeps_recorder_files(sample_files):
    add_files(sample_files, 0, start=START - timedelta(days=3))
    with run_watcher():
        wait_until(count_scored_files)
    add_files(sample_files, 1, start=START - timedelta(days=9))
    recent = add_files(sample_files, 4)
    with run_watcher(keep_days=2) as alerts:
        wait_until(lambda: count_scored_files() == 2)
    assert [result.clip for result in vadcli.load_results("results")] == [recent.stem]
    assert (len(list(Path("yard").iterdir())), alerts) == (3, [])


def test_stopped_recorder_is_offline_and_a_corrupt_file_is_logged_once(
    sample_files, monkeypatch, caplog
):
    for module in ("notifications.heartbeats", "api.watch_directory"):
        monkeypatch.setattr(f"vadcli.{module}.OFFLINE_TIMEOUT_S", 0.5)
    add_files(sample_files, 0).write_text("damaged")
    add_files(sample_files, 3, 4)
    with run_watcher():
        wait_until(lambda: count_scored_files() == 2 and "the camera is gone" in caplog.text)
        caplog.clear()
        add_files(sample_files, 0, start=START + timedelta(minutes=5))
        wait_until(lambda: count_scored_files() == 3 and "the camera is back" in caplog.text)
    assert "cannot be read" not in caplog.text
    assert "could not be read" in Path("results/live/yard/unread.vad.json").read_text()


def test_directory_missing_at_startup_is_offline_until_it_returns(
    sample_files, monkeypatch, caplog
):
    monkeypatch.setattr("vadcli.api.watch._RESTART_DELAY_S", 0.1)  # stays below the offline timeout
    monkeypatch.setattr("vadcli.notifications.heartbeats.OFFLINE_TIMEOUT_S", 1)
    add_files(sample_files, 0)
    with run_watcher():
        wait_until(count_scored_files)
    Path("yard").rename("unmounted")
    Path("site.toml").write_text(f"[cameras.yard]\nsource = 'yard'\nmodel = '{SAMPLE_MODEL_PATH}'")
    stop = threading.Event()
    future = run_in_background(list, vadcli.watch_site("site.toml", stop=stop))
    try:
        wait_until(lambda: "the camera is gone" in caplog.text)
        assert caplog.text.count("retrying") == 1
        Path("unmounted").rename("yard")
        add_files(sample_files, 1)
        wait_until(lambda: count_scored_files() == 2 and "the camera is back" in caplog.text)
    finally:
        stop.set()
        future.result()


def test_log_with_invalid_records_neither_stops_the_camera_nor_writes_outside(sample_files):
    (outside,) = vadcli.score(
        add_files(sample_files, 1), SAMPLE_MODEL_PATH, "outside", overlay=False
    )
    output_directory = Path("results/live/yard")
    output_directory.mkdir(parents=True)
    (output_directory / "link").symlink_to(outside.folder.absolute())
    (output_directory / ".not-footage").symlink_to(Path("outside/marker").absolute())
    name, size_bytes = Path(outside.manifest.source).name, outside.manifest.fingerprint.size_bytes
    records = [
        ["a.mp4", 1, "a", None, []],
        ["b.mp4", 1, f"../../../{outside.folder}", 3, []],
        [name, size_bytes, "link", 3, []],
    ]
    Path("outside/log").write_text("\n".join(map(json.dumps, records)))
    (output_directory / "watched.vad.jsonl").symlink_to(Path("outside/log").absolute())

    def read_outside_files():
        return {path: path.read_bytes() for path in Path("outside").rglob("*") if path.is_file()}

    expected_files = read_outside_files()
    add_files(sample_files, 2, 3)
    with run_watcher() as alerts:
        wait_until(lambda: alerts)
    assert [alert["event"] for alert in alerts] == ["start", "end"]
    assert read_outside_files() == expected_files


@pytest.fixture
def start_watcher(monkeypatch):
    """Return a function that starts a watcher, and returns `scan_directory` and the notifier."""
    monkeypatch.setattr("vadcli.live.file_scanner.MIN_UNCHANGED_S", 0)
    Path("site.toml").write_text(f"[cameras.yard]\nsource = 'yard'\nmodel = '{SAMPLE_MODEL_PATH}'")
    (camera,) = read_site(Path("site.toml")).cameras
    LOG_PATH.parent.mkdir(parents=True)

    def start(keep_days=None):
        alerts, notifier = [], Mock()
        sinks = OutputSinks(Path("results"), alerts.append, notifier, threading.Event())
        watcher = _DirectoryWatcher(camera, sinks, keep_days, "cpu")

        def scan_directory():
            """Score all pending files, and return the new start alerts."""
            alerts.clear()
            watcher._scan_directory(time.monotonic())
            if watcher._scanner.next_due_at < time.monotonic() + 5:  # a changed file is delayed
                wait_until(lambda: time.monotonic() >= watcher._scanner.next_due_at)
                watcher._scan_directory(time.monotonic())
            return [alert for alert in alerts if alert["event"] == "start"]

        return scan_directory, notifier

    return start


def test_first_start_scores_the_backlog_and_alerts_only_on_new_video(sample_files, start_watcher):
    old_path = add_files(sample_files, 1, start=START - timedelta(hours=1))
    add_files(sample_files, 1)
    start_watcher()  # stops before it has scored anything
    scan_directory, _ = start_watcher()
    assert scan_directory() == []
    assert [len(result.events) for result in vadcli.load_results("results")] == [1, 1]
    add_files(sample_files, 2)
    (alert,) = scan_directory()  # the last event continues in new video
    assert datetime.fromisoformat(alert["start_time"]) > START
    os.utime(old_path, (1, 1))
    assert start_watcher()[0]() == []


@pytest.mark.parametrize("is_name_reused", [False, True])
def test_file_that_is_renamed_when_complete_is_alerted_once(
    sample_files, start_watcher, is_name_reused
):
    fragment_options = ("-g", 10, "-preset", "ultrafast", "-movflags", "frag_keyframe+empty_moov")
    run_ffmpeg("-ss", 3, "-t", 5, "-i", get_sample_path("runner"), *fragment_options, "event.mp4")
    content = Path("event.mp4").read_bytes()
    path = Path("yard/2026-03-14/101530/incomplete.h264.mp4")
    path.parent.mkdir(parents=True)
    scan_directory, _ = start_watcher()
    path.write_bytes(content[: content.rindex(b"moof") - 4])
    (alert,) = scan_directory()
    path.write_bytes(content)
    final_path = path.rename(path.with_name("101530-video.h264.mp4"))
    if is_name_reused:
        shutil.copy(sample_files[0], path)
    assert scan_directory() == start_watcher()[0]() == []
    results = vadcli.load_results("results")
    assert len(results) == 1 + is_name_reused
    (result,) = (result for result in results if result.events)
    assert (result.manifest.source, result.events[0].id) == (
        str(final_path.absolute()),
        alert["id"],
    )


@pytest.mark.parametrize("has_fixed_size", [False, True])
def test_overwritten_files_are_scored_and_alerted(
    sample_files, start_watcher, monkeypatch, has_fixed_size
):
    fixed_size = max(path.stat().st_size for path in sample_files) + 200_000

    def write_segment(index, content):
        Path(f"yard/{index}.mp4").write_bytes(content.ljust(fixed_size * has_fixed_size, b"\0"))

    monkeypatch.setattr("vadcli.api.watch_directory._CONTEXT_S", 1)  # no file is recent
    scan_directory, _ = start_watcher()
    idle, event = (path.read_bytes() for path in sample_files[:2])
    write_segment(0, idle)
    write_segment(1, idle)
    assert scan_directory() == []
    write_segment(0, event)
    assert len(scan_directory()) == 1
    monkeypatch.setattr("vadcli.api.watch_directory._CONTEXT_S", 3600)
    # Another video with an event at the same frame gives the same event id.
    run_ffmpeg("-i", sample_files[1], "-crf", 14, "-preset", "ultrafast", "other.mp4")
    write_segment(0, Path("other.mp4").read_bytes())
    assert len(scan_directory()) == 1
    os.utime("yard/0.mp4", (1, 1))
    assert scan_directory() == []


def test_new_files_with_a_reset_clock_are_scored_and_retained(sample_files, start_watcher):
    add_files(sample_files, 0, start=datetime(2000, 1, 1))  # expired backlog
    start_watcher()
    add_files(sample_files, 1, start=datetime(2000, 1, 2))
    scan_directory, _ = start_watcher(keep_days=2)
    assert len(scan_directory()) == 1
    delete_expired_results(get_retention_cutoff(2), LOG_PATH.parent)
    assert len(vadcli.load_results("results")) == 1
    add_files(sample_files, 1, start=START - timedelta(days=30))  # arrives while watching
    assert len(scan_directory()) == 1


@pytest.mark.parametrize(
    ("path_format", "offsets_s"),
    [("%Y-%m-%d/%H/yard/%M.%S", [0, 3]), ("%Y-%m-%d_%H-%M-%S", [0, 60, 120, 123])],
)
def test_recorder_that_omits_idle_video_is_not_offline(
    sample_files, start_watcher, monkeypatch, path_format, offsets_s
):
    for offset_s in offsets_s:
        path = Path("yard", f"{START + timedelta(seconds=offset_s):{path_format}}.mp4")
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(sample_files[0], path)
    scan_directory, notifier = start_watcher()
    scan_directory()
    for min_continuous_s, is_heartbeat_expected in ((3600, True), (2, False)):
        monkeypatch.setattr("vadcli.api.watch_directory._MIN_CONTINUOUS_S", min_continuous_s)
        notifier.reset_mock()
        scan_directory()
        assert notifier.record_heartbeat.called == is_heartbeat_expected


@pytest.mark.usefixtures("berlin_time_zone")
def test_utc_and_exclude_apply_to_a_directory_only(sample_files):
    shutil.copy(sample_files[0], "yard/2026-03-14_20-00-00_sub.mp4")
    shutil.copy(sample_files[0], "yard/2026-03-14_20-30-00.mp4")
    with run_watcher(is_first_start=True, utc=True, exclude=["*_sub.mp4"]):
        wait_until(count_scored_files)
    (result,) = vadcli.load_results("results")
    assert result.manifest.start_time.startswith("2026-03-14T21:30:00")
    with pytest.raises(vadcli.UsageError, match="--utc and --exclude apply only"):
        next(vadcli.watch(sample_files[0], SAMPLE_MODEL_PATH, utc=True))
