"""A corpus as counted words, and the pairs of tokens in them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count

import numpy as np
from tokenizers import Tokenizer, trainers

from tokengraft.pipeline.corpus.folder import FEWEST_HOLDERS
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.progress import track

# A corpus as counted words, which is all that a learner of tokens needs of it.

_DOCUMENTS_PER_BATCH = 256
_WORDS_PER_BATCH = 16384


@dataclass(frozen=True)
class Spelled:
    """Distinct words as token ids, end to end."""

    ids: np.ndarray
    lengths: np.ndarray
    counts: np.ndarray
    holders: np.ndarray | None = None
    """For each word, a bit for each lot of documents that holds it. None where the words are no secret."""


def count_words(definition: Json, texts: Sequence[str]) -> dict[str, int]:
    """The pre-tokens that this tokenizer's model would be given, in its own spelling and in sorted order."""
    starts = track(range(0, len(texts), _DOCUMENTS_PER_BATCH), "counting words")
    return dict(sorted(_counted(definition, (texts[at : at + _DOCUMENTS_PER_BATCH] for at in starts)).items()))


def spell_lots(definition: Json, model: Json, lots: Sequence[Sequence[str]]) -> Spelled:
    """The words of all the lots of documents, with the lots that hold each."""
    numbers: defaultdict[str, int] = defaultdict(count().__next__)
    found = []
    for lot in track(lots, "counting words"):
        own = _counted(definition, [lot]) if lot else {}
        found.append((np.fromiter(map(numbers.__getitem__, own), np.int32), np.fromiter(own.values(), np.int64)))
    counts, holders = np.zeros(len(numbers), np.int64), np.zeros(len(numbers), np.min_scalar_type(2 ** len(lots) - 1))
    for bit, (ids, own_counts) in enumerate(found):
        counts[ids] += own_counts
        holders[ids] |= 1 << bit
    words = sorted(numbers)
    order = np.fromiter(map(numbers.__getitem__, words), np.int32)
    return replace(spell(model, dict(zip(words, counts[order].tolist(), strict=True))), holders=holders[order])


def _counted(definition: Json, batches: Iterable[Sequence[str]]) -> dict[str, int]:
    markers = [token for token in definition["added_tokens"] if not token["special"]]
    cutter = {key: definition[key] for key in ("normalizer", "pre_tokenizer")} | {"added_tokens": markers}
    tokenizer = Tokenizer.from_str(json.dumps(cutter | {"model": {"type": "WordLevel", "vocab": {}, "unk_token": ""}}))
    trainer = trainers.WordLevelTrainer(vocab_size=1, show_progress=False)
    tokenizer.train_from_iterator(map(list, batches), trainer)
    # The trainer counts on every core, and shows its counts only in its saved state.
    counts = json.loads(trainer.__getstate__())["WordLevelTrainer"]["words"]
    for token in markers:
        counts.pop(token["content"], None)
    return counts


def spell(model: Json, words: dict[str, int]) -> Spelled:
    """The words under the `model` part of a tokenizer.json."""
    tokenizer = Tokenizer.from_str(json.dumps({"model": model}))
    names = list(words)
    ids, lengths = [np.zeros(0, np.int32)], [np.zeros(0, np.int64)]
    for start in range(0, len(names), _WORDS_PER_BATCH):
        batch = [encoding.ids for encoding in tokenizer.encode_batch_fast(names[start : start + _WORDS_PER_BATCH])]
        ids.append(np.fromiter(chain.from_iterable(batch), np.int32))
        lengths.append(np.fromiter(map(len, batch), np.int64))
    return Spelled(np.concatenate(ids), np.concatenate(lengths), np.fromiter(words.values(), np.int64, len(words)))


# Words as linked lists in flat arrays, so that a merge costs only as much as its pair has occurrences.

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
