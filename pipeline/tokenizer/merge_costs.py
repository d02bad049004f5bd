"""What a merge costs the model.

The source chose a merged token's halves one after the other, and could use the context for both. The new LM head must
choose at once. At worst it picks the first piece as the source did, and the rest by frequency alone. A merge's cost is
the bits that this adds: nothing if its second half is obvious, and much if it hides a real choice.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp
from tokenizers import Tokenizer

from tokengraft.pipeline.teacher.passages import Passage, Surprisal
from tokengraft.pipeline.tokenizer.merges import Spelled
from tokengraft.pipeline.vocab.shared import shared_starts
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_SMOOTHING = 0.3
# A pair's own occurrences in the sample count beside this many of a typical pair as frequent.
_PRIOR_USES = 3
_NONE = -1
"""No token or no neighbour. As an index it is a sample's spare last place, which holds no token."""


class CostBaseline:
    """What every series of merges starts from: the training text's counts, and the passages that the source scored."""

    def __init__(
        self, surprisal: Surprisal, source: Vocabulary, base: Vocabulary, cutter: Tokenizer, words: Sequence[Spelled]
    ) -> None:
        """`cutter` gives `base`'s ids, in the words that bound its merges."""
        self.choosing = _retokenized(surprisal.choosing, source, base, cutter)
        self.held_out = _retokenized(surprisal.held_out, source, base, cutter)
        bits = np.concatenate([passage.bits for passage in surprisal.held_out])
        self.held_out_bits, self.bits_per_token = float(bits.sum()) + 1e-9, float(bits.sum()) / max(1, len(bits))

        ids = np.concatenate([part.ids for part in words]).astype(np.int64)
        uses = np.concatenate([part.counts.repeat(part.lengths) for part in words])
        self.counts = np.bincount(ids, uses, len(base))
        self.firsts = np.full(len(base), len(source))
        """Each token's first piece in the source."""
        for i in np.union1d(np.flatnonzero(self.counts), np.append(self.choosing[0], self.held_out[0])).tolist():
            self.firsts[i] = next(iter(source.split(base.tokens[i])), len(source))

        word_ends = np.concatenate([part.lengths for part in words]).cumsum() - 1
        lefts = np.delete(np.arange(len(ids)), word_ends)
        pairs = sp.csr_array((uses[lefts], (ids[lefts], ids[lefts + 1])), (len(base), len(base)))
        self.unexplained = self._unexplained(pairs)

    def _unexplained(self, pairs: sp.csr_array) -> float:
        """What the source pays for the second of a pair, as a share of what counts alone would."""
        ids, joins, bits = self.choosing
        seconds = np.flatnonzero(joins)
        seen = pairs[ids[seconds - 1], ids[seconds]] if len(seconds) else np.zeros(0)
        seconds, seen = seconds[seen > 1], seen[seen > 1]
        by_counts = np.log2(self.counts[ids[seconds - 1]] / seen).sum()
        return min(1.0, float((bits[seconds].sum() + 1) / (by_counts + 1)))


