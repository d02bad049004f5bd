"""FOCUS's evidence: the shared tokens that the corpus uses most like each new token."""

import logging

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from tokengraft.pipeline.align.cbow import fit_cbow
from tokengraft.pipeline.align.search import SPARES, nearest_links
from tokengraft.pipeline.align.signal import Pairing, Signal
from tokengraft.pipeline.align.stream import Stream
from tokengraft.pipeline.vocab.links import Links

log = logging.getLogger(__name__)

_MIN_COUNT = 10
_FIRST_WIDTH = 64
_WIDEST = 256
"""More shared tokens than this get weight only if the vectors have learned nothing, and then their ranks are noise."""


def compute(pairing: Pairing) -> Signal:
    """Values are cosines, best first: those that sparsemax keeps, and some spares."""
    stream = Stream.of(pairing.target, pairing.texts.train if pairing.new.any() else (), _MIN_COUNT)
    new = pairing.new[stream.tokens]
    links = Links.empty(pairing.shape)
    if new.any() and not new.all():
        spellings = [pairing.target.tokens[i] for i in stream.tokens]
        links = rank_shared(pairing, stream.tokens, fit_cbow(stream, spellings, pairing.settings.seed))
    elif pairing.new.any():
        log.warning(
            "The corpus has no %s token that occurs %d times, so focus has nothing to go on; "
            "give more text or choose another init.method.",
            "shared" if new.any() else "new",
            _MIN_COUNT,
        )
    report = {"anchors": int((~new).sum()), "new_tokens_with_vectors": int(new.sum())}
    return Signal({"usage": links}, report)


def rank_shared(pairing: Pairing, tokens: np.ndarray, vectors: Tensor) -> Links:
    """`vectors` has a row for each of the target's `tokens`."""
    vectors = normalize(vectors, dim=1).to(pairing.runtime.device)
    asking, answering = np.flatnonzero(pairing.new[tokens]), np.flatnonzero(~pairing.new[tokens])
    sources, keys = pairing.shared[tokens[answering]], vectors[torch.from_numpy(answering)]
    links = Links.empty(pairing.shape)
    for width in (_FIRST_WIDTH, _WIDEST):
        ranked = nearest_links(tokens[asking], vectors[asking], sources, keys, width, pairing.shape)
        needed = sparsemax(ranked).counts + SPARES
        unfinished = (needed > width) & (width < _WIDEST)
        links = links.followed_by(ranked.first(np.where(unfinished, 0, needed)))
        asking = asking[unfinished[tokens[asking]]]
    return links


def sparsemax(ranked: Links) -> Links:
    """Each row's nearest point on the simplex (Martins and Astudillo, 2016). Rows must be sorted, best first."""
    totals = np.concatenate([[0], ranked.values.cumsum(dtype=np.float64)])
    running = totals[1:] - totals[ranked.offsets[ranked.targets]]
    support = ranked.keep(1 + (ranked.positions + 1) * ranked.values > running)
    thresholds = (support.row_sums() - 1) / np.maximum(1, support.counts)
    return support.with_values(support.values - thresholds[support.targets])
