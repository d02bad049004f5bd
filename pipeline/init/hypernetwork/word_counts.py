"""The corpus's words and common phrases with their counts, from which any tokenizer's frequencies follow."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import regex

from tokengraft.pipeline.corpus.sample import FEWEST_HOLDERS
from tokengraft.pipeline.tokenizer.dynamic import merge_pairs
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# Text without spaces is cut at its punctuation, and then by length.
_WORD = regex.compile(r"\s*(?:[\p{L}\p{M}]{1,32}|\p{N}{1,4}|[^\s\p{L}\p{M}\p{N}]{1,4})|\s{1,32}")
_PHRASES = 4096
_MOST_WORDS = 1 << 16


@dataclass(frozen=True)
class WordCounts:
    words: list[str]
    counts: list[float]

    @classmethod
    def of(cls, texts: Sequence[str]) -> "WordCounts":
        """What only one or two documents hold is not kept, since it is published.

        The rarest that are kept stand in for those.
        """
        documents = [_WORD.findall(text) for text in texts]
        words, numbers = [word for document in documents for word in document], dict[str, int]()
        ids = np.array([numbers.setdefault(word, len(numbers)) for word in words], np.int64)
        joins = np.ones(len(ids) + 1, bool)
        joins[np.cumsum([0, *map(len, documents)])] = False
        starts = np.flatnonzero(merge_pairs(ids, joins[:-1], _PHRASES, fewest=8)).tolist()
        phrases = ["".join(words[a:b]) for a, b in zip(starts, [*starts[1:], len(words)], strict=True)]
        # A document's copies count as one.
        owners = np.repeat(list(map(dict[str, int]().setdefault, texts, count())), list(map(len, documents)))
        counted = Counter(phrases)
        holders = Counter(phrase for phrase, _ in set(zip(phrases, owners[starts].tolist(), strict=True)))
        kept = [(word, times) for word, times in counted.most_common() if holders[word] >= FEWEST_HOLDERS][:_MOST_WORDS]
        counts = np.array([times for _, times in kept], np.float64)
        if kept:
            is_rare = counts <= 2 * counts[-1]
            counts[is_rare] *= 1 + (counted.total() - counts.sum()) / counts[is_rare].sum()
        return cls([word for word, _ in kept], counts.round(2).tolist())

    def of_tokens(self, vocabulary: Vocabulary) -> np.ndarray:
        """How often the corpus would use each token."""
        adds_space = vocabulary.lengths[vocabulary.encode(["a"])[0]].sum() > 1
        encoded = vocabulary.encode([word.removeprefix(" " * int(adds_space)) for word in self.words])
        ids = np.concatenate([np.zeros(0, np.int64), *encoded])
        return np.bincount(ids, np.repeat(self.counts, list(map(len, encoded))), len(vocabulary))
