"""Buffer a stream's frames as H.264 packets, which need about 1% of the memory of raw frames."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import av
from av.video.frame import PictureType

from vadcli.arrays import Array, Size
from vadcli.errors import wrap_errors
from vadcli.video.frame import Frame, get_planes
from vadcli.video.writer import LOW_LATENCY_X264_OPTIONS, TIME_BASE, configure_encoder

KEYFRAME_INTERVAL_S = 5.0


class EncodedPacket(NamedTuple):
    """One encoded frame."""

    time: float
    data: bytes
    is_keyframe: bool
    """Whether it can be decoded without the preceding packets."""


class PacketEncoder:
    def __init__(self, size: Size, color_reference: Frame) -> None:
        self._size, self._keyframe_time, self._frame_count = size, -math.inf, 0
        self._codec = av.CodecContext.create("libx264", "w")
        self._codec.options = {
            **LOW_LATENCY_X264_OPTIONS,
            "x264-params": "keyint=infinite",
            "forced-idr": "1",
        }
        configure_encoder(self._codec, size, color_reference, threads=1)

    def __call__(self, frame: Frame) -> EncodedPacket:
        image = av.VideoFrame(*self._size, "yuv420p")
        for plane, source in zip(get_planes(image), frame.to_yuv_planes(self._size), strict=True):
            plane[:] = source
        if frame.time - self._keyframe_time >= KEYFRAME_INTERVAL_S - 1e-3:
            image.pict_type, self._keyframe_time = PictureType.I, frame.time
        image.pts, self._frame_count = self._frame_count, self._frame_count + 1
        (packet,) = self._codec.encode(image)
        return EncodedPacket(frame.time, bytes(packet), packet.is_keyframe)


class PacketDecoder:
    """Requires every packet in order, starting at a keyframe."""

    def __init__(self) -> None:
        self._codec = av.CodecContext.create("h264", "r")
        self._codec.thread_count = 1

    def __call__(self, packet: EncodedPacket) -> list[Array]:
        """Return the Y, U and V planes, which alias the decoder's buffers."""
        (image,) = self._codec.decode(av.Packet(packet.data))
        return get_planes(image)


def write_packet_buffer(
    path: Path, packets: Sequence[EncodedPacket], size: Size, end_s: float
) -> None:
    """Mux `packets`, which must start with a keyframe, into an MP4 file that ends at `end_s`."""
    times = [*(encoded.time for encoded in packets), end_s]
    ticks = [round((time - times[0]) / TIME_BASE) for time in times]
    with (
        wrap_errors(f"cannot write {path.name}", av.FFmpegError),
        av.open(path.absolute(), "w") as container,
    ):
        stream = container.add_mux_stream(
            "h264", width=size.width, height=size.height, time_base=TIME_BASE
        )
        pts = -1
        for encoded, tick, next_tick in zip(packets, ticks, ticks[1:], strict=False):
            packet, pts = av.Packet(encoded.data), max(tick, pts + 1)
            packet.stream, packet.time_base, packet.is_keyframe = (
                stream,
                TIME_BASE,
                encoded.is_keyframe,
            )
            packet.pts, packet.dts, packet.duration = pts, pts, max(next_tick - pts, 1)
            container.mux(packet)
