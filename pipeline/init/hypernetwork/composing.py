"""A target vocabulary as the composer sees it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.align.pieces import new_or_piece
from tokengraft.pipeline.align.signal import Pairing
from tokengraft.pipeline.checkpoint.rows import Rows
from tokengraft.pipeline.init.hypernetwork.composer import Composer
from tokengraft.pipeline.vocab.links import Links

_PRIOR_USES = 2.0
_ZIPF_SHIFT = 100


@dataclass(frozen=True)
class Composing:
    pieces: Links
    is_new: np.ndarray
    is_free: np.ndarray
    """Whose head rows change: under an extension, the new tokens' and their pieces'. Never a marker's."""
    counts: np.ndarray
    hints: np.ndarray

    @classmethod
    def of(
        cls, pairing: Pairing, pieces: Links, is_new: np.ndarray, counts: np.ndarray, source_counts: np.ndarray
    ) -> "Composing":
        """A token with no pieces is composed of the unknown token, or else of the end token."""
        source, target, bare = pairing.source, pairing.target, np.flatnonzero(pieces.counts == 0)
        stand_in = np.full(len(bare), source.roles.get("unk", source.end))
        pieces = pieces.followed_by(Links.from_entries(bare, stand_in, np.ones(len(bare)), pieces.shape))
        firsts = pieces.sources[pieces.offsets[:-1]]
        # Where the counts are silent, as on another language, earlier tokens are taken to be the commoner.
        zipf = 1 / (np.arange(len(target)) + _ZIPF_SHIFT)
        prior = zipf / np.bincount(firsts, zipf)[firsts]
        before = source_counts[firsts] + _PRIOR_USES
        per_million = 1e6 / (counts.sum() + 1)
        hints = [
            np.log((counts + _PRIOR_USES * prior) / before),
            np.log1p(counts * per_million) - 4,
            np.log(before * per_million) - 5,
            np.log(target.lengths.clip(min=1)),
            2.0 * is_new,
        ]
        is_free = new_or_piece(pairing, pieces) if pairing.extends else ~target.special
        return cls(pieces, is_new, is_free | is_new, counts, np.stack(hints, 1).astype(np.float32))

    def input_rows(self, composer: Composer, source: Rows, ids: np.ndarray) -> Tensor:
        """A shared token keeps its own."""
        own = source.input[self.pieces.sources[self.pieces.offsets[ids]]].to(composer.slots.device, torch.float32)
        new = np.flatnonzero(self.is_new[ids])
        composed = composer.input_rows(self.pieces.of_rows(ids[new]), source.input)
        return own.index_copy(0, torch.from_numpy(new).to(own.device), composed)

    def head_rows(
        self, composer: Composer, source: Rows, ids: np.ndarray, scale: float
    ) -> tuple[Tensor, Tensor | None]:
        hints, is_free = (torch.from_numpy(part[ids]).to(composer.slots.device) for part in (self.hints, self.is_free))
        return composer.head_rows(self.pieces.of_rows(ids), source, hints, is_free, scale)
