"""The floor: an interpolated Kneser-Ney bigram table. A model that does not beat it has kept little."""

from collections.abc import Sequence

import numpy as np

from tokengraft.pipeline.evaluate.costs import Costs
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_DISCOUNT = 0.75


def bigram_costs(vocabulary: Vocabulary, train: Sequence[str], passages: Sequence[str]) -> Costs:
    size = len(vocabulary)
    stream = np.append(vocabulary.end, vocabulary.stream(train))
    pairs, counts = np.unique(stream[:-1] * size + stream[1:], return_counts=True)
    totals = np.bincount(pairs // size, counts, size)
    kinds_after = np.bincount(pairs // size, minlength=size)
    # A token's base rate is how many tokens it follows, with a half added so that none is impossible.
    base = np.bincount(pairs % size, minlength=size) + 0.5
    base /= base.sum()

    def nats(ids: np.ndarray) -> float:
        before = np.append(vocabulary.end, ids)[:-1]
        place = np.searchsorted(pairs, before * size + ids).clip(max=len(pairs) - 1)
        seen = np.where(pairs[place] == before * size + ids, counts[place] - _DISCOUNT, 0)
        smoothed = (seen + _DISCOUNT * kinds_after[before] * base[ids]) / totals[before].clip(min=1)
        return float(-np.log(np.where(totals[before] > 0, smoothed, base[ids])).sum())

    return Costs([nats(ids) for ids in vocabulary.encode(passages)], [len(text.encode()) for text in passages])
