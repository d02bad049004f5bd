"""TokenAdapt: a token's pieces (the local estimate) blended with its nearest neighbours in meaning (the global one)."""

import numpy as np

from tokengraft.pipeline.init.graft import Graft, Initialized
from tokengraft.pipeline.vocab.links import Links
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


def initialize(graft: Graft) -> Initialized:
    settings = graft.settings.init.tokenadapt
    local, near = _local_weights(graft), _global_weights(graft)
    share = {"local": 0.0, "global": 1.0, "hybrid": settings.global_weight}[settings.variant]
    # A token that has only one of the estimates takes it whole.
    shares = np.where(near.counts == 0, 0.0, np.where(local.counts == 0, 1.0, share))
    local = local.with_values(local.values * (1 - shares[local.targets]))
    near = near.with_values(near.values * shares[near.targets])
    return graft.mix(Links.from_matrix(local.matrix() + near.matrix()), otherwise=graft.random_rows())


def _local_weights(graft: Graft) -> Links:
    pieces = graft.links["piece_similarity"]
    pieces = pieces.keep(graft.trained[pieces.sources])
    length_share = _characters(graft.source)[pieces.sources] / _characters(graft.target)[pieces.targets]
    scores = (pieces.softmax().values + length_share) / 2
    return pieces.with_values(scores).softmax(graft.settings.init.tokenadapt.temperature)


def _global_weights(graft: Graft) -> Links:
    settings, nearest = graft.settings.init.tokenadapt, graft.links["neighbours"]
    ranked = nearest.followed_by(graft.links["spare_neighbours"])
    usable = (ranked.values >= settings.threshold) & graft.trained[ranked.sources]
    return ranked.keep(usable).first(nearest.counts).softmax(settings.temperature)


def _characters(vocabulary: Vocabulary) -> np.ndarray:
    """A part of a character counts as one."""
    return np.array([max(1, len(token.decode(errors="replace"))) for token in vocabulary.tokens])
