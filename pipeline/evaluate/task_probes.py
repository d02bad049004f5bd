"""Inputs from beyond the corpus's domain, with no labels or downloads. Test text shares the corpus's blind spots."""

from collections.abc import Sequence

import numpy as np

from tokengraft.pipeline.data.sentences import spread_sentences
from tokengraft.pipeline.model.kinds.task import query_from
from tokengraft.pipeline.tokenizer.prior import Prior
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_PROBES = 1024


def beyond_corpus(source: Vocabulary, train: Sequence[str], test: Sequence[str]) -> list[str]:
    """As short as queries are: a few words of test text, then a token drawn from the language at large."""
    phrases = list(map(query_from, spread_sentences(test, _PROBES)))
    chances = Prior(source).language(np.bincount(source.stream(train), minlength=len(source)))
    drawn = np.random.default_rng(0).choice(len(source), len(phrases), p=chances)
    return [phrase + (source.texts[i] or "") for phrase, i in zip(phrases, drawn, strict=True)]
