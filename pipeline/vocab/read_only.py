"""Read-only tokens have a vocabulary's last ids. A prompt holds them, and the model generates their pieces instead."""

import copy

import numpy as np

from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.editing import without_tokens
from tokengraft.pipeline.vocab.vocabulary import FIRST_READ_ONLY, Vocabulary


def with_read_only(vocabulary: Vocabulary, count: int) -> Vocabulary:
    """With its last `count` tokens marked as read-only. tokenizer_config.json holds that, and engines ignore it."""
    marked = copy.copy(vocabulary)
    marked.options = vocabulary.options | ({FIRST_READ_ONLY: len(vocabulary) - count} if count else {})
    return marked


def written_part(vocabulary: Vocabulary) -> Vocabulary:
    """The tokenizer that spells text as the model generates it. Ids are the same."""
    if vocabulary.written == len(vocabulary):
        return vocabulary
    return without_tokens(vocabulary, sorted({*range(vocabulary.written, len(vocabulary))} - vocabulary.added.keys()))


class Unmerger:
    """Puts each read-only token's pieces in its place. Their merges come last, so this is just how `written_part`
    spells the text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        written, first = written_part(vocabulary), vocabulary.written
        rows = [[i] for i in range(first)] + list(map(written.split, vocabulary.tokens[first:]))
        pieces = Alignment.from_lists(rows, len(written))
        self._pieces, self._counts, self._starts = pieces.sources.astype(np.int64), pieces.counts, pieces.offsets[:-1]
        self.firsts = self._pieces[self._starts]
        """For each token, the one that the model generates where it begins."""

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        counts = self._counts[ids]
        return self._pieces[np.repeat(self._starts[ids] - counts.cumsum() + counts, counts) + np.arange(counts.sum())]
