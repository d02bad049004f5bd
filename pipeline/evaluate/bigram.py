"""The floor: a bigram table counted on the training text. A model that does not beat it has kept little."""

from collections.abc import Sequence

import numpy as np

from tokengraft.pipeline.data.bigrams import Bigrams, count_following
from tokengraft.pipeline.evaluate.costs import Costs
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


def bigram_costs(vocabulary: Vocabulary, train: Sequence[str], passages: Sequence[str]) -> Costs:
    table = Bigrams.of(count_following([np.append(vocabulary.end, vocabulary.stream(train))], len(vocabulary)))

    def nats(ids: np.ndarray) -> float:
        return float(-np.log(table.probabilities(np.append(vocabulary.end, ids[:-1]), ids)).sum()) if len(ids) else 0.0

    return Costs([nats(ids) for ids in vocabulary.encode(passages)], [len(text.encode()) for text in passages])
