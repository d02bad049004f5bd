"""An input row from what the source's lowest blocks assemble out of a token's pieces.

Those blocks turn a word's pieces into much the state that a single token for the word would have (Kaplan et al., 2025).
So the map from shared tokens' states back to their rows also gives a row for a token that the source lacks.
"""

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize
from transformers import PreTrainedModel

from tokengraft.pipeline.init.fitted.signals import RowSignals, Signal
from tokengraft.pipeline.teacher.alone import read_alone

_ANCHORS = 4096
# A residual stream still holds its input, so the states also count as they are.
_UNMAPPED = 0.08


def assembled(side: RowSignals, model: PreTrainedModel) -> Signal:
    """`model` must still have the source's rows."""
    graft, counts = side.graft, side.evidence.counts
    anchors = np.flatnonzero(side.anchors)
    anchors = anchors[np.argsort(-counts[anchors], kind="stable")[:_ANCHORS]]
    read = np.union1d(anchors, side.ids)
    pieces = side.pieces.keep(side.pieces.sources < len(side.stored)).of_rows(read)
    depths = normalize(read_alone(model, graft.source.start, pieces.sources, pieces.counts), dim=2)
    trust = np.isin(np.arange(len(counts)), anchors)

    def mapped(states: Tensor) -> Tensor:
        return side.regression(lambda ids: states[read.searchsorted(ids)].to(side.device), trust, ridge=1.0)(side.ids)

    rows = (mapped(depths[1]) + mapped(depths[2])) / 2
    if len(anchors) and depths.shape[2] == rows.shape[1]:
        own = depths[:, read.searchsorted(side.ids)]
        size = (side.rows_of(anchors) - side.centre).norm(dim=1).median()
        rows += _UNMAPPED * size * normalize(own - own.mean(1, keepdim=True), dim=2).sum(0).to(side.device)
    return Signal(lambda: rows)
