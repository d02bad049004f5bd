"""Counts of token pairs, and the bigram table and context vectors that they give."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_DISCOUNT = 0.75
_RANK = 128
_SPARE_RANK = 16
_POWER_STEPS = 2
_SKIP_WEIGHT = 0.3


def count_pairs(left: np.ndarray, right: np.ndarray, shape: tuple[int, int]) -> sp.csr_array:
    return sp.csr_array((np.ones(len(left), np.float32), (left, right)), shape)


def count_following(streams: Sequence[np.ndarray], size: int, gap: int = 1) -> sp.csr_array:
    """How often each column's token comes `gap` places after each row's."""
    left = np.concatenate([stream[:-gap] for stream in streams])
    return count_pairs(left, np.concatenate([stream[gap:] for stream in streams]), (size, size))


def sparse_matmul(matrix: sp.sparray, dense: Tensor) -> Tensor:
    """On the CPU, where `embedding_bag` is the fastest way to it. The result is on `dense`'s device."""
    rows = sp.csr_array(matrix, dtype=np.float32)
    columns, offsets, values = map(torch.from_numpy, (rows.indices, rows.indptr[:-1], rows.data))
    return embedding_bag(columns, dense.cpu(), offsets, mode="sum", per_sample_weights=values).to(dense.device)


@dataclass(frozen=True)
class Bigrams:
    """An interpolated Kneser-Ney table: p(next | previous) = seen[previous, next] + unseen[previous] * base[next]."""

    seen: sp.csr_array
    unseen: np.ndarray
    base: np.ndarray

    @classmethod
    def of(cls, counts: sp.csr_array) -> "Bigrams":
        totals, kinds = counts.sum(1), np.diff(counts.indptr)
        # A token's base rate is how many tokens it follows, with a half added so that none is impossible.
        base = np.bincount(counts.indices, minlength=counts.shape[1]) + 0.5
        seen = counts.copy()
        seen.data = (seen.data - _DISCOUNT) / totals.repeat(kinds)
        return cls(seen, np.where(totals > 0, _DISCOUNT * kinds / totals.clip(min=1), 1.0), base / base.sum())

    def probabilities(self, previous: np.ndarray, following: np.ndarray) -> np.ndarray:
        return self.seen[previous, following] + self.unseen[previous] * self.base[following]


def bigram_nats(vocabulary: Vocabulary, train: Sequence[str], passages: Sequence[str]) -> list[float]:
    """Each passage's cross-entropy, in nats, under a table that is counted on `train`."""
    table = Bigrams.of(count_following([np.append(vocabulary.end, vocabulary.stream(train))], len(vocabulary)))

    def nats(ids: np.ndarray) -> float:
        return float(-np.log(table.probabilities(np.append(vocabulary.end, ids[:-1]), ids)).sum()) if len(ids) else 0.0

    return list(map(nats, vocabulary.encode(passages)))


def context_vectors(streams: Sequence[np.ndarray], size: int) -> tuple[Tensor, Tensor]:
    """For each token, a unit vector for what follows it and one for what precedes it; zeros if it never occurs."""
    seen = np.bincount(np.concatenate(streams), minlength=size) > 0
    places, vectors = seen.cumsum() - 1, []
    for part in _context_vectors([places[stream] for stream in streams], max(1, int(seen.sum()))):
        vectors.append(part[places] * torch.from_numpy(seen)[:, None])
    return vectors[0], vectors[1]


def _context_vectors(streams: Sequence[np.ndarray], size: int) -> tuple[Tensor, Tensor]:
    counts = (count_following(streams, size) + _SKIP_WEIGHT * count_following(streams, size, 2)).tocoo()
    as_left, as_right = counts.sum(1) + 1, counts.sum(0) + 1
    lift = counts.data * counts.data.sum() / (as_left[counts.row] * as_right[counts.col])
    association = sp.csr_array((np.log1p(lift), (counts.row, counts.col)), (size, size))
    # Frequent contexts are better evidence, so they weigh more.
    return _reduce(association * as_right**0.25), _reduce(association.T * as_left**0.25)


def _reduce(matrix: sp.sparray) -> Tensor:
    """The rows in the leading singular directions, by a seeded randomized SVD."""
    forward, backward = sp.csr_array(matrix, dtype=np.float32), sp.csr_array(matrix.T, dtype=np.float32)
    rank = min(_RANK + _SPARE_RANK, matrix.shape[1])
    basis = torch.randn(matrix.shape[1], rank, generator=torch.Generator().manual_seed(0))
    for _ in range(_POWER_STEPS + 1):
        basis = _principal_axes(sparse_matmul(backward, sparse_matmul(forward, basis)), -0.5)
    return normalize(_principal_axes(sparse_matmul(forward, basis), -0.25)[:, -_RANK:], dim=1)


def _principal_axes(columns: Tensor, power: float) -> Tensor:
    """Weakest first, each scaled by its squared length to a power. Not QR, which gives NaN for a tiny corpus."""
    precise = columns.double()
    squares, directions = torch.linalg.eigh(precise.T @ precise)
    return (precise @ (directions * squares.clamp(min=1e-12 * float(squares.max()) + 1e-30) ** power)).float()
