"""The shape of a model's last hidden states, which share one large component and vary very unevenly."""

import torch
from torch import Tensor

_DAMPING = 0.1


def constant_direction(hidden: Tensor) -> Tensor:
    """u with h·u ≈ 1 for every state h. Adding b·u to a head row acts as a bias b, in a model that has no bias."""
    count, width = hidden.shape
    states = hidden.cpu().double()
    gram = states.T @ states / count
    # More ridge when states are few, since u must hold for unseen ones.
    ridge = gram.diag().mean() * (1e-4 + 1e-2 * (width / count) ** 2) * torch.eye(width)
    return torch.linalg.solve(gram + ridge, states.mean(0)).to(hidden)


def covariance_power(hidden: Tensor, power: float) -> Tensor:
    """The damped covariance to a power: -1/2 whitens the states, and -1 solves a regression on them."""
    variances, directions = torch.linalg.eigh(torch.cov(hidden.T, correction=0).cpu())
    damped = variances.clamp(min=0) + _DAMPING * variances.mean() + 1e-12
    return ((directions * damped**power) @ directions.T).to(hidden)


def indicator_direction(centred: Tensor, is_marked: Tensor) -> Tensor:
    """Predicts by least squares which states are marked. They lie one above the rest where they can be told apart."""
    marks = is_marked.to(centred.dtype)
    return covariance_power(centred, -1) @ (centred.T @ (marks - marks.mean())) / len(centred)
