"""Learning BPE merges on top of any vocabulary, from a corpus as counted words: reproducibly, and with parity."""

import heapq
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Protocol

import numpy as np
from tokenizers import Tokenizer, trainers
from tokenizers.models import Model

from tokengraft.pipeline.corpus.folder import FEWEST_HOLDERS
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.tokenizer.request import Mixture

# Scripts written without spaces would otherwise get whole clauses as tokens.
_LONGEST_TOKEN_BYTES = 64
_DOCUMENTS_PER_BATCH = 256
_WORDS_PER_BATCH = 16384
_NONE = -1
"""No symbol or no neighbour. As an index it is the spare last slot, which holds no symbol."""

Rule = Callable[[int, int, bytes], bool]
"""Whether these two ids may be merged into these bytes."""


class Costs(Protocol):
    """What merges cost, told of each one that is made. `merge_costs.py` has the model's."""

    def worth(self, left: int, right: int, count: float) -> float: ...

    def merge(self, left: int, right: int, count: float) -> float: ...


@dataclass(frozen=True)
class Spelled:
    """Distinct words as token ids, end to end."""

    ids: np.ndarray
    lengths: np.ndarray
    counts: np.ndarray
    holders: np.ndarray | None = None
    """For each word, a bit for each lot of documents that holds it. None where the words are no secret."""


@dataclass
class Merges:
    held_out_tokens: list[float]
    """The held-out text's length before any merge, and after each."""
    pairs: list[tuple[int, int]] = field(default_factory=list)
    tokens: list[bytes] = field(default_factory=list)
    examples: list[float] = field(default_factory=list)
    """How often each merge applied in the training text."""
    losses: list[float] = field(default_factory=lambda: [0.0])
    """Where merges have costs: what `Costs.merge` gave, before any merge and after each."""

    def __len__(self) -> int:
        return len(self.pairs)


def count_words(definition: Json, texts: Sequence[str]) -> dict[str, int]:
    """The pre-tokens that this tokenizer's model would be given, in its own spelling and in sorted order."""
    starts = track(range(0, len(texts), _DOCUMENTS_PER_BATCH), "counting words")
    return dict(sorted(_counted(definition, (texts[at : at + _DOCUMENTS_PER_BATCH] for at in starts)).items()))


def count_letters(definition: Json, texts: Sequence[str], letters: Callable[[str], list[str]] = list) -> Counter[str]:
    """`letters` names the characters of a pre-token."""
    counts: Counter[str] = Counter()
    for word, times in count_words(definition, texts).items():
        for name in letters(word):
            counts[name] += times
    return counts


def spell(model: Model, words: dict[str, int]) -> Spelled:
    tokenizer, names = Tokenizer(model), list(words)
    ids, lengths = [np.zeros(0, np.int32)], [np.zeros(0, np.int64)]
    for start in range(0, len(names), _WORDS_PER_BATCH):
        batch = [encoding.ids for encoding in tokenizer.encode_batch_fast(names[start : start + _WORDS_PER_BATCH])]
        ids.append(np.fromiter(chain.from_iterable(batch), np.int32))
        lengths.append(np.fromiter(map(len, batch), np.int64))
    return Spelled(np.concatenate(ids), np.concatenate(lengths), np.fromiter(words.values(), np.int64, len(words)))


def spell_lots(definition: Json, model: Model, lots: Sequence[Sequence[str]]) -> Spelled:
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


