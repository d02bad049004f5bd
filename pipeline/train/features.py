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


def token_features(pairing: Pairing, source: Rows, start: Rows, files: TokenFiles) -> tuple[Tensor, Tensor]:
    """For the input and for the head, a row for each of `start`'s. Shared tokens' input rows are outside the map."""
    pieces = compute_signal("pieces", pairing).links["pieces"]
    pieces = pieces.keep(pieces.sources < len(source))
    size, places = len(pairing.target), pieces.positions
    follows, precedes = context_vectors(files.openings(), size)

    def mixed(weights: np.ndarray, rows: Tensor) -> Tensor:
        links: Links = pieces.with_values(weights).normalized()
        return _standardized(weighted_rows(links, rows))

    is_last = places == pieces.counts[pieces.targets] - 1
    reading = [mixed(is_last, source.input), mixed(0.5**places, source.input), _CONTEXT_WEIGHT * _standardized(follows)]
    # With the input row among them, the head's map can learn to meet whatever the model copies from its context.
    writing = [
        mixed(places == 0, source.head),
        _standardized(start.fitted_to(size).input),
        _CONTEXT_WEIGHT * _standardized(precedes),
    ]
    known = torch.cat(reading, 1) * torch.from_numpy(pairing.shared < 0)[:, None]
    # A fixed random layer, through which the input's map need not be linear.
    mixing = torch.randn(known.shape[1], _HIDDEN_UNITS, generator=torch.Generator().manual_seed(0))
    bent = functional.gelu(known @ mixing / 2) * 4 / _HIDDEN_UNITS**0.5
    padding = (0, 0, 0, len(start) - size)
    return functional.pad(torch.cat([known, bent], 1), padding), functional.pad(torch.cat(writing, 1), padding)


def _standardized(rows: Tensor) -> Tensor:
    return functional.normalize(rows - rows.mean(0), dim=1)
