"""The embedding generator: a new row is the mean of its pieces and of the source tokens that contain it."""

from tokengraft.pipeline.init.graft import Graft, Initialized
from tokengraft.pipeline.vocab.links import Links


def initialize(graft: Graft) -> Initialized:
    relatives = graft.links["pieces"].followed_by(graft.links["containers"])
    return graft.mix(Links.from_matrix(relatives.matrix() > 0))
