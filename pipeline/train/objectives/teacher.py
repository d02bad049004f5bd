"""Token-level distillation: the next-token distribution of another model with the same vocabulary."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.align.signal import TokenizerPair
from tokengraft.pipeline.model.adapters.language import Examples
from tokengraft.pipeline.model.lm_head import LMHead
from tokengraft.pipeline.model.loading import final_hidden, load_model
from tokengraft.pipeline.teacher.surprisal import choose_start
from tokengraft.pipeline.train.loss import LossTerm
from tokengraft.pipeline.train.objectives.chunks import ChunkTeacher
from tokengraft.pipeline.train.spec import TrainingSpec
from tokengraft.pipeline.train.student import Objective, Student
from tokengraft.pipeline.vocab.files import load_vocabulary


def objective(spec: TrainingSpec, pairing: TokenizerPair, student: Student) -> Objective | None:
    if not spec.teacher:
        return None
    model, theirs = load_model(spec.teacher, student.runtime, spread=False), load_vocabulary(spec.teacher)
    if theirs.tokens == pairing.target.tokens:
        return Teacher(model, len(theirs), spec.settings.teacher_weight)
    theirs = theirs.starting_with(choose_start(model, theirs, [])["text"])
    return ChunkTeacher(model, theirs, pairing.target, spec.settings.teacher_weight)


class Teacher(Objective):
    judges = True

    def __init__(self, model: PreTrainedModel, tokens: int, weight: float) -> None:
        self.model, self.tokens, self.weight, self.head = model, tokens, weight, LMHead(model)

    def on_predictions(self, examples: Examples, numbers: Sequence[int]) -> LossTerm:
        """KL(teacher ‖ student), over real tokens only: the two models may pad their matrices differently."""
        head = self.head
        hidden = final_hidden(self.model, input_ids=examples.inputs).flatten(0, 1)

        def term(positions: slice, log_probabilities: Tensor, loss: Tensor) -> Tensor:
            wanted = head(hidden[positions])[:, : self.tokens].log_softmax(-1)
            divergence = torch.nn.functional.kl_div(
                log_probabilities[:, : wanted.shape[1]], wanted, reduction="sum", log_target=True
            )
            return torch.lerp(loss, divergence, self.weight)

        return term
