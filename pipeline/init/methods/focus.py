"""FOCUS: a new row is a sparse blend of the shared tokens that the corpus uses most like it."""

from tokengraft.pipeline.align.fasttext_neighbours import sparsemax
from tokengraft.pipeline.init.graft import Graft, Initialized


def initialize(graft: Graft) -> Initialized:
    cosines = graft.links["usage"]
    return graft.mix(sparsemax(cosines.keep(graft.trained[cosines.sources])), otherwise=graft.random_rows())
