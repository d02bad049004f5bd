"""The source's predictions as soft targets.

Choosing a target token settles which source token comes next, and then the rest. The source teaches the first part
with its whole distribution, and only the text can teach the second.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from tokengraft.pipeline.teacher.cache import TeacherCache
from tokengraft.pipeline.train.loss import LossTerm

_SMALLEST_CHANCE = 1e-20
_EM_STEPS = 50


@dataclass(frozen=True)
class SoftTargets:
    reading: TeacherCache
    matrix: sp.csc_array
    """The student's outputs × the source's tokens."""
    is_taught: np.ndarray
    """Windows × places: where the source has a boundary, and its next token is one that the label leads to."""
    weights: np.ndarray
    """For each window, the source's weight against the text."""

    @classmethod
    def of(cls, reading: TeacherCache) -> "SoftTargets":
        labels, following = reading.windows.ravel(), reading.following.ravel()
        is_taught = (following >= 0) & (reading.matrix[labels, following.clip(min=0)] > 0)
        return cls(
            reading,
            sp.csc_array(reading.matrix),
            is_taught.reshape(reading.windows.shape),
            np.ones(len(reading.windows)),
        )

    def weighing(self, weight: float) -> "SoftTargets":
        """On retained text the source is right by definition."""
        return replace(self, weights=np.where(self.reading.is_retained, 1.0, weight))

    def over(self, outputs: np.ndarray, remainder: bool = False) -> "SoftTargets":
        """For a student that gives only these target tokens, and perhaps all the others as one remainder."""
        matrix = self.reading.matrix[outputs]
        if remainder:
            matrix = sp.vstack([matrix, sp.csr_array((matrix.sum(0) == 0)[None].astype(np.float32))])
        return replace(self, matrix=sp.csc_array(matrix))

    def term(self, windows: np.ndarray, places: np.ndarray) -> LossTerm:
        """For one position at each of these. A window beyond the reading has only its text."""
        reading, is_read = self.reading, windows < self.reading.training_windows
        at = windows * is_read, places
        tokens = np.column_stack([reading.draws[at], reading.following[at].clip(min=0)])
        # The source's distribution takes the place of the one token that followed.
        shares = np.column_stack([reading.weights[at], -np.ones(len(places))]) * (self.matrix.sum(0)[tokens] > 0)
        shares *= (self.weights[at[0]] * self.is_taught[at] * is_read)[:, None]

        def term(positions: slice, log_probabilities: Tensor, loss: Tensor) -> Tensor:
            chances = self.chances(log_probabilities, tokens[positions])
            return loss - (chances.new_tensor(shares[positions]) * chances.log()).sum()

        return term

    def chances(self, log_probabilities: Tensor, tokens: np.ndarray) -> Tensor:
        """What the student's predictions give to the source's `tokens`, which have a row for each position."""
        used, columns = np.unique(tokens, return_inverse=True)
        entries, device = self.matrix[:, used].tocoo(), log_probabilities.device
        outputs, into, asked = (
            torch.from_numpy(part.astype(np.int64)).to(device)
            for part in (entries.row, entries.col, columns.reshape(tokens.shape))
        )
        parts = log_probabilities.T[outputs].exp() * log_probabilities.new_tensor(entries.data)[:, None]
        summed = parts.new_zeros(len(used), len(tokens)).index_add(0, into, parts)
        return summed.T.gather(1, asked) + _SMALLEST_CHANCE


def mixture_weight(theirs: np.ndarray, ours: np.ndarray) -> float:
    """The weight of the first in the mixture that best predicts what both gave these chances to."""
    weight = 0.5
    for _ in range(_EM_STEPS if len(ours) else 0):
        weight = float(np.mean(weight * theirs / (weight * theirs + (1 - weight) * ours + _SMALLEST_CHANCE)))
    return weight
