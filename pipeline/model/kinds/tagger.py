"""A token classifier. A word's label is that of its first token."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tokengraft.pipeline.model.batch import Batch, Input, word_spans
from tokengraft.pipeline.model.kinds.classifier import TEMPERATURE
from tokengraft.pipeline.model.kinds.task import Task, softmax_divergence

# Most words have the empty label, and are in no doubt.
_WORDS_PER_INPUT = 4


class Tagger(Task):
    def values(self, inputs: Sequence[Input], batch: Batch, result: Any) -> Tensor:
        return batch.at_edge(result.logits)

    def divergence(self, ours: Tensor, theirs: Tensor, is_read: Tensor) -> Tensor:
        return softmax_divergence(ours[is_read] / TEMPERATURE, theirs[is_read] / TEMPERATURE).sum() / _WORDS_PER_INPUT

    def answers(self, inputs: Sequence[Input]) -> list[Any]:
        """None for a word that was not read."""
        output, names = self.read(inputs), self.model.config.id2label
        labels = output.values.argmax(2).masked_fill(~output.is_read, -1).tolist()
        counts = [len(one.words or word_spans(one.text)) for one in inputs]
        return [[names.get(i) for i in row[:count]] for row, count in zip(labels, counts, strict=True)]


TASK = Tagger
