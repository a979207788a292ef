"""Skip the decoding of groups of pictures (GOPs) in which nothing happens.

An object that appears and disappears between two keyframes shows only in the packet sizes. Encoded
sensor noise and rate control vary those by more than a small object adds, so a GOP is skipped only
if its packets are nearly empty and as large as those of GOPs that were decoded and found idle.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise, takewhile
from typing import Any, NamedTuple

import av
import cv2
import numpy as np

from vadcli.arrays import Array
from vadcli.video.frame import get_planes

type Packet = av.Packet[Any]
type DecodeFunction = Callable[[Packet | None], Iterator[av.VideoFrame | None]]

_RESET_INTERVAL_S = 180
"""The gate discards its state at multiples of this container time, so that a reader that seeks
skips the same GOPs as one that starts at the first frame."""
_MAX_GOP_S, _MAX_GOP_LENGTH = 10, 300
"""Longer GOPs are decoded. The length also bounds the packet buffer."""
_MAX_INTERVAL_RATIO = 1.75
"""A frame interval of this many times the median indicates a lost packet."""
_OBJECT_BYTES_PER_ROW, _OBJECT_KEYFRAME_FRACTION = 1 / 12, 0.001
"""Two estimates of the bytes that the smallest detectable object adds to a packet: from the frame
height and from the keyframe size. The lower one is the unit of the next three limits."""
_MAX_MEAN_SIZE = 5
"""Larger packets contain activity, noise or the padding of a constant bit rate."""
_MAX_PACKET_DEVIATION = 1.5
"""The limit on the difference between a packet's size and the idle size at its index in the GOP."""
_MAX_WINDOW_DEVIATION, _WINDOW_LENGTH = 0.6, 4
"""The limit on the mean of that difference over this many consecutive packets."""
_MIN_IDLE_GOP_COUNT, _MAX_IDLE_GOP_COUNT = 3, 7
"""The idle size is the median over this many decoded GOPs."""
_CELLS_PER_SIDE, _MIN_CELL_PIXELS, _MAX_CELL_CHANGE = 48, 5, 4
"""Two images match if the mean luma of no cell differs by more than `_MAX_CELL_CHANGE`. These are
the sampler's cell size and idle limit, in limited-range luma."""


class SkippedImage(NamedTuple):
    """A frame of a skipped GOP."""

    keyframe: av.VideoFrame
    pts: int


class _Candidate(NamedTuple):
    """The frames from one keyframe to the next, if their packets are intact and nearly empty."""

    timestamps: list[int]
    """In presentation order, including both keyframes."""
    sizes: Array
    """The sizes of the non-key packets in bytes, in decoding order."""
    object_bytes: float


def is_gate_supported(codec: av.VideoCodecContext) -> bool:
    return codec.name in ("h264", "hevc") and codec.pix_fmt in ("yuv420p", "yuvj420p")


def compute_reset_time(container_time_s: float) -> float:
    """Return a container time from which reading reproduces the decisions at `container_time_s`."""
    return (container_time_s - _MAX_GOP_S) // _RESET_INTERVAL_S * _RESET_INTERVAL_S - 1


