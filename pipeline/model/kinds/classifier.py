"""A sequence classifier: logits for a text, or for a premise and a hypothesis."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokengraft.pipeline.model.batch import Input
from tokengraft.pipeline.model.kinds.task import Task, query_from, softmax_divergence

# A confident model's probabilities hide how near it came to another label.
TEMPERATURE = 2.0


class Classifier(Task):
    def inputs(self, sentences: Sequence[str]) -> list[Input]:
        if not any("entail" in str(label).lower() for label in self.model.config.id2label.values()):
            return super().inputs(sentences)
        return [Input(text, query_from(sentences[i - i % 2])) for i, text in enumerate(sentences)]

    @property
    def has_one_label(self) -> bool:
        return self.model.config.problem_type not in ("multi_label_classification", "regression")

    def divergence(self, ours: Tensor, theirs: Tensor, is_read: Tensor) -> Tensor:
        if not self.has_one_label:  # each logit stands against zero
            ours, theirs = (torch.stack([part, torch.zeros_like(part)], -1) for part in (ours, theirs))
        return softmax_divergence(ours / TEMPERATURE, theirs / TEMPERATURE).sum()

    def answers(self, inputs: Sequence[Input]) -> list[Any]:
        logits, names = self.read(inputs).values, self.model.config.id2label
        if self.has_one_label:
            return [names[i] for i in logits.argmax(1).tolist()]
        return [[names[i] for i in row.nonzero()[:, 0].tolist()] for row in logits > 0]


TASK = Classifier
