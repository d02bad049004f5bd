"""What a merge costs the model.

The source chose a merged token's halves one after the other, and could use the context for both. The new head must
choose at once. At worst it picks the first piece as the source did, and the rest by frequency alone. A merge's price is
the bits that this adds: nothing if its second half is obvious, and much if it hides a real choice.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from tokenizers import Tokenizer

from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.teacher.passages import Passage, Surprisal
from tokengraft.pipeline.tokenizer.words import Spelled
from tokengraft.pipeline.vocab.shared import shared_starts
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_SMOOTHING = 0.3
# A pair's own occurrences in the sample count beside this many of a typical pair as frequent.
_PRIOR_USES = 3


@dataclass(frozen=True)
class Sample:
    """Passages in the tokens of a vocabulary that is growing."""

    ids: np.ndarray
    joins: np.ndarray
    """Whether a merge may join each token to the one before."""
    bits: np.ndarray
    """What the source paid for the token with which each begins."""

    @classmethod
    def of(cls, passages: Sequence[Passage], source: Vocabulary, base: Vocabulary, cutter: Tokenizer) -> "Sample":
        parts = [(np.zeros(0, np.int64), np.zeros(0, bool), np.zeros(0))]
        for passage in passages:
            encoding = cutter.encode(passage.text, add_special_tokens=False)
            ids, bits = np.array(encoding.ids, np.int64), np.zeros(len(encoding.ids))
            ours, theirs = shared_starts(base, ids, source, passage.ids)
            bits[ours] = passage.bits[theirs]
            if len(ours):
                parts.append((ids, np.append(False, np.diff(np.array(encoding.word_ids)) == 0), bits))
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def seconds(self, left: int, right: int) -> np.ndarray:
        """Where the pair's second token stands."""
        places = np.flatnonzero(self.ids[:-1] == left) + 1
        places = places[(self.ids[places] == right) & self.joins[places]]
        # In a run of one token, pairs overlap.
        return places[np.diff(places, prepend=-2) > 1] if left == right else places

    def merged(self, left: int, right: int, token: int) -> "Sample":
        if not len(places := self.seconds(left, right)):
            return self
        ids = self.ids.copy()
        ids[places - 1] = token
        return Sample(*(np.delete(part, places) for part in (ids, self.joins, self.bits)))


@dataclass(frozen=True)
class Baseline:
    """What pricing starts from, before any merge."""

    counts: np.ndarray
    """Of each token in the training text."""
    firsts: np.ndarray
    """Each token's first piece in the source."""
    choosing: Sample
    held_out: Sample
    source_bits: float
    """Of the held-out passages."""
    bits_per_token: float
    unexplained: float
    """What the source pays for the second of a pair, as a share of what counts alone would."""

    @classmethod
    def of(
        cls, surprisal: Surprisal, source: Vocabulary, base: Vocabulary, cutter: Json, words: Sequence[Spelled]
    ) -> "Baseline":
        tokenizer = Tokenizer.from_str(json.dumps(cutter))
        choosing, held_out = (Sample.of(part, source, base, tokenizer) for part in vars(surprisal).values())
        ids = np.concatenate([part.ids for part in words]).astype(np.int64)
        uses = np.concatenate([part.counts.repeat(part.lengths) for part in words])
        counts, firsts = np.bincount(ids, uses, len(base)), np.full(len(base), len(source))
        for i in np.union1d(np.flatnonzero(counts), np.append(choosing.ids, held_out.ids)).tolist():
            firsts[i] = next(iter(source.split(base.tokens[i])), len(source))

        is_inside = np.ones(len(ids), bool)
        is_inside[np.concatenate([part.lengths for part in words]).cumsum() - 1] = False
        lefts, seconds = np.flatnonzero(is_inside), np.flatnonzero(choosing.joins)
        pairs = sp.csr_array((uses[lefts], (ids[lefts], ids[lefts + 1])), (len(base), len(base)))
        seen = pairs[choosing.ids[seconds - 1], choosing.ids[seconds]] if len(seconds) else np.zeros(0)
        seconds, seen = seconds[seen > 1], seen[seen > 1]
        by_counts = np.log2(counts[choosing.ids[seconds - 1]] / seen).sum()
        bits = np.concatenate([np.zeros(0), *(one.bits for one in surprisal.held_out)])
        unexplained = min(1.0, (choosing.bits[seconds].sum() + 1) / (by_counts + 1))
        return cls(counts, firsts, choosing, held_out, bits.sum() + 1e-9, bits.sum() / max(1, len(bits)), unexplained)


class Prices:
    """Follows one series of merges."""

    def __init__(self, baseline: Baseline, most: float, room: int) -> None:
        """A merge that costs `most` bits a use is worth nothing. There is `room` for that many merges."""
        self.baseline, self.most, self.size = baseline, most, len(baseline.counts)
        self.counts, self.firsts = np.pad(baseline.counts, (0, room)), np.pad(baseline.firsts, (0, room))
        self.first_counts = np.bincount(baseline.firsts, baseline.counts)
        self.choosing, self.held_out = baseline.choosing, baseline.held_out
        self.first_bits = self._held_out_bits()

    def _split_bits(self, ids: np.ndarray | int) -> np.ndarray:
        """To pick a token, by frequency, from those with its first piece."""
        return np.log2((self.first_counts[self.firsts[ids]] + _SMOOTHING) / (self.counts[ids] + _SMOOTHING))

    def _held_out_bits(self) -> float:
        return float(self.held_out.bits.sum() + self._split_bits(self.held_out.ids).sum())

    def price(self, left: int, right: int, count: float) -> float:
        """In bits for each use."""
        share = max(count, _SMOOTHING) / (self.counts[left] + 2 * _SMOOTHING)
        # The uses of `left` that stay alone pay too.
        blind = -math.log2(share) - (1 - share) / share * math.log2(1 - share)
        paid = self.choosing.bits[self.choosing.seconds(left, right)]
        prior = self.baseline.unexplained * -math.log2(share)
        total = paid.sum() + len(paid) * self._split_bits(right) + _PRIOR_USES * prior
        return blind - float(total) / (len(paid) + _PRIOR_USES)

    def worth(self, left: int, right: int, count: float) -> float:
        """The share of a merge's saving that is left after its price."""
        return 1.0 if self.most == math.inf else min(1.0, 1 - self.price(left, right, count) / self.most)

    def merge(self, left: int, right: int, count: float) -> None:
        self.counts[left] -= count
        self.counts[right] -= count
        self.first_counts[self.firsts[right]] -= count
        self.counts[self.size], self.firsts[self.size] = count, self.firsts[left]
        self.choosing, self.held_out = (part.merged(left, right, self.size) for part in (self.choosing, self.held_out))
        self.size += 1

    def loss(self) -> float:
        """What the merges so far add to the held-out passages' bits, as a share of them."""
        return (self._held_out_bits() - self.first_bits) / self.baseline.source_bits
