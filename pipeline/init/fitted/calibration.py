"""The levels at which a head predicts each token as often as the text has it."""

import torch
from torch import Tensor

from tokengraft.pipeline.init.fitted.probe import States

_MOST_LOGITS = 1 << 25
_FEWEST_STATES = 1024


def calibrated_levels(
    states: States, head: Tensor, level: Tensor, rates: Tensor, free: Tensor, steps: int = 4
) -> Tensor:
    """By iterative scaling, from `level`. Only the `free` tokens move."""
    count = max(_FEWEST_STATES, _MOST_LOGITS // len(head))
    chances = states.logits(head, level, slice(count))
    chances = chances.sub_(chances.amax(1, keepdim=True)).clamp_(min=-60).exp_()
    factors = torch.ones_like(chances[0])
    for _ in range(steps):
        predicted = (chances @ factors).reciprocal() @ chances / len(chances)
        factors[: len(head)] = torch.where(free, (rates / predicted[: len(head)]).clamp(1e-12, 1e12), 1.0)
    return level + factors[: len(head)].log()
