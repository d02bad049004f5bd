"""Token-level distillation: the next-token distribution of another model with the same vocabulary."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.data.examples import Examples
from tokengraft.pipeline.model.loading import final_hidden
from tokengraft.pipeline.model.logits import LogitRule
from tokengraft.pipeline.train.loss import Lesson


class Teacher:
    def __init__(self, model: PreTrainedModel, tokens: int, weight: float) -> None:
        self.model, self.tokens, self.weight, self.rule = model, tokens, weight, LogitRule.of(model)

    def lesson(self, examples: Examples) -> Lesson:
        """KL(teacher ‖ student), over real tokens only: the two models may pad their matrices differently."""
        head = self.model.get_output_embeddings()
        hidden = final_hidden(self.model, input_ids=examples.inputs).flatten(0, 1)

        def loss(positions: slice, log_probabilities: Tensor, nats: Tensor) -> Tensor:
            wanted = self.rule(hidden[positions], head.weight, head.bias)[:, : self.tokens].log_softmax(-1)
            divergence = torch.nn.functional.kl_div(
                log_probabilities[:, : wanted.shape[1]], wanted, reduction="sum", log_target=True
            )
            return torch.lerp(nats.sum(), divergence, self.weight)

        return loss
