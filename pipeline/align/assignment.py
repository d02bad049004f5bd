"""Giving each query a key of its own."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from tokengraft.pipeline.system.progress import track

SCORES_PER_BLOCK = 1 << 25


def assign(queries: Tensor, keys: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Distinct keys for the first queries, as many as there are keys for, and each one's dot product.

    Queries choose in blocks, in the order given. Each block takes the free keys that maximise its total.
    """
    count = min(len(queries), len(keys))
    chosen, scores = np.empty(count, np.int64), np.empty(count, np.float32)
    free = np.ones(len(keys), bool)
    block_size = max(1, SCORES_PER_BLOCK // max(1, len(keys)))
    for start in track(range(0, count, block_size), "assigning"):
        block = slice(start, min(count, start + block_size))
        products = (queries[block] @ keys.T).cpu().numpy().compress(free, axis=1)
        rows, columns = linear_sum_assignment(products, maximize=True)
        chosen[block], scores[block] = np.flatnonzero(free)[columns], products[rows, columns]
        free[chosen[block]] = False
    return chosen, scores
