"""Partial softmaxes, whose cost does not grow with the vocabulary.

A softmax over a subset is the model's distribution given that the token is among them. Three things bring it back to
the whole: a shortlist that holds most of the probability, negative samples that each stand for many of the rest, and a
tail bucket, one logit for all the rest.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# Contexts raise rare tokens far above their share of a corpus, so they are sampled more often than that.
_FLATTENING = 0.75
_UNSEEN_COUNT = 0.5


@dataclass(frozen=True)
class VocabSubset:
    ids: np.ndarray
    """In the order of the logits."""
    offsets: np.ndarray
    """Added to the logits: the log of how many tokens each stands for."""

    @classmethod
    def shortlist(cls, ids: np.ndarray) -> "VocabSubset":
        return cls(ids, np.zeros(len(ids), np.float32))

    @classmethod
    def sampled(cls, inclusion: np.ndarray, always: np.ndarray, rng: np.random.Generator) -> "VocabSubset":
        """Each token is in with its probability of `inclusion`, so the softmax's denominator is right on average."""
        inclusion = inclusion.copy()
        inclusion[always] = 1
        ids = np.flatnonzero(rng.random(len(inclusion)) < inclusion)
        return cls(ids, -np.log(inclusion[ids]).astype(np.float32))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, columns: np.ndarray) -> "VocabSubset":
        return VocabSubset(self.ids[columns], self.offsets[columns])

    def columns(self, tokens: np.ndarray) -> np.ndarray:
        """Each token's place among the logits, or -1."""
        table = np.full(1 + max(self.ids.max(initial=0), tokens.max(initial=0)), -1)
        table[self.ids] = np.arange(len(self.ids))
        return table[tokens]

    def weigh(self, logits: Tensor) -> Tensor:
        return logits + torch.from_numpy(self.offsets).to(logits.device) if self.offsets.any() else logits

    def tail_bucket(self, logits: Tensor) -> Tensor:
        """One logit that stands for all of these."""
        return self.weigh(logits).logsumexp(-1)


def inclusion_probabilities(counts: np.ndarray, size: int) -> np.ndarray:
    """For subsets of about `size` tokens. The commonest are always in, and so make a shortlist."""
    weights = (counts + _UNSEEN_COUNT) ** _FLATTENING
    if size >= len(weights):
        return np.ones(len(weights))
    ordered = np.sort(weights)[::-1]
    # With the k commonest always in, the others share the remaining places.
    scales = (size - np.arange(size)) / ordered[::-1].cumsum()[::-1][:size]
    return (weights * scales[np.argmax(ordered[:size] * scales <= 1)]).clip(max=1)
