"""Hold preprocessed batches and their features in a temporary file, for calibration."""

import tempfile
from collections.abc import Iterator
from dataclasses import fields, replace

import numpy as np

from vadcli.detectors.protocol import InferenceContext
from vadcli.errors import wrap_errors
from vadcli.preprocessing.frame_batch import FrameBatch

_MAX_BYTES = 4_000_000_000
_INTERVAL_S = 600
"""Video is retained or skipped in intervals of this length."""


class BatchCache:
    """If the video does not fit, it retains intervals that are spread evenly over it."""

    def __init__(self, total_duration_s: float, max_bytes: int = _MAX_BYTES) -> None:
        self._max_bytes, self._bytes_per_s = max_bytes, max_bytes / total_duration_s
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._contexts: list[InferenceContext] = []
        self._interval_index, self._is_retaining = -1, True
        self._retained_bytes = self._offered_bytes = 0

    @property
    def retained_fraction(self) -> float:
        """By size, which like the number of events grows with the activity."""
        return self._retained_bytes / self._offered_bytes

    def add(self, batch: FrameBatch, context: InferenceContext, elapsed_s: float) -> None:
        """`elapsed_s` is the duration of all training video before `batch`."""
        if (index := int(elapsed_s // _INTERVAL_S)) != self._interval_index:
            self._interval_index = index
            self._is_retaining = self._retained_bytes <= self._bytes_per_s * elapsed_s
        batch = replace(batch, color_images=batch.color_images[:0])
        arrays = [getattr(batch, field.name) for field in fields(batch)]
        self._offered_bytes += (size := sum(values.nbytes for values in arrays))
        self._is_retaining &= self._retained_bytes + size <= self._max_bytes
        if self._is_retaining:
            with wrap_errors(f"cannot write training data to {tempfile.gettempdir()} (TMPDIR)"):
                for values in arrays:
                    np.save(self._file, values)
            self._retained_bytes += size
            self._contexts.append(context)

    def __iter__(self) -> Iterator[tuple[FrameBatch, InferenceContext]]:
        self._file.seek(0)
        for context in self._contexts:
            yield FrameBatch(*(np.load(self._file) for _ in fields(FrameBatch))), context

    def close(self) -> None:
        self._file.close()
