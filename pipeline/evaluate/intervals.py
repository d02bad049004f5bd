"""Figures with their 95% intervals. Each is stored as two keys, `NAME` and `NAME_interval`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tokengraft.pipeline.evaluate.metrics import Figures

_BATCHES, _RESAMPLES_PER_BATCH = 10, 100
_Z = 1.959964


@dataclass(frozen=True)
class Costs:
    """Each text's cross-entropy and its size."""

    nats: list[float]
    bytes: list[int]

    @classmethod
    def of(cls, nats: list[float], texts: Sequence[str]) -> "Costs":
        return cls(nats, [len(text.encode()) for text in texts])

    @property
    def bits_per_byte(self) -> float:
        return sum(self.nats) / math.log(2) / sum(self.bytes)

    def minus(self, other: "Costs") -> "Costs":
        """Text by text: a paired difference has a far narrower interval than either score."""
        return Costs((np.array(self.nats) - other.nats).tolist(), self.bytes)

    def summary(self, name: str) -> Figures:
        if not sum(self.bytes):
            return {name: None, f"{name}_interval": None}
        return ratio(name, np.array(self.nats) / math.log(2), self.bytes)


def ratio(name: str, sums: ArrayLike, counts: ArrayLike = 1) -> Figures:
    """From each input's sum and what that is a sum over. Without `counts`, it is the mean."""
    top, bottom = np.broadcast_arrays(np.asarray(sums, float), np.asarray(counts, float))
    return bootstrap(name, lambda picks: top[picks].sum(1) / bottom[picks].sum(1).clip(min=1e-12), len(top))


def bootstrap(name: str, statistic: Callable[[np.ndarray], np.ndarray], count: int) -> Figures:
    """`statistic` gives a figure for each row of indices into the `count` inputs."""
    draw, interval = np.random.default_rng(0), None
    if count > 1:
        resampled = [statistic(draw.integers(count, size=(_RESAMPLES_PER_BATCH, count))) for _ in range(_BATCHES)]
        interval = np.quantile(resampled, [0.025, 0.975]).round(4).tolist()
    return {name: round(float(statistic(np.arange(count)[None])[0]), 4), f"{name}_interval": interval}


def paired_rise(before: ArrayLike, after: ArrayLike) -> tuple[float, float]:
    """The share by which the same texts' total cost rose, and its standard error."""
    old, new = np.asarray(before, float), np.asarray(after, float)
    growth = new.sum() / old.sum()
    return float(growth - 1), float((new - growth * old).std() / old.mean() / math.sqrt(max(1, len(old) - 1)))


def wilson(rate: float, count: int) -> list[float]:
    """Unlike a bootstrap interval, it has a width when all outcomes agree."""
    spread = _Z * (rate * (1 - rate) / count + (_Z / 2 / count) ** 2) ** 0.5
    return [round(abs(rate + _Z**2 / 2 / count + side * spread) / (1 + _Z**2 / count), 4) for side in (-1, 1)]
