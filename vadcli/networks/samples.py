"""Input batches, and the sources that sample them on the device."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Samples(NamedTuple):
    pixels: Tensor
    """Float (samples, channels, height, width), in [0, 255]."""
    context: Tensor
    """The result of `encode_context` for patches, or the class index for images."""


class SampleSource(Protocol):
    def __len__(self) -> int: ...

    def sample(self, count: int) -> Samples: ...


def encode_context(rows: Tensor, columns: Tensor, time_steps: Tensor) -> Tensor:
    """Encode each patch's position and frame intervals as a (..., 4) conditioning vector.

    `rows` and `columns` are in [0, 1]. `time_steps` is (..., 2): the intervals before and after
    the middle frame, as multiples of the nominal interval.
    """
    components = (rows * 4 - 2, columns * 4 - 2, *(time_steps.log() * 2).unbind(-1))
    return torch.stack(torch.broadcast_tensors(*components), -1)  # type: ignore[no-untyped-call]


def decode_time_steps(context: Tensor) -> Tensor:
    return (context[..., 2:] / 2).exp()


class ImageDataset:
    def __init__(self, pixels: Tensor, classes: Tensor) -> None:
        self.pixels, self.classes = pixels, classes

    def __len__(self) -> int:
        return len(self.pixels)

    def sample(self, count: int) -> Samples:
        indices = torch.randint(len(self), (count,), device=self.pixels.device)
        return Samples(self.pixels.index_select(0, indices).float(), self.classes[indices])
