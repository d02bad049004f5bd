"""The signals that `fitted` blends: each is a guess at every new token's embedding or row of the LM head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import PreTrainedModel

from tokengraft.pipeline.align.neighbours import nearest
from tokengraft.pipeline.checkpoint.embeddings import weighted_rows
from tokengraft.pipeline.data.bigrams import Bigrams, sparse_matmul
from tokengraft.pipeline.init.fitted.evidence import Evidence
from tokengraft.pipeline.init.fitted.probe import States
from tokengraft.pipeline.init.graft import Graft
from tokengraft.pipeline.model.lm_head import covariance_power
from tokengraft.pipeline.teacher.surprisal import read_alone
from tokengraft.pipeline.vocab.alignment import Alignment

# A donor's rows, carried into the source's space.

_NEIGHBOURS = 32
_RIDGE = 0.3
_TOKENS_PER_BLOCK = 1024


def local_weights(rows: Tensor, new: np.ndarray, anchors: np.ndarray) -> Alignment:
    """Target × target: each new token's donor row as a ridge-weighted sum of the nearest shared tokens' rows."""
    asking, answering = np.flatnonzero(new), np.flatnonzero(anchors)
    units = torch.nn.functional.normalize(rows - rows[answering].mean(0), dim=1)
    cosines, found = nearest(units[asking], units[answering], _NEIGHBOURS)
    found = torch.from_numpy(answering)[found]
    weights = []
    for near, wanted in zip(found.split(_TOKENS_PER_BLOCK), cosines.split(_TOKENS_PER_BLOCK), strict=True):
        neighbours = units[near]
        gram = (neighbours @ neighbours.mT).cpu() + _RIDGE * torch.eye(near.shape[1])
        weights.append(torch.linalg.solve(gram, wanted))
    values = torch.cat(weights).numpy().ravel()
    return Alignment.from_entries(asking.repeat(found.shape[1]), found.numpy().ravel(), values, (len(rows), len(rows)))


# Estimates of every target token's row, each from one kind of evidence, as offsets from a typical row.

_FEWEST_OCCURRENCES = 6
_ENOUGH_OCCURRENCES = 200
_MOST_ANCHORS = 20_000
_OUTLIER = 3.0
_KEPT_NUMBERS = 1 << 24
_LINKED = ("neighbours", "cooccurrence", "usage", "translations", "containers")

RowsOf = Callable[[np.ndarray], Tensor]
"""Rows for any target ids."""


def swing_limit(swings: Tensor) -> float:
    return _OUTLIER * float(swings[swings > 0].quantile(0.9)) if swings.any() else 1.0


@dataclass
class Signal:
    """Made again at each use when it is large: a dozen matrices of an 8B model's size would not fit together."""

    make: Callable[[], Tensor]
    links: Alignment | None = None
    """The source rows that it mixes, if it is a mixture."""
    _kept: Tensor | None = None

    def __call__(self) -> Tensor:
        rows = self.make() if self._kept is None else self._kept
        self._kept = rows if rows.numel() <= _KEPT_NUMBERS else None
        return rows

    def minus(self, other: "Signal") -> "Signal":
        assert self.links and other.links
        return Signal(
            lambda: self.make() - other.make(), Alignment.from_matrix(self.links.matrix() - other.links.matrix())
        )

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


