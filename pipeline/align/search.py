"""Exact nearest-neighbour search that never holds a whole queries × keys matrix."""

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.links import Links

SPARES = 16
"""Signals do not see the source's weights, so they rank this many more tokens to stand in for under-trained ones."""
QUERY_BLOCK = 512
KEY_BLOCK = 16384


def best_keys(queries: Tensor, keys: Tensor, k: int, *, absolute: bool = False) -> tuple[Tensor, Tensor]:
    """For one block of queries: the k largest dot products, best first, and the keys that give them."""
    best, where = queries.new_empty(len(queries), 0), queries.new_empty(len(queries), 0, dtype=torch.long)
    for offset in range(0, len(keys), KEY_BLOCK):
        products = queries @ keys[offset : offset + KEY_BLOCK].T
        found = (products.abs_() if absolute else products).topk(min(k, products.shape[1]))
        best, where = torch.cat([best, found.values], 1), torch.cat([where, found.indices + offset], 1)
        best, kept = best.topk(min(k, best.shape[1]))
        where = where.gather(1, kept)
    return best, where


def nearest(queries: Tensor, keys: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`best_keys` for any number of queries. Results are on the CPU."""
    k = min(k, len(keys))
    scores, indices = torch.empty(len(queries), k), torch.empty(len(queries), k, dtype=torch.long)
    for start in track(range(0, len(queries), QUERY_BLOCK), "searching"):
        block = slice(start, start + QUERY_BLOCK)
        scores[block], indices[block] = best_keys(queries[block], keys, k)
    return scores, indices


def nearest_links(
    targets: np.ndarray, queries: Tensor, sources: np.ndarray, keys: Tensor, k: int, shape: tuple[int, int]
) -> Links:
    """Links from each of `targets`, whose vectors are `queries`, to its k nearest `sources`, whose are `keys`."""
    scores, found = nearest(queries, keys, k)
    return Links.from_table(targets, sources[found.numpy()], scores.numpy(), shape)
