"""Sparse links, and searching and assigning in blocks."""

from itertools import permutations

import numpy as np
import pytest
import torch

from tokengraft.pipeline.align import distributional, neighbours
from tokengraft.pipeline.vocab.alignment import Alignment, load_alignments, save_alignments


def vectors(count, seed):
    return torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))


def test_links_keep_order_and_repeats_on_disk(tmp_path):
    save_alignments({"pieces": Alignment.from_lists([[3, 1, 3], [], [0]], 5)}, tmp_path)
    links = load_alignments(tmp_path)["pieces"]
    assert links.row(0)[0].tolist() == [3, 1, 3]
    assert links.matrix().toarray().tolist() == [[0, 1, 0, 2, 0], [0] * 5, [1, 0, 0, 0, 0]]
    assert links.first(2).followed_by(links).row(0)[0].tolist() == [3, 1, 3, 1, 3]


@pytest.mark.parametrize("k", [1, 9, 100])
def test_search_in_blocks_is_exact(monkeypatch, k):
    monkeypatch.setattr(neighbours, "SCORES_PER_BLOCK", 120)
    queries, keys = vectors(10, 0), vectors(30, 1)
    scores, found = neighbours.nearest(queries, keys, k)
    expected = (queries @ keys.T).topk(min(k, 30))
    assert torch.equal(found, expected.indices)
    torch.testing.assert_close(scores, expected.values)


def test_assignment_has_the_largest_total():
    queries, keys = vectors(4, 0) + 1, vectors(6, 1)
    products = (queries @ keys.T).numpy()
    assert len(set(products.argmax(1))) < 4, "the queries must compete"
    best = max(permutations(range(6), 4), key=lambda choice: products[range(4), choice].sum())
    chosen, scores = distributional.assign(queries, keys)
    assert tuple(chosen) == best
    np.testing.assert_allclose(scores, products[range(4), best], rtol=1e-5)


def test_later_blocks_take_only_free_keys_until_none_is_left(monkeypatch):
    monkeypatch.setattr(distributional, "SCORES_PER_BLOCK", 3)
    chosen, _ = distributional.assign(torch.ones(5, 1), torch.tensor([[1.0], [3.0], [2.0]]))
    assert chosen.tolist() == [1, 2, 0]
