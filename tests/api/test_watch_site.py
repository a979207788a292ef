import json
import sys
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
from PIL import Image

import vadcli
from tests.helpers import SAMPLE_MODEL_PATH, find_free_port, get_sample_path, run_ffmpeg, wait_until
from tests.servers import NtfyServer, RtspServer

VAD_WITH_SHORT_TIMEOUTS = """
import vadcli.cli, vadcli.live.segments, vadcli.notifications.heartbeats
vadcli.live.segments.MIN_SEGMENT_DURATION_S = 1
vadcli.notifications.heartbeats.OFFLINE_TIMEOUT_S = 3
vadcli.cli.main()
"""


def write_site(preamble="", **sources):
    cameras = (
        f"[cameras.{name}]\nsource = '{source}'\nmodel = '{SAMPLE_MODEL_PATH}'\n"
        for name, source in sources.items()
    )
    Path("site.toml").write_text(preamble + "".join(cameras))


def test_site_with_failing_cameras_sends_notifications_and_survives_sigkill(
    spawn_process, monkeypatch
):
    run_ffmpeg(
        "-ss",
        1,
        "-i",
        get_sample_path("runner"),
        "-crf",
        12,
        "-preset",
        "ultrafast",
        "-g",
        5,
        "a.mp4",
    )
    Path("broken.mp4").write_text("no video")
    with RtspServer() as server, NtfyServer() as ntfy:
        monkeypatch.setenv("PASSWORD", server.password)
        monkeypatch.setenv("STREAM", "s3cret-path")
        write_site(
            f"notify = ['ntfy://127.0.0.1:{find_free_port()}/s3cret', '{ntfy.url}']\n",
            gate=server.get_url("${STREAM}", "${PASSWORD}"),
            door=server.get_url("door", "s3cret-but-wrong"),
            shed="broken.mp4",
        )
        with Path("stdout.txt").open("w") as stdout, Path("stderr.txt").open("w") as stderr:
            command = (
                sys.executable,
                "-c",
                VAD_WITH_SHORT_TIMEOUTS,
                "watch",
                "--site",
                "site.toml",
            )
            watcher = spawn_process(*command, stdout=stdout, stderr=stderr)

        def find_messages(text, camera="gate"):
            lines = (
                (message, line)
                for message in ntfy.messages
                for line in message["message"].splitlines()
            )
            return [message for message, line in lines if line.startswith(camera) and text in line]

        wait_until(lambda: find_messages("is gone"))
        server.publish("s3cret-path", "a.mp4", loop=True)
        message = wait_until(lambda: find_messages("too fast"))[0]
        pixels = np.asarray(Image.open(urlopen(message["attachment"]["url"])), int)
        wait_until(
            lambda: any(
                "too fast" in path.read_text() for path in Path().glob("*/live/*/*/*/*.csv")
            )
        )
        watcher.kill()
        watcher.wait()

    start = json.loads(Path("stdout.txt").read_text().splitlines()[0])
    assert f"gate, {start['start_time'][:19].replace('T', ' ')}: too fast" in message["message"]
    ys, xs = np.nonzero(pixels[..., 0] - pixels[..., 1] > 110)  # the box is red
    assert xs.min() <= start["box"]["x"] + start["box"]["width"] / 2 <= xs.max()
    assert ys.min() <= start["box"]["y"] + start["box"]["height"] / 2 <= ys.max()
    assert [len(find_messages("is gone", camera)) for camera in ("gate", "door", "shed")] == [
        1,
        1,
        1,
    ]
    assert [len(find_messages("is back", camera)) for camera in ("gate", "door")] == [1, 0]
    assert start["id"] in [
        event.id for result in vadcli.load_results("results") for event in result.events
    ]

    errors = Path("stderr.txt").read_text()
    assert errors.count("door: Server returned 401") == errors.count("error: shed: ") == 1
    files = [Path("stdout.txt"), Path("stderr.txt"), *Path("results").rglob("*")]
    written = b"".join(path.read_bytes() for path in files if path.is_file())
    assert "s3cret" not in f"{written} {files} {[message['message'] for message in ntfy.messages]}"


def test_site_of_files_ends_with_them_and_reports_the_failed_camera():
    run_ffmpeg("-i", get_sample_path("quiet"), "-t", 1, "short.mp4")
    run_ffmpeg(
        "-i", "short.mp4", "-vf", "transpose,scale=64:128", "upright.mp4"
    )  # a different scene, not only a different aspect ratio
    write_site(gate="short.mp4", yard="upright.mp4")
    with pytest.raises(vadcli.IncompleteError, match=r"^yard: its frames are 64x128"):
        list(vadcli.watch_site("site.toml"))
    assert [
        (result.camera, result.manifest.frame_count) for result in vadcli.load_results("results")
    ] == [("gate", 10)]
