"""What each position of the view normally looks like, and the distance of an image from that."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from vadcli.arrays import Array, Size
from vadcli.networks.devices import scale_batch_size
from vadcli.networks.nearest_neighbors import NearestNeighborSearch
from vadcli.networks.runtime import GRAPH_PREFIX, NetworkRunner
from vadcli.preprocessing.grid import MAX_LONG_SIDE, MAX_SHORT_SIDE, blur_gaussian

if TYPE_CHECKING:
    from vadcli.networks.feature_extractor import FeatureExtractor

BACKBONE_PREFIX = "backbone."
_FEATURE_STRIDE = 16
_MAX_UPSCALING = 2
_CENTER_WEIGHT = 0.05
_HALF_CONFIDENCE_S = 1800.0
"""The duration of video at which per-position statistics get half of their full weight."""
_POSITION_QUANTILE = 0.99
"""The quantile of a position's held-out distances that sets its scale."""
_BORDER_WEIGHT = 0.8
"""Outermost embeddings average fewer positions and show cropped objects, so they vary more."""
_CPU_BATCH_PIXELS = 270_000


@dataclass(frozen=True)
class AppearanceSettings:
    width: int
    height: int
    """The size of the color images."""
    center_weight: float = 0.0
    """The extra weight of a position in the mean of its neighborhood, which shows small objects."""

    @classmethod
    def for_source(cls, source: Size) -> "AppearanceSettings":
        scale = min(MAX_SHORT_SIDE / min(source), MAX_LONG_SIDE / max(source), _MAX_UPSCALING)
        width, height = (
            max(4, round(x * scale / _FEATURE_STRIDE)) * _FEATURE_STRIDE for x in source
        )
        # The fine detail of an upscaled image is mostly compression artifacts.
        return cls(width, height, _CENTER_WEIGHT * min(1, _MAX_UPSCALING - scale))

    @property
    def grid_shape(self) -> tuple[int, int]:
        return self.height // _FEATURE_STRIDE, self.width // _FEATURE_STRIDE


class AppearanceModel:
    """Scores images. It is immutable: `AppearanceTrainer` returns the arrays of a new one."""

    def __init__(self, settings: AppearanceSettings, arrays: Mapping[str, Array], device: str):
        self.settings, self.arrays, self.device = settings, arrays, device
        self._extractor_weights = {
            name: values
            for name, values in arrays.items()
            if name.startswith(BACKBONE_PREFIX) or name == "projection"
        }
        self._extractor = NetworkRunner(
            self._build_extractor, repr(settings), self._extractor_weights, arrays, device
        )

    @property
    def confidence(self) -> float:
        return float(self.arrays["confidence"])

    @cached_property
    def reference_images(self) -> list[bytes]:
        parts = np.split(self.arrays["reference_jpegs"], self.arrays["reference_ends"][:-1])
        return [part.tobytes() for part in parts]

    def get_arrays(self) -> dict[str, Array]:
        arrays = {k: v for k, v in self.arrays.items() if not k.startswith(GRAPH_PREFIX)}
        images = np.zeros((2, self.settings.height, self.settings.width, 3), np.uint8)
        return arrays | self._extractor.export_graph((images, [0]))

    def embed(self, images: Array) -> Array:
        """Return float16 (n, rows, columns, features) for uint8 RGB `images`."""
        shape = (len(images), *self.settings.grid_shape, self.arrays["projection"].shape[1])
        embeddings, pixel_count = (
            np.zeros(shape, np.float16),
            self.settings.width * self.settings.height,
        )
        size = scale_batch_size(max(1, _CPU_BATCH_PIXELS // pixel_count), self.device)
        for start in range(0, len(images), size):
            embeddings[start : start + size] = self._extractor(images[start : start + size])
        return embeddings

    def compute_distances(self, embeddings: Array) -> Array:
        """Return scaled (n, rows, columns) distances from the memory bank."""
        distances: Array = self._search.find_distances(embeddings) / self.arrays["position_scales"]
        return distances

    def find_reference_images(self, embedding: Array) -> Array:
        """Return for each position the index of the reference image that is most similar there."""
        differences = self._reference_embeddings - embedding.astype(np.float32)
        indices: Array = blur_gaussian(np.vecdot(differences, differences), 1).argmin(0)
        return indices

    def _build_extractor(self) -> "FeatureExtractor":
        import torch

        from vadcli.networks.feature_extractor import FeatureExtractor

        weights = {
            name.removeprefix(BACKBONE_PREFIX): torch.from_numpy(values)
            for name, values in self._extractor_weights.items()
        }
        projection = weights.pop("projection")
        return FeatureExtractor(weights, projection, self.settings.center_weight)

    @cached_property
    def _reference_embeddings(self) -> Array:
        return self.arrays["reference_embeddings"].astype(np.float32)

    @cached_property
    def _search(self) -> NearestNeighborSearch:
        embeddings = self.arrays["embeddings"].astype(np.float32)
        arrays = embeddings, self.arrays["is_outlier"], self.arrays["shared_indices"]
        return NearestNeighborSearch(*arrays, self.device)


def compute_confidence(duration_s: float) -> float:
    """Return the weight, from 0 to 1, of per-position statistics of this much video."""
    return duration_s / (duration_s + _HALF_CONFIDENCE_S)


def compute_position_scales(held_out_distances: Array, confidence: float) -> Array:
    """Return the (rows, columns) divisors of distances. `confidence` is between 0 and 1."""
    quantiles = np.quantile(held_out_distances.astype(np.float32), _POSITION_QUANTILE, 0)
    levels = blur_gaussian(quantiles + 1e-6, 1.0)
    prior = np.full(levels.shape, 1 / _BORDER_WEIGHT)
    prior[1:-1, 1:-1] = 1
    scales: Array = (prior * (levels / levels.mean()) ** confidence).astype(np.float32)
    return scales
