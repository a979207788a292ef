"""Decode a video file or stream, and recover from corrupted data."""

import math
import warnings
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.video.frame import PictureType

from vadcli.arrays import Size
from vadcli.errors import VadError, wrap_errors
from vadcli.settings import DEFAULT_FPS
from vadcli.video.activity_gate import (
    ActivityGate,
    SkippedImage,
    compute_reset_time,
    is_gate_supported,
)
from vadcli.video.frame import MAX_PIXELS, Frame, Reader, check_size
from vadcli.video.timestamps import parse_creation_time

type _Image = av.VideoFrame | SkippedImage

_TEXT_FORMATS = {"tty", "bin", "xbin", "adf", "idf"}  # FFmpeg renders text files as video
_REORDER_DEPTH = 16
"""The maximum number of frames between a decoding error and the timestamp gap that it causes."""
_MAX_FRAME_INTERVAL_S = 1.5
"""A longer interval between two frames is a gap in the recording."""
_MAX_FRAME_LOSS_S = 600
"""A longer interval is not counted as lost frames, even after a decoding error."""
_MAX_FPS = 2000
"""A higher frame rate indicates constant timestamps, which a muxer may have incremented by 1."""

# Options are passed before the format is detected, and each demuxer accepts only its own.
warnings.filterwarnings("ignore", "The demuxer did not use these options", module=__name__)


def open_video(
    path: Path, threads: int = 1, fps: float = DEFAULT_FPS, skip_idle: bool = False
) -> "VideoReader":
    """Open a video file. `fps` applies only to an elementary stream without a frame rate.

    With `skip_idle`, the frames of an idle GOP repeat its keyframe instead of being decoded.
    """
    # A playlist must not access the network.
    options = {"protocol_whitelist": "file", "framerate": str(fps)}
    with wrap_errors(f"{path}: cannot be read as video", av.FFmpegError):
        if path.stat().st_size == 0:
            raise VadError(f"{path}: the file is empty")
        # FFmpeg would parse a relative path that contains a colon as a protocol.
        return VideoReader(str(path), str(path.absolute()), options, threads, fps, skip_idle)