class ActivityGate:
    """One pass over a stream. Its decisions do not depend on the decoder's thread count."""

    def __init__(
        self, codec: av.VideoCodecContext, decode: DecodeFunction, time_base: float
    ) -> None:
        """`decode` yields None for each error, and drains `codec` if its packet is None."""
        self._codec, self._decode, self._time_base = codec, decode, time_base
        self._height = codec.height
        self._has_length_prefixes = (codec.extradata or b"").startswith(b"\x01")
        self._idle_sizes: deque[Array] = deque(maxlen=_MAX_IDLE_GOP_COUNT)
        self._reset_index = 0
        self._previous_idle: _Candidate | None = None
        """The previous GOP, if it was idle."""
        self._cached_keyframe: tuple[Packet, av.VideoFrame, Array] | None = None
        self._is_drained = True
        self._duplicate_timestamps: set[int | None] = set()
        """Those of keyframes that are decoded again to restart the decoder."""

    def decode_packets(
        self, packets: Iterable[Packet]
    ) -> Iterator[av.VideoFrame | SkippedImage | None]:
        """Yield an image per frame in presentation order, and None for each error.

        The frames that an open GOP shows before its keyframe count as part of the previous GOP.
        """
        overlap: list[Packet] = []
        for gop, next_gop in pairwise(chain(_split_gops(packets), [[]])):
            keyframe, trailing = gop[0], gop[len(overlap) or 1 :]
            is_keyframe_consumed, overlap = bool(overlap), _get_overlap(next_gop)
            candidate = self._find_candidate([keyframe, *trailing, *overlap[1:], *next_gop[:1]])
            if candidate:
                yield from self._drain_decoder()
                if images := self._skip_gop(candidate, keyframe, next_gop[0]):
                    yield from images[is_keyframe_consumed : None if overlap else -1]
                    continue
            pending = [keyframe, *trailing, *overlap]
            if is_keyframe_consumed and self._is_drained:
                self._duplicate_timestamps.add(keyframe.pts)
            elif is_keyframe_consumed:
                del pending[0]
            self._previous_idle, self._is_drained = None, False
            decoded = chain.from_iterable(map(self._decode_packet, pending))
            yield from self._learn_gop(candidate, decoded) if candidate else decoded

    def _find_candidate(self, packets: list[Packet]) -> _Candidate | None:
        """`packets` are those of one GOP, followed by the next keyframe."""
        first, last = packets[0], packets[-1]
        if not (len(packets) > _WINDOW_LENGTH + 1 and first.is_keyframe and last.is_keyframe):
            return None
        sizes = np.array([packet.size for packet in packets[1:-1]])
        object_bytes = min(
            _OBJECT_BYTES_PER_ROW * self._height, _OBJECT_KEYFRAME_FRACTION * first.size
        )
        if sizes.mean() > _MAX_MEAN_SIZE * object_bytes or not all(map(self._is_intact, packets)):
            return None
        timestamps = sorted(packet.pts or 0 for packet in packets)
        intervals_s = np.diff(timestamps) * self._time_base
        is_regular = (
            (timestamps[0], timestamps[-1]) == (first.pts, last.pts)
            and intervals_s.min() > 0
            and intervals_s.max() < _MAX_INTERVAL_RATIO * np.median(intervals_s)
            and intervals_s.sum() <= _MAX_GOP_S
        )
        return _Candidate(timestamps, sizes, object_bytes) if is_regular else None

    def _is_intact(self, packet: Packet) -> bool:
        """Return whether `packet` is an ordinary frame whose NAL unit lengths are consistent."""
        if packet.pts is None or packet.is_corrupt or packet.is_discard:
            return False
        if not self._has_length_prefixes:
            return True
        data, offset = memoryview(packet), 0
        while length := int.from_bytes(data[offset : offset + 4]):
            offset += 4 + length
        return offset == packet.size and not packet.has_sidedata("new_extradata")

    def _skip_gop(self, gop: _Candidate, first: Packet, last: Packet) -> list[SkippedImage]:
        """Return an image for each of `gop.timestamps`, or none if `gop` must be decoded."""
        reset_index = int(gop.timestamps[0] * self._time_base // _RESET_INTERVAL_S)
        if reset_index != self._reset_index:
            self._reset_index = reset_index
            self._idle_sizes.clear()
        # The previous GOP must match too, so that the start or end of a freeze is decoded.
        if not (self._has_idle_sizes(self._previous_idle) and self._has_idle_sizes(gop)):
            return []
        start, end = self._decode_keyframe(first), self._decode_keyframe(last)
        if not (start and end and _do_cells_match(start[1], end[1])):
            return []
        self._previous_idle = gop
        images = [SkippedImage(start[0], pts) for pts in gop.timestamps[:-1]]
        return [*images, SkippedImage(end[0], gop.timestamps[-1])]

    def _has_idle_sizes(self, gop: _Candidate | None) -> bool:
        references = [sizes for sizes in self._idle_sizes if gop and len(sizes) == len(gop.sizes)]
        if not gop or len(references) < _MIN_IDLE_GOP_COUNT:
            return False
        deviations = (gop.sizes - np.median(references, 0)) / gop.object_bytes
        window_means = np.convolve(deviations, np.ones(_WINDOW_LENGTH) / _WINDOW_LENGTH)
        return bool(
            np.abs(deviations).max() <= _MAX_PACKET_DEVIATION
            and np.abs(window_means).max() <= _MAX_WINDOW_DEVIATION
        )

    def _learn_gop(
        self, gop: _Candidate, images: Iterable[av.VideoFrame | None]
    ) -> Iterator[av.VideoFrame | None]:
        """Yield all images of `gop`, and record its packet sizes if the images match."""
        is_idle, first_cells = True, None
        for image in chain(images, self._drain_decoder()):
            if image is None:
                is_idle = False
            elif is_idle:
                cells = _compute_cells(image)
                first_cells = cells if first_cells is None else first_cells
                is_idle = _do_cells_match(first_cells, cells)
            yield image
        if is_idle:
            self._idle_sizes.append(gop.sizes)
            self._previous_idle = gop

    def _decode_keyframe(self, packet: Packet) -> tuple[av.VideoFrame, Array] | None:
        """Return the image and its cells, or None after an error. The decoder must be drained."""
        if not self._cached_keyframe or self._cached_keyframe[0] is not packet:
            images = [*self._decode(packet), *self._decode(None)]
            self._codec.flush_buffers()
            if len(images) != 1 or not (image := images[0]) or not image.key_frame:
                return None
            self._cached_keyframe = packet, image, _compute_cells(image)
        return self._cached_keyframe[1:]

    def _decode_packet(self, packet: Packet | None) -> Iterator[av.VideoFrame | None]:
        for image in self._decode(packet):
            if image and image.pts in self._duplicate_timestamps:
                self._duplicate_timestamps.remove(image.pts)
            else:
                yield image

    def _drain_decoder(self) -> Iterator[av.VideoFrame | None]:
        if not self._is_drained:
            yield from self._decode_packet(None)
            self._codec.flush_buffers()
            self._is_drained = True


def _split_gops(packets: Iterable[Packet]) -> Iterator[list[Packet]]:
    gop: list[Packet] = []
    for packet in packets:
        if gop and (packet.is_keyframe or len(gop) == _MAX_GOP_LENGTH):
            yield gop
            gop = []
        gop.append(packet)
    if gop:
        yield gop


def _get_overlap(gop: list[Packet]) -> list[Packet]:
    """Return an open GOP's keyframe and the packets that are shown before it, or an empty list."""
    if not gop or not gop[0].is_keyframe or (keyframe_pts := gop[0].pts) is None:
        return []
    leading = list(
        takewhile(lambda packet: packet.pts is not None and packet.pts < keyframe_pts, gop[1:])
    )
    return [gop[0], *leading] if leading else []


def _compute_cells(image: av.VideoFrame) -> Array:
    luma = get_planes(image)[0]
    while (cell_pixels := min(luma.shape) // _CELLS_PER_SIDE) >= 2 * _MIN_CELL_PIXELS:
        # OpenCV vectorizes only the factor 2.
        luma = cv2.resize(luma, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    scale = 1 / max(_MIN_CELL_PIXELS, cell_pixels)
    return cv2.resize(luma, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)


def _do_cells_match(a: Array, b: Array) -> bool:
    return a.shape == b.shape and cv2.norm(a, b, cv2.NORM_INF) <= _MAX_CELL_CHANGE
