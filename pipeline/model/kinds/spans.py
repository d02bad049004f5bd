"""Extractive question answering: the words of a passage that answer a question."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokengraft.pipeline.model.batch import Batch, Input, word_spans
from tokengraft.pipeline.model.kinds.task import Task, query_from, softmax_divergence

_LONGEST_ANSWER = 30
_NEVER = -1e4


class Spans(Task):
    def inputs(self, sentences: Sequence[str]) -> list[Input]:
        return [Input(f"{query_from(sentence)}?", sentence) for sentence in sentences]

    def values(self, inputs: Sequence[Input], batch: Batch, result: Any) -> Tensor:
        """Inputs × (start, end) × words. A span starts on a word's first token, and ends on a word's last."""
        starts, ends = batch.at_edge(result.start_logits[..., None]), batch.at_edge(result.end_logits[..., None], True)
        asked = torch.tensor([len(word_spans(one.text)) for one in inputs], device=starts.device)
        in_passage = batch.is_read & (torch.arange(starts.shape[1], device=starts.device) >= asked[:, None])
        return torch.cat([starts, ends], 2).mT.masked_fill(~in_passage[:, None], _NEVER)

    def divergence(self, ours: Tensor, theirs: Tensor, is_read: Tensor) -> Tensor:
        return softmax_divergence(*(part.masked_fill(~is_read[:, None], _NEVER) for part in (ours, theirs))).sum() / 2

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


TASK = Spans
