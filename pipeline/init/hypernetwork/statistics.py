"""What a composer is told of its source before it learns."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.checkpoint.rows import Rows
from tokengraft.pipeline.data.bigrams import context_vectors
from tokengraft.pipeline.init.hypernetwork.composer import CONTEXT_WIDTH
from tokengraft.pipeline.model.states import constant_direction, covariance_power

_MOST_PIECES = 16384
_OUTLIER = 2.0


def source_statistics(rows: Rows, streams: Sequence[np.ndarray], hidden: Tensor | None) -> dict[str, Tensor]:
    """`streams` are the corpus in the source's tokens. `hidden` are a language model's last states, scaled."""
    counts = np.bincount(np.concatenate(streams), minlength=len(rows))[: len(rows)]
    common = np.argsort(-counts, kind="stable")[: np.clip(np.count_nonzero(counts > 1), 2, _MOST_PIECES)]
    slots = torch.zeros(len(rows) + 1, dtype=torch.long)
    slots[common] = 1 + torch.arange(len(common))
    contexts = torch.zeros(1 + len(common), 2, CONTEXT_WIDTH // 2, dtype=torch.float16)
    for side, vectors in enumerate(context_vectors(streams, len(rows) + 1)):
        contexts[1:, side, : vectors.shape[1]] = vectors[common]
    table = rows.input[common].float()
    statistics = {
        "slots": slots,
        "contexts": contexts.flatten(1),
        "input_centre": table.mean(0),
        "input_spread": table.std(0).mean(),
    }
    if hidden is None:
        return statistics
    head, colouring = rows.head[common].float(), covariance_power(hidden, 0.5)
    centre = head.median(0).values
    return statistics | {
        "head_centre": centre,
        "widest_swing": _OUTLIER * ((head - centre) @ colouring).norm(dim=1).quantile(0.9),
        "mean": hidden.mean(0),
        "constant": constant_direction(hidden),
        "colouring": colouring,
        "whitener": covariance_power(hidden, -0.5),
    }
