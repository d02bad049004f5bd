"""TransTokenizer: every row, a shared token's too, is the blend of the source tokens that it translates."""

import numpy as np

from tokengraft.pipeline.init.graft import Graft, Initialized
from tokengraft.pipeline.vocab.links import Links


def initialize(graft: Graft) -> Initialized:
    chances = graft.links["translations"]
    chances = chances.keep(graft.trained[chances.sources])
    if (unknown := graft.source.roles.get("unk")) is not None:
        lost = np.flatnonzero(chances.counts == 0)
        fallback = Links.from_entries(lost, np.full(len(lost), unknown), np.ones(len(lost)), graft.shape)
        chances = chances.followed_by(fallback)
    return graft.mix(chances, copy_shared=graft.settings.mode in ("extend", "prune"))
