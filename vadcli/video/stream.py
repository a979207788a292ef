"""Read a network stream or a webcam, and measure how far decoding lags behind it."""

import math
import ssl
import sys
import time
from collections.abc import Iterator
from typing import Any

import av

from vadcli.text import redact_url
from vadcli.video.hls import HlsFetcher
from vadcli.video.video import VideoReader

READ_TIMEOUT_S = 5.0
HLS_READ_TIMEOUT_S = 30.0
"""HLS delivers no data until the next segment is published."""
_MAX_DECODING_LAG_S = 3.0
"""At a greater lag, packets are dropped until the next keyframe."""
_PROCESSING_TIME_FRACTION = 0.95
"""The fraction of a frame's duration available to process it. A camera's clock may run fast."""
_WEBCAM_INPUTS = {"darwin": ("avfoundation", "{}"), "win32": ("vfwcap", "{}")}
_FORMATS_WITHOUT_TIMESTAMPS = {"mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc"}


class StreamReader(VideoReader):
    def __init__(self, source: str, insecure: bool = False, name: str | None = None) -> None:
        name = name or redact_url(source)
        self._opened_at = self._deadline = time.monotonic()
        self._is_skipping_to_keyframe, self._previous_dts_s = False, math.inf
        self.max_read_wait_s = 0.0
        """The longest wait for a packet so far."""
        options = {
            "rtsp_transport": "tcp",
            "analyzeduration": "500000",
            "live_start_index": "-1",
            "tls_verify": str(int(not insecure)),
        }
        # The FFmpeg build in PyAV's wheels searches only Red Hat's certificate paths.
        if ca_file := ssl.get_default_verify_paths().cafile:
            options["ca_file"] = ca_file
        url, open_options = source, dict[str, Any](timeout=READ_TIMEOUT_S)
        if source.isdecimal():
            input_format, template = _WEBCAM_INPUTS.get(sys.platform, ("v4l2", "/dev/video{}"))
            url, open_options["format"] = template.format(source), input_format
            if sys.platform == "darwin":  # AVFoundation rejects FFmpeg's default of 29.97
                options["framerate"] = "30"
        elif ".m3u8" in source.lower():
            open_options["timeout"] = HLS_READ_TIMEOUT_S
            if source.startswith("https://"):
                open_options["io_open"] = HlsFetcher(name, insecure, READ_TIMEOUT_S)
                options["http_persistent"] = "0"
        super().__init__(name, url, options, **open_options)
        self._deadline = time.monotonic()  # waiting for the first keyframe does not count as lag

    @property
    def is_finite(self) -> bool:
        """Whether the URL serves a file with a known duration instead of a live stream."""
        return bool(self._container.duration)

    @property
    def has_timestamps(self) -> bool:
        """If False, frames are timed on arrival and must be read without delay."""
        return self._container.format.name not in _FORMATS_WITHOUT_TIMESTAMPS

    @property
    def lag_s(self) -> float:
        """The time by which processing the frames has exceeded their duration.

        Time spent waiting for packets is excluded, so bursts of frames do not cause lag.
        """
        return time.monotonic() - self._deadline

    def _demux(self) -> Iterator["av.Packet[Any]"]:
        requested_at = time.monotonic()
        while time.monotonic() - requested_at < READ_TIMEOUT_S:
            try:
                for packet in super()._demux():
                    wait_s = time.monotonic() - requested_at
                    self._deadline += wait_s
                    self.max_read_wait_s = max(self.max_read_wait_s, wait_s)
                    yield packet
                    requested_at = time.monotonic()
                return
            except BlockingIOError:  # AVFoundation reads are non-blocking
                time.sleep(0.005)

    def _compute_frame_time(
        self, ticks: int | None, expected_time: float, follows_error: bool
    ) -> float:
        if not self.has_timestamps:
            return time.monotonic() - self._opened_at
        # A connection starts between keyframes, so errors before the first frame are expected.
        return super()._compute_frame_time(ticks, expected_time, follows_error=False)

    def _decode_packet(self, packet: "av.Packet[Any] | None") -> Iterator[av.VideoFrame | None]:
        if packet and packet.dts is not None and self.has_timestamps and not self.is_finite:
            dts_s = packet.dts * float(packet.time_base)
            interval_s, self._previous_dts_s = dts_s - self._previous_dts_s, dts_s
            # A repeated or decreasing timestamp does not give the frame's duration.
            duration_s = interval_s if interval_s > 1e-3 else self._nominal_period_s
            deadline = self._deadline + _PROCESSING_TIME_FRACTION * duration_s
            self._deadline = min(deadline, time.monotonic())
            self._is_skipping_to_keyframe = not packet.is_keyframe and (
                self._is_skipping_to_keyframe or self.lag_s > _MAX_DECODING_LAG_S
            )
            if self._is_skipping_to_keyframe:
                return
        yield from super()._decode_packet(packet)
