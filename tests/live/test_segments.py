"""A stream gives the same results as a file. The test server sends it without rate limiting."""

import shutil
import threading
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import numpy as np
import pytest

import vadcli
from tests.helpers import (
    SAMPLE_MODEL_PATH,
    get_sample_path,
    read_csv_rows,
    read_sample_frames,
    run_ffmpeg,
)
from vadcli.live.retention import delete_expired_results
from vadcli.results.recordings import group_into_recordings, merge_event_segments
from vadcli.video.clips import Fingerprint
from vadcli.video.video import open_video

TOMORROW = datetime.now().astimezone() + timedelta(days=1)


@pytest.fixture(scope="module")
def watch_run(tmp_path_factory):
    """Return the directory and alerts for the runner sample: 2 s segments, 5 s alert videos."""
    directory = tmp_path_factory.mktemp("stream")
    run_ffmpeg("-i", get_sample_path("runner"), "-c", "copy", directory / "live.ts")

    class SingleRequestHandler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if not (directory / "live.ts").exists():
                return stop.set()
            super().do_GET()
            (directory / "live.ts").unlink()

    stop = threading.Event()
    with (
        pytest.MonkeyPatch.context() as patch,
        ThreadingHTTPServer(
            ("127.0.0.1", 0), partial(SingleRequestHandler, directory=directory)
        ) as server,
    ):
        patch.setattr("vadcli.live.segments.MIN_SEGMENT_DURATION_S", 1.95)
        patch.setattr("vadcli.video.packet_buffer.KEYFRAME_INTERVAL_S", 2)
        patch.setattr("vadcli.rendering.event_recorder.MAX_CLIP_DURATION_S", 5)
        patch.setattr("vadcli.video.live._MAX_BACKLOG_S", 60)  # drop no frames under load
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/live.ts"
        with closing(
            vadcli.watch(
                url, SAMPLE_MODEL_PATH, directory / "results", camera="gate", padding=1, stop=stop
            )
        ) as alerts:
            alerts = list(alerts)
        server.shutdown()
    shutil.copytree(directory / "results", directory / "snapshot")
    return directory, alerts


@pytest.fixture
def results(watch_run):
    """Restore the results at their original path, because manifests contain absolute paths."""
    directory = watch_run[0]
    shutil.rmtree(directory / "results")
    return shutil.copytree(directory / "snapshot", directory / "results")


def write_annotation(results, verdict):
    """Annotate the event's first segment in the format that the report exports."""
    (merged_event,) = merge_event_segments(vadcli.load_results(results))
    result, _, event = merged_event.segments[0]
    (results / "review.csv").write_text(
        "clip,start_frame,end_frame,verdict,footage\n"
        f"{result.clip},{event.start_frame},{event.end_frame},{verdict},"
        f"{result.manifest.video_ids[0]}\n"
    )
    return merged_event


def test_segments_form_one_recording_with_the_scores_and_event_of_the_file(
    watch_run, results, scored_results_directory
):
    (file,), (start, end) = vadcli.load_results(scored_results_directory / "runner"), watch_run[1]
    (segments,) = group_into_recordings(vadcli.load_results(results))
    assert [segment.manifest.frame_count for segment in segments] == [20] * 7
    assert {segment.camera for segment in segments} == {"gate", start["camera"]}
    scores = np.concatenate([segment.scores.score for segment in segments])
    assert scores == pytest.approx(file.scores.score, abs=0.01)

    (merged_event,), (event,) = merge_event_segments(segments), file.events
    assert [(segment.event.id, segment.event.reason) for segment in merged_event.segments] == [
        (end["id"], event.reason)
    ] * 3
    assert merged_event.duration_s == pytest.approx(event.end_s - event.start_s)
    assert merged_event.peak_segment.event.peak_score == pytest.approx(event.peak_score, abs=0.01)
    for _, _, segment_event in merged_event.segments:
        assert (
            0
            <= segment_event.start_frame
            <= segment_event.box_frame
            <= segment_event.end_frame
            < 20
        )


def test_only_video_around_an_event_is_saved(results):
    (segments,) = group_into_recordings(vadcli.load_results(results))
    has_video = [Path(segment.manifest.source).exists() for segment in segments]
    peaks = [segment.scores.score.max() for segment in segments]
    assert has_video == [True] * 6 + [peaks[6] > peaks[0]]
    with open_video(Path(segments[3].manifest.source)) as reader:
        frames = list(reader)
    assert [frame.time for frame in frames] == pytest.approx(segments[3].scores.time_s)
    assert (
        np.abs(frames[5].to_gray(reader.size) - read_sample_frames("runner")[65].astype(int)).mean()
        < 3
    )


