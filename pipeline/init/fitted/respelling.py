"""Tokens whose source rows were never trained, spelled anew with rows that were.

Pythia has tokens for indentation that its own tokenizer never produces. One made for code uses them all the time.
"""

from dataclasses import replace

import numpy as np

from tokengraft.pipeline.init.graft import Graft
from tokengraft.pipeline.vocab.links import Links


def respelled(graft: Graft, shared_too: bool) -> Graft:
    """With `shared_too`, a shared token with such a row counts as new."""
    pieces, source, target = graft.links["pieces"], graft.source, graft.target
    affected = np.unique(pieces.targets[~graft.trained[pieces.sources]])
    spellings = {
        i: ids
        for i in affected.tolist()
        if (text := target.texts[i]) and (shared_too or not graft.copied[i])
        if len(ids := source.encode([text])[0]) and graft.trained[ids].all()
    }
    if not spellings:
        return graft
    kept = pieces.keep(~np.isin(pieces.targets, list(spellings)))
    targets = np.concatenate([kept.targets, *(np.full(len(ids), i) for i, ids in spellings.items())])
    sources = np.concatenate([kept.sources, *spellings.values()])
    links = Links.from_entries(targets, sources, np.ones(len(sources)), pieces.shape)
    result = replace(graft, links=graft.links | {"pieces": links})
    result.shared = np.where(np.isin(np.arange(len(target)), list(spellings)), -1, graft.shared)
    result.trained = graft.trained
    return result
