"""Families: the tokens that begin with the same source token, and so share the probability that it had."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.vocab.links import Links


@dataclass(frozen=True)
class Families:
    numbers: Tensor
    """Each token's family."""
    shares: Tensor
    """Each token's share of its family's occurrences."""

    @classmethod
    def of(cls, pieces: Links, counts: Tensor) -> "Families":
        """A token with no pieces is a family of its own. `counts` are positive."""
        firsts = -1 - np.arange(len(counts))
        firsts[pieces.counts > 0] = pieces.sources[pieces.positions == 0]
        numbers = torch.from_numpy(np.unique(firsts, return_inverse=True)[1]).to(counts.device)
        return cls(numbers, counts / cls(numbers, counts).summed(counts))

    def summed(self, values: Tensor) -> Tensor:
        """For each token, the sum over its family."""
        return torch.zeros_like(values).index_add_(0, self.numbers, values)[self.numbers]

    def centred(self, rows: Tensor) -> Tensor:
        """Added to a head, these move probability within families, and to first order none between them."""
        return rows - self.summed(rows * self.shares[:, None])
