import torch

from vadcli.networks.memory_bank import (
    concatenate_banks,
    create_bank,
    select_coreset,
    select_shared_indices,
)
from vadcli.networks.nearest_neighbors import NearestNeighborSearch

RARE = torch.ones(1, 6, 4)


def compute_distances(bank, is_excluded, queries=RARE):
    shared_indices = select_shared_indices(bank.embeddings)
    return NearestNeighborSearch(bank.embeddings, is_excluded, shared_indices, "cpu")(
        queries.numpy()
    )


def test_coreset_keeps_a_rare_embedding_and_a_fold_is_scored_by_the_others():
    torch.manual_seed(0)
    common = create_bank(torch.randn(200, 6, 4) / 100, folds=0, source_indices=0)
    bank = select_coreset(concatenate_banks([common, create_bank(RARE, 1, 1)]), 5)
    assert bank.size == 5
    assert compute_distances(bank, bank.is_outlier).max() < 0.01
    assert compute_distances(bank, bank.folds == 1).min() > 1.9


def test_outlier_is_normal_only_after_it_recurs():
    outlier = create_bank(RARE, 0, 0)._replace(is_outlier=torch.ones(6, 1, dtype=torch.bool))
    bank = concatenate_banks([create_bank(torch.zeros(3, 6, 4), 0, 0), outlier])
    assert compute_distances(bank, bank.is_outlier).min() == 2
    assert compute_distances(bank, bank.folds == 1).max() == 0
    bank = select_coreset(concatenate_banks([bank, create_bank(RARE, 1, 1)]), 2)
    assert compute_distances(bank, bank.is_outlier).max() == 0


def test_search_matches_brute_force():
    torch.manual_seed(0)
    embeddings, queries = torch.randn(20, 7, 3), torch.randn(9, 20, 3)
    is_excluded, shared_indices = torch.rand(20, 7) < 0.2, torch.arange(0, 140, 3)
    search = NearestNeighborSearch(embeddings, is_excluded, shared_indices, "cpu")
    distances = torch.from_numpy(search(queries.numpy()))
    pairwise = torch.cdist(queries, embeddings.flatten(0, 1)[None])
    pairwise[..., is_excluded.flatten()] = torch.inf
    for actual, image_pairwise in zip(distances, pairwise, strict=True):
        expected = image_pairwise.view(20, 20, 7).amin(2).diagonal().clone()
        # Only the quarter of the positions with the largest distances uses the shared embeddings.
        for position in expected.topk(5).indices:
            shared = image_pairwise[position, shared_indices].min()
            expected[position] = expected[position].minimum(shared)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
