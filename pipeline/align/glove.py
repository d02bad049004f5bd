"""GloVe vectors (Pennington, Socher and Manning, 2014), fitted on sparse batches."""

import warnings

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from tokengraft.pipeline.align.stream import Stream
from tokengraft.pipeline.system.progress import track

WINDOW = 15
_SATURATION = 10
_POSITIONS_PER_CHUNK = 1 << 20
_BATCHES_PER_EPOCH = 16
_RATE = 0.05
_BIAS_RATE = 1.0
# Most pairs weigh next to nothing. One lighter than this is visited in proportion to its weight and then counts this
# much, which leaves the expected gradient as it was.
_LEAST_WEIGHT = 0.25


def count_pairs(stream: Stream) -> sp.csr_array:
    """The upper triangle of the symmetric co-occurrence matrix; words d apart count 1/d."""
    size = len(stream.tokens)
    total = sp.csr_array((size, size), dtype=np.float32)
    for start in track(range(0, len(stream.words), _POSITIONS_PER_CHUNK), "counting pairs"):
        span = slice(start, start + _POSITIONS_PER_CHUNK + WINDOW)
        total = total + _count_chunk(stream.words[span].astype(np.int64), stream.documents[span], size)
    return total


def _count_chunk(words: np.ndarray, documents: np.ndarray, size: int) -> sp.csr_array:
    # One integer holds a pair and its distance, because sorting plain integers is many times faster than argsort.
    parts = []
    for distance in range(1, WINDOW + 1):
        together = np.flatnonzero((documents[:-distance] == documents[distance:])[:_POSITIONS_PER_CHUNK])
        left, right = words[together], words[together + distance]
        parts.append((np.minimum(left, right) * size + np.maximum(left, right)) * (WINDOW + 1) + distance)
    pairs, distances = np.divmod(np.sort(np.concatenate(parts)), WINDOW + 1)
    firsts = np.flatnonzero(np.diff(pairs, prepend=-1))
    rows, columns = (part.astype(np.int32) for part in np.divmod(pairs[firsts], size))
    counts = np.add.reduceat(1 / distances.astype(np.float32), firsts)
    counts[rows == columns] *= 2  # each of the two words has the other as its context
    return sp.csr_array((counts, (rows, columns)), (size, size))


def fit_glove(upper: sp.csr_array, dimensions: int, epochs: int, seed: int) -> Tensor:
    """Each word's vector plus its context vector."""
    random, size = np.random.default_rng(seed), upper.shape[0]
    vectors = torch.from_numpy(random.random((2, size, dimensions), np.float32)).sub_(0.5).div_(dimensions)
    biases = torch.zeros(2, size)
    vector_squares, bias_squares = torch.ones_like(vectors), torch.ones_like(biases)
    chances = _weight(upper.data) / _LEAST_WEIGHT
    for step in track(range(epochs * _BATCHES_PER_EPOCH), "fitting GloVe"):
        first = step % _BATCHES_PER_EPOCH
        share = chances[first::_BATCHES_PER_EPOCH]
        entries = first + _BATCHES_PER_EPOCH * np.flatnonzero(random.random(len(share), np.float32) < share)
        errors = _weighted_errors(_mirrored(upper, entries), vectors, biases)
        sides = (errors, errors.T.tocsr())
        gradients = [_product(matrix, vectors[1 - side]) for side, matrix in enumerate(sides)]
        for side, matrix in enumerate(sides):
            _adagrad(vectors[side], vector_squares[side], gradients[side], _RATE)
            _adagrad(biases[side], bias_squares[side], torch.from_numpy(matrix.sum(1)), _BIAS_RATE)
    return vectors.sum(0)


def _weight(counts: np.ndarray) -> np.ndarray:
    return np.minimum(1, (counts / _SATURATION) ** 0.75)


def _mirrored(upper: sp.csr_array, entries: np.ndarray) -> sp.csr_array:
    offsets = np.searchsorted(entries, upper.indptr).astype(upper.indptr.dtype)
    half = sp.csr_array((upper.data[entries], upper.indices[entries], offsets), upper.shape)
    return half + sp.triu(half, 1).T


def _weighted_errors(counts: sp.csr_array, vectors: Tensor, biases: Tensor) -> sp.csr_array:
    """f(X) (w·w̃ + b + b̃ − ln X), at the entries of `counts` alone."""
    rest = biases[0].numpy().repeat(np.diff(counts.indptr)) + biases[1].numpy()[counts.indices] - np.log(counts.data)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse ")  # torch calls its CSR tensors a beta
        offsets, columns, values = map(torch.from_numpy, (counts.indptr, counts.indices, rest))
        pattern = torch.sparse_csr_tensor(offsets, columns, values, size=counts.shape, check_invariants=False)
        errors = torch.sparse.sampled_addmm(pattern, vectors[0], vectors[1].T).values().numpy()
    weights = np.maximum(_weight(counts.data), _LEAST_WEIGHT)
    return sp.csr_array((errors * weights, counts.indices, counts.indptr), counts.shape)


def _product(matrix: sp.csr_array, table: Tensor) -> Tensor:
    """matrix @ table; this is torch's fastest sparse product on a CPU."""
    indices, offsets, values = map(torch.from_numpy, (matrix.indices, matrix.indptr[:-1], matrix.data))
    return torch.nn.functional.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=values)


def _adagrad(values: Tensor, squares: Tensor, gradient: Tensor, rate: float) -> None:
    values.addcdiv_(gradient, squares.addcmul_(gradient, gradient).sqrt(), value=-rate)
