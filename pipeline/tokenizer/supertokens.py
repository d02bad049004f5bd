"""Tokens of several words: SuperBPE's two stages, or TokenAdapt's random chunks."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from tokengraft.pipeline.tokenizer.mixture import Mixture
from tokengraft.pipeline.tokenizer.trade import Priced, Pricing, grow_by_price
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

WORD_LEVEL_SHARE = 0.5
"""Of SuperBPE's new tokens, those learned inside words before merges may cross them."""
_CHUNK_LENGTHS = np.arange(4, 24)
# TokenAdapt's weights for the lengths 4-5, 6-7, ... 22-23.
_CHUNK_WEIGHTS = np.repeat([0.044, 0.091, 0.146, 0.171, 0.185, 0.171, 0.146, 0.091, 0.044, 0.011], 2)


def grow_within_words(base: Vocabulary, mixture: Mixture, size: int, pricing: Pricing | None) -> Priced:
    """SuperBPE's first stage, on the way to `size` tokens."""
    word_level = len(base) + round(WORD_LEVEL_SHARE * (size - len(base)))
    # A new vocabulary's words are mostly the source's own, so there only merges across them have a price.
    share = pricing.within(WORD_LEVEL_SHARE) if pricing and len(base) >= len(pricing.source) else None
    return grow_by_price(base, mixture, word_level, share)


def in_random_chunks(mixture: Mixture, seed: int) -> Mixture:
    """With all the text that is learned from cut into chunks."""
    return replace(mixture, cut=lambda texts: _random_chunks(texts, np.random.default_rng(seed)))


def _random_chunks(texts: Sequence[str], rng: np.random.Generator) -> list[str]:
    """The texts, cut into consecutive runs of characters of random lengths."""
    chunks = []
    for text in texts:
        draws = len(text) // _CHUNK_LENGTHS[0] + 1
        ends = np.cumsum(rng.choice(_CHUNK_LENGTHS, draws, p=_CHUNK_WEIGHTS / _CHUNK_WEIGHTS.sum()))
        chunks += [text[start:end] for start, end in pairwise([0, *ends[ends < len(text)].tolist(), len(text)])]
    return chunks