class RowSignals:
    """The signals for the input rows, or for the head's. They have a row for each of `ids`, and cost no more."""

    def __init__(
        self,
        graft: Graft,
        evidence: Evidence,
        name: Literal["input", "head"],
        ids: np.ndarray,
        nearby: dict[int, Alignment],
    ) -> None:
        """`nearby` lets the two sides share one search, where the donor is tied."""
        self.graft, self.evidence, self.name, self.ids, self.nearby = graft, evidence, name, ids, nearby
        self.device, self.pieces, self.stored = (
            graft.runtime.device,
            graft.links["pieces"],
            getattr(graft.stored_rows, name),
        )
        self.anchors = graft.anchors
        self.common = self.anchors & (evidence.counts >= _FEWEST_OCCURRENCES)
        self.own = self._mixed(self._usable(self.pieces_weighted(first=1)))
        """A shared token's own row, and a new token's first piece's."""
        self.centre = (self.rows_of(np.flatnonzero(self.common)) if self.common.sum() > 1 else self.own).mean(0)

    def rows_of(self, shared: np.ndarray) -> Tensor:
        """The source's, for target tokens that it has too."""
        return self.stored[self.graft.shared[shared]].to(self.device, torch.float32)

    def pieces_weighted(self, first: float = 0, second: float = 0, last: float = 0, each: float = 0) -> Alignment:
        places, counts = self.pieces.positions, self.pieces.counts[self.pieces.targets]
        weights = first * (places == 0) + second * (places == 1) + last * (places == counts - 1)
        # The trace gives a token its other pieces where the one asked for has no trained row.
        return self.pieces.with_values(weights + (each + 1e-6) / counts)

    def mixture(self, links: Alignment, copy_shared: bool = True) -> Signal:
        usable = self._usable(links, copy_shared)
        return Signal(lambda: self._mixed(usable) - self.centre, usable)

    def _usable(self, links: Alignment, copy_shared: bool = True) -> Alignment:
        return self.graft.usable(links, copy_shared=copy_shared).of_rows(self.ids)

    def mixed_bias(self, links: Alignment) -> Tensor:
        return self._mixed(links, "bias")

    def _mixed(self, links: Alignment, name: str | None = None) -> Tensor:
        rows = weighted_rows(links, getattr(self.graft.stored_rows, name or self.name))
        if not links.counts.all():
            rows[links.counts == 0] = getattr(self.graft.mean_rows(), name or self.name)[0]
        return rows.to(self.device)

    def links_of(self, mixed: sp.sparray) -> Alignment:
        """For every target token: these weights for `ids`, and its own row for any other."""
        own, found = self.graft.usable(self.graft.no_links()), Alignment.from_matrix(mixed)
        placed = Alignment.from_entries(self.ids[found.targets], found.sources, found.values, own.shape)
        return own.keep(~np.isin(own.targets, self.ids)).followed_by(placed)

    def contexts(self) -> Signal:
        """What shared tokens' rows would be, given what follows a token (input) or precedes it (head)."""
        vectors = self.evidence.follows if self.name == "input" else self.evidence.precedes
        trust = np.sqrt(self.evidence.counts.clip(max=_ENOUGH_OCCURRENCES)) * self.common
        fit = self.regression(lambda ids: vectors[ids].to(self.device), trust, ridge=1.0)
        return Signal(lambda: fit(self.ids))

    def donor(self) -> dict[str, Signal]:
        """The donor's rows through the linear map that best suits shared tokens, and that map's errors nearby."""
        if self.graft.donor is None or self.anchors.sum() < 2 or self.graft.copied.all():
            return {}
        stored = getattr(self.graft.donor, self.name)
        scale = float(stored[:_MOST_ANCHORS].float().std(0).norm()) or 1.0

        def rows(ids: np.ndarray | slice) -> Tensor:
            return stored[ids].to(self.device, torch.float32) / scale

        mapped = self.regression(rows, self.anchors, ridge=1.0)
        if id(stored) not in self.nearby:
            self.nearby[id(stored)] = local_weights(rows(slice(None)), ~self.graft.copied, self.anchors)
        weights = self.nearby[id(stored)].of_rows(self.ids)
        near, places = np.unique(weights.sources, return_inverse=True)
        weights = replace(weights, sources=places, source_size=len(near))

        def errors_nearby() -> Tensor:
            return weighted_rows(weights, (self.rows_of(near) - self.centre - mapped(near)).cpu()).to(self.device)

        return {"donor": Signal(lambda: mapped(self.ids) + errors_nearby())}

    def linked(self) -> dict[str, Signal]:
        """The signals that init.signals asks for. A token with no link falls back on its pieces."""
        fallback = 1e-4 * self.pieces.normalized().matrix()
        found = {name: links for name, links in self.graft.links.items() if name in _LINKED}
        return {
            name: self.mixture(Alignment.from_matrix(links.with_values(links.values.clip(min=0)).matrix() + fallback))
            for name, links in found.items()
        }

    def carried_over(self, table: Tensor) -> Signal:
        """Input rows as head rows. A model copies a token by carrying its input row forward to meet its head row."""
        scale = float(table[self.ids].float().std(0).norm()) or 1.0
        fit = self.regression(lambda ids: table[ids].to(self.device, torch.float32) / scale, self.anchors, ridge=0.1)
        return Signal(lambda: fit(self.ids))

    def regression(self, inputs: RowsOf, trust: np.ndarray, ridge: float) -> RowsOf:
        """A ridge regression of rows on `inputs`, over the tokens that have any `trust`. With none, it gives zeros."""
        anchors = np.flatnonzero(trust > 0)
        anchors = anchors[np.argsort(-self.evidence.counts[anchors], kind="stable")[:_MOST_ANCHORS]]
        if len(anchors) < 2:
            return lambda ids: self.centre.new_zeros(len(ids), len(self.centre))
        distances = (self.rows_of(anchors) - self.centre).norm(dim=1).cpu().numpy()
        anchors = anchors[distances <= _OUTLIER * np.median(distances)]
        known, rows = inputs(anchors), self.rows_of(anchors)
        mean = known.mean(0)
        weighted = ((known - mean) * known.new_tensor(trust[anchors] / trust[anchors].mean())[:, None]).T
        gram = (weighted @ (known - mean)).cpu() + ridge * torch.eye(len(mean))
        fit = torch.linalg.solve(gram, (weighted @ (rows - rows.mean(0))).cpu()).to(self.device)
        shift = rows.mean(0) - self.centre - mean @ fit
        return lambda ids: torch.addmm(shift, inputs(ids), fit)


