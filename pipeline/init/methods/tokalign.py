"""TokAlign: each new token takes the rows of one source token, the one that keeps the most similar company."""

import logging
from dataclasses import replace

import numpy as np

from tokengraft.pipeline.init.graft import Graft, Initialized
from tokengraft.pipeline.vocab.links import Links

log = logging.getLogger(__name__)


def initialize(graft: Graft) -> Initialized:
    distinct = graft.settings.align.cooccurrence.assignment == "one_to_one"
    chosen = _choose(graft, distinct)
    unmapped = np.flatnonzero(chosen < 0)
    chosen[unmapped] = _draw(graft, len(unmapped), taken=chosen if distinct else chosen[:0])
    result = graft.mix(Links.from_entries(np.arange(len(chosen)), chosen, np.ones(len(chosen)), graft.shape))
    return replace(result, report=result.report | {"tokens_without_evidence": len(unmapped)})


def _choose(graft: Graft, distinct: bool) -> np.ndarray:
    """Each token's source, or -1. One that was mapped to an under-trained token takes its next best."""
    mapping, spares = graft.links["cooccurrence"], graft.links["spare_cooccurrence"]
    mapping = mapping.keep(~graft.copied[mapping.targets])
    usable = graft.trained[mapping.sources]
    chosen = np.where(graft.copied, graft.shared, -1)
    chosen[mapping.targets[usable]] = mapping.sources[usable]
    free = graft.trained.copy()
    free[chosen[chosen >= 0]] &= not distinct
    for target in mapping.targets[~usable]:
        candidates, _ = spares.row(target)
        for source in candidates[free[candidates]][:1]:
            chosen[target], free[source] = source, not distinct
    return chosen


def _draw(graft: Graft, count: int, taken: np.ndarray) -> np.ndarray:
    """Random trained source tokens. While any are left, they are distinct and not among `taken`."""
    random = np.random.default_rng(graft.settings.seed)
    pool = np.flatnonzero(graft.trained & ~graft.source.special)
    unused = random.permutation(np.setdiff1d(pool, taken))[:count]
    if len(taken) and len(unused) < count:
        log.warning("The source has too few tokens for one_to_one; %d new tokens reuse one.", count - len(unused))
    return np.concatenate([unused, random.choice(pool, count - len(unused))])
