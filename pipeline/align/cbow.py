"""fastText's CBOW vectors with character n-grams (Bojanowski et al., 2017), fitted in batches."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import pad

from tokengraft.pipeline.align.stream import Stream
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.links import Links

_DIMENSIONS = 100
_EPOCHS = 3
_WINDOW = 5
_NEGATIVES = 10
_RATE = 1.5
_SUBSAMPLING = 1e-4
_NGRAM_LENGTHS = range(3, 7)
_GROUP = 16
"""Positions that share their negative samples, which turns the scoring into matrix products."""
_LARGEST_BATCH = 4096


def fit_cbow(stream: Stream, spellings: Sequence[bytes], seed: int) -> Tensor:
    """A vector for each word: the mean of its own row and its n-grams' rows."""
    random, size = np.random.default_rng(seed), len(spellings)
    model = _Cbow(_ngrams(spellings), stream.counts, random)
    rarity = _SUBSAMPLING * stream.counts.sum() / stream.counts
    chances = (np.sqrt(rarity) + rarity).astype(np.float32)
    # A row moves once in a batch however often it is read, so a small vocabulary learns best from small batches.
    batch = int(np.clip(size // 2, _GROUP, _LARGEST_BATCH))
    for epoch in range(_EPOCHS):
        kept = random.random(len(stream.words), np.float32) < chances[stream.words]
        words, documents = stream.words[kept], stream.documents[kept]
        starts = random.permutation(np.arange(0, len(words), batch)).tolist()
        for done, start in enumerate(track(starts, f"fitting token vectors ({epoch + 1}/{_EPOCHS})")):
            rate = _RATE * (1 - (epoch + done / len(starts)) / _EPOCHS)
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
    return Links.from_lists(rows, len(spellings) + len(numbers)).matrix()


class _Table:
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
        self.inputs = _Table(torch.from_numpy(drawn).sub_(0.5).mul_(2 / _DIMENSIONS))
        self.outputs = _Table(torch.zeros(len(counts), _DIMENSIONS))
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
        steps = np.delete(np.arange(-_WINDOW, _WINDOW + 1), _WINDOW)
        around = np.arange(len(slots))[:, None] + steps
        inside = around.clip(0, len(slots) - 1)
        near = np.abs(steps) <= self.random.integers(1, _WINDOW + 1, (len(slots), 1))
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
