"""The same text in both tokenizations: where their positions meet, and how one's next token bears on the other's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy.sparse as sp

from tokengraft.pipeline.data.bigrams import count_pairs
from tokengraft.pipeline.vocab.read_only import Unmerger
from tokengraft.pipeline.vocab.shared import match_shared, shared_ends
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# What decoding leaves of bytes that are no whole character. A window may begin, end or be spliced inside one.
_LOOSE_BYTES = re.compile("([\udc80-\udcff]+)")
_SPACE_BEFORE_WORD = re.compile(r" (?=\S)")
_STRETCH, _COUNTED_TOKENS = 4096, 1 << 20
_SMOOTHING = 0.3


@dataclass(frozen=True)
class Retokenized:
    ids: np.ndarray
    """The source's."""
    ends: np.ndarray
    """For each target token, how many of `ids` spell the text up to its end; -1 if none of them ends there."""


class Retokenizer:
    """Gives a stretch of target tokens as the source would have been given it."""

    def __init__(self, source: Vocabulary, target: Vocabulary) -> None:
        self.source, self.target, self.shared = source, target, match_shared(source, target)
        self.markers = np.where(self.shared >= 0, self.shared, source.end)

    def __call__(self, ids: np.ndarray) -> Retokenized:
        if self.source is self.target:  # so that a stretch that no tokenizer would give stays as it is
            return Retokenized(ids, 1 + np.arange(len(ids)))
        parts, ends, length = [ids[:0]], np.full(len(ids), -1), 0
        marks = np.flatnonzero(self.target.special[ids]).tolist()
        for first, end in zip([0, *(mark + 1 for mark in marks)], [*marks, len(ids)], strict=True):
            if end > first:
                spelled, in_target, in_source = self._text(ids[first:end])
                ends[first + in_target] = length + in_source + 1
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


@dataclass(frozen=True)
class VocabularyProjection:
    """From a distribution over the target's next token to one over the source's."""

    matrix: sp.csr_array
    """Target × source: the probability of each source token where a target token begins."""
    cuts: sp.csr_array
    """Source × source: the log-probability that the target has a boundary between the two.

    Once a target token has ended, whatever would have been merged into it cannot come next. The source, which does not
    know that, still gives it probability.
    """

    def save(self, folder: Path) -> None:
        for name, matrix in vars(self).items():
            sp.save_npz(folder / f"{name}.npz", matrix)

    @classmethod
    def load(cls, folder: Path) -> "VocabularyProjection":
        return cls(*(sp.csr_array(sp.load_npz(folder / f"{name}.npz")) for name in ("matrix", "cuts")))

    @classmethod
    def count(
        cls, retokenize: Retokenizer, streams: Sequence[np.ndarray], unmerge: Unmerger | None = None
    ) -> "VocabularyProjection":
        """On text in both tokenizations, the target's as it is generated."""
        columns: list[list[np.ndarray]] = [[np.zeros(0, np.int64)] for _ in range(5)]
        for stream in streams:
            for first in range(0, min(len(stream), _COUNTED_TOKENS), _STRETCH):
                ids = np.asarray(stream[first : first + _STRETCH], np.int64)
                read = retokenize(ids := unmerge(ids) if unmerge else ids)
                before = np.flatnonzero((read.ends[:-1] > 0) & (read.ends[:-1] < len(read.ids)))
                cut = read.ends[before]
                found = ids[before + 1], read.ids[cut], read.ids[cut - 1], read.ids[:-1], read.ids[1:]
                for column, part in zip(columns, found, strict=True):
                    column.append(part)
        token, beside, previous, left, right = map(np.concatenate, columns)
        target, source = len(retokenize.target), len(retokenize.source)
        starts = count_pairs(token, beside, (target, source))
        tokens, pieces = _first_pieces(retokenize)
        starts += _SMOOTHING * count_pairs(tokens, pieces, (target, source))
        kept, pairs = (
            count_pairs(*pair, (source, source)) / _SMOOTHING for pair in ((previous, beside), (left, right))
        )
        matrix = sp.diags_array(1 / starts.sum(1).clip(min=_SMOOTHING)) @ starts
        return cls(sp.csr_array(matrix, dtype=np.float32), sp.csr_array(kept.log1p() - pairs.log1p(), dtype=np.float32))


def _first_pieces(retokenize: Retokenizer) -> np.ndarray:
    """Pairs of a target and a source token that can begin on the same byte, even if no count shows it.

    A new token leads to its first piece, and a dropped one is reached from the first piece of its new spelling.
    """
    source, target, shared = retokenize.source, retokenize.target, retokenize.shared
    is_known = (shared >= 0) | target.special
    new = np.flatnonzero(~is_known & (target.lengths > 0)).tolist()
    dropped = np.setdiff1d(np.flatnonzero(source.lengths), shared).tolist()
    spelled = [(i, piece) for i in new for piece in source.split(target.tokens[i])[:1]]
    spelled += [(piece, j) for j in dropped for piece in target.split(source.tokens[j])[:1]]
    known = np.stack([np.flatnonzero(is_known), retokenize.markers[is_known]])
    return np.concatenate([known, np.array(spelled, np.int64).reshape(-1, 2).T], 1)
