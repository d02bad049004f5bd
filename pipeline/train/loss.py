"""The next-token loss, a chunk of positions at a time, so that no positions × vocabulary matrix is kept."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

LOGITS_PER_CHUNK = 1 << 24

Teaching = Callable[[slice], Tensor]
"""A teacher's probabilities at some of the positions, made only when asked for."""


def next_token_loss(
    hidden: Tensor,
    labels: Tensor,
    logits_of: Callable[[Tensor], Tensor],
    vocabulary_size: int,
    teaching: Teaching | None = None,
) -> Tensor:
    """The summed cross-entropy, and the summed KL(teacher ‖ student), which is zero with no teacher."""

    def summed(positions: slice, states: Tensor) -> Tensor:
        log_probabilities = logits_of(states).log_softmax(-1)
        nats = torch.nn.functional.nll_loss(log_probabilities, labels[positions], reduction="sum")
        if teaching is None:
            return torch.stack([nats, torch.zeros_like(nats)])
        wanted = teaching(positions)
        divergence = torch.nn.functional.kl_div(log_probabilities[:, : wanted.shape[1]], wanted, reduction="sum")
        return torch.stack([nats, divergence])

    size = max(1, LOGITS_PER_CHUNK // vocabulary_size)
    if size >= len(hidden):
        return summed(slice(None), hidden)
    chunks = [slice(start, start + size) for start in range(0, len(hidden), size)]
    return torch.stack([checkpoint(summed, chunk, hidden[chunk], use_reentrant=False) for chunk in chunks]).sum(0)
