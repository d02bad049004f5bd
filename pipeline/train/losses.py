"""A language model's losses: the text's cross-entropy, and its distances from a teacher."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, kl_div

from tokengraft.pipeline.model.blocks import FINAL, state_distance
from tokengraft.pipeline.model.softmax import VocabSubset
from tokengraft.pipeline.teacher.aligned_positions import VocabularyProjection
from tokengraft.pipeline.teacher.teacher import Targets
from tokengraft.pipeline.train.student import Batch, Loss, Outputs, Predictions

_SMALLEST_PROBABILITY = 1e-20
_EM_STEPS = 50


def label_losses(student: Predictions, batch: Batch) -> Tensor:
    """The cross-entropy at each of these positions."""
    columns = student.subset.columns(batch.examples.labels[student.block].numpy())
    return -student.log_probabilities[np.arange(len(columns)), columns]


def teacher_positions(student: Predictions, teacher: Targets, batch: Batch) -> np.ndarray:
    """For each of these positions, the teacher's that has read the same text, or -1."""
    return batch.aligned(teacher)[batch.examples.scored.numpy()][student.block]


def window_numbers(student: Predictions, batch: Batch) -> np.ndarray:
    """For each of these positions, which of the batch's windows it is in."""
    return batch.examples.scored.nonzero()[:, 0][student.block].numpy()


@dataclass(frozen=True, eq=False, kw_only=True)
class CrossEntropy(Loss):
    reads_logits: bool = True

    def __call__(self, student: Predictions, teacher: None, batch: Batch) -> Tensor:
        return label_losses(student, batch).sum()


@dataclass(frozen=True, eq=False, kw_only=True)
class Answers(Loss):
    """The cross-entropy of the answers to questions. They are too few of the tokens to count otherwise."""

    reads_logits: bool = True

    def __call__(self, student: Predictions, teacher: None, batch: Batch) -> Tensor:
        is_answer = np.broadcast_to(batch.is_answer, batch.windows.shape)[batch.examples.scored.numpy()]
        return label_losses(student, batch)[np.flatnonzero(is_answer[student.block])].sum()


@dataclass(frozen=True, eq=False, kw_only=True)
class HiddenStates(Loss):
    """The distance from the teacher's hidden states, wherever both tokenizations end a token on the same byte."""

    def __call__(self, student: Outputs, teacher: Targets, batch: Batch) -> Tensor:
        positions = batch.aligned(teacher)
        own = np.nonzero(positions >= 0)
        distances = (state_distance(student.states[at][own], teacher.states[at][positions[own]]) for at in self.depths)
        return torch.stack(list(distances)).sum()


@dataclass(frozen=True, eq=False, kw_only=True)
class KL(Loss):
    """KL(teacher ‖ student), for a teacher whose ids are the student's."""

    reads_logits: bool = True

    def __call__(self, student: Predictions, teacher: Targets, batch: Batch) -> Tensor:
        positions, subset = teacher_positions(student, teacher, batch), student.subset
        aligned = np.flatnonzero(positions >= 0)
        # Real tokens only: the two models may pad their matrices differently.
        columns = np.flatnonzero(subset.ids < min(len(self.teacher.vocabulary), len(self.teacher.lm_head.weight)))
        logits = self.teacher.lm_head(teacher.states[FINAL][positions[aligned]], subset.ids[columns])
        wanted = subset[columns].weigh(logits).log_softmax(-1)
        given = student.log_probabilities[aligned][:, columns]
        return kl_div(given, wanted, reduction="sum", log_target=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class ProjectedKL(Loss):
    """The source as the teacher of another vocabulary. It goes with `CrossEntropy`.

    Choosing a target token settles which source token comes next, and then the rest. For the first part, this puts the
    cross-entropy of the source's whole distribution in the place of that of the one token that followed. Only the text
    can teach the second.
    """

    reads_logits: bool = True
    projection: VocabularyProjection
    prose_weight: float = 1.0
    """The source's, against the corpus's own text. On all other text the source is right by definition."""

    def __call__(self, student: Predictions, teacher: Targets, batch: Batch) -> Tensor:
        taught, wanted, given, following = self.distributions(student, teacher, batch)
        windows = window_numbers(student, batch)[taught]
        # A prompt never shows a read-only token's pieces in a row, so its text would teach the model not to write them.
        is_prose = (
            np.broadcast_to(batch.is_prose, len(batch.windows))[windows] & ~batch.in_prompt[student.block][taught]
        )
        weights = np.where(is_prose, self.prose_weight, 1.0)
        wanted[np.arange(len(taught)), following] -= 1
        return -(given.new_tensor(weights) @ (wanted * given.log()).sum(1))

    def distributions(
        self, student: Predictions, teacher: Targets, batch: Batch
    ) -> tuple[np.ndarray, Tensor, Tensor, np.ndarray]:
        """The positions that are taught, both models' probabilities there of the source's tokens, and what followed."""
        matrix, subset = self.projection.matrix, student.subset
        real = np.flatnonzero(subset.ids < matrix.shape[0])
        links = matrix[subset.ids[real]].tocsc()
        # The teacher's softmax is over the tokens that the student's lead to, and a sample stands for as many in both.
        offsets = np.zeros(matrix.shape[1] + 1, np.float32)
        offsets[self.teacher.retokenizer(batch.vocabulary).shared[subset.ids[real]]] = subset.offsets[real]
        reached = np.flatnonzero(np.diff(links.indptr)[: len(self.teacher.lm_head.weight)])
        sources, links = VocabSubset(reached, offsets[reached]), links[:, reached]

        positions, labels = (
            teacher_positions(student, teacher, batch),
            np.array(batch.examples.labels.numpy()[student.block]),
        )
        following = teacher.ids[positions + 1]
        is_taught = (positions >= 0) & (matrix[labels, following] > 0) & (sources.columns(following) >= 0)
        taught = np.flatnonzero(is_taught)

        logits = sources.weigh(self.teacher.lm_head(teacher.states[FINAL][positions[taught]], sources.ids))
        cuts = self.projection.cuts[teacher.ids[positions[taught]]][:, sources.ids].tocoo()
        logits[cuts.row, cuts.col] += logits.new_tensor(cuts.data)

        # A sparse matmul, in the one form that every device has.
        bags, starts = (
            torch.tensor(part, dtype=torch.long, device=logits.device)
            for part in (real[links.indices], links.indptr[:-1])
        )
        probabilities = student.log_probabilities[taught].exp().T.contiguous()
        given = embedding_bag(
            bags, probabilities, starts, mode="sum", per_sample_weights=logits.new_tensor(links.data)
        ).T
        return taught, logits.softmax(-1), given + _SMALLEST_PROBABILITY, sources.columns(following[taught])


def mixture_weight(first: np.ndarray, second: np.ndarray) -> float:
    """The weight of the first model in the mixture that best predicts what both gave these probabilities to."""
    weight = 0.5
    for _ in range(_EM_STEPS if len(first) else 0):
        weight = float(np.mean(weight * first / (weight * first + (1 - weight) * second + _SMALLEST_PROBABILITY)))
    return weight