class VideoReader(Reader):
    def __init__(
        self,
        name: str,
        url: str,
        container_options: dict[str, str],
        threads: int = 1,
        fps: float = DEFAULT_FPS,
        skip_idle: bool = False,
        **open_options: Any,
    ) -> None:
        """`name` replaces `url` in error messages. `open_options` are passed to `av.open`."""
        super().__init__()
        defaults = {"fflags": "-genpts", "correct_ts_overflow": "0"}
        self._container: InputContainer = av.open(
            url, "r", container_options=defaults | container_options, **open_options
        )
        self._demuxed_until_s = 0.0
        self._origin_s: float | None = None
        """The container timestamp that corresponds to frame time 0."""
        self._nominal_period_s = 1 / fps
        try:
            self._open_stream(name, threads, skip_idle)
        except BaseException:
            self.close()
            raise

    def _open_stream(self, name: str, threads: int, skip_idle: bool) -> None:
        streams = [
            stream
            for stream in self._container.streams.video
            if stream.codec_context and not stream.disposition & av.stream.Disposition.attached_pic
        ]
        if not streams or self._container.format.name in _TEXT_FORMATS:
            raise VadError(f"{name}: contains no video stream")
        self._stream = stream = max(
            streams, key=lambda stream: stream.codec_context.width * stream.codec_context.height
        )
        self._codec = codec = stream.codec_context
        self._time_base = float(stream.time_base or 0)
        check_size(name, codec.width, codec.height)
        self._uses_gate = skip_idle and is_gate_supported(codec)
        codec.thread_type = "AUTO"
        # Threads slow down the decoding of small frames and use too much memory for large ones.
        codec.thread_count = threads if 576 < codec.height <= 2304 else 1
        codec.options = {"max_pixels": str(MAX_PIXELS)}
        if codec.name == "hevc":  # this decoder conceals errors by default
            codec.options |= {"err_detect": "explode"}
        self.expected_frame_count = stream.frames or None
        self.expected_duration_s = (self._container.duration or 0) / av.time_base or None
        self.creation_time = parse_creation_time(self._container.metadata.get("creation_time", ""))
        if 0 < (rate := float(stream.guessed_rate or stream.average_rate or 0)) < _MAX_FPS / 2:
            self._nominal_period_s = 1 / rate

        frames = self._iterate_frames()
        first_frames = list(islice(frames, 2))
        if not first_frames:
            raise VadError(f"{name}: no frame could be decoded")
        if len(first_frames) == 1:
            raise VadError(f"{name}: has only 1 frame, but scoring motion requires at least 2")
        image = first_frames[0].image
        width = round(image.width * (stream.sample_aspect_ratio or 1))
        is_transposed = first_frames[0].quarter_turns % 2
        self.size = Size(image.height, width) if is_transposed else Size(width, image.height)
        self._frames = chain(first_frames, frames)

    def seek_frames(self, time: float) -> Iterator[Frame]:
        if self._uses_gate:
            origin_s = self._origin_s or 0
            time = max(compute_reset_time(time + origin_s) - origin_s, 0)
        margin_s = 0.0
        while True:  # some containers seek past the requested keyframe
            target_s = max(time - margin_s, 0) + (self._origin_s or 0)
            try:
                self._container.seek(int(target_s / (self._time_base or 1)), stream=self._stream)
            except av.FFmpegError:  # a recorder's proprietary container may have no index
                return self._frames
            frames = self._iterate_frames()
            first = next(frames, None)
            if margin_s >= time or (first and first.image.key_frame and first.time <= time):
                return chain([first] if first else [], frames)
            margin_s = 2 * margin_s + 2

    def close(self) -> None:
        super().close()
        self._container.close()
        # PyAV frees a decoder and its reference frames only when the last reference to it is gone.
        for attribute in ("_stream", "_codec"):
            vars(self).pop(attribute, None)

    def _demux(self) -> Iterator["av.Packet[Any]"]:
        return self._container.demux()

    def _read_packets(self, errors: list[Exception]) -> Iterator["av.Packet[Any]"]:
        """Yield the video packets. An error that ends demuxing is appended to `errors`."""
        video_index = self._stream.index
        time_bases = [float(stream.time_base or 0) for stream in self._container.streams]
        try:
            for packet in self._demux():
                stream_index, timestamp = packet.stream_index, packet.pts or packet.dts
                if timestamp and stream_index < len(time_bases):
                    # Audio may be longer than video, so any stream can reach the declared duration.
                    end_s = (timestamp + (packet.duration or 0)) * time_bases[stream_index]
                    self._demuxed_until_s = max(self._demuxed_until_s, end_s)
                if stream_index == video_index or (
                    not packet.size and packet.stream is self._stream
                ):
                    yield packet
        except (av.FFmpegError, IndexError) as error:  # IndexError: a stream that starts mid-file
            errors.append(error)

    def _decode_stream(self) -> Iterator[_Image | None]:
        """Yield the images in presentation order, and None for each error."""

        def decode(packet: "av.Packet[Any] | None") -> Iterator[av.VideoFrame | None]:
            if packet is not None and packet.is_corrupt:
                yield None
            yield from self._decode_packet(packet)

        errors: list[Exception] = []
        packets = self._read_packets(errors)
        if self._uses_gate:
            yield from ActivityGate(self._codec, decode, self._time_base).decode_packets(packets)
        else:
            yield from chain.from_iterable(map(decode, packets))
        if errors:
            yield None
            yield from decode(None)

    def _decode_packet(self, packet: "av.Packet[Any] | None") -> Iterator[av.VideoFrame | None]:
        try:
            for image in self._codec.decode(packet):
                yield None if image.is_corrupt else image
        except EOFError:
            pass
        except av.FFmpegError:
            yield None

    def _check_references(self) -> Iterator[tuple[_Image | None, bool]]:
        """Yield each item of `_decode_stream` and whether its later reference frame is corrupt."""
        b_frames: list[av.VideoFrame] = []
        for image in self._decode_stream():
            if (
                isinstance(image, av.VideoFrame)
                and image.pict_type == PictureType.B
                and len(b_frames) < _REORDER_DEPTH
            ):
                b_frames.append(image)
                continue
            yield from ((b_frame, image is None) for b_frame in b_frames)
            b_frames.clear()
            yield image, False
        yield from ((b_frame, False) for b_frame in b_frames)

    def _iterate_frames(self) -> Iterator[Frame]:
        period_s, self._previous_timestamp_s = self._nominal_period_s, math.inf
        previous_time, last_undamaged_time, previous_interval_s = -period_s, 0.0, 0.0
        error_count, frames_since_error = 0, _REORDER_DEPTH
        is_undamaged, quarter_turns = True, None
        for item, has_corrupt_reference in self._check_references():
            if item is None:
                error_count, frames_since_error, is_undamaged = error_count + 1, 0, False
                continue
            is_skipped = isinstance(item, SkippedImage)
            image, ticks = (
                item if isinstance(item, SkippedImage) else (item, item.best_effort_timestamp)
            )
            if quarter_turns is None:
                quarter_turns = round(image.rotation / 90) % 4
            expected_time = previous_time + (1 + error_count) * period_s
            time = self._compute_frame_time(ticks, expected_time, follows_error=error_count > 0)
            is_near_error = frames_since_error < _REORDER_DEPTH
            if time <= previous_time:
                if is_near_error:
                    continue  # the error reordered this frame, which is already counted as lost
                time = previous_time + period_s / 8
            interval_s = time - previous_time
            may_have_lost_frames = is_near_error and interval_s < _MAX_FRAME_LOSS_S
            lost_count = round(interval_s / period_s) - 1 if may_have_lost_frames else 0
            # Two long intervals in succession indicate a lower frame rate, not a second gap.
            follows_gap = interval_s > max(
                _MAX_FRAME_INTERVAL_S, 3 * period_s, 1.5 * previous_interval_s
            )
            if lost_count > 0:
                self.frame_count += lost_count
            elif follows_gap:
                self.record_gap(previous_time, time, "no frames")
            elif self.frame_count:
                period_s += (interval_s - period_s) / min(self.frame_count, 8)
            follows_damage = has_corrupt_reference or lost_count > 0 or not is_undamaged
            if follows_damage:
                is_undamaged = image.key_frame
                self.record_gap(last_undamaged_time, time, "damage")
            self.frame_count += 1
            is_discontinuous = follows_gap or follows_damage
            yield Frame(
                self.frame_count - 1,
                time,
                image,
                quarter_turns,
                is_undamaged,
                is_discontinuous,
                is_skipped=is_skipped,
            )
            if is_undamaged:
                last_undamaged_time = time
            previous_time, previous_interval_s = time, interval_s
            error_count, frames_since_error = 0, frames_since_error + 1
        self._record_truncation(previous_time, period_s, error_count)

    def _compute_frame_time(
        self, ticks: int | None, expected_time: float, follows_error: bool
    ) -> float:
        """Return the presentation time `ticks` in seconds from the start of the clip."""
        if ticks is None:
            self.seekable = False
            return expected_time
        timestamp_s = ticks * self._time_base
        if self._origin_s is None:
            self._origin_s = timestamp_s
            if follows_error and (start_ticks := self._stream.start_time) is not None:
                self._origin_s = min(timestamp_s, start_ticks * self._time_base)
        elif timestamp_s - self._origin_s < expected_time - 2 * _MAX_FRAME_INTERVAL_S:
            # Timestamps restart where files were concatenated.
            self._origin_s, self.seekable = timestamp_s - expected_time, False
        is_repeated = abs(timestamp_s - self._previous_timestamp_s) < 1 / _MAX_FPS
        self._previous_timestamp_s = timestamp_s
        return expected_time if is_repeated else timestamp_s - self._origin_s

    def _record_truncation(self, last_time: float, period_s: float, error_count: int) -> None:
        declared_s = (self._container.duration or 0) / av.time_base
        is_comparable = self._demuxed_until_s and self.seekable
        missing_s = declared_s - self._demuxed_until_s if is_comparable else 0
        if error_count or missing_s > max(0.25, 3 * period_s):
            lost_count = max(1, round(max(missing_s, 0) / period_s) + error_count)
            self.frame_count += lost_count
            end_s = last_time + lost_count * period_s
            self.record_gap(max(last_time, 0), end_s, "the file is cut short")
