"""The model being trained, and its loss."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tokengraft.pipeline.config.train import TrainSettings
from tokengraft.pipeline.data.examples import Examples
from tokengraft.pipeline.model.blocks import watching
from tokengraft.pipeline.model.loading import final_hidden
from tokengraft.pipeline.model.logits import LogitRule
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.train.loss import Lesson, next_token_loss
from tokengraft.pipeline.train.objectives.low_states import SelfDistillation
from tokengraft.pipeline.train.objectives.teacher import Teacher
from tokengraft.pipeline.train.row_changes import RowChanges


def hidden_states(model: PreTrainedModel, examples: Examples, runtime: Runtime) -> Tensor:
    """At the scored places, in fp32."""
    with runtime.autocast():
        return final_hidden(model, input_ids=examples.inputs)[examples.scored].float()


class Student(nn.Module):
    def __init__(
        self,
        model: PreTrainedModel,
        changes: RowChanges,
        settings: TrainSettings,
        runtime: Runtime,
        teacher: Teacher | None,
        source: SelfDistillation | None,
    ) -> None:
        super().__init__()
        self.model, self.changes, self.settings, self.runtime = model, changes, settings, runtime
        self.teacher, self.source, self.rule = teacher, source, LogitRule.of(model)
        self.embedding_scale = _scale_of(model.get_input_embeddings())
        model.get_input_embeddings().register_forward_hook(self._add_input_change)

    def _add_input_change(self, embedding: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        with torch.autocast(output.device.type, enabled=False):
            return (output + self.embedding_scale * self.changes.input_change(inputs[0])).to(output.dtype)

    def forward(self, examples: Examples, lesson: Lesson | None = None) -> tuple[Tensor, Tensor]:
        """The loss to minimize and the plain cross-entropy, both summed over the labels."""
        with watching(self.model, [self.source.depth] if self.source else []) as low:
            hidden = hidden_states(self.model, examples, self.runtime)
        nats, loss = self.head_loss(hidden, examples.labels, self.teacher.lesson(examples) if self.teacher else lesson)
        if self.source and torch.is_grad_enabled():
            distance = self.source.distance(examples.inputs, low[self.source.depth])
            loss = loss + self.settings.self_distillation * distance
        return loss, nats.detach()

    def head_loss(self, hidden: Tensor, labels: Tensor, lesson: Lesson | None = None) -> Tensor:
        """As `next_token_loss`."""
        weights = self.changes.head_weights()

        def logits_of(states: Tensor) -> Tensor:
            return self.rule.finish(self.changes.logits(states, weights))

        return next_token_loss(hidden, labels, logits_of, len(self.changes), lesson)


@torch.no_grad()
def _scale_of(embedding: nn.Embedding) -> float:
    """What the module multiplies its rows by, as Gemma's does."""
    ids = torch.arange(min(256, len(embedding.weight)), device=embedding.weight.device)
    return float(embedding(ids).float().norm() / embedding.weight[ids].float().norm())
