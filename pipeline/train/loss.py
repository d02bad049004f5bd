"""The next-token loss, a chunk of positions at a time, so that no positions × vocabulary matrix is kept."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

LOGITS_PER_CHUNK = 1 << 25

Lesson = Callable[[slice, Tensor, Tensor], Tensor]
"""A teacher's summed loss for some positions, from the student's log-probabilities and cross-entropies there."""


def next_token_loss(
    hidden: Tensor,
    labels: Tensor,
    logits_of: Callable[[Tensor], Tensor],
    vocabulary_size: int,
    lesson: Lesson | None = None,
) -> Tensor:
    """The summed cross-entropy, and the loss to minimize, which is the same unless there is a lesson."""

    def summed(positions: slice, states: Tensor) -> Tensor:
        log_probabilities = logits_of(states).log_softmax(-1)
        nats = torch.nn.functional.nll_loss(log_probabilities, labels[positions], reduction="none")
        return torch.stack([nats.sum(), lesson(positions, log_probabilities, nats) if lesson else nats.sum()])

    # Each chunk makes a gradient as large as the head, so a GPU takes fewer and larger ones.
    size = max(1, LOGITS_PER_CHUNK * (8 if hidden.is_cuda else 1) // vocabulary_size)
    if size >= len(hidden):
        return summed(slice(None), hidden)
    chunks = [slice(start, start + size) for start in range(0, len(hidden), size)]
    return torch.stack([checkpoint(summed, chunk, hidden[chunk], use_reentrant=False) for chunk in chunks]).sum(0)
