"""A corpus as one array of its common tokens, for learning token vectors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokengraft.pipeline.vocab.vocabulary import Vocabulary


@dataclass(frozen=True)
class Stream:
    tokens: np.ndarray
    """The ids of the common tokens, in order. Word `w` is the token `tokens[w]`."""
    counts: np.ndarray
    """How often each word occurs."""
    words: np.ndarray
    documents: np.ndarray
    """The document that each of `words` is in."""

    @classmethod
    def of(cls, vocabulary: Vocabulary, texts: Sequence[str], min_count: int) -> "Stream":
        """Rarer tokens and special ones are cut out, so their neighbours become adjacent."""
        encoded = vocabulary.encode(texts)
        ids = np.concatenate([np.empty(0, np.int32), *encoded], dtype=np.int32)
        documents = np.arange(len(encoded), dtype=np.int32).repeat([len(part) for part in encoded])
        counts = np.bincount(ids, minlength=len(vocabulary))
        common = (counts >= min_count) & ~vocabulary.special
        word_of = common.cumsum(dtype=np.int32) - 1
        kept = common[ids]
        return cls(np.flatnonzero(common), counts[common], word_of[ids[kept]], documents[kept])
