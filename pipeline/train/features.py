"""What the shared maps know of each token: its pieces' rows in the source, and its contexts in the corpus."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokengraft.pipeline.align.links import Links
from tokengraft.pipeline.align.signal import Pairing, compute_signal
from tokengraft.pipeline.checkpoint.rows import Rows
from tokengraft.pipeline.init.graft import weighted_rows
from tokengraft.pipeline.statistics.pairs import context_vectors
from tokengraft.pipeline.train.token_files import TokenFiles

_CONTEXT_WEIGHT = 2.0
_HIDDEN_UNITS = 512


def token_features(
    pairing: Pairing, source: Rows, start: Rows, files: TokenFiles, trained: np.ndarray
) -> tuple[Tensor, Tensor]:
    """For the input and for the head, a row for each of the `trained` ids. Shared tokens' input features are zero."""
    pieces = compute_signal("pieces", pairing).links["pieces"]
    pieces = pieces.keep(pieces.sources < len(source))
    is_last = pieces.positions == pieces.counts[pieces.targets] - 1
    follows, precedes = (
        _CONTEXT_WEIGHT * _standardized(part[trained])
        for part in context_vectors(files.openings(), len(pairing.target))
    )

    def mixed(weights: np.ndarray, rows: Tensor) -> Tensor:
        links = Links.from_matrix(pieces.with_values(weights).normalized().matrix()[trained])
        return _standardized(weighted_rows(links, rows))

    reading = torch.cat([mixed(is_last, source.input), mixed(0.5**pieces.positions, source.input), follows], 1)
    reading *= torch.from_numpy(pairing.shared[trained] < 0)[:, None]
    # A fixed random layer, through which the input's map need not be linear.
    mixing = torch.randn(reading.shape[1], _HIDDEN_UNITS, generator=torch.Generator().manual_seed(0))
    bent = functional.gelu(reading @ mixing / 2) * 4 / _HIDDEN_UNITS**0.5
    # With the input row among them, the head's map can learn to meet whatever the model copies from its context.
    writing = [mixed(pieces.positions == 0, source.head), _standardized(start.input[trained]), precedes]
    return torch.cat([reading, bent], 1), torch.cat(writing, 1)


def _standardized(rows: Tensor) -> Tensor:
    return functional.normalize(rows - rows.mean(0), dim=1)
