"""Learning BPE merges on top of any starting vocabulary: incremental, reproducible, and optionally parity-aware."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.tokenizer.mixture import Mixture
from tokengraft.pipeline.tokenizer.prices import Prices
from tokengraft.pipeline.tokenizer.words import PairTable, Spelled

# Scripts written without spaces would otherwise get whole clauses as tokens.
LONGEST_TOKEN_BYTES = 64

Rule = Callable[[int, int, bytes], bool]
"""Whether these two ids may be merged into these bytes."""
_Entry = tuple[float, int, int, np.ndarray]


@dataclass
class Merges:
    held_out_tokens: list[float]
    """The held-out text's length before any merge, and after each."""
    pairs: list[tuple[int, int]] = field(default_factory=list)
    tokens: list[bytes] = field(default_factory=list)
    examples: list[float] = field(default_factory=list)
    """How often each merge applied in the training text."""
    losses: list[float] = field(default_factory=lambda: [0.0])
    """Where merges are priced: `Prices.loss` before any merge, and after each."""

    def __len__(self) -> int:
        return len(self.pairs)

    def first(self, count: int) -> "Merges":
        made = self.pairs[:count], self.tokens[:count], self.examples[:count]
        return Merges(self.held_out_tokens[: count + 1], *made, self.losses[: count + 1])


def learn_merges(
    groups: Sequence[Spelled],
    mixture: Mixture,
    tokens: Sequence[bytes],
    limit: int,
    rule: Rule,
    fewest: int = 1,
    prices: Prices | None = None,
    enough: float = 0,
) -> Merges:
    """Up to `limit` merges of pairs seen at least `fewest` times. Merge `k` makes the id `len(tokens) + k`.

    They go by frequency, or with `prices` by what is left of their saving after their price. What only one or two
    documents hold is never merged, unless the source has it as a token. They stop once the held-out text is down to
    `enough` tokens.
    """
    learner = _Learner(PairTable(groups), mixture, list(tokens), rule, prices)
    # Most pairs occur once, so those are queued only when the others have run out.
    floors = iter(sorted({max(fewest, 2), fewest}, reverse=True))
    for _ in track(range(limit), "learning merges"):
        if enough and learner.merges.held_out_tokens[-1] <= enough:
            break
        while not learner.merge_best():
            if (floor := next(floors, None)) is None:
                return learner.merges
            learner.floor = floor
            learner.enqueue(learner.table.all_places())
    return learner.merges


class _Learner:
    """A pair gains occurrences only when one of its tokens is made, so a queued score is an upper bound.
    Counts are therefore never updated: the best pair is recounted at its own places, and requeued if it has fallen."""

    def __init__(
        self, table: PairTable, mixture: Mixture, tokens: list[bytes], rule: Rule, prices: Prices | None
    ) -> None:
        self.table, self.mixture, self.tokens, self.rule, self.prices = table, mixture, tokens, rule, prices
        self.floor = 1
        self.merges = Merges([table.tokens[-1]])
        self.made: set[bytes] = set()
        self.retain_weights = mixture.retain_weights()
        self.sizes = mixture.compressed_sizes()
        self.queues: list[list[_Entry]] = [[] for _ in mixture.voters]

    def enqueue(self, places: np.ndarray) -> None:
        places, bounds, counts = self.table.by_pair(places)
        for voter, queue in enumerate(self.queues):
            own, retained = counts[:, voter], counts[:, -2]
            chosen = np.flatnonzero(own + retained >= self.floor)
            scores = -(own[chosen] + self.retain_weights[voter] * retained[chosen])
            starts, ends = bounds[chosen], bounds[chosen + 1]
            columns = (scores.tolist(), *self.table.pairs_at(places[starts]), starts.tolist(), ends.tolist())
            for score, left, right, start, end in zip(*columns, strict=True):
                heapq.heappush(queue, (score, left, right, places[start:end]))

    def merge_best(self) -> bool:
        """One merge, chosen by the voter that needs the most tokens for what it says and still has a pair."""
        need = self.table.tokens[: len(self.queues)] / self.sizes
        return any(self._merge_for(voter) for voter in np.argsort(-need, kind="stable").tolist())

    def _merge_for(self, voter: int) -> bool:
        queue = self.queues[voter]
        while queue:
            queued, left, right, places = heapq.heappop(queue)
            token = self.tokens[left] + self.tokens[right]
            if len(token) > LONGEST_TOKEN_BYTES or token in self.made or not self.rule(left, right, token):
                continue
            if self.tokens[left] in self.mixture.never_first:
                continue
            live = self.table.still_holding(left, right, places)
            if self.table.is_private(live) and token not in self.mixture.known:
                continue
            counts = self.table.counts(live).tolist()
            if counts[voter] + counts[-2] < self.floor:
                continue
            votes = counts[voter] + self.mixture.retained_vote(token, counts[-2], self.retain_weights[voter])
            uses = sum(counts[:-2])
            score = votes * (self.prices.worth(left, right, uses) if self.prices else 1)
            if score <= 0:
                continue
            if score < -queued:
                heapq.heappush(queue, (-score, left, right, places))
                continue
            self.enqueue(self.table.merge(live, len(self.tokens)))
            self.tokens.append(token)
            self.made.add(token)
            self.merges.pairs.append((left, right))
            self.merges.tokens.append(token)
            self.merges.examples.append(max(votes, uses))
            if self.prices:
                self.prices.merge(left, right, uses)
                self.merges.losses.append(self.prices.loss())
            self.merges.held_out_tokens.append(self.table.tokens[-1])
            return True
        return False
