"""Costs kept per passage, so that any figure made from them can have a bootstrap interval."""

import math
from dataclasses import dataclass

import numpy as np

from tokengraft.pipeline.system.json_files import Json

_RESAMPLES = 1000


@dataclass(frozen=True)
class Costs:
    nats: list[float]
    bytes: list[int]

    @property
    def bits_per_byte(self) -> float:
        return sum(self.nats) / math.log(2) / sum(self.bytes)

    def interval(self) -> list[float] | None:
        """The central 95% over resampled passages."""
        if len(self.nats) < 2:
            return None
        nats, sizes, draw = np.array(self.nats), np.array(self.bytes), np.random.default_rng(0)
        picks = (draw.integers(len(nats), size=len(nats)) for _ in range(_RESAMPLES))
        rates = [nats[pick].sum() / math.log(2) / sizes[pick].sum() for pick in picks]
        return np.quantile(rates, [0.025, 0.975]).round(4).tolist()

    def minus(self, other: "Costs") -> "Costs":
        """Passage by passage: a paired difference has a far narrower interval than either score."""
        return Costs((np.array(self.nats) - other.nats).tolist(), self.bytes)

    def summary(self, name: str) -> Json:
        if not sum(self.bytes):
            return {name: None, f"{name}_interval": None}
        return {name: round(self.bits_per_byte, 4), f"{name}_interval": self.interval()}
