"""Encoders with a task head: classifiers, taggers, rerankers and extractive question answering."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from tokengraft.pipeline.hub.model_config import CANDIDATES
from tokengraft.pipeline.model.adapters.task import Encoded, Input, TaskAdapter, query_from, word_spans

# A confident model's probabilities hide how near it came to another label.
TEMPERATURE = 2.0

# Most words have the empty label, and are in no doubt.
_WORDS_PER_INPUT = 4

_TYPICAL_SCORE = 4.0

_LONGEST_ANSWER = 30
_NEVER = -1e4


def _kl(student: Tensor, teacher: Tensor) -> Tensor:
    """KL(teacher ‖ student) of logits in the last dimension, summed."""
    return kl_div(student.log_softmax(-1), teacher.log_softmax(-1), reduction="sum", log_target=True)


class Classifier(TaskAdapter):
    """Logits for a text, or for a premise and a hypothesis."""

    def inputs(self, sentences: Sequence[str]) -> list[Input]:
        if not any("entail" in str(label).lower() for label in self.model.config.id2label.values()):
            return super().inputs(sentences)
        return [Input(text, query_from(sentences[i - i % 2])) for i, text in enumerate(sentences)]

    @property
    def has_one_label(self) -> bool:
        return self.model.config.problem_type not in ("multi_label_classification", "regression")

    def distance(self, student: Tensor, teacher: Tensor, is_read: Tensor) -> Tensor:
        if not self.has_one_label:  # each logit stands against zero
            student, teacher = (torch.stack([part, torch.zeros_like(part)], -1) for part in (student, teacher))
        return _kl(student / TEMPERATURE, teacher / TEMPERATURE)

    def answers(self, inputs: Sequence[Input]) -> list[Any]:
        logits, names = self.read(inputs).values, self.model.config.id2label
        if self.has_one_label:
            return [names[i] for i in logits.argmax(1).tolist()]
        return [[names[i] for i in row.nonzero()[:, 0].tolist()] for row in logits > 0]


class Tagger(TaskAdapter):
    """A token classifier. A word's label is that of its first token."""

    def values(self, inputs: Sequence[Input], encoded: Encoded, result: Any) -> Tensor:
        return encoded.at_edge(result.logits)

    def distance(self, student: Tensor, teacher: Tensor, is_read: Tensor) -> Tensor:
        return _kl(student[is_read] / TEMPERATURE, teacher[is_read] / TEMPERATURE) / _WORDS_PER_INPUT

    def answers(self, inputs: Sequence[Input]) -> list[Any]:
        """None for a word that was not read."""
        output, names = self.read(inputs), self.model.config.id2label
        labels = output.values.argmax(2).masked_fill(~output.is_read, -1).tolist()
        counts = [len(one.words or word_spans(one.text)) for one in inputs]
        return [[names.get(i) for i in row[:count]] for row, count in zip(labels, counts, strict=True)]


class Reranker(TaskAdapter):
    """One score for a query and a passage."""

    def inputs(self, sentences: Sequence[str]) -> list[Input]:
        """A query is words from two neighbouring sentences, so that neither plainly wins."""
        groups = [sentences[first : first + CANDIDATES] for first in range(0, len(sentences), CANDIDATES)]
        return [Input(" ".join(map(query_from, group[:2])), passage) for group in groups for passage in group]

    def values(self, inputs: Sequence[Input], encoded: Encoded, result: Any) -> Tensor:
        return result.logits[:, 0].float()

    def distance(self, student: Tensor, teacher: Tensor, is_read: Tensor) -> Tensor:
        return ((student - teacher) / _TYPICAL_SCORE).square().log1p().sum()


class Spans(TaskAdapter):
    """Extractive question answering: the words of a passage that answer a question."""

    def inputs(self, sentences: Sequence[str]) -> list[Input]:
        return [Input(f"{query_from(sentence)}?", sentence) for sentence in sentences]

    def values(self, inputs: Sequence[Input], encoded: Encoded, result: Any) -> Tensor:
        """Inputs × (start, end) × words. A span starts on a word's first token, and ends on a word's last."""
        starts, ends = (
            encoded.at_edge(result.start_logits[..., None]),
            encoded.at_edge(result.end_logits[..., None], True),
        )
        asked = torch.tensor([len(word_spans(one.text)) for one in inputs], device=starts.device)
        in_passage = encoded.is_read & (torch.arange(starts.shape[1], device=starts.device) >= asked[:, None])
        return torch.cat([starts, ends], 2).mT.masked_fill(~in_passage[:, None], _NEVER)

    def distance(self, student: Tensor, teacher: Tensor, is_read: Tensor) -> Tensor:
        return _kl(*(part.masked_fill(~is_read[:, None], _NEVER) for part in (student, teacher))) / 2

    def answers(self, inputs: Sequence[Input]) -> list[Any]:
        found = []
        for one, (starts, ends) in zip(inputs, self.read(inputs).values, strict=True):
            allowed = (
                torch.ones(len(starts), len(ends), dtype=torch.bool, device=ends.device).triu().tril(_LONGEST_ANSWER)
            )
            first, last = divmod(int((starts[:, None] + ends).masked_fill(~allowed, 3 * _NEVER).argmax()), len(ends))
            passage, asked = one.pair or "", len(word_spans(one.text))
            words = word_spans(passage)[max(0, first - asked) : max(0, last - asked + 1)]
            found.append(passage[words[0][0] : words[-1][1]] if words else "")
        return found
