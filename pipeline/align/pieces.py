"""Each target token as the source tokenizer would spell it."""

import numpy as np

from tokengraft.pipeline.align.signal import Pairing, Signal
from tokengraft.pipeline.vocab.links import Links
from tokengraft.pipeline.vocab.shared import pieces_in


def compute(pairing: Pairing) -> Signal:
    source, target, shared = pairing.source, pairing.target, pairing.shared
    pieces = pieces_in(source, target, shared)
    new = shared < 0
    report = {
        "shared_tokens": int((~new).sum()),
        "new_tokens": int(new.sum()),
        "pieces_per_new_token": round(float(pieces.counts[new].mean()), 2) if new.any() else None,
        "tokens_without_pieces": int((pieces.counts == 0).sum()),
        "special_tokens": {
            target.label(i): source.label(shared[i]) if shared[i] >= 0 else None
            for i in target.special.nonzero()[0].tolist()
        },
    }
    return Signal({"pieces": pieces}, report)


def new_or_piece(pairing: Pairing, pieces: Links) -> np.ndarray:
    """Which target tokens are new, or spell a new one and so must give up some of their probability to it."""
    is_new = pairing.shared < 0
    return is_new | (np.isin(pairing.shared, pieces.sources[is_new[pieces.targets]]) & ~pairing.target.special)
