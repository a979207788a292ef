"""Patches of false alarms. Each suppresses similar patches near it, and changes no network."""

import numpy as np

from vadcli.arrays import Array

_MAX_COUNT = 8192
"""Beyond this count, the oldest exemplars are dropped."""
_FEATURE_RADIUS = 0.9
"""The RMS distance, in standard deviations of D's features, within which an exemplar applies."""
_POSITION_RADIUS = 0.12
"""The distance, as a fraction of the image, within which it applies."""
_TRUE_EVENT_CLEARANCE = 0.7
"""An exemplar's radius is at most this fraction of its distance to a patch of a true event."""


class FalseAlarmExemplars:
    """A patch is a row of its position (two image fractions) and its features."""

    def __init__(self, rows: Array | None = None) -> None:
        self.rows = np.zeros((0, 0), np.float32) if rows is None else rows
        """Each row is a radius, followed by a patch."""

    def __len__(self) -> int:
        return len(self.rows)

    def add(self, patches: Array) -> None:
        new_rows = np.column_stack([np.full(len(patches), _FEATURE_RADIUS, np.float32), patches])
        self.rows = np.concatenate([self.rows.reshape(-1, new_rows.shape[1]), new_rows])
        self.rows = self.rows[-_MAX_COUNT:]

    def exclude(self, patches: Array) -> None:
        """Shrink the exemplars so that none matches any of `patches`."""
        if len(self):
            distances = self._compute_distances(patches).min(0)
            self.rows[:, 0] = np.minimum(self.rows[:, 0], _TRUE_EVENT_CLEARANCE * distances)

    def match(self, patches: Array) -> Array:
        return np.asarray((self._compute_distances(patches) < self.rows[:, 0]).any(1))

    def _compute_distances(self, patches: Array) -> Array:
        """Return (patches, exemplars) RMS distances; infinite where the positions are far apart."""
        positions, features, exemplars = patches[:, :2], patches[:, 2:], self.rows[:, 3:]
        squares = np.square(features).sum(1)[:, None] + np.square(exemplars).sum(1)
        distances = np.sqrt(np.maximum(squares - 2 * features @ exemplars.T, 0) / features.shape[1])
        distances[(np.abs(positions[:, None] - self.rows[:, 1:3]) > _POSITION_RADIUS).any(2)] = (
            np.inf
        )
        return np.asarray(distances)
