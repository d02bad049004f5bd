"""The model being trained, and its loss."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.logits import LogitRule
from tokengraft.pipeline.checkpoint.models import final_hidden
from tokengraft.pipeline.config.train import TrainSettings
from tokengraft.pipeline.runtime import Runtime
from tokengraft.pipeline.train.examples import Examples
from tokengraft.pipeline.train.loss import next_token_loss
from tokengraft.pipeline.train.row_changes import RowChanges
from tokengraft.pipeline.train.self_distillation import SourceTeacher
from tokengraft.pipeline.train.teacher import Teacher


def hidden_states(model: PreTrainedModel, examples: Examples, runtime: Runtime) -> Tensor:
    """At the scored places, in fp32."""
    with torch.autocast(runtime.device.type, torch.bfloat16, enabled=runtime.dtype == torch.bfloat16):
        return final_hidden(model, input_ids=examples.inputs)[examples.scored].float()


class Student(nn.Module):
    def __init__(
        self,
        model: PreTrainedModel,
        changes: RowChanges,
        settings: TrainSettings,
        runtime: Runtime,
        teacher: Teacher | None,
        source: SourceTeacher | None,
    ) -> None:
        super().__init__()
        self.model, self.changes, self.settings, self.runtime = model, changes, settings, runtime
        self.teacher, self.source, self.rule = teacher, source, LogitRule.of(model)
        self.embedding_scale = _scale_of(model.get_input_embeddings())
        model.get_input_embeddings().register_forward_hook(self._add_input_change)

    def _add_input_change(self, embedding: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        with torch.autocast(output.device.type, enabled=False):
            return (output + self.embedding_scale * self.changes.input_change(inputs[0])).to(output.dtype)

    def forward(self, examples: Examples, is_training: bool = True) -> tuple[Tensor, Tensor]:
        """The loss to minimize and the plain cross-entropy, both summed over the labels."""
        lesson = self.teacher.lesson(examples) if self.teacher else None
        source = self.source if is_training else None
        watching: AbstractContextManager[list[Tensor]] = source.watching(self.model) if source else nullcontext([])
        with watching as watched:
            hidden = hidden_states(self.model, examples, self.runtime)
        weights = self.changes.head_weights()

        def logits_of(states: Tensor) -> Tensor:
            return self.rule.finish(self.changes.logits(states, weights))

        nats, loss = next_token_loss(hidden, examples.labels, logits_of, len(self.changes), lesson)
        if source:
            loss = loss + self.settings.self_distillation * source.distance(examples.inputs, watched[0])
        return loss, nats.detach()


@torch.no_grad()
def _scale_of(embedding: nn.Embedding) -> float:
    """What the module multiplies its rows by, as Gemma's does."""
    ids = torch.arange(min(256, len(embedding.weight)), device=embedding.weight.device)
    return float(embedding(ids).float().norm() / embedding.weight[ids].float().norm())
