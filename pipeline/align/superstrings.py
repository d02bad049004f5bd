"""The source tokens whose spelling contains each new token's."""

import numpy as np

from tokengraft.pipeline.align.signal import Pairing, Signal
from tokengraft.pipeline.align.substrings import tokens_within
from tokengraft.pipeline.vocab.links import Links


def compute(pairing: Pairing) -> Signal:
    new = {pairing.target.tokens[i]: i for i in np.flatnonzero(pairing.new).tolist()}
    rows: list[list[int]] = [[] for _ in range(len(pairing.target))]
    for token, source in pairing.source.index.items() if new else ():
        for target in {found for _, _, found in tokens_within(token, new)}:
            rows[target].append(source)
    links = Links.from_lists(rows, len(pairing.source))
    return Signal({"containers": links}, {"tokens_with_containers": int((links.counts > 0).sum())})
