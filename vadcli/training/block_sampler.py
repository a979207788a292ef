"""Keep a bounded sample of blocks, from any amount of video, to train the motion network on."""

import heapq
import math

import cv2
import numpy as np

from vadcli.arrays import Array
from vadcli.networks.patch_dataset import Block
from vadcli.preprocessing.change import MIN_CHANGE
from vadcli.preprocessing.sampling import CameraProfile, FrameSampler, Sample
from vadcli.video.frame import Frame

_BLOCK_STEPS = 30
_MAX_BYTES, _MAX_BLOCK_COUNT = 280_000_000, 250
"""At 360x240, that is five minutes."""
_IDLE_WEIGHT = 0.05


class BlockSampler:
    """Weighted reservoir sampling that favors motion at rarely used positions.

    Without that preference, a side door that is used twice a day would be missing. A block is
    accepted or rejected before it begins, so that most frames of long video are not converted.
    """

    def __init__(self, camera: CameraProfile, seed: int, max_bytes: int = _MAX_BYTES) -> None:
        self._camera, self._max_bytes = camera, max_bytes
        self._random = np.random.default_rng(seed)
        self._heap: list[tuple[float, int, Block]] = []
        self._bytes = self._block_count = 0
        self._min_priority = 0.0
        self._end_s = -math.inf
        self._open: tuple[float, Block, FrameSampler] | None = None
        self._cells: Array | None = None
        self._changed_mask: Array = np.zeros(1, bool)
        self._visit_counts: Array = np.zeros(1)

    def add(self, chunk_index: int, frame: Frame, time: float, sample: Sample | None) -> None:
        """`sample` is what the regular sampler has made of `frame`."""
        if sample:
            previous = sample.cells if self._cells is None else self._cells
            self._cells, self._changed_mask = (
                sample.cells,
                cv2.absdiff(sample.cells, previous) > MIN_CHANGE,
            )
        if time >= self._end_s or frame.follows_discontinuity or not frame.is_undamaged:
            self.close_block()
            if frame.is_undamaged:
                self._open_block(chunk_index, time)
        if self._open and (dense_sample := self._open[2].add(frame, time)):
            self._open[1].times.append(dense_sample.time)
            self._open[1].images.append(dense_sample.image)

    def close_block(self) -> None:
        if self._open and len(self._open[1].times) > 4:
            priority, block, _ = self._open
            heapq.heappush(self._heap, (priority, self._block_count, block))
            self._bytes += len(block.images) * block.images[0].nbytes
            while self._bytes > self._max_bytes or len(self._heap) > _MAX_BLOCK_COUNT:
                self._min_priority, _, block = heapq.heappop(self._heap)
                self._bytes -= len(block.images) * block.images[0].nbytes
        self._open, self._end_s = None, -math.inf

    def get_blocks(self) -> list[Block]:
        """Return the blocks in the order of the video."""
        return [block for _, _, block in sorted(self._heap, key=lambda entry: entry[1])]

    def _open_block(self, chunk_index: int, time: float) -> None:
        mask, step_s = self._changed_mask, self._camera.step_s
        self._block_count, self._end_s = self._block_count + 1, time + _BLOCK_STEPS * step_s - 1e-3
        self._visit_counts, weight = self._visit_counts + mask, _IDLE_WEIGHT
        if mask.any():
            counts = self._visit_counts
            weight += float(np.mean(counts[counts > 0].mean() / counts[mask]))
        if (priority := weight / self._random.exponential()) > self._min_priority:
            sampler = FrameSampler({}, self._camera.working_size, step_s / 2, idle_interval_s=0)
            self._open = priority, Block(chunk_index, [], []), sampler
