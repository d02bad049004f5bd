"""fastText's CBOW vectors with character n-grams (Bojanowski et al., 2017), fitted in batches."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from tokengraft.pipeline.align.links import Links, positions_in
from tokengraft.pipeline.align.stream import Stream
from tokengraft.pipeline.progress import track

_DIMENSIONS = 100
_EPOCHS = 3
_WINDOW = 5
_NEGATIVES = 10
_RATE = 0.05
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
    # A batch's updates add up, so a small vocabulary, whose words recur often, needs small batches to stay stable.
    batch = int(np.clip(size // 2, _GROUP, _LARGEST_BATCH))
    for epoch in range(_EPOCHS):
        kept = random.random(len(stream.words), np.float32) < chances[stream.words]
        words, documents = stream.words[kept], stream.documents[kept]
        starts = random.permutation(np.arange(0, len(words), batch)).tolist()
        for done, start in enumerate(track(starts, f"fitting token vectors ({epoch + 1}/{_EPOCHS})")):
            rate = _RATE * (1 - (epoch + done / len(starts)) / _EPOCHS)
            model.learn(words[start : start + batch], documents[start : start + batch], rate)
    return model.vectors()


def _ngrams(spellings: Sequence[bytes]) -> Links:
    """For each word, its own row and those of its character n-grams."""
    numbers: dict[str, int] = {}
    rows = []
    for word, spelling in enumerate(spellings):
        text = f"<{spelling.decode(errors='surrogateescape')}>"
        grams = (text[i : i + n] for n in _NGRAM_LENGTHS for i in range(len(text) - n + 1))
        rows.append([word, *(len(spellings) + numbers.setdefault(gram, len(numbers)) for gram in grams)])
    return Links.from_lists(rows, len(spellings) + len(numbers))


class _Cbow:
    def __init__(self, ngrams: Links, counts: np.ndarray, random: np.random.Generator) -> None:
        self.ngrams, self.random = ngrams, random
        drawn = random.random((ngrams.source_size, _DIMENSIONS), np.float32)
        self.inputs = torch.from_numpy(drawn).sub_(0.5).mul_(2 / _DIMENSIONS)
        self.outputs = torch.zeros(len(counts), _DIMENSIONS)
        self.noise = np.sqrt(counts).cumsum()

    def vectors(self) -> Tensor:
        rows, offsets = torch.from_numpy(self.ngrams.sources), torch.from_numpy(self.ngrams.offsets[:-1])
        return embedding_bag(rows, self.inputs, offsets, mode="mean")

    def learn(self, words: np.ndarray, documents: np.ndarray, rate: float) -> None:
        """One step on a run of text: each word is predicted from the mean of all its neighbours' rows."""
        distinct, slots = np.unique(words, return_inverse=True)
        sizes = self.ngrams.counts[distinct]
        rows = torch.from_numpy(self.ngrams.sources[self.ngrams.offsets[distinct].repeat(sizes) + positions_in(sizes)])
        sums = embedding_bag(rows, self.inputs, torch.from_numpy(sizes.cumsum() - sizes), mode="sum")

        contexts = self._contexts(slots, documents)
        rows_read = torch.from_numpy(np.maximum(1, contexts @ sizes).astype(np.float32))
        hidden = torch.from_numpy(contexts @ sums.numpy()) / rows_read[:, None]
        changes = contexts.T @ self._predict(hidden, torch.from_numpy(words).long(), rate).numpy()
        # As in fastText, every row that was read takes the whole change, not its share of the mean.
        self.inputs.index_add_(0, rows, torch.from_numpy(changes.repeat(sizes, axis=0)))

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
        right, wrong = self.outputs[words], self.outputs[negatives]
        pull = rate * (-(hidden * right).sum(1, keepdim=True)).sigmoid()
        push = -rate * (grouped @ wrong.mT).sigmoid()
        push *= pad(words, (0, padding)).view(-1, _GROUP, 1) != negatives[:, None]
        self.outputs.index_add_(0, words, pull * hidden)
        self.outputs.index_add_(0, negatives.flatten(), (push.mT @ grouped).flatten(0, 1))
        return pull * right + (push @ wrong).flatten(0, 1)[: len(words)]
