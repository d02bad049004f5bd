"""Vectors of tokens, learned from a corpus: fastText's CBOW and GloVe."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import pad

from tokengraft.pipeline.data.bigrams import sparse_matmul
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


@dataclass(frozen=True)
class Stream:
    """A corpus as one array of its common tokens."""

    tokens: np.ndarray
    """The ids of the common tokens, in order. Word `w` is the token `tokens[w]`."""
    counts: np.ndarray
    """How often each word occurs."""
    words: np.ndarray
    documents: np.ndarray
    """The document that each of `words` is in."""

    @classmethod
    def of(cls, vocabulary: Vocabulary, texts: Sequence[str], min_count: int) -> "Stream":
        """Rarer tokens and special ones are cut out, so their neighbours become adjacent."""
        encoded = vocabulary.encode(texts)
        ids = np.concatenate([np.empty(0, np.int32), *encoded], dtype=np.int32)
        documents = np.arange(len(encoded), dtype=np.int32).repeat([len(part) for part in encoded])
        counts = np.bincount(ids, minlength=len(vocabulary))
        common = (counts >= min_count) & ~vocabulary.special
        word_of = common.cumsum(dtype=np.int32) - 1
        kept = common[ids]
        return cls(np.flatnonzero(common), counts[common], word_of[ids[kept]], documents[kept])


_DIMENSIONS = 100
_EPOCHS = 3
_CBOW_WINDOW = 5
_NEGATIVES = 10
_CBOW_RATE = 1.5
_SUBSAMPLING = 1e-4
_NGRAM_LENGTHS = range(3, 7)
_GROUP = 16
"""Positions that share their negative samples, which turns the scoring into matmuls."""
_LARGEST_BATCH = 4096


def fit_cbow(stream: Stream, spellings: Sequence[bytes], seed: int) -> Tensor:
    """fastText's vector for each word (Bojanowski et al., 2017): the mean of its own row and its n-grams' rows."""
    random, size = np.random.default_rng(seed), len(spellings)
    model = _Cbow(_ngrams(spellings), stream.counts, random)
    rarity = _SUBSAMPLING * stream.counts.sum() / stream.counts
    probabilities = (np.sqrt(rarity) + rarity).astype(np.float32)
    # A row moves once in a batch however often it is read, so a small vocabulary learns best from small batches.
    batch = int(np.clip(size // 2, _GROUP, _LARGEST_BATCH))
    for epoch in range(_EPOCHS):
        kept = random.random(len(stream.words), np.float32) < probabilities[stream.words]
        words, documents = stream.words[kept], stream.documents[kept]
        starts = random.permutation(np.arange(0, len(words), batch)).tolist()
        for done, start in enumerate(track(starts, f"fitting token vectors ({epoch + 1}/{_EPOCHS})")):
            rate = _CBOW_RATE * (1 - (epoch + done / len(starts)) / _EPOCHS)
            model.learn(words[start : start + batch], documents[start : start + batch], rate)
    return model.vectors()


def _ngrams(spellings: Sequence[bytes]) -> sp.csr_array:
    """For each word, its own row and those of its character n-grams."""
    numbers: dict[str, int] = {}
    rows = []
    for word, spelling in enumerate(spellings):
        text = f"<{spelling.decode(errors='surrogateescape')}>"
        grams = (text[i : i + n] for n in _NGRAM_LENGTHS for i in range(len(text) - n + 1))
        rows.append([word, *(len(spellings) + numbers.setdefault(gram, len(numbers)) for gram in grams)])
    return Alignment.from_lists(rows, len(spellings) + len(numbers)).matrix()


class _AdagradTable:
    """Rows that learn by AdaGrad. fastText's plain steps would add up within a batch, and diverge on common n-grams."""

    def __init__(self, rows: Tensor) -> None:
        self.rows, self.squares = rows, torch.ones(len(rows))

    def step(self, reads: sp.csr_array, changes: Tensor, rate: float) -> None:
        """Each row moves along the sum of the changes that its readers ask for."""
        distinct, slots = np.unique(reads.indices, return_inverse=True)
        compact = sp.csr_array((reads.data, slots, reads.indptr), (reads.shape[0], len(distinct)))
        ids, total = torch.from_numpy(distinct).long(), torch.from_numpy(compact.T @ changes.numpy())
        self.squares[ids] += total.square().sum(1)
        self.rows.index_add_(0, ids, total.mul_(rate * self.squares[ids, None].rsqrt()))


