"""Samples of a corpus, and how many tokens a vocabulary needs for them.

One unknown token for a whole word would look like good compression. So wherever tokens are counted, it counts as
fallback bytes would: once for each byte that it hides.
"""

from collections.abc import Sequence

import numpy as np
from tokenizers import Encoding

from tokengraft.pipeline.corpus.folder import longest_document, opening
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


def size_in_bytes(texts: Sequence[str]) -> int:
    return sum(len(text.encode()) for text in texts)


def within_budget(texts: Sequence[str], budget: float, seed: int = 0) -> Sequence[str]:
    """All of the documents if they fit, and if not a seeded sample, in which the longest and the last are cut short."""
    if size_in_bytes(texts) <= budget:
        return texts
    order, longest = np.random.default_rng(seed).permutation(len(texts)), longest_document(budget, len(texts))
    sample = [opening(texts[i], longest) for i in order]
    ends = np.cumsum([0, *(len(text.encode()) for text in sample)])
    whole = int(np.searchsorted(ends, budget, "right")) - 1
    # A part of a repeated document would count as another document.
    if whole == len(sample) or sample[whole] in sample[:whole]:
        return sample[:whole]
    return [*sample[:whole], *filter(None, [opening(sample[whole], int(budget - ends[whole]))])]


def count_tokens(vocabulary: Vocabulary, texts: Sequence[str]) -> int:
    return sum(_known_and_hidden(vocabulary, texts))


def bytes_per_token(vocabulary: Vocabulary, texts: Sequence[str]) -> float:
    return size_in_bytes(texts) / max(1, count_tokens(vocabulary, texts))


def saving(source: Vocabulary, target: Vocabulary, texts: Sequence[str]) -> float:
    """The share of the source's tokens that the target does without."""
    return 1 - count_tokens(target, texts) / max(1, count_tokens(source, texts))


def unknown_share(vocabulary: Vocabulary, texts: Sequence[str]) -> float:
    """Of the texts' bytes."""
    return _known_and_hidden(vocabulary, texts)[1] / max(1, size_in_bytes(texts))


def count_lossy(vocabulary: Vocabulary, texts: Sequence[str]) -> int:
    """Texts that do not come back from their ids, a space in front aside."""
    decoded = map(vocabulary.decode, vocabulary.encode(texts))
    return sum(back.lstrip(" ") != text.lstrip(" ") for back, text in zip(decoded, texts, strict=True))


def token_weights(vocabulary: Vocabulary, text: str, encoding: Encoding) -> np.ndarray:
    """What each token of the text's encoding counts for."""
    weights, offsets = np.ones(len(encoding), np.int64), encoding.offsets
    for i in np.flatnonzero(np.array(encoding.ids) == vocabulary.unknown):
        weights[i] = max(1, len(text[slice(*offsets[i])].encode()))
    return weights


def _known_and_hidden(vocabulary: Vocabulary, texts: Sequence[str]) -> tuple[int, int]:
    """The known tokens, and the bytes behind the others."""
    known = hidden = 0
    for text, ids in zip(texts, vocabulary.encode(texts), strict=True):
        is_unknown = ids == vocabulary.unknown
        known += len(ids) - int(is_unknown.sum())
        if is_unknown.any():
            encoding = vocabulary.tokenizer.encode(text, add_special_tokens=False)
            hidden += int(token_weights(vocabulary, text, encoding)[is_unknown].sum())
    return known, hidden
