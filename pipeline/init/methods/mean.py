"""Every new row is the mean of the source's rows, as when transformers resizes a model."""

from tokengraft.pipeline.init.graft import Graft, Initialized


def initialize(graft: Graft) -> Initialized:
    return graft.mix(graft.no_links())