class MergeLearner:
    """Merges go by frequency, or with `costs` by what is left of their saving. Merge `k` makes id `len(tokens) + k`.

    What only one or two documents hold is never merged, unless the source has it as a token.

    A pair gains occurrences only when one of its tokens is made, so a queued score is an upper bound. Counts are
    therefore never updated: the best pair is recounted at its own places, and requeued if it has fallen.
    """

    def __init__(
        self,
        groups: Sequence[Spelled],
        mixture: Mixture,
        tokens: Sequence[bytes],
        rule: Rule,
        costs: Costs | None = None,
    ) -> None:
        self.table, self.mixture, self.tokens = PairTable(groups), mixture, list(tokens)
        self.rule, self.costs, self.floor = rule, costs, 1
        self.merges = Merges([self.table.tokens[-1]])
        self.made: set[bytes] = set()
        self.retain_weights, self.sizes = mixture.retain_weights(), mixture.compressed_sizes()
        self.queues: list[list[tuple[float, int, int, np.ndarray]]] = [[] for _ in mixture.voters]

    def learn(self, limit: int, fewest: int = 1, enough: float = 0) -> Merges:
        """Up to `limit` merges of pairs seen at least `fewest` times, or until the held-out text is `enough` tokens."""
        # Most pairs occur once, so those are queued only when the others have run out.
        floors = iter(sorted({max(fewest, 2), fewest}, reverse=True))
        for _ in track(range(limit), "learning merges"):
            if enough and self.merges.held_out_tokens[-1] <= enough:
                break
            while not self._merge_best():
                if (floor := next(floors, None)) is None:
                    return self.merges
                self.floor = floor
                self._enqueue(self.table.all_places())
        return self.merges

    def _enqueue(self, places: np.ndarray) -> None:
        places, bounds, counts = self.table.by_pair(places)
        for voter, queue in enumerate(self.queues):
            own, retained = counts[:, voter], counts[:, -2]
            (chosen,) = (own + retained >= self.floor).nonzero()
            scores = -(own + self.retain_weights[voter] * retained)[chosen]
            starts, ends = bounds[chosen], bounds[1:][chosen]
            columns = (scores.tolist(), *self.table.pairs_at(places[starts]), starts.tolist(), ends.tolist())
            for score, left, right, start, end in zip(*columns, strict=True):
                heapq.heappush(queue, (score, left, right, places[start:end]))

    def _merge_best(self) -> bool:
        """One merge, chosen by the voter that needs the most tokens for what it says and still has a pair."""
        need = self.table.tokens[: len(self.queues)] / self.sizes
        return any(map(self._merge_for, (-need).argsort(kind="stable").tolist()))

    def _merge_for(self, voter: int) -> bool:
        queue, mixture = self.queues[voter], self.mixture
        while queue:
            queued, left, right, places = heapq.heappop(queue)
            token = self.tokens[left] + self.tokens[right]
            if len(token) > _LONGEST_TOKEN_BYTES or token in self.made or self.tokens[left] in mixture.never_first:
                continue
            live = self.table.still_holding(left, right, places)
            counts = self.table.counts(live).tolist()
            if counts[voter] + counts[-2] < self.floor:
                continue
            votes = counts[voter] + mixture.retained_vote(token, counts[-2], self.retain_weights[voter])
            uses = sum(counts[:-2])
            score = votes * (self.costs.worth(left, right, uses) if self.costs else 1)
            if score <= 0:
                continue
            if score < -queued:
                heapq.heappush(queue, (-score, left, right, places))
                continue
            if not self.rule(left, right, token) or (token not in mixture.known and self.table.is_private(live)):
                continue
            self._enqueue(self.table.merge(live, len(self.tokens)))
            self.tokens.append(token)
            self.made.add(token)
            self.merges.pairs.append((left, right))
            self.merges.tokens.append(token)
            self.merges.examples.append(max(votes, uses))
            self.merges.held_out_tokens.append(self.table.tokens[-1])
            if self.costs:
                self.merges.losses.append(self.costs.merge(left, right, uses))
            return True
        return False


class PairTable:
    """Groups of words as linked lists in flat arrays, so that a merge takes only as long as its pair has occurrences.

    A pair's place is the slot of its left symbol. Most pairs have few, and for those `take` is faster than indexing.
    """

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
        places = places[keys.argsort(kind="stable")]
        keys.sort()
        first = np.ones(len(keys) + 1, bool)
        first[1:-1] = keys[1:] != keys[:-1]
        (bounds,) = first.nonzero()
        cells = first[:-1].cumsum(out=keys)
        cells -= 1
        cells *= self.groups
        cells += self._group[places]
        counts = np.bincount(cells, self._count[places], (len(bounds) - 1) * self.groups)
        return places, bounds, counts.reshape(-1, self.groups)

    def pairs_at(self, places: np.ndarray) -> tuple[list[int], list[int]]:
        return self._symbol.take(places).tolist(), self._symbol.take(self._next.take(places)).tolist()

    def still_holding(self, left: int, right: int, places: np.ndarray) -> np.ndarray:
        """Of these ascending places, those where the pair would be merged now."""
        places = places[(self._symbol.take(places) == left) & (self._symbol.take(self._next.take(places)) == right)]
        if left == right and len(places) > 1:  # in a run of one symbol, pairs overlap: take every other one
            order = np.arange(len(places))
            opens_run = np.append(True, self._next[places[:-1]] != places[1:])
            places = places[(order - np.maximum.accumulate(order * opens_run)) % 2 == 0]
        return places

    def counts(self, places: np.ndarray) -> np.ndarray:
        return np.bincount(self._group.take(places), self._count.take(places), self.groups)

    def is_private(self, places: np.ndarray) -> bool:
        """Whether too few documents hold the words at these places."""
        if self._holders is None:
            return False
        return int(np.bitwise_or.reduce(self._holders.take(places))).bit_count() < FEWEST_HOLDERS

    def merge(self, places: np.ndarray, symbol: int) -> np.ndarray:
        """Join the pairs at these places, and return the places of the pairs that this makes."""
        self.tokens = self.tokens - self.counts(places)
        absorbed = self._next.take(places)
        after = self._next.take(absorbed)
        self._symbol.put(absorbed, _NONE)
        self._symbol.put(places, symbol)
        self._next.put(places, after)
        self._previous.put(after, places)
        before = self._previous.take(places)
        opens_pair = (before != _NONE) & (self._symbol.take(before) != symbol)
        return np.concatenate([before[opens_pair], places[after != _NONE]])
