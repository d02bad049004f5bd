"""Costs kept per passage, so that any figure made from them can have a bootstrap interval."""

import math
from dataclasses import dataclass

import numpy as np

from tokengraft.pipeline.evaluate.bootstrap import summary
from tokengraft.pipeline.system.json_files import Json


@dataclass(frozen=True)
class Costs:
    nats: list[float]
    bytes: list[int]

    @property
    def bits_per_byte(self) -> float:
        return sum(self.nats) / math.log(2) / sum(self.bytes)

    def minus(self, other: "Costs") -> "Costs":
        """Passage by passage: a paired difference has a far narrower interval than either score."""
        return Costs((np.array(self.nats) - other.nats).tolist(), self.bytes)

    def summary(self, name: str) -> Json:
        if not sum(self.bytes):
            return {name: None, f"{name}_interval": None}
        return summary(name, np.array(self.nats) / math.log(2), self.bytes)
