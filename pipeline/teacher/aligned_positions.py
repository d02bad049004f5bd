"""The same text in both tokenizations: where their positions meet, and how one's next token bears on the other's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from tokengraft.pipeline.data.bigrams import count_pairs
from tokengraft.pipeline.vocab.shared import match_shared, shared_ends
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# A stretch of target tokens as the source would have been given it.

# What decoding leaves of bytes that are no whole character. A window may begin, end or be spliced inside one.
_LOOSE_BYTES = re.compile("([\udc80-\udcff]+)")
_SPACE_BEFORE_WORD = re.compile(r" (?=\S)")


@dataclass(frozen=True)
class Retokenized:
    ids: np.ndarray
    """The source's."""
    ends: np.ndarray
    """For each target token, how many of `ids` spell the text up to its end; -1 if none of them ends there."""


class Retokenizer:
    def __init__(self, source: Vocabulary, target: Vocabulary) -> None:
        self.source, self.target = source, target
        shared = match_shared(source, target)
        self.markers = np.where(shared >= 0, shared, source.end)

    def __call__(self, ids: np.ndarray) -> Retokenized:
        parts, ends, length = [ids[:0]], np.full(len(ids), -1), 0
        marks = np.flatnonzero(self.target.special[ids]).tolist()
        for first, end in zip([0, *(mark + 1 for mark in marks)], [*marks, len(ids)], strict=True):
            if end > first:
                spelled, ours, theirs = self._text(ids[first:end])
                ends[first + ours] = length + theirs + 1
                parts.append(spelled)
                length += len(spelled)
            if end < len(ids):
                parts.append(self.markers[ids[end : end + 1]])
                ends[end] = length = length + 1
        return Retokenized(np.concatenate(parts), ends)

    def _text(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The source's ids, and the places in each that end on the same byte."""
        source, tokens = self.source, [self.target.tokens[i] for i in ids.tolist()]
        raw = b"".join(tokens)
        parts = _LOOSE_BYTES.split(raw.decode(errors="surrogateescape"))
        pieces = [
            source.split(part.encode(errors="surrogateescape")) if i % 2 else self._encoded(part)
            for i, part in enumerate(parts)
        ]
        spelled = np.concatenate(pieces).astype(np.int64)
        if self._bytes_of(spelled) == raw:
            return spelled, *shared_ends(self.target, ids, source, spelled)
        # The source's pipeline changes this text, so no boundary could be trusted. Each token is spelled alone.
        pieces = [source.split(token) for token in tokens]
        counts = np.array([len(part) for part in pieces])
        return np.concatenate(pieces).astype(np.int64), np.flatnonzero(counts), counts.cumsum()[counts > 0] - 1

    def _encoded(self, text: str) -> np.ndarray:
        """SentencePiece puts a space in front of a text, so it is given what follows a space that is there."""
        ids = self.source.encode([text])[0]
        if self._bytes_of(ids) == text.encode():
            return ids
        opening, *rest = _SPACE_BEFORE_WORD.split(text, maxsplit=1)
        return np.concatenate([self.source.split(opening.encode()), *self.source.encode(rest)])

    def _bytes_of(self, ids: np.ndarray) -> bytes:
        return b"".join(self.source.tokens[i] for i in ids.astype(int).tolist())


# How the source's next token bears on the target's, counted on text in both tokenizations.

_STRETCH = 4096
_MOST_TOKENS = 1 << 20
_SMOOTHING = 0.3


@dataclass(frozen=True)
class VocabularyProjection:
    starts: sp.csr_array
    """Target × source: how often both tokens begin at the same byte."""
    pairs: sp.csr_array
    """Source × source: how often one follows the other."""
    kept_pairs: sp.csr_array
    """Those of `pairs` between which the target has a boundary too."""

    @classmethod
    def count(cls, retokenize: Retokenizer, streams: Sequence[np.ndarray]) -> "VocabularyProjection":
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
