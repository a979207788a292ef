import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path

import av
import cv2
import pytest

import vadcli
from benchmarks.common import write_video
from tests.helpers import (
    SAMPLE_MODEL_PATH,
    VAD_COMMAND,
    get_sample_path,
    read_sample_frames,
    run_ffmpeg,
    wait_until,
)
from tests.servers import RtspServer
from vadcli.inference.scorer import Scorer
from vadcli.models.model import load_model
from vadcli.networks.thread_limits import limit_to_one_thread
from vadcli.notifications.webhook import Webhook
from vadcli.text import redact_url
from vadcli.video.clips import find_clips
from vadcli.video.live import iterate_connections
from vadcli.video.stream import StreamReader
from vadcli.video.video import open_video


@pytest.fixture
def http_server():
    """Yield the URL and POST bodies of a server that also serves MJPEG and MPEG-TS streams."""
    posts, is_finished = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if self.path == "/slow":
                is_finished.wait()
            if self.path == "/moved":
                self.send_response(302)
                self.send_header("Location", "/new")
                self.end_headers()
                return
            self.send_response(204)
            self.end_headers()

        def do_GET(self):
            self.send_response(200)
            if self.path.endswith(".ts"):
                self.end_headers()
                self.wfile.write(
                    b"".join(path.read_bytes() for path in sorted(Path().glob("*.ts")))
                )
                return
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            for image_path in sorted(Path().glob("*.jpg")):
                content = image_path.read_bytes()
                headers = (
                    f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(content)}\r\n\r\n"
                )
                self.wfile.write(headers.encode() + content + b"\r\n")
                time.sleep(0.1)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", posts
        is_finished.set()
        server.shutdown()


def test_file_in_real_time_gives_the_events_of_score_despite_a_slow_webhook(
    http_server, scored_results_directory
):
    url, posts = http_server
    (event,) = vadcli.load_results(scored_results_directory / "runner")[0].events
    start, end = vadcli.watch(get_sample_path("runner"), SAMPLE_MODEL_PATH, webhook=f"{url}/slow")
    assert (start["event"], end["event"], start["id"]) == ("start", "end", end["id"])
    assert (end["start_frame"], end["end_frame"], end["reason"]) == (
        event.start_frame,
        event.end_frame,
        event.reason,
    )
    assert end["peak_score"] == pytest.approx(event.peak_score, abs=2e-4)
    assert posts[0] == start
    assert datetime.fromisoformat(start["time"]) < datetime.fromisoformat(end["end_time"])
    assert find_clips(["results"])[0] == []  # discovery skips the alert videos
    with av.open(end["video"]) as video:
        assert video.duration / 1e6 == pytest.approx(event.end_s - event.start_s + 4, abs=0.4)


@pytest.fixture
def server():
    with RtspServer() as server:
        yield server


def test_rtsp_reconnects_after_a_server_restart(spawn_process, http_server, server, vad):
    (webhook_url, posts), url = http_server, server.get_url("yard", server.password)
    codec_options = ("-c:v", "libx264", "-preset", "ultrafast", "-crf", 18, "-g", 5)
    server.publish("yard", get_sample_path("day1"), *codec_options)
    with Path("stdout.txt").open("w") as stdout, Path("stderr.txt").open("w") as stderr:
        watcher = spawn_process(
            *VAD_COMMAND,
            "watch",
            url,
            "--model",
            SAMPLE_MODEL_PATH,
            "--webhook",
            webhook_url,
            stdout=stdout,
            stderr=stderr,
        )
    wait_until(Path("results/live").exists)
    time.sleep(2)
    server.stop()
    wait_until(lambda: "the connection was lost" in Path("stderr.txt").read_text())
    server.start()
    server.publish("yard", get_sample_path("lawn"), *codec_options)
    wait_until(lambda: posts)
    watcher.send_signal(signal.SIGTERM)
    assert watcher.wait(20) == 0

    alerts = [json.loads(line) for line in Path("stdout.txt").read_text().splitlines()]
    assert [(alert["event"], alert["box"]["y"] < 125) for alert in alerts] == [
        ("start", True),
        ("end", True),
    ]
    assert posts == alerts
    assert Path(alerts[1]["video"]).stat().st_size > 0
    assert "s3cret" not in Path("stdout.txt").read_text() + Path("stderr.txt").read_text() + str(
        list(Path("results").rglob("*"))
    )

    error_output = vad(
        "watch", url.replace("s3cret", "wr0ng"), "--model", SAMPLE_MODEL_PATH, status=1
    ).output
    assert ("wr0ng" in error_output, "401" in error_output) == (False, True)


def write_trimmed_runner():
    run_ffmpeg(
        "-ss",
        3.5,
        "-i",
        get_sample_path("runner"),
        "-crf",
        12,
        "-preset",
        "ultrafast",
        "runner.mp4",
    )
    return "runner.mp4"


def test_sigint_ends_the_open_event(spawn_process, http_server):
    webhook_url, posts = http_server
    command = (
        *VAD_COMMAND,
        "watch",
        write_trimmed_runner(),
        "--model",
        SAMPLE_MODEL_PATH,
        "--webhook",
        webhook_url,
    )
    with spawn_process(*command, stdout=subprocess.PIPE) as watcher:
        start = json.loads(watcher.stdout.readline())
        watcher.send_signal(signal.SIGINT)
        end = json.loads(watcher.stdout.read())
    assert (watcher.returncode, end["event"], posts) == (130, "end", [start, end])
    assert Path(end["video"]).stat().st_size > 0


