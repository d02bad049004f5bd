"""Estimates of every target token's row, each from one kind of evidence, as offsets from a typical row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.align.links import Links
from tokengraft.pipeline.init.fitted.donor import local_weights
from tokengraft.pipeline.init.fitted.evidence import Evidence
from tokengraft.pipeline.init.graft import Graft, weighted_rows

_FEWEST_OCCURRENCES = 6
_ENOUGH_OCCURRENCES = 200
_MOST_ANCHORS = 50_000
_OUTLIER = 3.0
_KEPT_NUMBERS = 1 << 25
_LINKED = ("neighbours", "cooccurrence", "usage", "translations", "containers")


def swing_limit(swings: Tensor) -> float:
    return _OUTLIER * float(swings[swings > 0].quantile(0.9)) if swings.any() else 1.0


@dataclass
class Signal:
    """Made again at each use when it is large: a dozen matrices of an 8B model's size would not fit together."""

    make: Callable[[], Tensor]
    links: Links | None = None
    """The source rows that it mixes, if it is a mixture."""
    _kept: Tensor | None = None

    def __call__(self) -> Tensor:
        rows = self.make() if self._kept is None else self._kept
        self._kept = rows if rows.numel() <= _KEPT_NUMBERS else None
        return rows

    def minus(self, other: "Signal") -> "Signal":
        assert self.links and other.links
        return Signal(lambda: self.make() - other.make(), Links.from_matrix(self.links.matrix() - other.links.matrix()))

    def without_outliers(self, sketch: Tensor, ceiling: float) -> "Signal":
        """Some rows swing their logits by hundreds. They are scaled back, or dropped if above the `ceiling`.

        In Pythia those are the unused tokens, and the bytes that continue a character.
        """

        def make() -> Tensor:
            rows = self()
            swings = (rows @ sketch).norm(dim=1)
            limit = swing_limit(swings)
            return rows * (limit / swings.clamp(min=limit + 1e-12) * (swings <= ceiling))[:, None]

        return Signal(make, self.links)


class Side:
    """The signals for the input rows, or for the head's."""

    def __init__(
        self, graft: Graft, evidence: Evidence, name: Literal["input", "head"], nearby: dict[int, Links]
    ) -> None:
        """`nearby` lets the two sides share one search, where the donor is tied."""
        self.nearby = nearby
        self.graft, self.evidence, self.name, self.device = graft, evidence, name, graft.runtime.device
        self.pieces = graft.links["pieces"]
        self.anchors = graft.anchors
        self.common = self.anchors & (evidence.counts >= _FEWEST_OCCURRENCES)
        self.own = self._mixed(self.pieces_weighted(first=1))[0]
        """A shared token's own row, and a new token's first piece's."""
        typical = self.common if self.common.sum() > 1 else np.ones(len(graft.target), bool)
        self.centre = self.own[typical].mean(0)

    def pieces_weighted(self, first: float = 0, last: float = 0, each: float = 0) -> Links:
        places, counts = self.pieces.positions, self.pieces.counts[self.pieces.targets]
        # The trace gives a token its other pieces where the one asked for has no trained row.
        return self.pieces.with_values(first * (places == 0) + last * (places == counts - 1) + (each + 1e-6) / counts)

    def mixture(self, links: Links, copy_shared: bool = True) -> Signal:
        return Signal(lambda: self._mixed(links, copy_shared)[0] - self.centre, self._mixed(links, copy_shared)[1])

    def _mixed(self, links: Links, copy_shared: bool = True) -> tuple[Tensor, Links]:
        mixed = self.graft.mix(links, copy_shared=copy_shared)
        return getattr(mixed.rows, self.name).to(self.device), mixed.weights[self.name]

    def contexts(self) -> Signal:
        """What shared tokens' rows would be, given what follows a token (input) or precedes it (head)."""
        vectors = self.evidence.follows if self.name == "input" else self.evidence.precedes
        trust = np.sqrt(self.evidence.counts.clip(max=_ENOUGH_OCCURRENCES)) * self.common
        return self.regression(lambda: vectors.to(self.device), trust, ridge=1.0)

    def donor(self) -> dict[str, Signal]:
        """The donor's rows through the linear map that best suits shared tokens, and that map's errors nearby."""
        if self.graft.donor is None or self.anchors.sum() < 2 or self.graft.copied.all():
            return {}
        stored = getattr(self.graft.donor, self.name)
        scale = float(stored[:_MOST_ANCHORS].float().std(0).norm()) or 1.0

        def rows() -> Tensor:
            return stored.to(self.device, torch.float32) / scale

        mapped = self.regression(rows, self.anchors, ridge=1.0)
        if id(stored) not in self.nearby:
            self.nearby[id(stored)] = local_weights(rows(), ~self.graft.copied, self.anchors)
        weights = self.nearby[id(stored)]

        def errors_nearby() -> Tensor:
            return weighted_rows(weights, (self.own - self.centre - mapped()).cpu()).to(self.device)

        return {"donor": Signal(lambda: mapped() + errors_nearby())}

    def linked(self) -> dict[str, Signal]:
        """The signals that init.signals asks for. A token with no link falls back on its pieces."""
        fallback = 1e-4 * self.pieces.normalized().matrix()
        found = {name: links for name, links in self.graft.links.items() if name in _LINKED}
        return {
            name: self.mixture(Links.from_matrix(links.with_values(links.values.clip(min=0)).matrix() + fallback))
            for name, links in found.items()
        }

    def carried_over(self, table: Tensor) -> Signal:
        """Input rows as head rows. A model copies a token by carrying its input row forward to meet its head row."""
        scale = float(table.std(0).norm()) or 1.0
        return self.regression(lambda: table / scale, self.anchors, ridge=0.1)

    def regression(self, inputs: Callable[[], Tensor], trust: np.ndarray, ridge: float) -> Signal:
        """A ridge regression of rows on `inputs`, over the tokens that have any `trust`. With none, it gives zeros."""
        distances = (self.own - self.centre).norm(dim=1).cpu().numpy()
        anchors = np.flatnonzero((trust > 0) & (distances <= _OUTLIER * np.median(distances)))[:_MOST_ANCHORS]
        if len(anchors) < 2:
            return Signal(lambda: torch.zeros_like(self.own))
        known, rows = inputs()[anchors], self.own[anchors]
        mean = known.mean(0)
        weighted = ((known - mean) * known.new_tensor(trust[anchors] / trust[anchors].mean())[:, None]).T
        gram = (weighted @ (known - mean)).cpu() + ridge * torch.eye(len(mean))
        fit = torch.linalg.solve(gram, (weighted @ (rows - rows.mean(0))).cpu()).to(self.device)
        shift = rows.mean(0) - self.centre - mean @ fit
        return Signal(lambda: torch.addmm(shift, inputs(), fit))
