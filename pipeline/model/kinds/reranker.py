"""A reranker: one score for a query and a passage."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tokengraft.pipeline.hub.model_config import CANDIDATES
from tokengraft.pipeline.model.batch import Batch, Input
from tokengraft.pipeline.model.kinds.task import Task, query_from

_TYPICAL_SCORE = 4.0


class Reranker(Task):
    def inputs(self, sentences: Sequence[str]) -> list[Input]:
        """A query is words from two neighbouring sentences, so that neither plainly wins."""
        groups = [sentences[first : first + CANDIDATES] for first in range(0, len(sentences), CANDIDATES)]
        return [Input(" ".join(map(query_from, group[:2])), passage) for group in groups for passage in group]

    def values(self, inputs: Sequence[Input], batch: Batch, result: Any) -> Tensor:
        return result.logits[:, 0].float()

    def divergence(self, ours: Tensor, theirs: Tensor, is_read: Tensor) -> Tensor:
        return ((ours - theirs) / _TYPICAL_SCORE).square().log1p().sum()


TASK = Reranker
