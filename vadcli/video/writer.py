"""Write browser-compatible H.264 with a timestamp for each frame."""

from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Self

import av
from av.video.reformatter import ColorRange

from vadcli.arrays import Array, Size
from vadcli.errors import wrap_errors
from vadcli.video.frame import Frame, get_planes

MAX_ROWS = 1080
X264_OPTIONS = {"preset": "superfast", "crf": "23", "x264-params": "mbtree=1:rc-lookahead=10"}
"""The preset disables mbtree, which nearly halves the file size for a fixed camera."""
LOW_LATENCY_X264_OPTIONS = {"preset": "ultrafast", "tune": "zerolatency", "qp": "25"}
"""For live streams: half the CPU time, a quarter of the memory, and no frame delay."""
TIME_BASE = Fraction(1, 12000)  # coarse enough for MP4 to represent a gap of two days
_BT601, _YUV_MATRICES = 6, {1, 5, 6, 7, 9}  # values of FFmpeg's AVColorSpace


def compute_output_size(source: Size, max_rows: int = MAX_ROWS) -> Size:
    """Scale `source` to even dimensions, large enough for captions and small enough to play."""
    scale = min(max(1, 320 / source.width), max_rows / source.height, 3840 / source.width)
    return Size(*(max(2, int(length * scale + 0.01) // 2 * 2) for length in source))


def configure_encoder(
    codec: av.VideoCodecContext, size: Size, color_reference: Frame, threads: int
) -> None:
    """Copy the color metadata of `color_reference`, since pixel values are not converted."""
    codec.width, codec.height = size
    codec.pix_fmt, codec.time_base, codec.color_range = "yuv420p", TIME_BASE, ColorRange.MPEG
    codec.thread_type, codec.thread_count = "FRAME", threads
    source = color_reference.image
    codec.colorspace = source.colorspace if source.colorspace in _YUV_MATRICES else _BT601
    codec.color_primaries, codec.color_trc = source.color_primaries, source.color_trc


class VideoWriter:
    def __init__(
        self,
        path: Path,
        size: Size,
        fps: float,
        color_reference: Frame,
        threads: int = 0,
        x264_options: Mapping[str, str] = X264_OPTIONS,
    ) -> None:
        self._path, self._size, self._last_pts = path, size, -1
        self._frame_duration = round(1 / fps / TIME_BASE)
        self._container = av.open(str(path.absolute()), "w", "mp4", {"movflags": "+faststart"})
        rate = Fraction(fps).limit_denominator(1001)
        options = {**x264_options, "g": str(max(1, round(5 * fps)))}
        self._stream = self._container.add_stream("libx264", rate, options, time_base=TIME_BASE)
        configure_encoder(self._stream.codec_context, size, color_reference, threads)

    def allocate_frame(self) -> tuple[av.VideoFrame, list[Array]]:
        """Return an uninitialized frame and writable views of its Y, U and V planes."""
        image = av.VideoFrame(*self._size, "yuv420p")
        return image, get_planes(image)

    def write(self, image: av.VideoFrame, time: float) -> None:
        self._last_pts = image.pts = max(self._last_pts + 1, round(time / TIME_BASE))
        image.time_base = TIME_BASE
        self._encode(image)

    def _encode(self, image: av.VideoFrame | None) -> None:
        with wrap_errors(f"cannot write {self._path.name}", av.FFmpegError):
            for packet in self._stream.encode(image):
                packet.duration = self._frame_duration  # otherwise players drop the last frame
                self._container.mux(packet)

    def close(self) -> None:
        with wrap_errors(f"cannot write {self._path.name}", av.FFmpegError), self._container:
            self._encode(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