def test_alert_video_has_a_maximum_duration(watch_run, results):
    with av.open(watch_run[1][1]["video"]) as video:
        assert video.duration / 1e6 == pytest.approx(5, abs=0.2)


def test_report_events_and_eval_accept_segments(vad, results):
    vad("report", results)
    first = write_annotation(results, "real").segments[0].result
    assert (first.folder / "events/0001.jpg").exists()
    assert vadcli.evaluate(results / "review.csv", results).hit_rate > 0.9
    vad("events", results, "--threshold", 50)
    assert not read_csv_rows(first.folder / "events.csv")
    vad("events", results, "--threshold", 1)
    assert len(merge_event_segments(vadcli.load_results(results))) == 1


def test_false_alarm_in_a_segment_can_be_learned(vad, results):
    result, _, event = write_annotation(results, "false").segments[0]
    review = ("--verdicts", results / "review.csv", "--scores", results)
    vad("train", "--from", SAMPLE_MODEL_PATH, *review, "--model", "updated.safetensors")
    (rescored,) = vadcli.score(result.manifest.source, "updated.safetensors", overlay=False)
    assert rescored.scores.score.max() < event.peak_score / 2


def list_files(directory):
    return {
        path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()
    }


def test_retention_keeps_recent_results_and_user_files(results):
    camera, first = results / "live/gate", write_annotation(results, "false").segments[0].result
    vadcli.write_report(results)
    before = list_files(results)
    delete_expired_results(TOMORROW - timedelta(days=2), camera)
    assert list_files(results) == before

    user_files = [camera / "exported.mp4", first.folder / "notes.txt", first.folder / "events.csv"]
    for path in (*user_files, video_path := Path(first.manifest.source)):
        path.write_text("user content")
    delete_expired_results(TOMORROW, camera)
    remaining = {path.relative_to(camera).as_posix() for path in (*user_files, video_path)}
    assert list_files(camera) == {*remaining, ".not-footage"}
    assert not list((results / ".vad").glob("*.lock"))


@pytest.mark.parametrize("report_directory", [".", "live/gate"])
def test_retention_keeps_all_segments_of_a_real_event(watch_run, results, report_directory):
    merged_event = write_annotation(results, "real")
    (results / "review.csv").replace(results / report_directory / "review.csv")
    delete_expired_results(TOMORROW, results / "live/gate")
    remaining = vadcli.load_results(results)
    assert len(remaining) == 5
    assert [event.duration_s for event in merge_event_segments(remaining)] == [
        merged_event.duration_s
    ]
    assert all(Path(segment.result.manifest.source).exists() for segment in merged_event.segments)
    assert Path(watch_run[1][1]["video"]).exists()


def test_retention_deletes_nothing_if_annotations_are_unreadable(results):
    (results / "review.csv").write_bytes(b"\xff\xfe")
    before = list_files(results)
    with pytest.raises(vadcli.VadError, match=r"review\.csv"):
        delete_expired_results(TOMORROW, results / "live/gate")
    assert list_files(results) == before


def test_event_in_a_segment_without_video_logs_a_warning(results, caplog):
    idle_result = vadcli.load_results(results)[0]
    Path(idle_result.manifest.source).unlink()
    replace(idle_result.manifest, fingerprint=Fingerprint(0, 0, 0)).write(idle_result.folder)
    assert vadcli.recut(results, threshold=0.05, min_length=0)[0].events
    vadcli.write_report(results)
    assert "no video is kept" in caplog.text


def test_event_keeps_its_alert_id_after_rendering(watch_run, results):
    (merged_event,) = merge_event_segments(vadcli.recut(results, clips=True))
    assert {segment.event.id for segment in merged_event.segments} == {watch_run[1][0]["id"]}


def test_retention_changes_nothing_outside_the_results_for_a_foreign_manifest(results):
    outside = results.parent / "outside"
    outside.mkdir()
    first, second, *_ = vadcli.load_results(results)
    shutil.copy(first.folder / "scores.csv", outside)
    (first.folder / "link").symlink_to(outside)
    checksums = first.manifest.checksums | {
        "link/scores.csv": first.manifest.checksums["scores.csv"]
    }
    replace(first.manifest, checksums=checksums).write(first.folder)
    # This name implies a results root above the actual one.
    long_name = second.folder.relative_to(results.parent).as_posix()
    replace(second.manifest, clip=long_name).write(second.folder)
    siblings = set(results.parent.iterdir())

    delete_expired_results(TOMORROW, results / "live/gate")
    assert not list(results.rglob("manifest.vad.json"))
    assert (set(results.parent.iterdir()), list_files(outside)) == (siblings, {"scores.csv"})