class _Cbow:
    def __init__(self, ngrams: sp.csr_array, counts: np.ndarray, random: np.random.Generator) -> None:
        self.ngrams, self.random = ngrams, random
        drawn = random.random((ngrams.shape[1], _DIMENSIONS), np.float32)
        self.inputs = _AdagradTable(torch.from_numpy(drawn).sub_(0.5).mul_(2 / _DIMENSIONS))
        self.outputs = _AdagradTable(torch.zeros(len(counts), _DIMENSIONS))
        self.own_rows = sp.eye_array(len(counts), dtype=np.float32, format="csr")
        self.noise = np.sqrt(counts).cumsum()

    def vectors(self) -> Tensor:
        return torch.from_numpy(self.ngrams @ self.inputs.rows.numpy() / self.ngrams.sum(1)[:, None])

    def learn(self, words: np.ndarray, documents: np.ndarray, rate: float) -> None:
        """One step on a run of text: each word is predicted from the mean of all its neighbours' rows."""
        distinct, slots = np.unique(words, return_inverse=True)
        ngrams, contexts = self.ngrams[distinct], self._contexts(slots, documents)
        hidden = contexts @ (ngrams @ self.inputs.rows.numpy()) / np.maximum(1, contexts @ ngrams.sum(1))[:, None]
        changes = self._predict(torch.from_numpy(hidden), torch.from_numpy(words).long(), rate)
        # As in fastText, every row that was read takes the whole change, not its share of the mean.
        self.inputs.step(ngrams, torch.from_numpy(contexts.T @ changes.numpy()), rate)

    def _contexts(self, slots: np.ndarray, documents: np.ndarray) -> sp.csr_array:
        """The words around each position, within its document and a radius drawn anew."""
        steps = np.delete(np.arange(-_CBOW_WINDOW, _CBOW_WINDOW + 1), _CBOW_WINDOW)
        around = np.arange(len(slots))[:, None] + steps
        inside = around.clip(0, len(slots) - 1)
        near = np.abs(steps) <= self.random.integers(1, _CBOW_WINDOW + 1, (len(slots), 1))
        near &= (around == inside) & (documents[inside] == documents[:, None])
        offsets = np.concatenate([[0], near.sum(1).cumsum()])
        entries = (np.ones(offsets[-1], np.float32), slots[inside[near]], offsets)
        return sp.csr_array(entries, (len(slots), slots.max() + 1))

    def _predict(self, hidden: Tensor, words: Tensor, rate: float) -> Tensor:
        """Updates the output rows by negative sampling, and gives the change that each hidden state should make."""
        padding = -len(words) % _GROUP
        grouped = pad(hidden, (0, 0, 0, padding)).view(-1, _GROUP, _DIMENSIONS)
        draws = self.random.random((len(grouped), _NEGATIVES)) * self.noise[-1]
        negatives = torch.from_numpy(np.searchsorted(self.noise, draws))
        right, wrong = self.outputs.rows[words], self.outputs.rows[negatives]
        pull = (-(hidden * right).sum(1, keepdim=True)).sigmoid()
        push = -(grouped @ wrong.mT).sigmoid()
        push *= pad(words, (0, padding)).view(-1, _GROUP, 1) != negatives[:, None]
        reads = self.own_rows[torch.cat([words, negatives.flatten()]).numpy()]
        self.outputs.step(reads, torch.cat([pull * hidden, (push.mT @ grouped).flatten(0, 1)]), rate)
        return pull * right + (push @ wrong).flatten(0, 1)[: len(words)]


