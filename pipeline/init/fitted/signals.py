"""The signals that `fitted` blends. Each estimates some tokens' embeddings, or their weights in the LM head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import normalize

from tokengraft.pipeline.align.neighbours import nearest
from tokengraft.pipeline.checkpoint.embeddings import weighted_rows
from tokengraft.pipeline.data.bigrams import Bigrams, sparse_matmul
from tokengraft.pipeline.init.fitted.evidence import Evidence
from tokengraft.pipeline.init.fitted.probe import HeldOutStates
from tokengraft.pipeline.init.graft import Graft
from tokengraft.pipeline.model.lm_head import covariance_power
from tokengraft.pipeline.vocab.alignment import Alignment

OUTLIER = 3.0
"""Times the typical size."""
_FEWEST_OCCURRENCES = 6
_ENOUGH_OCCURRENCES = 200
_MOST_ANCHORS = 20_000
_KEPT_NUMBERS = 1 << 24
_DONOR_NEIGHBOURS = 32
_DONOR_RIDGE = 0.3
_TOKENS_PER_BLOCK = 1024

VectorsOf = Callable[[np.ndarray], Tensor]
"""A vector for each of any target ids."""


@dataclass
class Guess:
    """One signal's estimate for some tokens, as offsets from a typical token's vector.

    They are made again at each use when they are large: a dozen matrices of an 8B model's size would not fit together.
    """

    make: Callable[[], Tensor]
    mixture: sp.csr_array | None = None
    """The weight of each source token in it, if it mixes those."""
    _kept: Tensor | None = None

    def __call__(self) -> Tensor:
        vectors = self.make() if self._kept is None else self._kept
        self._kept = vectors if vectors.numel() <= _KEPT_NUMBERS else None
        return vectors


class Estimator:
    """Estimates for the target tokens `ids`, on one side of the model. They cost nothing for any other token."""

    def __init__(self, graft: Graft, evidence: Evidence, side: Literal["input", "head"], ids: np.ndarray) -> None:
        self.graft, self.evidence, self.side, self.ids = graft, evidence, side, ids
        self.device, self.pieces = graft.runtime.device, graft.links["pieces"]
        self.common = graft.anchors & (evidence.counts >= _FEWEST_OCCURRENCES)
        self.first_piece = self.usable(self.weighted_pieces(first=1))
        self.own = self.mixed(self.first_piece)
        """A shared token's own vector, and a new token's first piece's."""
        self.centre = (self.source_vectors(np.flatnonzero(self.common)) if self.common.sum() > 1 else self.own).mean(0)

    def source_vectors(self, shared: np.ndarray) -> Tensor:
        """For target tokens that the source has too."""
        return getattr(self.graft.stored_rows, self.side)[self.graft.shared[shared]].to(self.device, torch.float32)

    def weighted_pieces(self, first: float = 0, last: float = 0, each: float = 0) -> Alignment:
        places, counts = self.pieces.positions, self.pieces.counts[self.pieces.targets]
        weights = first * (places == 0) + last * (places == counts - 1)
        # The trace gives a token its other pieces where the one asked for is under-trained.
        return self.pieces.with_values(weights + (each + 1e-6) / counts)

    def usable(self, weights: Alignment, copy_shared: bool = True) -> Alignment:
        return self.graft.usable(weights, copy_shared=copy_shared).of_rows(self.ids)

    def mixed(self, usable: Alignment, part: str | None = None) -> Tensor:
        vectors = weighted_rows(usable, getattr(self.graft.stored_rows, part or self.side))
        if not usable.counts.all():
            vectors[usable.counts == 0] = getattr(self.graft.mean_rows(), part or self.side)[0]
        return vectors.to(self.device)

    def for_all_tokens(self, mixture: sp.sparray) -> Alignment:
        """These weights for `ids`, and its own source token for any other."""
        own, found = self.graft.usable(self.graft.no_links()), Alignment.from_matrix(mixture)
        placed = Alignment.from_entries(self.ids[found.targets], found.sources, found.values, own.shape)
        return own.keep(~np.isin(own.targets, self.ids)).followed_by(placed)

    def mixture(self, weights: Alignment, copy_shared: bool = True) -> Guess:
        usable = self.usable(weights, copy_shared)
        return Guess(lambda: self.mixed(usable) - self.centre, usable.matrix())

    def other_pieces(self) -> Guess:
        usable = self.usable(self.pieces)
        return Guess(lambda: self.mixed(usable) - self.own, usable.matrix() - self.first_piece.matrix())

    def contexts(self) -> Guess:
        """What a shared token's vector would be, given what follows a token (input) or precedes it (LM head)."""
        vectors = self.evidence.follows if self.side == "input" else self.evidence.precedes
        trust = np.sqrt(self.evidence.counts.clip(max=_ENOUGH_OCCURRENCES)) * self.common
        fit = self.regression(lambda ids: vectors[ids].to(self.device), trust, ridge=1.0)
        return Guess(lambda: fit(self.ids))

    def from_embeddings(self, embeddings: Tensor) -> Guess:
        """A model copies a token by carrying its embedding forward to meet its weights in the LM head."""
        scale = float(embeddings[self.ids].float().std(0).norm()) or 1.0
        fit = self.regression(lambda ids: embeddings[ids].to(self.centre) / scale, self.graft.anchors, ridge=0.1)
        return Guess(lambda: fit(self.ids))

    def from_bigrams(self, states: HeldOutStates) -> dict[str, Guess]:
        """Weights that read the corpus's bigram table off the hidden states, which show what token came before.

        A regression on them is linear in its targets, so one sparse matmul regresses every column of the table.
        """
        count, table = len(states.labels), Bigrams.of(self.evidence.following)
        seen, places = np.unique(states.previous.numpy(), return_inverse=True)
        members = sp.csr_array((np.ones(count), (places, np.arange(count))))
        by_previous = sparse_matmul(members, states.centred) @ covariance_power(states.centred, -1) / count
        pairs, rates = table.seen[seen].tocoo(), self.evidence.rates[self.ids]

        def columns(values: np.ndarray) -> sp.csr_array:
            return sp.csr_array((values, (pairs.col, pairs.row)), (len(table.base), len(seen)))[self.ids]

        def regressed(targets: sp.sparray) -> Tensor:
            """Scaled so that a typical token's logit varies by one."""
            weight = sparse_matmul(targets, by_previous)
            return weight / (states.variances(weight).sqrt() @ weight.new_tensor(rates / rates.sum()) + 1e-9)

        lifts = columns(np.log1p(pairs.data / (table.unseen[seen][pairs.row] * table.base[pairs.col])))
        # Scaled to sum to one, a column picks out the mean state from which its token is predicted.
        means = columns(pairs.data)
        means = means * (count / (means @ np.bincount(places) + 2))[:, None]
        return {"bigram lifts": Guess(lambda: regressed(lifts)), "bigram states": Guess(lambda: regressed(means))}

    def optional(self) -> dict[str, Guess]:
        """A donor's, and those that init.signals asks for. A token that one of those lacks falls back on its pieces."""
        graft, fallback = self.graft, 1e-4 * self.pieces.normalized().matrix()
        estimates: dict[str, Guess] = {
            name: self.mixture(Alignment.from_matrix(graft.links[name].matrix().maximum(0) + fallback))
            for name in graft.settings.init.signals
        }
        if graft.donor is not None and graft.anchors.sum() > 1 and not graft.copied.all():
            estimates["donor"] = self._from_donor(getattr(graft.donor, self.side))
        return estimates

    def _from_donor(self, donor: Tensor) -> Guess:
        """Its vectors through the linear map that best suits shared tokens, corrected by that map's errors nearby."""
        scale = float(donor[:_MOST_ANCHORS].float().std(0).norm()) or 1.0
        mapped = self.regression(lambda ids: donor[ids].to(self.centre) / scale, self.graft.anchors, ridge=1.0)
        weights = _local_weights(donor.to(self.centre), ~self.graft.copied, self.graft.anchors).of_rows(self.ids)
        near, places = np.unique(weights.sources, return_inverse=True)
        weights = replace(weights, sources=places, source_size=len(near))

        def make() -> Tensor:
            errors = self.source_vectors(near) - self.centre - mapped(near)
            return mapped(self.ids) + weighted_rows(weights, errors.cpu()).to(self.device)

        return Guess(make)

    def regression(self, inputs: VectorsOf, trust: np.ndarray, ridge: float) -> VectorsOf:
        """Of the source's vectors on `inputs`, over the shared tokens that have any `trust`. With none, it is zero."""
        anchors = np.flatnonzero(trust > 0)
        anchors = anchors[np.argsort(-self.evidence.counts[anchors], kind="stable")[:_MOST_ANCHORS]]
        if len(anchors) < 2:
            return lambda ids: self.centre.new_zeros(len(ids), len(self.centre))
        distances = (self.source_vectors(anchors) - self.centre).norm(dim=1).cpu().numpy()
        anchors = anchors[distances <= OUTLIER * np.median(distances)]
        known, wanted = inputs(anchors), self.source_vectors(anchors)
        mean = known.mean(0)
        weighted = ((known - mean) * known.new_tensor(trust[anchors] / trust[anchors].mean())[:, None]).T
        gram = (weighted @ (known - mean)).cpu() + ridge * torch.eye(len(mean))
        fit = torch.linalg.solve(gram, (weighted @ (wanted - wanted.mean(0))).cpu()).to(self.device)
        shift = wanted.mean(0) - self.centre - mean @ fit
        return lambda ids: torch.addmm(shift, inputs(ids), fit)


def _local_weights(donor: Tensor, new: np.ndarray, anchors: np.ndarray) -> Alignment:
    """Target × target: each new token's vector in the donor, as a ridge-weighted sum of the nearest shared tokens'."""
    asking, answering = np.flatnonzero(new), np.flatnonzero(anchors)
    units = normalize(donor - donor[answering].mean(0), dim=1)
    cosines, found = nearest(units[asking], units[answering], _DONOR_NEIGHBOURS)
    found, weights = torch.from_numpy(answering)[found], []
    for near, wanted in zip(found.split(_TOKENS_PER_BLOCK), cosines.split(_TOKENS_PER_BLOCK), strict=True):
        neighbours = units[near]
        gram = (neighbours @ neighbours.mT).cpu() + _DONOR_RIDGE * torch.eye(near.shape[1])
        weights.append(torch.linalg.solve(gram, wanted))
    return Alignment.from_table(asking, found.numpy(), torch.cat(weights).numpy(), (len(donor), len(donor)))
