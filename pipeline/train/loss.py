"""The next-token loss, a chunk of positions at a time, so that no positions × vocabulary matrix is kept."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

LOGITS_PER_CHUNK = 1 << 25

LossTerm = Callable[[slice, Tensor, Tensor], Tensor]
"""Given some positions, the student's log-probabilities there and their summed loss so far, gives their new loss."""


def next_token_loss(
    hidden: Tensor, labels: Tensor, logits_of: Callable[[Tensor], Tensor], outputs: int, terms: Sequence[LossTerm] = ()
) -> Tensor:
    """The summed cross-entropy, and the loss to minimize, which is the same unless there are `terms`."""

    def summed(positions: slice, states: Tensor) -> Tensor:
        log_probabilities = logits_of(states).log_softmax(-1)
        loss = nats = torch.nn.functional.nll_loss(log_probabilities, labels[positions], reduction="none").sum()
        for term in terms:
            loss = term(positions, log_probabilities, loss)
        return torch.stack([nats, loss])

    # Each chunk makes a gradient as large as the head, so a GPU takes fewer and larger ones.
    size = max(1, LOGITS_PER_CHUNK * (8 if hidden.is_cuda else 1) // outputs)
    if size >= len(hidden):
        return summed(slice(0, len(hidden)), hidden)
    chunks = [slice(start, start + size) for start in range(0, len(hidden), size)]
    return torch.stack([checkpoint(summed, chunk, hidden[chunk], use_reentrant=False) for chunk in chunks]).sum(0)
