"""Words as linked lists in flat arrays, so that a merge costs only as much as its pair has occurrences."""

from collections.abc import Sequence

import numpy as np

from tokengraft.pipeline.corpus.sample import FEWEST_HOLDERS
from tokengraft.pipeline.tokenizer.words import Spelled

_NONE = -1
"""No symbol or no neighbour. As an index it is the spare last slot, which holds no symbol."""


class PairTable:
    """Several groups of words. A pair's place is the slot of its left symbol."""

    def __init__(self, groups: Sequence[Spelled]) -> None:
        self.groups = len(groups)
        lengths = np.concatenate([group.lengths for group in groups])
        counts = np.concatenate([group.counts for group in groups]).astype(np.int32)
        sizes = [len(group.ids) for group in groups]
        self._symbol = np.concatenate([*(group.ids for group in groups), np.array([_NONE], np.int32)])
        self._count = np.repeat(counts, lengths)
        # A held-out group has none, so it vouches for nothing.
        holders = [np.zeros(len(one.lengths), np.uint8) if one.holders is None else one.holders for one in groups]
        self._holders = None if groups[0].holders is None else np.repeat(np.concatenate(holders), lengths)
        self._group = np.repeat(np.arange(len(groups), dtype=np.min_scalar_type(len(groups))), sizes)
        self._next = np.arange(1, len(self._symbol) + 1, dtype=np.int32)
        self._previous = self._next - 2
        ends = np.cumsum(lengths)
        self._next[ends - 1] = self._next[_NONE] = self._previous[ends] = _NONE
        self.tokens = np.array([group.lengths @ group.counts for group in groups], np.float64)
        """How many tokens each group's text takes now."""

    def starts(self) -> np.ndarray:
        """Marks the slots that no merge has absorbed."""
        return self._symbol[:-1] != _NONE

    def all_places(self) -> np.ndarray:
        return np.flatnonzero((self._symbol != _NONE) & (self._next != _NONE)).astype(np.int32)

    def by_pair(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The places sorted by pair, where each pair's run starts (and the last ends), and its count in each group."""
        keys = self._symbol[places].astype(np.int64)
        keys <<= 32
        keys |= self._symbol[self._next[places]]
        places = places[np.argsort(keys, kind="stable")]
        keys.sort()
        first = np.ones(len(keys) + 1, bool)
        first[1:-1] = keys[1:] != keys[:-1]
        bounds = np.flatnonzero(first)
        cells = np.cumsum(first[:-1], out=keys)
        cells -= 1
        cells *= self.groups
        cells += self._group[places]
        counts = np.bincount(cells, self._count[places], (len(bounds) - 1) * self.groups)
        return places, bounds, counts.reshape(-1, self.groups)

    def pairs_at(self, places: np.ndarray) -> tuple[list[int], list[int]]:
        return self._symbol[places].tolist(), self._symbol[self._next[places]].tolist()

    def still_holding(self, left: int, right: int, places: np.ndarray) -> np.ndarray:
        """Of these ascending places, those where the pair would be merged now."""
        places = places[(self._symbol[places] == left) & (self._symbol[self._next[places]] == right)]
        if left == right and len(places) > 1:  # in a run of one symbol, pairs overlap: take every other one
            order = np.arange(len(places))
            opens_run = np.append(True, self._next[places[:-1]] != places[1:])
            places = places[(order - np.maximum.accumulate(order * opens_run)) % 2 == 0]
        return places

    def counts(self, places: np.ndarray) -> np.ndarray:
        return np.bincount(self._group[places], self._count[places], self.groups)

    def is_private(self, places: np.ndarray) -> bool:
        """Whether too few documents hold the words at these places."""
        if self._holders is None:
            return False
        return int(np.bitwise_or.reduce(self._holders[places])).bit_count() < FEWEST_HOLDERS

    def merge(self, places: np.ndarray, symbol: int) -> np.ndarray:
        """Join the pairs at these places, and return the places of the pairs that this makes."""
        self.tokens = self.tokens - self.counts(places)
        absorbed = self._next[places]
        after = self._next[absorbed]
        self._symbol[absorbed] = _NONE
        self._symbol[places] = symbol
        self._next[places] = after
        self._previous[after] = places
        before = self._previous[places]
        return np.concatenate([before[(before != _NONE) & (self._symbol[before] != symbol)], places[after != _NONE]])
