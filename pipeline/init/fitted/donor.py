"""A donor's rows, carried into the source's space."""

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.align.search import nearest
from tokengraft.pipeline.vocab.links import Links

_NEIGHBOURS = 32
_RIDGE = 0.3
_TOKENS_PER_BLOCK = 1024


def local_weights(rows: Tensor, new: np.ndarray, anchors: np.ndarray) -> Links:
    """Target × target: each new token's donor row as a ridge-weighted sum of the nearest shared tokens' rows."""
    asking, answering = np.flatnonzero(new), np.flatnonzero(anchors)
    units = torch.nn.functional.normalize(rows - rows[answering].mean(0), dim=1)
    cosines, found = nearest(units[asking], units[answering], _NEIGHBOURS)
    found = torch.from_numpy(answering)[found]
    weights = []
    for near, wanted in zip(found.split(_TOKENS_PER_BLOCK), cosines.split(_TOKENS_PER_BLOCK), strict=True):
        neighbours = units[near]
        gram = (neighbours @ neighbours.mT).cpu() + _RIDGE * torch.eye(near.shape[1])
        weights.append(torch.linalg.solve(gram, wanted))
    values = torch.cat(weights).numpy().ravel()
    return Links.from_entries(asking.repeat(found.shape[1]), found.numpy().ravel(), values, (len(rows), len(rows)))
