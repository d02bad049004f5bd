"""A stretch of target tokens as the source would have been given it."""

import re
from dataclasses import dataclass

import numpy as np

from tokengraft.pipeline.vocab.boundaries import shared_ends
from tokengraft.pipeline.vocab.shared import match_shared
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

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
