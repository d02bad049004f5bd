"""Soft targets from the corpus's bigram table, which tell the model of every token at every position.

The target is student^a × bigram^b × frequency^c. The three exponents are learned from the labels as training goes,
so the table counts for as much as it adds: little where the model knows better, and less as the model learns.
"""

import numpy as np
import torch
from torch import Tensor, nn

from tokengraft.pipeline.statistics.pairs import Bigrams, count_following
from tokengraft.pipeline.train.examples import Examples
from tokengraft.pipeline.train.loss import Lesson

RATE = 0.02


class BigramTeacher(nn.Module):
    base: Tensor

    def __init__(self, streams: list[np.ndarray], size: int, weight: float) -> None:
        super().__init__()
        counts = count_following(streams, size)
        self.table, self.totals, self.weight = Bigrams.of(counts), counts.sum(1), weight
        self.register_buffer("base", torch.tensor(self.table.base, dtype=torch.float32), persistent=False)
        self.exponents = nn.Parameter(torch.tensor([0.75, 0.35, -0.15]))

    def lesson(self, examples: Examples) -> Lesson:
        """The table knows nothing of retained text, or of copying, so those positions learn from their labels alone."""
        previous = examples.previous.view_as(examples.inputs)
        pairs = previous * len(self.base) + previous.roll(1, 1)
        is_repeat = (pairs[:, :, None] == pairs[:, None]).tril(-1).any(2)
        applies = (~is_repeat & ~examples.is_replay[:, None]).flatten()

        def loss(positions: slice, log_probabilities: Tensor, nats: Tensor) -> Tensor:
            labels, (a, b, c) = examples.labels[positions], self.exponents
            bigram = self._log_probabilities(examples.previous[positions], labels)
            wanted = (a * log_probabilities.detach() + b * bigram + c * self.base.log()).log_softmax(-1)
            soft = -(wanted.detach().exp() * log_probabilities).sum(1)
            own = torch.nn.functional.nll_loss(wanted, labels, reduction="none")
            return (nats + applies[positions] * (self.weight * (soft - nats) + own)).sum()

        return loss

    def _log_probabilities(self, previous: Tensor, labels: Tensor) -> Tensor:
        """With each position's own pair left out of the counts: the table must not seem to know the answer."""
        before = previous.cpu().numpy()
        seen, totals = self.table.seen[before].tocoo(), self.totals[before]
        own = seen.col == labels.cpu().numpy()[seen.row]
        values = (seen.data - own / totals[seen.row]).clip(min=0)
        chances = self.base.new_tensor(self.table.unseen[before])[:, None] * self.base
        places = tuple(previous.new_tensor(part) for part in (seen.row, seen.col))
        return chances.index_put_(places, self.base.new_tensor(values), accumulate=True).log_()
