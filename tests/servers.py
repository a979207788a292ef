"""Real servers on loopback, for tests and benchmarks."""

import json
import subprocess
import threading
import time
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.parse import quote
from urllib.request import urlopen

from tests.helpers import find_free_port, find_program, is_listening, wait_until


class Server:
    def __init__(self, directory="."):
        self.directory, self.port, self._processes = Path(directory), find_free_port(), []

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        for process in self._processes:
            process.kill()
            process.wait()

    def _spawn_process(self, name, *arguments):
        null_streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        command = [find_program(name), *map(str, arguments)]
        self._processes.append(subprocess.Popen(command, cwd=self.directory, **null_streams))
        return self._processes[-1]


class RtspServer(Server):
    password = "s3cret#1"

    def start(self):
        (self.directory / "mediamtx.yml").write_text(
            f"rtspAddress: 127.0.0.1:{self.port}\nrtspTransports: [tcp]\n"
            + "".join(f"{protocol}: no\n" for protocol in ("rtmp", "hls", "webrtc", "srt"))
            + f"authInternalUsers:\n- user: guard\n  pass: {self.password}\n"
            + "  permissions: [action: publish, action: read]\n"
            + "paths:\n  all_others:\n"
        )
        self._spawn_process("mediamtx", "mediamtx.yml")
        wait_until(lambda: is_listening(self.port))

    def get_url(self, path, password=None):
        return f"rtsp://guard:{password or quote(self.password)}@127.0.0.1:{self.port}/{path}"

    def publish(self, path, video, *options, loop=False):
        """Publish `video` in real time, without transcoding unless `options` specify a codec."""
        input_options = ("-re", "-stream_loop", -loop, "-i", Path(video).absolute(), "-c", "copy")
        output_options = ("-rtsp_transport", "tcp", "-f", "rtsp", self.get_url(path))
        return self._spawn_process("ffmpeg", *input_options, *options, *output_options)


class NtfyServer(Server):
    """An ntfy server with a subscriber. Each of `messages` has its receipt time in `arrived`."""

    topic = "s3cret-topic"

    def __init__(self, directory=".", allow_attachments=True):
        super().__init__(directory)
        self.url, self.messages = f"ntfy://127.0.0.1:{self.port}/{self.topic}", []
        self._allow_attachments = allow_attachments

    def start(self):
        host = f"127.0.0.1:{self.port}"
        (self.directory / "ntfy.yml").write_text(
            f"listen-http: {host}\nbase-url: http://{host}\n"
            "visitor-request-limit-exempt-hosts: 127.0.0.1\n"
            + "attachment-cache-dir: attachments\n"
            * self._allow_attachments
        )
        self._spawn_process("ntfy", "serve", "--config", "ntfy.yml")
        wait_until(lambda: is_listening(self.port))
        stream = urlopen(f"http://{host}/{self.topic}/json")
        stream.readline()
        threading.Thread(target=self._receive_messages, args=(stream,), daemon=True).start()

    def _receive_messages(self, stream):
        with stream, suppress(OSError, HTTPException):
            for message in map(json.loads, stream):
                if message["event"] == "message":
                    self.messages.append(message | {"arrived": time.time()})
