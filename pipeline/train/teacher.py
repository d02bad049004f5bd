"""Token-level distillation: the next-token distribution of another model with the same vocabulary."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.logits import LogitRule
from tokengraft.pipeline.errors import InputError
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


def check_same_vocabulary(student: Vocabulary, teacher: Vocabulary, name: str) -> None:
    if student.tokens != teacher.tokens:
        raise InputError(
            f"train.teacher {name} has another vocabulary than the student ({len(teacher)} tokens against "
            f"{len(student)}, or other ids); set tokenizer.mode to adopt and tokenizer.from to the teacher."
        )


class Teacher:
    def __init__(self, model: PreTrainedModel, tokens: int) -> None:
        self.model, self.tokens, self.rule = model, tokens, LogitRule.of(model)

    @torch.no_grad()
    def read(self, ids: Tensor) -> Callable[[slice], Tensor]:
        """Probabilities over real tokens for a slice of the flattened positions, made only when asked for."""
        hidden = self.model.base_model(input_ids=ids, use_cache=False).last_hidden_state.flatten(0, 1)
        head = self.model.get_output_embeddings()
        return lambda positions: self.rule(hidden[positions], head.weight, head.bias)[:, : self.tokens].softmax(-1)
