"""The floor: a bigram table counted on the training text. A model that does not beat it has kept little."""

from collections.abc import Sequence

from tokengraft.pipeline.data.bigrams import bigram_nats
from tokengraft.pipeline.evaluate.costs import Costs
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


def bigram_costs(vocabulary: Vocabulary, train: Sequence[str], passages: Sequence[str]) -> Costs:
    return Costs(bigram_nats(vocabulary, train, passages), [len(text.encode()) for text in passages])
