import ssl
import subprocess
import threading
import time
from contextlib import closing
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path

import av
import pytest

from tests.helpers import find_program, get_sample_path, run_ffmpeg, wait_until
from vadcli.errors import UsageError, VadError
from vadcli.video.live import iterate_connections
from vadcli.video.stream import StreamReader
from vadcli.video.urls import escape_url_password

X264 = ("-c:v", "libx264", "-preset", "ultrafast", "-g", 10)


@pytest.fixture
def start_server():
    """Return a function that serves the working directory and returns its URL.

    The function's `requested_paths` attribute lists the requests.
    """
    servers = []

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            start.requested_paths.append(self.path)
            if self.path != "/old/moved.m3u8":
                return super().do_GET()
            self.send_response(302)
            self.send_header("Location", "/all.m3u8")
            self.end_headers()

        def log_message(self, *_):
            pass

    def start(tls=False):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if tls:
            request_options = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out camera.pem"
            subject_options = "-subj /CN=camera -addext subjectAltName=IP:127.0.0.1"
            command = [find_program("openssl"), *request_options.split(), *subject_options.split()]
            subprocess.run(command, check=True, capture_output=True)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain("camera.pem", "key.pem")
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http{'s' * tls}://127.0.0.1:{server.server_port}"

    start.requested_paths = []
    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def open_connection(url, **options):
    return next(iterate_connections(url, 10, threading.Event(), **options))


def test_live_hls_drops_no_frame_and_waits_for_the_next_segment(start_server):
    run_ffmpeg("-i", get_sample_path("quiet"), "-t", 12, *X264, "-hls_time", 6, "all.m3u8")
    playlist = Path("all.m3u8").read_text()
    Path("live.m3u8").write_text(playlist[: playlist.rindex("#EXTINF")])
    with closing(open_connection(f"{start_server()}/live.m3u8")) as connection:
        publisher = threading.Timer(5.5, Path("all.m3u8").replace, ["live.m3u8"])
        publisher.start()
        indices = [frame.index for frame in connection if not time.sleep(0.005)]
    assert indices == list(range(120))


def test_consumer_slower_than_real_time_drops_stream_frames(start_server):
    run_ffmpeg("-i", get_sample_path("quiet"), *X264, "live.ts")
    with closing(open_connection(f"{start_server()}/live.ts")) as connection:
        frames = iter(connection)
        next(frames)
        time.sleep(3)
        assert next(frames).index > 5


def test_reconnection_is_retried_until_validation_passes(start_server, caplog):
    def validate(reader):
        if reader.size.width < reader.size.height:
            raise VadError("wrong aspect ratio")

    for name, size in (("valid.ts", "64x48"), ("invalid.ts", "48x64")):
        run_ffmpeg("-i", get_sample_path("quiet"), "-t", 1, "-s", size, *X264, name)
    url = start_server()
    with pytest.raises(VadError, match="wrong aspect ratio"):
        open_connection(f"{url}/invalid.ts", validate=validate)

    def restore_valid_stream():
        wait_until(lambda: len(start_server.requested_paths) >= request_count + 2)
        Path("valid.ts").replace("live.ts")

    Path("live.ts").write_bytes(Path("valid.ts").read_bytes())
    connections = iterate_connections(f"{url}/live.ts", 10, threading.Event(), validate)
    next(connections).close()
    Path("invalid.ts").replace("live.ts")
    request_count = len(start_server.requested_paths)
    threading.Thread(target=restore_valid_stream).start()
    with closing(next(connections)) as connection:
        assert connection.size == (64, 48)
    assert caplog.text.count("wrong aspect ratio") == 1


@pytest.mark.parametrize("path", ["all0.ts", "all.m3u8", "old/moved.m3u8"])
def test_certificate_is_verified_and_can_be_trusted(start_server, monkeypatch, path):
    run_ffmpeg("-i", get_sample_path("quiet"), "-t", 2, *X264, "-hls_time", 1, "all.m3u8")
    url = f"{start_server(tls=True)}/{path}".replace("//", "//me:S3CRET@")
    with pytest.raises(VadError, match=r"not trusted \(self.signed.*--insecure") as error:
        open_connection(url)
    assert "S3CRET" not in str(error.value)
    assert not start_server.requested_paths
    with StreamReader(url, insecure=True) as reader:
        frame_count = len(list(reader))
    monkeypatch.setenv("SSL_CERT_FILE", "camera.pem")
    with StreamReader(url) as reader:
        assert len(list(reader)) == frame_count == (10 if path == "all0.ts" else 20)


def test_missing_hls_segments_are_logged_and_skipped(start_server, caplog, capfd):
    run_ffmpeg("-i", get_sample_path("quiet"), "-t", 5, *X264, "-hls_time", 1, "all.m3u8")
    for index in (2, 3):
        Path(f"all{index}.ts").unlink()
    with StreamReader(f"{start_server(tls=True)}/all.m3u8", insecure=True) as reader:
        assert list(reader)[-1].time == pytest.approx(4.9)
    assert caplog.text.count("404") == 2
    assert "Traceback" not in capfd.readouterr().err


def test_macos_webcam_gets_a_frame_rate_and_reads_are_retried(monkeypatch):
    container = av.open(get_sample_path("quiet"))
    packets = container.demux()

    class Webcam:
        duration = None

        def __getattr__(self, name):
            return getattr(container, name)

        def demux(self):
            yield next(packets)
            raise av.BlockingIOError(35, "Resource temporarily unavailable")

    def open_webcam(url, mode, format, container_options, **_):
        assert (url, format, container_options["framerate"]) == ("0", "avfoundation", "30")
        return Webcam()

    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr(av, "open", open_webcam)
    with StreamReader("0") as reader:
        frames = [(frame.index, frame.is_undamaged) for frame in islice(reader, 30)]
    assert frames == [(index, True) for index in range(30)]


@pytest.mark.parametrize(
    ("unescaped", "expected"),
    [
        ("me:a#b@cam/x", "me:a%23b@cam/x"),
        ("me:a/b?c@cam:554/x?y=1", "me:a%2Fb%3Fc@cam:554/x?y=1"),
        ("me:12#@cam", "me:12%23@cam"),
        ("me:p@ss#1@cam", "me:p%40ss%231@cam"),
        ("me:/%25@cam", "me:%2F%25@cam"),
        ("me:a%23b@cam/x", "me:a%23b@cam/x"),
        ("cam/x?pwd=a@b", "cam/x?pwd=a@b"),
        ("[::1]/x?pwd=a@b", "[::1]/x?pwd=a@b"),
    ],
)
def test_special_characters_in_password_are_escaped(unescaped, expected):
    assert escape_url_password(f"rtsp://{unescaped}") == f"rtsp://{expected}"


@pytest.mark.parametrize("unescaped", ["me:12/34@cam", "me:pw@cam/x?mail=a@b", "me:p@ss/1@cam"])
def test_ambiguous_url_is_rejected(unescaped):
    with pytest.raises(UsageError, match="where the password"):
        escape_url_password(f"rtsp://{unescaped}")


def test_time_to_open_a_stream_is_not_lag(start_server, monkeypatch):
    def open_with_delay(*arguments, open_container=av.open, **options):
        time.sleep(1)
        return open_container(*arguments, **options)

    run_ffmpeg("-i", get_sample_path("quiet"), "-t", 1, *X264, "live.ts")
    monkeypatch.setattr(av, "open", open_with_delay)
    with StreamReader(f"{start_server()}/live.ts") as reader:
        assert reader.lag_s < 0.5
