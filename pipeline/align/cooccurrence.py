"""TokAlign's mapping: for each target token, the one source token that keeps the most similar company."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import normalize

from tokengraft.pipeline.align.assignment import assign
from tokengraft.pipeline.align.glove import count_pairs, fit_glove
from tokengraft.pipeline.align.search import SPARES, nearest_links
from tokengraft.pipeline.align.signal import Pairing, Signal
from tokengraft.pipeline.align.stream import Stream
from tokengraft.pipeline.vocab.links import Links
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_MIN_COUNT = 5
_ANCHORS = 300
_FEW_ANCHORS = 20
_SCORED_DOCUMENTS = 1000
_SHORTEST_SCORED = 10


@dataclass(frozen=True)
class Space:
    """The tokens that have vectors, in order of id."""

    tokens: np.ndarray
    counts: np.ndarray
    vectors: Tensor


def compute(pairing: Pairing) -> Signal:
    """Values are cosines. A token too rare to have a vector has no link."""
    sides = (pairing.source, pairing.target)
    texts = pairing.texts.train if pairing.new.any() else ()
    return map_spaces(pairing, *(learn_space(pairing, vocabulary, texts) for vocabulary in sides))


def learn_space(pairing: Pairing, vocabulary: Vocabulary, texts: Sequence[str]) -> Space:
    settings, stream = pairing.settings.align.cooccurrence, Stream.of(vocabulary, texts, _MIN_COUNT)
    if not len(stream.tokens):
        return Space(stream.tokens, stream.counts, torch.empty(0, settings.dimensions))
    vectors = fit_glove(count_pairs(stream), settings.dimensions, settings.epochs, pairing.settings.seed)
    return Space(stream.tokens, stream.counts, vectors)


def map_spaces(pairing: Pairing, source: Space, target: Space) -> Signal:
    anchors = target.tokens[np.isin(pairing.shared[target.tokens], source.tokens)]
    anchors = np.random.default_rng(pairing.settings.seed).permutation(anchors)[:_ANCHORS]
    if len(anchors) < _FEW_ANCHORS and pairing.new.any():
        log.warning(
            "Only %d shared tokens are common in the corpus, too few to align co-occurrences well; "
            "give more text or choose another init.method.",
            len(anchors),
        )
    keys = _relative(source, pairing.shared[anchors]).to(pairing.runtime.device)
    asking = np.flatnonzero(pairing.new[target.tokens] & (len(anchors) > 0))
    asking = asking[np.argsort(-target.counts[asking], kind="stable")]  # the commonest choose first
    queries, askers = _relative(target, anchors)[asking].to(keys.device), target.tokens[asking]

    ranked = nearest_links(askers, queries, source.tokens, keys, SPARES, pairing.shape)
    if pairing.settings.align.cooccurrence.assignment == "one_to_one":
        free = np.flatnonzero(~np.isin(source.tokens, pairing.shared))
        chosen, cosines = assign(queries, keys[free])
        found = Links.from_entries(askers[: len(chosen)], source.tokens[free[chosen]], cosines, pairing.shape)
    else:
        found = ranked.first(1)
    shared = np.flatnonzero(pairing.shared >= 0)
    mapping = found.followed_by(Links.from_entries(shared, pairing.shared[shared], np.ones(len(shared)), pairing.shape))
    report = {
        "anchors": len(anchors),
        "mapped_tokens": len(found.sources),
        "distinct_sources": len(np.unique(found.sources)),
        "unmapped_tokens": int((mapping.counts == 0).sum()),
        "bleu_1": bleu_1(pairing, mapping, pairing.texts.validation[:_SCORED_DOCUMENTS]),
    }
    return Signal({"cooccurrence": mapping, "spare_cooccurrence": ranked}, report)


def _relative(space: Space, anchors: np.ndarray) -> Tensor:
    """Each token's cosines to the anchors, which compare across spaces; scaled so that hubs gain nothing by length."""
    vectors = normalize(space.vectors, dim=1)
    return normalize(vectors @ vectors[np.searchsorted(space.tokens, anchors)].T, dim=1)


def bleu_1(pairing: Pairing, mapping: Links, texts: Sequence[str]) -> float | None:
    """How much of each text's source tokenization its mapped target tokens give back, averaged over the texts."""
    mapped, true = _token_counts(pairing.target, texts), _token_counts(pairing.source, texts)
    lengths, true_lengths = mapped.sum(1), true.sum(1)
    scored = np.minimum(lengths, true_lengths) >= _SHORTEST_SCORED
    if not scored.any():
        return None
    matches = (mapped @ mapping.with_values(np.ones(len(mapping.sources))).matrix()).minimum(true).sum(1)
    brevity = np.exp(np.minimum(0, 1 - true_lengths[scored] / lengths[scored]))
    return round(float(np.mean(brevity * matches[scored] / lengths[scored])), 4)


def _token_counts(vocabulary: Vocabulary, texts: Sequence[str]) -> sp.csr_array:
    return Links.from_lists([ids.tolist() for ids in vocabulary.encode(texts)], len(vocabulary)).matrix()
