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
    chances = (states.centred[:count] @ head.T).addr_(states.along[:count], level)
    chances = chances.sub_(chances.amax(1, keepdim=True)).clamp_(min=-60).exp_()
    factors = torch.ones_like(level)
    for _ in range(steps):
        predicted = (chances @ factors).reciprocal() @ chances / len(chances)
        factors = torch.where(free, (rates / predicted).clamp(1e-12, 1e12), 1.0)
    return level + factors.log()
