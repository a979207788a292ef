"""Training patches of video, sampled on the device without synchronizing with the host."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from vadcli.arrays import Array
from vadcli.networks.augmentation import degrade_frames
from vadcli.networks.devices import Device
from vadcli.networks.samples import Samples, encode_context
from vadcli.preprocessing.change import (
    ACTIVE_FRACTION,
    compute_change_fractions,
    denoise_image,
    match_image,
)
from vadcli.preprocessing.grid import CELL, PATCH, STRIDE, compute_patch_means, downsample_to_cells
from vadcli.preprocessing.illumination import compute_gain

_SLOW_CAMERA_FRACTION = 0.15
"""The fraction of patches that are sampled at the intervals of a slower camera."""
_MAX_PATCHES_PER_FRAME = 400
_MAX_DEGRADED_BLOCKS = 16
_IDLE, _ACTIVE, _STRONG_MOTION = range(3)


class Block(NamedTuple):
    """A few seconds of one chunk, at twice the sampling rate so that it can be fast-forwarded."""

    chunk_index: int
    times: list[float]
    images: list[Array]


class PatchDataset:
    """Patches that span three frames, mostly from where something moves."""

    def __init__(self, blocks: Sequence[Block], step_s: float, device: Device) -> None:
        self.device, self._step_s, self._block_count = torch.device(device), step_s, len(blocks)
        self._period_s = float(np.mean(np.concatenate([np.diff(b.times) for b in blocks])))
        self.duration_s = sum(len(block.times) for block in blocks) * self._period_s
        self._stride = max(1, round(step_s / self._period_s))
        # Some blocks are used twice, the second time shaken or heavily compressed.
        blocks = [*blocks, *blocks[:: max(2, len(blocks) // _MAX_DEGRADED_BLOCKS)]]
        lengths = [len(block.times) for block in blocks]
        self._times = np.concatenate([block.times for block in blocks])
        self._block_indices = np.repeat(np.arange(len(blocks)), lengths)
        self._chunk_indices = np.repeat([block.chunk_index for block in blocks], lengths)
        self._height, self._width = blocks[0].images[0].shape
        self._host_images = np.empty((len(self._times), self._height, self._width), np.uint8)

        def stabilize_block(index: int) -> Array:
            images, start = blocks[index].images, sum(lengths[:index])
            if index >= self._block_count:
                images = degrade_frames(images, 1 / self._period_s, np.random.default_rng(index))
            gain = compute_gain(downsample_to_cells(images[0]))
            for position, image in enumerate(images, start):
                image = cv2.convertScaleAbs(denoise_image(image), alpha=gain)
                is_first = position == start
                previous = self._host_images[position - 1]
                self._host_images[position] = image if is_first else match_image(image, previous)[0]
            return self._find_patches(start, start + len(images))

        with ThreadPoolExecutor() as pool:
            self._patches = np.concatenate(list(pool.map(stabilize_block, range(len(blocks)))))
        self.typical_speed = self._measure_speed()
        """The median displacement of moving objects, in pixels per step."""
        self._images = torch.from_numpy(self._host_images).to(device)
        # Times are relative to their block, since float32 cannot resolve frames within hours.
        offsets = self._times - np.repeat([block.times[0] for block in blocks], lengths)
        self._steps = torch.from_numpy((offsets / step_s).astype(np.float32)).to(device)
        self._is_usable = np.ones(len(self._times), bool)
        self._select_patches()

    def __len__(self) -> int:
        return len(self._normal_patches)

    def exclude_interval(self, chunk_index: int, start_s: float, end_s: float) -> None:
        is_outside = (self._times < start_s) | (self._times > end_s)
        self._is_usable &= is_outside | (self._chunk_indices != chunk_index)
        self._select_patches()

    def sample(self, count: int) -> Samples:
        return self._extract(self._choose(self._normal_patches, count), None)

    def sample_accelerated(self, speeds: Tensor) -> Samples:
        """Return fast-forwarded patches of strong motion, with the context of normal speed."""
        return self._extract(self._choose(self._strong_patches, len(speeds)), speeds)

    def sample_moving_objects(self, count: int) -> tuple[Tensor, Tensor]:
        """Return single-frame patches of strong motion, and an estimate of their background."""
        frame, row, column, first, last = self._choose(self._strong_patches, count).unbind(1)
        offsets = torch.rand(count, 3, device=self.device) * (last - first)[:, None]
        frames = torch.cat([frame[:, None], first[:, None] + offsets.long()], 1)
        foreground, a, b, c = self._gather(frames, row, column).unbind(1)
        return foreground, c.clamp(a.minimum(b), a.maximum(b))  # the median of a, b and c

    def iterate_windows(self) -> Iterator[tuple[int, Array, Array, Array, Array]]:
        """Yield per block its chunk index, and the times, windows, steps and active patches."""
        stride = self._stride
        for index in range(self._block_count):
            frames = np.flatnonzero(self._block_indices == index)[::stride]
            if len(frames) < 3:
                continue
            masks = self._measure_motion(self._host_images[frames], 1, STRIDE) > ACTIVE_FRACTION
            if len(rows := np.flatnonzero(masks.any((1, 2)))):
                windows = frames[rows[:, None] + np.arange(3)]
                times, chunk_index = self._times[windows], int(self._chunk_indices[frames[0]])
                images = self._host_images[windows]
                yield chunk_index, times[:, 1], images, np.diff(times), masks[rows]

    def _choose(self, patches: Tensor, count: int) -> Tensor:
        indices = torch.randint(len(patches), (count,), device=self.device)
        return patches.index_select(0, indices).long()

    def _extract(self, patches: Tensor, speeds: Tensor | None) -> Samples:
        frame, row, column, first, last = patches.unbind(1)
        count, device = len(patches), self.device
        max_row, max_column = self._height - PATCH, self._width - PATCH
        row = (row + torch.randint(-2, 3, (count,), device=device)).clamp(0, max_row)
        column = (column + torch.randint(-2, 3, (count,), device=device)).clamp(0, max_column)

        # Other frame rates and dropped frames change the intervals, which the context states.
        intervals = (0.15 * torch.randn(count, 2, device=device)).exp()
        draw = torch.rand(count, 1, device=device) / _SLOW_CAMERA_FRACTION
        intervals *= torch.where(draw < 1, 1.3 + 1.3 * draw, 1) * (self._step_s / self._period_s)
        intervals = intervals.round().clamp(min=1)

        def select_frames(intervals: Tensor) -> Tensor:
            before, after = intervals.round().long().unbind(1)
            neighbors = (frame - before).maximum(first), frame, (frame + after).minimum(last)
            return torch.stack(neighbors, 1)

        frames = select_frames(intervals)
        context = encode_context(
            row / max_row, column / max_column, self._steps[frames].diff(dim=1)
        )
        if speeds is not None:
            frames = select_frames(intervals * speeds[:, None])
        return Samples(self._gather(frames, row, column), context)

    def _gather(self, frames: Tensor, row: Tensor, column: Tensor) -> Tensor:
        offsets = torch.arange(PATCH, device=self.device)
        lines = (frames * self._height + row[:, None])[..., None] + offsets
        starts = lines * self._width + column[:, None, None]
        if not self._images.is_cpu:
            return self._images.view(-1)[starts[..., None] + offsets].float()
        # A CPU copies whole rows of a patch much faster than single pixels.
        rows = self._images.view(-1).unfold(0, PATCH, 1).index_select(0, starts.view(-1))
        return rows.view(*frames.shape, PATCH, PATCH).float()

    @staticmethod
    def _measure_motion(images: Array, frame_stride: int, patch_stride: int) -> Array:
        """Return per window and patch the smaller of its two steps' fractions of changed pixels."""
        pairs = zip(images, images[frame_stride:], strict=False)
        fractions = np.array([compute_change_fractions(cv2.absdiff(*pair)) for pair in pairs])
        means = compute_patch_means(fractions, patch_stride) / 255
        return np.asarray(np.minimum(means[frame_stride:], means[:-frame_stride]))

    def _find_patches(self, start: int, end: int) -> Array:
        """Return rows of frame index, top, left and motion level for one block."""
        random, tables = np.random.default_rng(start), [np.zeros((0, 4), np.int32)]
        if end - start <= 2 * self._stride:
            return tables[0]
        motion = self._measure_motion(self._host_images[start:end], self._stride, CELL)
        levels = np.digitize(motion, [ACTIVE_FRACTION, 2 * ACTIVE_FRACTION], right=True)
        for frame, frame_levels in enumerate(levels, start + self._stride):
            indices = random.permutation(np.flatnonzero(frame_levels))[:_MAX_PATCHES_PER_FRAME]
            # Idle patches are the only training data if nothing ever moves.
            indices = np.append(indices, random.integers(frame_levels.size, size=10))
            rows, columns = np.unravel_index(indices, frame_levels.shape)
            table = [
                np.full_like(rows, frame),
                rows * CELL,
                columns * CELL,
                frame_levels[rows, columns],
            ]
            tables.append(np.stack(table, 1, dtype=np.int32))
        return np.concatenate(tables)

    def _measure_speed(self) -> float:
        frames = self._patches[self._patches[:, 3] == _STRONG_MOTION, 0]
        speeds = [np.zeros(0)]
        for frame in frames[:: len(frames) // 30 + 1]:
            before, after = self._host_images[[frame, frame + self._stride]]
            points = np.argwhere(cv2.absdiff(before, after) > 20)[::7, ::-1].astype(np.float32)
            if len(points):
                tracked, is_tracked, _ = cv2.calcOpticalFlowPyrLK(
                    before, after, points, points.copy(), winSize=(9, 9), maxLevel=2
                )
                speeds.append(np.linalg.norm(tracked - points, axis=1)[is_tracked.ravel() > 0])
        measured = np.concatenate(speeds)
        return float(np.clip(np.median(measured), 1, 8)) if len(measured) else 2.0

    def _select_patches(self) -> None:
        """Copy the usable patches to the device, each with the frame range that it may span."""
        is_usable, levels = self._is_usable, self._patches[:, 3]
        segments = np.cumsum(np.diff(self._block_indices * 2 + is_usable, prepend=-1) != 0)
        first, end = (np.searchsorted(segments, segments, side) for side in ("left", "right"))
        frames = np.arange(len(is_usable))
        margins = np.minimum(frames - first, end - 1 - frames) * is_usable // self._stride
        margins = margins[self._patches[:, 0]]

        def to_device(mask: Array) -> Tensor:
            patches = self._patches[mask]
            table = np.column_stack([patches[:, :3], first[patches[:, 0]], end[patches[:, 0]] - 1])
            return torch.from_numpy(table.astype(np.int32)).to(self.device)

        self._strong_patches = to_device((margins >= 3) & (levels == _STRONG_MOTION))
        self.has_motion = len(self._strong_patches) >= 100
        min_level = _ACTIVE if self.has_motion else _IDLE
        self._normal_patches = to_device((margins >= 1) & (levels >= min_level))
