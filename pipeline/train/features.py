"""What the shared maps know of each token: its pieces in the source, and its contexts in the corpus."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokengraft.pipeline.align.signal import Families, compute_signal, new_or_piece
from tokengraft.pipeline.checkpoint.embeddings import Embeddings, weighted_rows
from tokengraft.pipeline.data.bigrams import context_vectors
from tokengraft.pipeline.data.token_files import TokenFiles
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.train.context import TrainingContext

_CONTEXT_WEIGHT = 2.0
_HIDDEN_UNITS = 512
# A shared token's embedding is right already, and noise in it costs a model what it knows.
_SHARED_SHARE = 0.15


@dataclass(frozen=True)
class Features:
    ids: np.ndarray
    """The tokens that are trained. Each tensor has a row for each."""
    rows: list[Tensor]
    """Features that lie in the same space as the row they describe."""
    others: list[Tensor]
    shares: np.ndarray | float = 1.0
    """How fast each token's residual moves."""


class TokenDescriber:
    def __init__(self, context: TrainingContext) -> None:
        self.settings, self.pair, self.source = context.settings, context.pair, context.source_stored()
        self.mode = context.spec.mode
        self.all_pieces = pieces = compute_signal("pieces", self.pair).links["pieces"]
        self.pieces, self.tokens = pieces.keep(pieces.sources < len(self.source)), context.spec.tokens

    def trained_ids(self, start: Embeddings) -> tuple[np.ndarray, np.ndarray]:
        """The tokens whose embeddings are trained, and whose rows of the LM head. An extension keeps old embeddings."""
        is_new, rows = self.pair.shared < 0, self.settings.rows
        extends = self.pair.extends and (is_new.any() or self.mode == "extend")
        if rows == "all" or (rows == "auto" and not extends):
            every = np.arange(min(len(is_new), len(start)))
            return every, every
        if not is_new.any():
            raise InputError("There are no new tokens to train; set train.rows to all, or train.tokens to 0.")
        inputs = np.flatnonzero(is_new)
        return inputs, inputs if rows == "new" or start.tied else self.new_or_piece

    @property
    def new_or_piece(self) -> np.ndarray:
        return np.flatnonzero(new_or_piece(self.pair, self.all_pieces))

    @cached_property
    def _streams(self) -> list[np.ndarray]:
        """As the model would generate them."""
        streams = TokenFiles.open(self.tokens).openings()
        return list(map(self.pair.unmerge, streams)) if self.pair.unmerge else streams

    @cached_property
    def _contexts(self) -> tuple[Tensor, ...]:
        """Vectors of what each token follows, and of what it precedes."""
        as_read = TokenFiles.open(self.tokens).openings() if self.pair.unmerge else []
        return tuple(context_vectors(self._streams + as_read, len(self.pair.target)))

    def _mixed(self, weights: np.ndarray, table: Tensor, ids: np.ndarray) -> Tensor:
        return weighted_rows(self.pieces.with_values(weights).of_rows(ids).normalized(), table)

    @property
    def _is_last(self) -> np.ndarray:
        return self.pieces.positions == self.pieces.counts[self.pieces.targets] - 1

    def by_pieces(self, ids: np.ndarray, table: Tensor) -> Features:
        """A new token's first piece, its last and their mean, in one of the source's tables."""
        places, is_new = self.pieces.positions, torch.from_numpy(self.pair.shared[ids] < 0)[:, None]
        mixes = (self._mixed(weights, table, ids) for weights in (places == 0, self._is_last, places >= 0))
        return Features(ids, [standardized(mix) * is_new for mix in mixes] if is_new.any() else [], [])

    def for_embeddings(self, ids: np.ndarray) -> Features:
        """Zero for shared tokens."""
        places, is_new = self.pieces.positions, self.pair.shared[ids] < 0
        new, shares = ids[is_new], np.where(is_new, 1, _SHARED_SHARE)
        if not len(new):
            return Features(ids, [], [], shares)
        rows = [self._mixed(weights, self.source.input, new) for weights in (self._is_last, 0.5**places)]
        rows, follows = list(map(standardized, rows)), _CONTEXT_WEIGHT * standardized(self._contexts[0][new])
        # A fixed random layer, through which the map need not be linear.
        known = torch.cat([*rows, follows], 1)
        mixing = torch.randn(known.shape[1], _HIDDEN_UNITS, generator=torch.Generator().manual_seed(0))
        bent = functional.gelu(known @ mixing / 2) * 4 / _HIDDEN_UNITS**0.5

        def placed(part: Tensor) -> Tensor:
            return part.new_zeros(len(ids), part.shape[1]).index_copy_(
                0, torch.from_numpy(np.flatnonzero(is_new)), part
            )

        return Features(ids, list(map(placed, rows)), [placed(follows), placed(bent)], shares)

    def for_lm_head(self, ids: np.ndarray, start: Embeddings) -> Features:
        # With the embedding among them, the map can learn to meet whatever the model copies from its context.
        first, table = self._mixed(self.pieces.positions == 0, self.source.head, ids), start.input[ids].float()
        if not self.pair.extends or self.pair.shared.min() >= 0:
            return Features(
                ids, [], [*map(standardized, (first, table)), _CONTEXT_WEIGHT * standardized(self._contexts[1][ids])]
            )
        return self._within_families(ids, table)

    def _within_families(self, ids: np.ndarray, table: Tensor) -> Features:
        """The source already chooses well among first pieces. What is left to learn is what follows them."""
        counts = np.bincount(np.concatenate(self._streams), minlength=len(self.pair.target))[ids]
        families = Families.of(self.pieces.of_rows(ids), torch.tensor(counts + 0.5, dtype=torch.float32))
        later = self._mixed(0.5**self.pieces.positions * (self.pieces.positions > 0), self.source.head, ids)
        later -= later.any(1, keepdim=True) * later[later.any(1)].mean(0).nan_to_num()

        def centred(rows: Tensor) -> Tensor:
            rows = families.centred(rows)
            return rows / (rows.square().sum(1).mean().sqrt() + 1e-12)

        return Features(ids, [centred(later)], [centred(table), _CONTEXT_WEIGHT * centred(self._contexts[1][ids])])


def standardized(rows: Tensor) -> Tensor:
    return functional.normalize(rows - rows.mean(0), dim=1)
