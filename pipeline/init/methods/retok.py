"""ReTok: a new row is the mean of its pieces' rows."""

from tokengraft.pipeline.init.graft import Graft, Initialized


def initialize(graft: Graft) -> Initialized:
    return graft.mix(graft.links["pieces"])
