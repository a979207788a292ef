"""Record a video of each event of a live stream, with padding before and after it."""

import io
import math
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from vadcli.arrays import Array, Box, Size
from vadcli.errors import VadError
from vadcli.events.anomaly_map import ScoredFrame
from vadcli.events.tracks import Event
from vadcli.files import replace_file_atomically
from vadcli.rendering.overlay import OverlayRenderer, convert_to_rgb, paste_planes
from vadcli.results.clip_ranges import MAX_CLIP_DURATION_S
from vadcli.settings import EventRules
from vadcli.video.frame import Frame
from vadcli.video.packet_buffer import EncodedPacket, PacketDecoder
from vadcli.video.writer import LOW_LATENCY_X264_OPTIONS, VideoWriter

# The videos are encoded while scoring continues, so their cost is limited.
_MAX_FPS = 15
_MAX_CONCURRENT_RECORDINGS = 6


@dataclass
class _Recording:
    writer: VideoWriter
    open_files: ExitStack
    start_s: float
    last_written_s: float = -math.inf


class EventRecorder:
    def __init__(
        self, size: Size, source_size: Size, anomaly_types: tuple[str, ...], rules: EventRules
    ) -> None:
        """Packets hold images of `size`. Event boxes are in pixels of `source_size`."""
        self._size, self._source_size, self._rules = size, source_size, rules
        self._overlay = OverlayRenderer(size, anomaly_types, rules.threshold)
        self._buffered_groups: deque[list[tuple[ScoredFrame, EncodedPacket]]] = deque()
        """The latest frames, in groups that each start with a key frame."""
        self._recordings: dict[Path, _Recording] = {}
        self._decoder: PacketDecoder | None = None
        """Decodes every packet while any recording is open."""

    def add(self, row: ScoredFrame, packet: EncodedPacket) -> None:
        groups, rules = self._buffered_groups, self._rules
        if packet.is_keyframe:
            groups.append([])
        groups[-1].append((row, packet))
        buffer_duration_s = rules.padding + rules.min_length + min(rules.merge_gap, 5)
        while len(groups) > 1 and groups[1][0][0].time <= row.time - buffer_duration_s:
            groups.popleft()
        for path, recording in list(self._recordings.items()):
            if row.time - recording.start_s >= MAX_CLIP_DURATION_S:
                self.stop(path)
        if self._decoder:
            planes = self._decoder(packet)
            for recording in self._recordings.values():
                self._write_frame(recording, row, planes)

    def render_thumbnail(self, event: Event) -> bytes:
        """Return a JPEG with the box and reason of an event that has just started."""
        frames = self._decode_buffer(event.start_s, PacketDecoder())
        box_planes = next(planes for row, planes in frames if row.frame >= event.box_frame)
        planes, jpeg = [plane.copy() for plane in box_planes], io.BytesIO()
        box = np.rint(np.multiply(event.box, [*np.divide(self._size, self._source_size)] * 2))
        self._overlay.draw_box(planes, Box(*box.astype(int).tolist()), event.reason)
        Image.fromarray(convert_to_rgb(planes)).save(jpeg, "JPEG", quality=85, subsampling=0)
        return jpeg.getvalue()

    def start(self, path: Path, event_start_s: float, template_frame: Frame) -> None:
        """Start a recording, unless too many are open. Those then show this event too."""
        if len(self._recordings) >= _MAX_CONCURRENT_RECORDINGS:
            return
        open_files = ExitStack()
        temporary_path = open_files.enter_context(replace_file_atomically(path))
        writer = open_files.enter_context(
            VideoWriter(
                temporary_path, self._size, _MAX_FPS, template_frame, 1, LOW_LATENCY_X264_OPTIONS
            )
        )
        self._decoder = PacketDecoder()
        for row, planes in self._decode_buffer(event_start_s - self._rules.padding, self._decoder):
            recording = self._recordings.setdefault(path, _Recording(writer, open_files, row.time))
            self._write_frame(recording, row, planes)

    def stop(self, path: Path) -> None:
        recording = self._recordings.pop(path, None)
        self._decoder = self._decoder if self._recordings else None
        if recording:
            recording.open_files.close()

    def stop_all(self) -> None:
        """Stop all recordings after a write error, saving those that can still be saved."""
        for path in list(self._recordings):
            with suppress(VadError):
                self.stop(path)

    def _decode_buffer(
        self, start_s: float, decoder: PacketDecoder
    ) -> Iterator[tuple[ScoredFrame, list[Array]]]:
        for group in self._buffered_groups:
            if group[-1][0].time < start_s:
                continue
            for row, packet in group:
                planes = decoder(packet)
                if row.time >= start_s:
                    yield row, planes

    def _write_frame(self, recording: _Recording, row: ScoredFrame, planes: list[Array]) -> None:
        if row.time - recording.last_written_s > 0.95 / _MAX_FPS:
            output_frame, canvas = recording.writer.allocate_frame()
            paste_planes(canvas, planes, 0, 0)
            if row.anomaly_map and row.score >= self._rules.threshold:
                self._overlay.draw(canvas, row.anomaly_map)
            recording.writer.write(output_frame, row.time - recording.start_s)
            recording.last_written_s = row.time