_GLOVE_WINDOW = 15
_SATURATION = 10
_POSITIONS_PER_CHUNK = 1 << 20
_BATCHES_PER_EPOCH = 16
_GLOVE_RATE = 0.05
_BIAS_RATE = 1.0
# Most pairs weigh next to nothing. One lighter than this is visited in proportion to its weight and then counts this
# much, which leaves the expected gradient as it was.
_LEAST_WEIGHT = 0.25


def count_cooccurrences(stream: Stream) -> sp.csr_array:
    """The upper triangle of the symmetric co-occurrence matrix; words d apart count 1/d."""
    size = len(stream.tokens)
    total = sp.csr_array((size, size), dtype=np.float32)
    for start in track(range(0, len(stream.words), _POSITIONS_PER_CHUNK), "counting pairs"):
        span = slice(start, start + _POSITIONS_PER_CHUNK + _GLOVE_WINDOW)
        total = total + _count_chunk(stream.words[span].astype(np.int64), stream.documents[span], size)
    return total


def _count_chunk(words: np.ndarray, documents: np.ndarray, size: int) -> sp.csr_array:
    # One integer holds a pair and its distance, because sorting plain integers is many times faster than argsort.
    parts = []
    for distance in range(1, _GLOVE_WINDOW + 1):
        together = np.flatnonzero((documents[:-distance] == documents[distance:])[:_POSITIONS_PER_CHUNK])
        left, right = words[together], words[together + distance]
        parts.append((np.minimum(left, right) * size + np.maximum(left, right)) * (_GLOVE_WINDOW + 1) + distance)
    pairs, distances = np.divmod(np.sort(np.concatenate(parts)), _GLOVE_WINDOW + 1)
    firsts = np.flatnonzero(np.diff(pairs, prepend=-1))
    rows, columns = (part.astype(np.int32) for part in np.divmod(pairs[firsts], size))
    counts = np.add.reduceat(1 / distances.astype(np.float32), firsts)
    counts[rows == columns] *= 2  # each of the two words has the other as its context
    return sp.csr_array((counts, (rows, columns)), (size, size))


def fit_glove(upper: sp.csr_array, dimensions: int, epochs: int, seed: int) -> Tensor:
    """Each word's vector plus its context vector (Pennington, Socher and Manning, 2014), fitted on sparse batches."""
    random, size = np.random.default_rng(seed), upper.shape[0]
    vectors = torch.from_numpy(random.random((2, size, dimensions), np.float32)).sub_(0.5).div_(dimensions)
    biases = torch.zeros(2, size)
    vector_squares, bias_squares = torch.ones_like(vectors), torch.ones_like(biases)
    probabilities = _weight(upper.data) / _LEAST_WEIGHT
    for step in track(range(epochs * _BATCHES_PER_EPOCH), "fitting GloVe"):
        first = step % _BATCHES_PER_EPOCH
        share = probabilities[first::_BATCHES_PER_EPOCH]
        entries = first + _BATCHES_PER_EPOCH * np.flatnonzero(random.random(len(share), np.float32) < share)
        errors = _weighted_errors(_mirrored(upper, entries), vectors, biases)
        sides = (errors, errors.T.tocsr())
        gradients = [sparse_matmul(matrix, vectors[1 - side]) for side, matrix in enumerate(sides)]
        for side, matrix in enumerate(sides):
            _adagrad(vectors[side], vector_squares[side], gradients[side], _GLOVE_RATE)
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


def _adagrad(values: Tensor, squares: Tensor, gradient: Tensor, rate: float) -> None:
    values.addcdiv_(gradient, squares.addcmul_(gradient, gradient).sqrt(), value=-rate)
