"""A bounded set of normal embeddings for each grid position."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vadcli.networks.nearest_neighbors import EXCLUDED, find_min_distances

UNKNOWN = -1
"""The fold and the source index of embeddings from an earlier training."""
_SHARED_COUNT = 8192
"""The number of embeddings that every position is compared with."""


class MemoryBank(NamedTuple):
    embeddings: Tensor
    """(positions, count, features). The other fields are (positions, count)."""
    folds: Tensor
    source_indices: Tensor
    """The index of the training image that each embedding comes from."""
    is_outlier: Tensor
    """Whether an embedding counts as normal only after a similar one has been added."""

    @property
    def size(self) -> int:
        return self.embeddings.shape[1]


def create_bank(
    embeddings: Tensor, folds: Tensor | int, source_indices: Tensor | int
) -> MemoryBank:
    """`embeddings` is (images, positions, features); the others have one value per image."""
    embeddings = embeddings.transpose(0, 1).float().contiguous()
    zeros = embeddings.new_zeros(embeddings.shape[:2], dtype=torch.int32)
    return MemoryBank(embeddings, zeros + folds, zeros + source_indices, zeros.bool())


def concatenate_banks(banks: Sequence[MemoryBank]) -> MemoryBank:
    return MemoryBank(*(torch.cat(fields, 1) for fields in zip(*banks, strict=True)))


def select_coreset(bank: MemoryBank, count: int, existing: MemoryBank | None = None) -> MemoryBank:
    """Select at each position the `count` embeddings that best complement `existing`."""
    if bank.size <= count:
        return bank
    # An outlier yields to a similar embedding, which shows that it recurs.
    weights = 1 - 0.5 * bank.is_outlier
    columns = _select_k_centers(bank.embeddings, count, weights, existing and existing.embeddings)
    rows = torch.arange(len(columns), device=columns.device)[:, None]
    return MemoryBank(*(values[rows, columns] for values in bank))


def select_shared_indices(embeddings: Tensor) -> Tensor:
    """Return flat indices of embeddings that represent the objects seen at any position.

    Objects lie far from their position's median, so embeddings are drawn in proportion to that
    squared distance.
    """
    deviations = (embeddings - embeddings.median(1, keepdim=True).values).square().sum(2)
    cumulative = deviations.flatten().cpu().double().add(1e-9).cumsum(0)
    targets = (torch.arange(_SHARED_COUNT) + 0.5) * cumulative[-1] / _SHARED_COUNT
    indices: Tensor = torch.unique(torch.searchsorted(cumulative, targets)).to(embeddings.device)
    return indices


def _select_k_centers(
    points: Tensor, count: int, weights: Tensor | float = 1.0, existing: Tensor | None = None
) -> Tensor:
    """Return (sets, count) indices into (sets, n, features) `points`, by greedy k-center.

    Each point is the farthest from all earlier ones, so rare points are kept and duplicates not.
    """
    squared_norms = points.square().sum(2)
    if existing is None:  # begin with the most typical point
        distances = EXCLUDED / (1 + (points - points.mean(1, keepdim=True)).square().sum(2))
    else:
        distances = find_min_distances(points, existing, existing.square().sum(2)) + squared_norms
    rows, selected = torch.arange(len(points), device=points.device), []
    for _ in range(count):
        selected.append(column := (distances * weights).argmax(1))
        products = torch.bmm(points[rows, column][:, None], points.mT)[:, 0]
        new_distances = squared_norms + squared_norms[rows, column][:, None] - 2 * products
        distances = distances.minimum(new_distances)
    return torch.stack(selected, 1)
