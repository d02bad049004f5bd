"""The next-token loss, a chunk of positions at a time, so that no positions × vocabulary matrix is kept."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tokengraft.pipeline.checkpoint.logits import LogitRule

LOGITS_PER_CHUNK = 1 << 24


def next_token_loss(
    hidden: Tensor,
    labels: Tensor,
    head: Tensor,
    bias: Tensor | None,
    rule: LogitRule,
    teacher: Callable[[slice], Tensor] | None = None,
    teacher_weight: float = 0.0,
) -> Tensor:
    """Mean cross-entropy over flattened positions; with a teacher, mixed with KL(teacher ‖ student)."""

    def summed(positions: slice, states: Tensor) -> Tensor:
        log_probabilities = rule(states, head, bias).log_softmax(-1)
        loss = torch.nn.functional.nll_loss(log_probabilities, labels[positions], reduction="sum")
        if teacher is None:
            return loss
        wanted = teacher(positions)
        divergence = torch.nn.functional.kl_div(log_probabilities[:, : wanted.shape[1]], wanted, reduction="sum")
        return (1 - teacher_weight) * loss + teacher_weight * divergence

    size = max(1, LOGITS_PER_CHUNK // len(head))
    if size >= len(hidden):
        return summed(slice(None), hidden) / len(hidden)
    chunks = [slice(start, start + size) for start in range(0, len(hidden), size)]
    losses = [checkpoint(summed, chunk, hidden[chunk], use_reentrant=False) for chunk in chunks]
    return torch.stack(losses).sum() / len(hidden)
