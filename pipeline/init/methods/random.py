"""New rows drawn from the Gaussian of the source's rows: the baseline that knows nothing."""

from tokengraft.pipeline.init.graft import Graft, Initialized


def initialize(graft: Graft) -> Initialized:
    return graft.mix(graft.no_links(), otherwise=graft.random_rows())
