"""The model being trained, and its loss."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tokengraft.pipeline.model.adapters.language import Examples, language_adapter
from tokengraft.pipeline.model.blocks import watching
from tokengraft.pipeline.model.lm_head import LogitRule
from tokengraft.pipeline.model.loading import final_hidden, scale_of
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.train.loss import LossTerm, next_token_loss
from tokengraft.pipeline.train.row_changes import RowChanges
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_TOKENS_PER_BATCH = 512


class Objective:
    """Something to minimize beside the next-token loss. Each of objectives/ overrides what it needs."""

    depths: tuple[int, ...] = ()
    """The blocks after which `on_states` wants the states."""
    judges = False
    """Whether validation counts it too, so that it decides which weights are kept."""

    def warm_start(self) -> None:
        """Work before the first step. Every rank does the same."""

    def shortlist(self, numbers: Sequence[int]) -> Tensor | None:
        """The only frozen tokens whose logits these training windows need. They follow the trained ones'."""
        return None

    def on_predictions(self, examples: Examples, numbers: Sequence[int]) -> LossTerm | None:
        return None

    def on_states(self, examples: Examples, states: dict[int, Tensor]) -> Tensor | float:
        return 0.0

    def report(self) -> Json:
        return {}


class Student(nn.Module):
    changes: RowChanges

    def __init__(self, model: PreTrainedModel, vocabulary: Vocabulary, runtime: Runtime, batch_size: int) -> None:
        super().__init__()
        self.model, self.vocabulary, self.runtime, self.batch_size = model, vocabulary, runtime, batch_size
        self.kind, self.rule = language_adapter(model), LogitRule.of(model)
        self.embedding_scale = scale_of(model.get_input_embeddings())
        self.objectives: list[Objective] = []

    def learn(self, changes: RowChanges) -> None:
        self.changes = changes.to(self.runtime.device)
        self.model.get_input_embeddings().register_forward_hook(self._add_input_change)

    def _add_input_change(self, embedding: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        with torch.autocast(output.device.type, enabled=False):
            return (output + self.embedding_scale * self.changes.input_change(inputs[0])).to(output.dtype)

    def examples(self, windows: np.ndarray) -> Examples:
        return self.kind.examples(windows, self.vocabulary).to(self.runtime.device)

    def batched(self, windows: np.ndarray) -> list[np.ndarray]:
        """For passes without gradients."""
        size = max(self.batch_size, _TOKENS_PER_BATCH // windows.shape[1], 1)
        return [windows[first : first + size] for first in range(0, len(windows), size)]

    def bytes_in(self, labels: Tensor) -> int:
        return int(self.vocabulary.lengths[labels.cpu().numpy()].sum())

    def _hidden(self, examples: Examples) -> Tensor:
        with self.runtime.autocast():
            return final_hidden(self.model, input_ids=examples.inputs)[examples.scored].float()

    @torch.no_grad()
    def states(self, windows: np.ndarray) -> tuple[Tensor, Tensor]:
        """The last hidden states at the scored places, and their labels."""
        batches = list(map(self.examples, self.batched(windows)))
        return torch.cat(list(map(self._hidden, batches))), torch.cat([examples.labels for examples in batches])

    def forward(self, examples: Examples, numbers: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        """The loss to minimize and the plain cross-entropy, both summed. Validation windows have no `numbers`."""
        objectives = [one for one in self.objectives if numbers or one.judges]
        with watching(self.model, [depth for one in objectives for depth in one.depths]) as states:
            hidden = self._hidden(examples)
        terms = [term for one in objectives if (term := one.on_predictions(examples, numbers))]
        shortlist = next((ids for one in objectives if (ids := one.shortlist(numbers)) is not None), None)
        nats, loss = self.head_loss(hidden, examples.labels, terms, shortlist)
        return loss + sum(one.on_states(examples, states) for one in objectives), nats.detach()

    def head_loss(
        self, hidden: Tensor, labels: Tensor, terms: Sequence[LossTerm] = (), shortlist: Tensor | None = None
    ) -> Tensor:
        """As `next_token_loss`."""
        head = self.changes.as_head(shortlist)
        return next_token_loss(
            hidden, head.columns[labels], lambda states: self.rule.finish(head.logits(states)), head.size, terms
        )
