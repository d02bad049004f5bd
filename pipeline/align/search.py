"""Exact nearest-neighbour search that never holds a whole queries × keys matrix."""

import torch
from torch import Tensor

from tokengraft.pipeline.progress import track

BLOCK = 2048


def nearest(queries: Tensor, keys: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each query's k largest dot products, best first, and the keys that give them. Results are on the CPU."""
    k = min(k, len(keys))
    scores, indices = torch.empty(len(queries), k), torch.empty(len(queries), k, dtype=torch.long)
    for start in track(range(0, len(queries), BLOCK), "searching"):
        block = queries[start : start + BLOCK]
        best, where = block.new_empty(len(block), 0), block.new_empty(len(block), 0, dtype=torch.long)
        for offset in range(0, len(keys), BLOCK):
            products = block @ keys[offset : offset + BLOCK].T
            found = products.topk(min(k, products.shape[1]))
            best, where = torch.cat([best, found.values], 1), torch.cat([where, found.indices + offset], 1)
            best, kept = best.topk(min(k, best.shape[1]))
            where = where.gather(1, kept)
        scores[start : start + BLOCK], indices[start : start + BLOCK] = best.cpu(), where.cpu()
    return scores, indices
