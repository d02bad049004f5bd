"""The loss on held-out windows."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch

from tokengraft.pipeline.train.ranks import Ranks
from tokengraft.pipeline.train.student import Student

_FEWEST_TOKENS = 2048
_MOST_TOKENS = 1 << 17
# One-sided, at 95%.
_STANDARD_ERRORS = 1.645


@dataclass(frozen=True)
class Loss:
    nats: float
    tokens: float
    bytes: float
    taught: float | None = None
    """With a teacher: the loss that training minimizes, in nats."""
    is_doubtful: bool = field(default=False, kw_only=True)
    """Validation did not show these weights better than the start, whatever their score. They are not kept."""

    measure: ClassVar[str] = "bits_per_byte"

    @property
    def score(self) -> float:
        return self.nats / math.log(2) / max(1, self.bytes)

    def scores(self) -> dict[str, float]:
        taught = {} if self.taught is None else {"taught": self.taught / math.log(2) / max(1, self.bytes)}
        return {self.measure: self.score} | taught | ({"doubtful": True} if self.is_doubtful else {})


class Divergence(Loss):
    """Of a task model's outputs from the source's. `tokens` counts inputs."""

    measure = "divergence"

    @property
    def score(self) -> float:
        return self.nats / max(1, self.tokens)


def is_clearly_lower(after: np.ndarray, before: np.ndarray) -> bool:
    """Of two losses on each of the same inputs: by more than the choice of inputs explains."""
    change = after - before
    return bool(change.mean() + _STANDARD_ERRORS * change.std() / math.sqrt(max(1, len(change) - 1)) < 0)


def validation_tokens(trained_tokens: int, width: int) -> int:
    """Their states also whiten the head, which takes a few for each dimension."""
    return max(_FEWEST_TOKENS, 4 * width, min(trained_tokens // 64, _MOST_TOKENS))


@torch.no_grad()
def validate(student: Student, windows: np.ndarray, ranks: Ranks) -> Loss:
    batches, totals = student.batched(windows), np.zeros(4)
    for first in range(0, len(batches), ranks.count):
        examples = student.examples(batches[min(first + ranks.index, len(batches) - 1)])
        taught, nats = map(float, student(examples))
        if first + ranks.index < len(batches):
            totals += (nats, len(examples.labels), student.bytes_in(examples.labels), taught)
    nats, tokens, size, taught = ranks.sum(*totals.tolist())
    return Loss(nats, tokens, size, taught if any(one.judges for one in student.objectives) else None)
