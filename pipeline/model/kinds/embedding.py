"""A sentence encoder: one vector for a text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.model.batch import Batch, Input
from tokengraft.pipeline.model.kinds.task import Task
from tokengraft.pipeline.model.pooling import SentenceHead
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


class Embedding(Task):
    def __init__(self, model: PreTrainedModel, vocabulary: Vocabulary, folder: Path | None = None) -> None:
        super().__init__(model, vocabulary, folder)
        self.head = SentenceHead(folder).to(model.device).requires_grad_(False)
        self.prompts: list[str] = sorted(set((self.settings.get("prompts") or {}).values())) or [""]

    def inputs(self, sentences: Sequence[str]) -> list[Input]:
        """Its prompts take turns."""
        return [Input(self.prompts[i % len(self.prompts)] + sentence) for i, sentence in enumerate(sentences)]

    def batch(self, inputs: Sequence[Input]) -> Batch:
        lowers = self.settings.get("do_lower_case")
        return super().batch([Input(one.text.lower()) for one in inputs] if lowers else inputs)

    def values(self, inputs: Sequence[Input], batch: Batch, result: Any) -> Tensor:
        mask = batch.mask.clone()
        for row, one in () if self.head.includes_prompt else zip(mask, inputs, strict=True):
            if prompt := max(filter(one.text.startswith, ["", *self.prompts]), key=len):
                ids = self.batch([Input(prompt)]).ids[0].tolist()
                row[: len(ids) - int(self.vocabulary.special[ids[-1]])] = 0
        return self.head(result.last_hidden_state.to(mask.device, torch.float32), mask)

    def divergence(self, ours: Tensor, theirs: Tensor, is_read: Tensor) -> Tensor:
        """One minus the cosine, for vectors of one length. Lengths matter where similarity is a dot product."""
        return ((ours - theirs).square().sum(1) / (2 * theirs.square().sum(1) + 1e-12)).sum()


TASK = Embedding