# An input row from what the source's lowest blocks assemble out of a token's pieces.
# Those blocks turn a word's pieces into much the state that a single token for the word would have (Kaplan et al.,
# 2025). So the map from shared tokens' states back to their rows also gives a row for a token that the source lacks.

_ANCHORS = 4096
# A residual stream still holds its input, so the states also count as they are.
_UNMAPPED = 0.08


def assembled(side: RowSignals, model: PreTrainedModel) -> Signal:
    """`model` must still have the source's rows."""
    graft, counts = side.graft, side.evidence.counts
    anchors = np.flatnonzero(side.anchors)
    anchors = anchors[np.argsort(-counts[anchors], kind="stable")[:_ANCHORS]]
    read = np.union1d(anchors, side.ids)
    pieces = side.pieces.keep(side.pieces.sources < len(side.stored)).of_rows(read)
    depths = normalize(read_alone(model, graft.source.start, pieces.sources, pieces.counts), dim=2)
    trust = np.isin(np.arange(len(counts)), anchors)

    def mapped(states: Tensor) -> Tensor:
        return side.regression(lambda ids: states[read.searchsorted(ids)].to(side.device), trust, ridge=1.0)(side.ids)

    rows = (mapped(depths[1]) + mapped(depths[2])) / 2
    if len(anchors) and depths.shape[2] == rows.shape[1]:
        own = depths[:, read.searchsorted(side.ids)]
        size = (side.rows_of(anchors) - side.centre).norm(dim=1).median()
        rows += _UNMAPPED * size * normalize(own - own.mean(1, keepdim=True), dim=2).sum(0).to(side.device)
    return Signal(lambda: rows)


# Head rows that read the corpus's bigram table off the hidden states.
# The states show which token came before. A regression on them is linear in its targets, so regressing every token's
# column of the table at once takes one sparse product.


def bigram_signals(evidence: Evidence, states: States, ids: np.ndarray) -> dict[str, Signal]:
    size, count = len(evidence.counts), len(states.labels)
    solved = states.centred @ covariance_power(states.centred, -1) / count
    seen, places = np.unique(states.previous.cpu().numpy(), return_inverse=True)
    members = sp.csr_array((np.ones(count), (places, np.arange(count))))
    by_previous, shares = sparse_matmul(members, solved), np.bincount(places) / count
    table = Bigrams.of(evidence.following)
    pairs = table.seen[seen].tocoo()

    def columns(values: np.ndarray) -> sp.csr_array:
        return sp.csr_array((values, (pairs.col, pairs.row)), (size, len(seen)))[ids]

    lifts = columns(np.log1p(pairs.data / (table.unseen[seen][pairs.row] * table.base[pairs.col])))
    chances = columns(pairs.data)
    # Scaled to sum to one, a column picks out the mean state from which its token is predicted.
    means = chances * (1 / (chances @ shares + 2 / count))[:, None]
    covariance, rates = (
        torch.cov(states.centred.T, correction=0),
        solved.new_tensor(evidence.rates[ids] / evidence.rates[ids].sum()),
    )

    def rows(matrix: sp.sparray) -> Tensor:
        """Scaled so that a typical token's logit varies by one."""
        raw = sparse_matmul(matrix, by_previous)
        return raw / (((raw @ covariance) * raw).sum(1).clamp(min=0).sqrt() @ rates + 1e-9)

    return {"bigram lifts": Signal(partial(rows, lifts)), "bigram states": Signal(partial(rows, means.tocsr()))}
