"""What the shared maps know of each token: its pieces in the source, and its contexts in the corpus."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokengraft.pipeline.align.signal import Families, TokenizerPair, compute_signal, new_or_piece
from tokengraft.pipeline.checkpoint.embeddings import Embeddings, weighted_rows
from tokengraft.pipeline.checkpoint.layout import read_layout
from tokengraft.pipeline.data.bigrams import context_vectors
from tokengraft.pipeline.data.token_files import TokenFiles
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.teacher.cache import TeacherCache
from tokengraft.pipeline.train.spec import TrainingSpec
from tokengraft.pipeline.vocab.alignment import Alignment

_CONTEXT_WEIGHT = 2.0
_HIDDEN_UNITS = 512


@dataclass(frozen=True)
class Features:
    ids: np.ndarray
    """The tokens that are trained. Each tensor has a row for each."""
    rows: list[Tensor]
    """Features that lie in the same space as the row they describe."""
    others: list[Tensor]


def describe_trained_rows(
    spec: TrainingSpec, pairing: TokenizerPair, start: Embeddings, files: TokenFiles
) -> tuple[Features, Features]:
    """Of the input rows that are trained, and of the head rows. An extension keeps the old input rows."""
    pieces = compute_signal("pieces", pairing).links["pieces"]
    inputs, outputs = trained_ids(spec, pairing, pieces, start)
    describe = _Describer(pairing, pieces, read_layout(spec.source).stored_rows(), files)
    alone = TeacherCache.open(spec.reading).alone if spec.reading else None
    return describe.input(inputs, alone), describe.head(outputs, start)


def describe_new_inputs(spec: TrainingSpec, pairing: TokenizerPair, start: Embeddings, files: TokenFiles) -> Features:
    pieces = compute_signal("pieces", pairing).links["pieces"]
    describe = _Describer(pairing, pieces, read_layout(spec.source).stored_rows(), files)
    return describe.input(trained_ids(spec, pairing, pieces, start)[0], None)


def trained_ids(
    spec: TrainingSpec, pairing: TokenizerPair, pieces: Alignment, start: Embeddings
) -> tuple[np.ndarray, np.ndarray]:
    is_new, rows = pairing.shared < 0, spec.settings.rows
    extends = spec.mode == "extend" or (pairing.extends and is_new.any())
    if rows == "all" or (rows == "auto" and not extends):
        every = np.arange(min(len(is_new), len(start)))
        return every, every
    if not is_new.any():
        raise InputError("There are no new tokens to train; set train.rows to all, or train.tokens to 0.")
    inputs = np.flatnonzero(is_new)
    return inputs, inputs if rows == "new" or start.tied else np.flatnonzero(new_or_piece(pairing, pieces))


class _Describer:
    def __init__(self, pairing: TokenizerPair, pieces: Alignment, source: Embeddings, files: TokenFiles) -> None:
        self.pairing, self.source, self.pieces = pairing, source, pieces.keep(pieces.sources < len(source))
        self.streams = files.openings()
        self.follows, self.precedes = context_vectors(self.streams, len(pairing.target))

    def _mixed(self, weights: np.ndarray, rows: Tensor, ids: np.ndarray) -> Tensor:
        return weighted_rows(self.pieces.with_values(weights).of_rows(ids).normalized(), rows)

    def input(self, ids: np.ndarray, alone: np.ndarray | None) -> Features:
        """Zero for shared tokens. `alone` is a reading's."""
        places, is_new = self.pieces.positions, self.pairing.shared[ids] < 0
        new, is_last = ids[is_new], places == self.pieces.counts[self.pieces.targets] - 1
        if not len(new):
            return Features(ids, [], [])
        rows = [self._mixed(weights, self.source.input, new) for weights in (is_last, 0.5**places)]
        rows += [torch.tensor(states) for states in (() if alone is None else alone) if states.shape == rows[0].shape]
        rows, follows = list(map(standardized, rows)), _CONTEXT_WEIGHT * standardized(self.follows[new])
        # A fixed random layer, through which the map need not be linear.
        known = torch.cat([*rows, follows], 1)
        mixing = torch.randn(known.shape[1], _HIDDEN_UNITS, generator=torch.Generator().manual_seed(0))
        bent = functional.gelu(known @ mixing / 2) * 4 / _HIDDEN_UNITS**0.5

        def placed(part: Tensor) -> Tensor:
            return part.new_zeros(len(ids), part.shape[1]).index_copy_(
                0, torch.from_numpy(np.flatnonzero(is_new)), part
            )

        return Features(ids, list(map(placed, rows)), [placed(follows), placed(bent)])

    def head(self, ids: np.ndarray, start: Embeddings) -> Features:
        # With the input row among them, the map can learn to meet whatever the model copies from its context.
        first, table = self._mixed(self.pieces.positions == 0, self.source.head, ids), start.input[ids].float()
        if not self.pairing.extends or self.pairing.shared.min() >= 0:
            return Features(
                ids, [], [*map(standardized, (first, table)), _CONTEXT_WEIGHT * standardized(self.precedes[ids])]
            )
        return self._within_families(ids, table)

    def _within_families(self, ids: np.ndarray, table: Tensor) -> Features:
        """The source already chooses well among first pieces. What is left to learn is what follows them."""
        counts = np.bincount(np.concatenate(self.streams), minlength=len(self.pairing.target))[ids]
        families = Families.of(self.pieces.of_rows(ids), torch.tensor(counts + 0.5, dtype=torch.float32))
        later = self._mixed(0.5**self.pieces.positions * (self.pieces.positions > 0), self.source.head, ids)
        later -= later.any(1, keepdim=True) * later[later.any(1)].mean(0).nan_to_num()

        def centred(rows: Tensor) -> Tensor:
            rows = families.centred(rows)
            return rows / (rows.square().sum(1).mean().sqrt() + 1e-12)

        return Features(ids, [centred(later)], [centred(table), _CONTEXT_WEIGHT * centred(self.precedes[ids])])


def standardized(rows: Tensor) -> Tensor:
    return functional.normalize(rows - rows.mean(0), dim=1)
