"""How the source's next token bears on the target's, counted on text in both tokenizations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from tokengraft.pipeline.data.bigrams import count_pairs
from tokengraft.pipeline.teacher.retokenize import Retokenizer

_STRETCH = 4096
_MOST_TOKENS = 1 << 20
_SMOOTHING = 0.3


@dataclass(frozen=True)
class Translation:
    starts: sp.csr_array
    """Target × source: how often both tokens begin at the same byte."""
    pairs: sp.csr_array
    """Source × source: how often one follows the other."""
    kept_pairs: sp.csr_array
    """Those of `pairs` between which the target has a boundary too."""

    @classmethod
    def count(cls, retokenize: Retokenizer, streams: Sequence[np.ndarray]) -> "Translation":
        columns: list[list[np.ndarray]] = [[np.zeros(0, np.int64)] for _ in range(5)]
        for stream in streams:
            for first in range(0, min(len(stream), _MOST_TOKENS), _STRETCH):
                ids = np.asarray(stream[first : first + _STRETCH], np.int64)
                read = retokenize(ids)
                ours = np.flatnonzero((read.ends[:-1] > 0) & (read.ends[:-1] < len(read.ids)))
                theirs = read.ends[ours]
                found = ids[ours + 1], read.ids[theirs], read.ids[theirs - 1], read.ids[:-1], read.ids[1:]
                for column, part in zip(columns, found, strict=True):
                    column.append(part)
        token, beside, before, left, right = map(np.concatenate, columns)
        target, source = len(retokenize.target), len(retokenize.source)
        square = source, source
        return cls(
            count_pairs(token, beside, (target, source)),
            count_pairs(left, right, square),
            count_pairs(before, beside, square),
        )

    def kept(self, previous: np.ndarray, following: np.ndarray) -> np.ndarray:
        """The chance that the target cuts between these source tokens.

        Once a target token has ended, whatever would have been merged into it cannot come next. The source, which does
        not know that, still gives it probability.
        """
        return (self.kept_pairs[previous, following] + _SMOOTHING) / (self.pairs[previous, following] + _SMOOTHING)

    def matrix(self, retokenize: Retokenizer, predicted: np.ndarray) -> sp.csr_array:
        """Target × source: the chance of each source token where a target token begins.

        A new token leads to its first piece, and a dropped one of those `predicted` is reached from the first piece
        of its new spelling, even if the counts never show it.
        """
        source, target = retokenize.source, retokenize.target
        ordinary, marks = np.flatnonzero(target.lengths).tolist(), np.flatnonzero(target.special).tolist()
        links = [(i, piece) for i in ordinary for piece in source.split(target.tokens[i])[:1]]
        links += [(i, retokenize.markers[i]) for i in marks]
        dropped = [j for j in predicted.tolist() if source.lengths[j] and source.tokens[j] not in target.index]
        links += [(piece, j) for j in dropped for piece in target.split(source.tokens[j])[:1]]
        rows, columns = np.array(links, np.int64).T
        counts = self.starts + _SMOOTHING * count_pairs(rows, columns, self.starts.shape)
        return sp.csr_array(sp.diags_array(1 / counts.sum(1).clip(min=_SMOOTHING)) @ counts)
