"""Head rows that read the corpus's bigram table off the hidden states.

The states show which token came before. A regression on them is linear in its targets, so regressing every token's
column of the table at once takes one sparse product.
"""

from functools import partial

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from tokengraft.pipeline.data.bigrams import Bigrams, times
from tokengraft.pipeline.init.fitted.evidence import Evidence
from tokengraft.pipeline.init.fitted.probe import States
from tokengraft.pipeline.init.fitted.signals import Signal
from tokengraft.pipeline.model.states import covariance_power


def bigram_signals(evidence: Evidence, states: States, ids: np.ndarray) -> dict[str, Signal]:
    size, count = len(evidence.counts), len(states.labels)
    solved = states.centred @ covariance_power(states.centred, -1) / count
    seen, places = np.unique(states.previous.cpu().numpy(), return_inverse=True)
    members = sp.csr_array((np.ones(count), (places, np.arange(count))))
    by_previous, shares = times(members, solved), np.bincount(places) / count
    table = Bigrams.of(evidence.following)
    pairs = table.seen[seen].tocoo()

    def columns(values: np.ndarray) -> sp.csr_array:
        return sp.csr_array((values, (pairs.col, pairs.row)), (size, len(seen)))[ids]

    lifts = columns(np.log1p(pairs.data / (table.unseen[seen][pairs.row] * table.base[pairs.col])))
    chances = columns(pairs.data)
    # Scaled to sum to one, a column picks out the mean state from which its token is predicted.
    means = chances * (1 / (chances @ shares + 2 / count))[:, None]
    covariance, rates = (
        torch.cov(states.centred.T, correction=0),
        solved.new_tensor(evidence.rates[ids] / evidence.rates[ids].sum()),
    )

    def rows(matrix: sp.sparray) -> Tensor:
        """Scaled so that a typical token's logit varies by one."""
        raw = times(matrix, by_previous)
        return raw / (((raw @ covariance) * raw).sum(1).clamp(min=0).sqrt() @ rates + 1e-9)

    return {"bigram lifts": Signal(partial(rows, lifts)), "bigram states": Signal(partial(rows, means.tocsr()))}
