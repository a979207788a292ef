"""Nearest-neighbor search in a memory bank, with NumPy on a CPU and with torch on a GPU."""

from typing import Any

import numpy as np

from vadcli.arrays import Array

type ArrayOrTensor = Any

EXCLUDED = 1e9
"""Added to a squared distance to exclude an embedding from a search."""
_SHARED_QUERY_FRACTION = 0.25
"""The fraction of an image's positions, those with the largest distances, that are compared with
the shared embeddings."""


class NearestNeighborSearch:
    """Finds the distance to the nearest embedding of the same position, or a shared one.

    In short video most positions have never had a person in them, which the shared embeddings
    make up for.
    """

    def __init__(
        self,
        embeddings: ArrayOrTensor,
        is_excluded: ArrayOrTensor,
        shared_indices: ArrayOrTensor,
        device: str,
    ) -> None:
        """`embeddings` is float32 (positions, count, features). `shared_indices` are flat."""
        self._device = device
        embeddings, is_excluded, shared_indices = (
            _move_to_device(x, device) for x in (embeddings, is_excluded, shared_indices)
        )
        xp = _get_namespace(embeddings)
        squared_norms = xp.einsum("pcf,pcf->pc", embeddings, embeddings)
        squared_norms = xp.where(is_excluded, squared_norms + EXCLUDED, squared_norms)
        self._local = embeddings, squared_norms
        self._shared = (
            embeddings.reshape(1, -1, embeddings.shape[2])[:, shared_indices],
            squared_norms.reshape(1, -1)[:, shared_indices],
        )

    def find_distances(self, maps: Array) -> Array:
        """Map (images, rows, columns, features) embeddings to (images, rows, columns) distances."""
        if not len(maps):
            return np.zeros(maps.shape[:3], np.float32)
        queries = maps.reshape(len(maps), -1, maps.shape[3]).astype(np.float32)
        distances = self(_move_to_device(queries, self._device))
        return np.asarray(_move_to_device(distances, "cpu")).reshape(maps.shape[:3])

    def __call__(self, queries: ArrayOrTensor) -> ArrayOrTensor:
        """Map float32 (images, positions, features) to (images, positions) distances."""
        xp, query_norms = _get_namespace(queries), (queries * queries).sum(2)
        nearest = find_min_distances(queries.swapaxes(0, 1), *self._local).T
        count = max(1, round(_SHARED_QUERY_FRACTION * queries.shape[1]))
        rows = xp.arange(len(queries), device=queries.device)[:, None]
        index = rows, (nearest + query_norms).argsort(stable=True)[:, -count:]
        selected = queries[index].reshape(1, -1, queries.shape[2])
        shared = find_min_distances(selected, *self._shared).reshape(-1, count)
        nearest[index] = xp.minimum(nearest[index], shared)
        return (nearest + query_norms).clip(min=0) ** 0.5


def find_min_distances(
    queries: ArrayOrTensor, embeddings: ArrayOrTensor, squared_norms: ArrayOrTensor
) -> ArrayOrTensor:
    """Return (sets, queries) smallest squared distances, less the queries' squared norms."""
    xp, queries = _get_namespace(queries), -2 * queries
    # A CPU is fastest within its cache.
    max_elements = 1 << (19 if str(queries.device) == "cpu" else 27)
    query_step = max(1, max_elements // embeddings.shape[1])
    set_step = max(1, query_step // queries.shape[1])
    minima = xp.empty(queries.shape[:2], dtype=queries.dtype, device=queries.device)
    for first_set in range(0, len(queries), set_step):
        sets = slice(first_set, first_set + set_step)
        for first_query in range(0, queries.shape[1], query_step):
            index = sets, slice(first_query, first_query + query_step)
            distances = queries[index] @ embeddings[sets].mT
            distances += squared_norms[sets, None]
            minima[index] = xp.amin(distances, 2)
    return minima


def _move_to_device(values: ArrayOrTensor, device: str) -> ArrayOrTensor:
    if device == "cpu":
        return values if isinstance(values, np.ndarray) else values.cpu().numpy()
    import torch

    return torch.as_tensor(values, device=device)


def _get_namespace(values: ArrayOrTensor) -> Any:
    if isinstance(values, np.ndarray):
        return np
    import torch

    return torch
