"""Token-level distillation: the next-token distribution of another model with the same vocabulary."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.logits import LogitRule
from tokengraft.pipeline.checkpoint.models import final_hidden
from tokengraft.pipeline.train.loss import Teaching


class Teacher:
    def __init__(self, model: PreTrainedModel, tokens: int) -> None:
        self.model, self.tokens, self.rule = model, tokens, LogitRule.of(model)

    @torch.no_grad()
    def read(self, ids: Tensor) -> Teaching:
        """Over real tokens only: the two models may pad their matrices differently."""
        head = self.model.get_output_embeddings()
        hidden = final_hidden(self.model, input_ids=ids).flatten(0, 1).to(head.weight.device)

        def probabilities(positions: slice) -> Tensor:
            return self.rule(hidden[positions], head.weight, head.bias)[:, : self.tokens].softmax(-1).to(ids.device)

        return probabilities
