"""Array and geometry types shared by all stages."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# OpenCV's annotations erase element types, so each use documents its own dtype.
Array = NDArray[Any]


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int

    @property
    def area(self) -> int:
        return self.width * self.height


def find_true_ranges(flags: Array) -> list[tuple[int, int]]:
    """Return the first and last index of each run of true values in the 1-D array `flags`."""
    edges = np.flatnonzero(np.diff(flags.astype(np.int8), prepend=0, append=0))
    return list(zip(edges[::2].tolist(), (edges[1::2] - 1).tolist(), strict=True))


def hash_tensors(prefix: str, tensors: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(prefix.encode())
    for name, values in sorted(tensors.items()):
        digest.update(f"{name}{values.dtype}{values.shape}".encode())
        digest.update(values.tobytes())
    return digest.hexdigest()[:16]
