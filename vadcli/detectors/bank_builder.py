"""Reduce any amount of normal video to a bounded memory bank per fold, and a sample of images."""

from typing import NamedTuple

import cv2
import numpy as np
import torch

from vadcli.arrays import Array
from vadcli.networks.memory_bank import MemoryBank, concatenate_banks, create_bank, select_coreset
from vadcli.preprocessing.frame_batch import FrameBatch

_BUFFER_SIZE, _SELECTED_PER_BUFFER = 192, 16
"""Once a fold's bank is full, only the most novel embeddings of each buffer are considered."""
MAX_SAMPLED_POSITIONS = 250_000
"""The sample holds as many images as have this many grid positions in total."""


class SampledImage(NamedTuple):
    jpeg: bytes
    fold: int
    source_index: int
    embedding: Array


class MemoryBankBuilder:
    def __init__(self, fold_capacity: int, device: str) -> None:
        self._capacity, self._device = fold_capacity, device
        self._random = np.random.default_rng(0)
        self._buffer: list[Array] = []
        self._fold = 0
        self.banks: dict[int, MemoryBank] = {}
        self.sample: list[SampledImage] = []
        """A uniform random sample of all images."""
        self.sources: list[tuple[int, float]] = []
        """The chunk index and time of each image."""

    def add(self, batch: FrameBatch, fold: int, chunk_index: int) -> None:
        times = batch.times[batch.has_color]
        for time, image, embedding in zip(times, batch.color_images, batch.embeddings, strict=True):
            if fold != self._fold or len(self._buffer) == _BUFFER_SIZE:
                self.flush()
            index, max_count = len(self.sources), MAX_SAMPLED_POSITIONS // embedding[..., 0].size
            slot = index if index < max_count else int(self._random.integers(index + 1))
            if slot < max_count:
                sampled = SampledImage(encode_jpeg(image), fold, index, embedding.copy())
                self.sample[slot : slot + 1] = [sampled]
            self._fold = fold
            self._buffer.append(embedding)
            self.sources.append((chunk_index, time))

    def flush(self) -> None:
        if not self._buffer:
            return
        embeddings = torch.from_numpy(np.stack(self._buffer)).flatten(1, 2).to(self._device)
        end, self._buffer = len(self.sources), []
        indices = torch.arange(end - len(embeddings), end, dtype=torch.int32, device=self._device)
        bank = create_bank(embeddings, self._fold, indices)
        if existing := self.banks.get(self._fold):
            count = max(self._capacity - existing.size, _SELECTED_PER_BUFFER)
            bank = concatenate_banks([existing, select_coreset(bank, count, existing)])
        is_full = bank.size > 1.5 * self._capacity
        self.banks[self._fold] = select_coreset(bank, self._capacity) if is_full else bank


def perturb_image(image: Array, random: np.random.Generator, is_gray: bool = False) -> Array:
    """Return `image` with a small shift, another exposure, noise and compression artifacts."""
    shift = np.column_stack([np.eye(2), random.uniform(-1.5, 1.5, 2)])
    shifted = cv2.warpAffine(image, shift, image.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
    if is_gray:
        shifted = cv2.cvtColor(cv2.cvtColor(shifted, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    noise = random.uniform(0, 6) * random.standard_normal((*image.shape[:2], 1), np.float32)
    noisy = (shifted * np.float32(random.uniform(0.75, 1.25)) + noise).clip(0, 255)
    return decode_jpeg(encode_jpeg(noisy.astype(np.uint8), int(random.integers(25, 90))))


def encode_jpeg(image: Array, quality: int = 80) -> bytes:
    options = (cv2.IMWRITE_JPEG_QUALITY, quality)
    return cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), options)[1].tobytes()


def decode_jpeg(jpeg: bytes) -> Array:
    return np.asarray(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB))