class MergeCosts:
    """Follows one series of merges. Each touches a few numbers, so they are in lists: arrays would be slower."""

    def __init__(self, baseline: CostBaseline, most: float) -> None:
        """A merge that costs `most` times the source's bits per token is worth nothing."""
        self.baseline, self.most_bits = baseline, most * baseline.bits_per_token
        self.counts, self.firsts = baseline.counts.tolist(), baseline.firsts.tolist()
        self.first_counts = np.bincount(baseline.firsts, baseline.counts).tolist()
        self.choosing, self.held_out = _Sample(*baseline.choosing), _Sample(*baseline.held_out)
        self.held_counts = Counter(baseline.held_out[0].tolist())
        self.held_first_counts = Counter(baseline.firsts[baseline.held_out[0]].tolist())
        self.added_bits = 0.0

    def cost(self, left: int, right: int, count: float) -> float:
        """In bits for each use."""
        share = max(count, _SMOOTHING) / (self.counts[left] + 2 * _SMOOTHING)
        # The uses of `left` that stay alone pay too.
        blind = -math.log2(share) - (1 - share) / share * math.log2(1 - share)
        paid = [self.choosing.bits[place] for place in self.choosing.seconds(left, right)]
        by_frequency = (self.first_counts[self.firsts[right]] + _SMOOTHING) / (self.counts[right] + _SMOOTHING)
        prior = self.baseline.unexplained * -math.log2(share)
        total = sum(paid) + len(paid) * math.log2(by_frequency) + _PRIOR_USES * prior
        return blind - total / (len(paid) + _PRIOR_USES)

    def worth(self, left: int, right: int, count: float) -> float:
        """The share of a merge's saving that is left after its cost."""
        return 1.0 if self.most_bits == math.inf else min(1.0, 1 - self.cost(left, right, count) / self.most_bits)

    def merge(self, left: int, right: int, count: float) -> float:
        """Returns what the merges so far add to the held-out passages' bits, as a share of them."""
        token, first = len(self.counts), self.firsts[right]
        self.choosing.merge(left, right, token)
        gone = self.held_out.merge(left, right, token)
        self.added_bits -= sum(gone) + self._picking_bits({left, right}, first)
        self.counts.append(0.0)
        self.firsts.append(self.firsts[left])
        for i, sign in ((left, -1), (right, -1), (token, 1)):
            self.counts[i] += sign * count
            self.held_counts[i] += sign * len(gone)
        self.first_counts[first] -= count
        self.held_first_counts[first] -= len(gone)
        self.added_bits += self._picking_bits({left, right, token}, first)
        # Rounded, so that the same merges in another order have the same loss.
        return round(self.added_bits / self.baseline.held_out_bits, 9)

    def _picking_bits(self, tokens: set[int], first: int) -> float:
        """Picking a token by frequency, from those with its first piece, costs log(their count / its count). Of that
        sum over the held-out tokens, these are the terms that hold the counts of `tokens` and of `first`."""
        own = sum(self.held_counts[i] * math.log2(self.counts[i] + _SMOOTHING) for i in tokens)
        return self.held_first_counts[first] * math.log2(self.first_counts[first] + _SMOOTHING) - own


class _Sample:
    """Scored passages as linked words, in the tokens of a vocabulary that is growing."""

    def __init__(self, ids: np.ndarray, joins: np.ndarray, bits: np.ndarray) -> None:
        self.ids, self.bits = [*ids.tolist(), _NONE], bits.tolist()
        self.before, self.after = [_NONE] * len(self.ids), [_NONE] * len(self.ids)
        self.places: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        for place in np.flatnonzero(joins).tolist():
            self._link(place - 1, place)

    def seconds(self, left: int, right: int) -> list[int]:
        """Where the pair's second token stands."""
        ids, before = self.ids, self.before
        places = [i for i in self.places.get((left, right), ()) if ids[i] == right and ids[before[i]] == left]
        # In a run of one token, pairs overlap.
        return [i for i in places if ids[before[before[i]]] != left] if left == right else places

    def merge(self, left: int, right: int, token: int) -> list[float]:
        """Returns what the source paid for each second token."""
        places = self.seconds(left, right)
        for place in places:
            first = self.before[place]
            self.ids[first], self.ids[place] = token, _NONE
            self._link(self.before[first], first)
            self._link(first, self.after[place])
        return [self.bits[place] for place in places]

    def _link(self, first: int, second: int) -> None:
        self.after[first], self.before[second] = second, first
        self.places[self.ids[first], self.ids[second]].append(second)


def _retokenized(
    passages: Sequence[Passage], source: Vocabulary, base: Vocabulary, cutter: Tokenizer
) -> tuple[np.ndarray, ...]:
    """The ids, whether a merge may join each to the one before, and what the source paid where each begins."""
    parts = [(np.zeros(0, np.int64), np.zeros(0, bool), np.zeros(0))]
    for passage in passages:
        encoding = cutter.encode(passage.text, add_special_tokens=False)
        ids, bits = np.array(encoding.ids, np.int64), np.zeros(len(encoding.ids))
        in_base, in_source = shared_starts(base, ids, source, passage.ids)
        bits[in_base] = passage.bits[in_source]
        if len(in_base):
            parts.append((ids, np.append(False, np.diff(np.array(encoding.word_ids)) == 0), bits))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))