def test_closing_the_generator_posts_the_end_alert(http_server):
    webhook_url, posts = http_server
    with closing(
        vadcli.watch(write_trimmed_runner(), SAMPLE_MODEL_PATH, webhook=webhook_url)
    ) as alerts:
        next(alerts)
    assert [post["event"] for post in posts] == ["start", "end"]


def test_full_disk_at_startup_loses_only_the_video(spawn_process):
    file_size_limit = ("sh", "-c", 'ulimit -f 0; exec "$@"', "sh")
    command = (
        *file_size_limit,
        *VAD_COMMAND,
        "watch",
        write_trimmed_runner(),
        "--model",
        SAMPLE_MODEL_PATH,
    )
    with spawn_process(
        *command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as watcher:
        assert watcher.stdout.readline(), watcher.stderr.read()
        watcher.terminate()
        end, warnings = json.loads(watcher.stdout.read()), watcher.stderr.read()
    assert (watcher.returncode, end["event"], end["video"]) == (0, "end", None)
    assert "no event video is saved until there is free disk space" in warnings


def test_slow_camera_buffers_few_frames_and_is_scored_after_recovery():
    read_indices = []

    def slow_down_first_frames(reader):
        for frame in reader:
            frame.time = frame.index if frame.index < 30 else 27 + frame.time
            read_indices.append(frame.index)
            yield frame

    def score_stream(frames):
        scorer = Scorer(load_model(SAMPLE_MODEL_PATH), batch_size=1)
        for frame in frames:
            yield from scorer.add(frame)
        yield from scorer.finish()

    with limit_to_one_thread(), open_video(get_sample_path("quiet")) as reader:
        rows = score_stream(slow_down_first_frames(islice(reader, 60)))
        buffered_counts, rows = zip(
            *((read_indices[-1] - row.frame, row) for row in rows), strict=True
        )
    assert [row.frame for row in rows] == read_indices
    assert max(buffered_counts[:20]) <= 13
    assert all(row.anomaly_map for row in rows[45:-5])


def test_two_simultaneous_objects_each_have_alerts_and_a_video():
    frames = read_sample_frames("quiet")[:45].copy()
    for index in range(10, 24):
        cv2.circle(frames[index], (14 * index - 100, 290), 18, 20, -1)
        cv2.circle(frames[index], (580 - 14 * index, 170), 18, 20, -1)
    alerts = list(vadcli.watch(write_video(Path("two.mp4"), frames, 10), SAMPLE_MODEL_PATH))
    assert [alert["event"] for alert in alerts] == ["start", "start", "end", "end"]
    assert sorted(alert["box"]["y"] < 220 for alert in alerts[2:]) == [False, True]
    assert len({Path(alert["video"]).read_bytes() and alert["id"] for alert in alerts[2:]}) == 2


def test_webhook_redirect_is_a_delivery_failure(http_server, caplog):
    with closing(Webhook(f"{http_server[0]}/moved")) as webhook:
        webhook.send({"event": "start"})
        wait_until(lambda: "attempt 3 of 3" in caplog.text)
    assert "the URL redirects" in caplog.text
    assert http_server[1] == [{"event": "start"}] * 3


def test_mjpeg_over_http_uses_arrival_times(http_server):
    run_ffmpeg("-i", get_sample_path("quiet"), "-frames:v", 40, "%02d.jpg")
    frames = list(next(iterate_connections(http_server[0], 10, threading.Event())))
    assert frames[-1].time - frames[-11].time > 0.9  # the stream declares 25 fps


def test_decreasing_timestamps_are_not_lag(http_server):
    for name, offset_s in (("a.ts", 40), ("b.ts", 0)):
        run_ffmpeg(
            "-i",
            get_sample_path("quiet"),
            "-t",
            3,
            "-c:v",
            "libx264",
            "-g",
            10,
            "-output_ts_offset",
            offset_s,
            name,
        )
    with StreamReader(f"{http_server[0]}/live.ts") as reader:
        assert len(list(reader)) >= 58


def test_slow_consumer_drops_frames():
    connection = next(iterate_connections(str(get_sample_path("quiet")), 10, threading.Event()))
    frames = iter(connection)
    next(frames)
    time.sleep(2.5)
    assert next(frames).index >= 4
    connection.close()


@pytest.mark.parametrize(
    "url",
    [
        "rtsp://me:p@ss/S3CRET@cam/a",
        "http://cam/a?user=me&pwd=S3CRET",
        "rtsp://cam/user=me_password=S3CRET_channel=1",
        "me:S3CRET@cam/a",
        "http://cam/a?user=me&pwd=P@S3CRET",
        "cam/video.cgi?pwd=S3CRET",
    ],
)
def test_passwords_are_redacted(url):
    assert "cam" in redact_url(url)
    assert "S3CRET" not in redact_url(url)
    assert "S3CRET" not in str(find_clips([f"rtsp://{url}"])[1])


def test_redaction_keeps_the_channel():
    assert redact_url("rtsp://me:x@nvr/live?channel=2&token=9") == "rtsp://nvr/live?channel=2"


def test_exit_without_closing_the_generator_saves_the_event(spawn_process):
    watch = f"vadcli.watch({write_trimmed_runner()!r}, {str(SAMPLE_MODEL_PATH)!r})"
    code = f"import vadcli; alerts = {watch}; next(alerts)"
    assert spawn_process(sys.executable, "-c", code).wait(60) == 0
    assert [len(result.events) for result in vadcli.load_results("results")] == [1]
