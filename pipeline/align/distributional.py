"""Signals from the company that tokens keep in the corpus: TokAlign's and FOCUS's."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import normalize

from tokengraft.pipeline.align.neighbours import SPARES, assign, nearest_links
from tokengraft.pipeline.align.signal import Signal, TokenizerPair
from tokengraft.pipeline.align.token_vectors import Stream, count_pairs, fit_cbow, fit_glove
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

# TokAlign's mapping: for each target token, the one source token that keeps the most similar company.

_GLOVE_MIN_COUNT = 5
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


def align_cooccurrence(pairing: TokenizerPair) -> Signal:
    """Values are cosines. A token too rare to have a vector has no link."""
    sides = (pairing.source, pairing.target)
    texts = pairing.texts.train if pairing.new.any() else ()
    return map_spaces(pairing, *(learn_space(pairing, vocabulary, texts) for vocabulary in sides))


def learn_space(pairing: TokenizerPair, vocabulary: Vocabulary, texts: Sequence[str]) -> Space:
    settings, stream = pairing.settings.align.cooccurrence, Stream.of(vocabulary, texts, _GLOVE_MIN_COUNT)
    if not len(stream.tokens):
        return Space(stream.tokens, stream.counts, torch.empty(0, settings.dimensions))
    vectors = fit_glove(count_pairs(stream), settings.dimensions, settings.epochs, pairing.settings.seed)
    return Space(stream.tokens, stream.counts, vectors)


def map_spaces(pairing: TokenizerPair, source: Space, target: Space) -> Signal:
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
        found = Alignment.from_entries(askers[: len(chosen)], source.tokens[free[chosen]], cosines, pairing.shape)
    else:
        found = ranked.first(1)
    shared = np.flatnonzero(pairing.shared >= 0)
    mapping = found.followed_by(
        Alignment.from_entries(shared, pairing.shared[shared], np.ones(len(shared)), pairing.shape)
    )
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


def bleu_1(pairing: TokenizerPair, mapping: Alignment, texts: Sequence[str]) -> float | None:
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
    return Alignment.from_lists([ids.tolist() for ids in vocabulary.encode(texts)], len(vocabulary)).matrix()


# FOCUS's evidence: the shared tokens that the corpus uses most like each new token.

_CBOW_MIN_COUNT = 10
_FIRST_WIDTH = 64
_WIDEST = 256
"""More shared tokens than this get weight only if the vectors have learned nothing, and then their ranks are noise."""


def align_usage(pairing: TokenizerPair) -> Signal:
    """Values are cosines, best first: those that sparsemax keeps, and some spares."""
    stream = Stream.of(pairing.target, pairing.texts.train if pairing.new.any() else (), _CBOW_MIN_COUNT)
    new = pairing.new[stream.tokens]
    links = Alignment.empty(pairing.shape)
    if new.any() and not new.all():
        spellings = [pairing.target.tokens[i] for i in stream.tokens]
        links = rank_shared(pairing, stream.tokens, fit_cbow(stream, spellings, pairing.settings.seed))
    elif pairing.new.any():
        log.warning(
            "The corpus has no %s token that occurs %d times, so focus has nothing to go on; "
            "give more text or choose another init.method.",
            "shared" if new.any() else "new",
            _CBOW_MIN_COUNT,
        )
    report = {"anchors": int((~new).sum()), "new_tokens_with_vectors": int(new.sum())}
    return Signal({"usage": links}, report)


def rank_shared(pairing: TokenizerPair, tokens: np.ndarray, vectors: Tensor) -> Alignment:
    """`vectors` has a row for each of the target's `tokens`."""
    vectors = normalize(vectors, dim=1).to(pairing.runtime.device)
    asking, answering = np.flatnonzero(pairing.new[tokens]), np.flatnonzero(~pairing.new[tokens])
    sources, keys = pairing.shared[tokens[answering]], vectors[torch.from_numpy(answering)]
    links = Alignment.empty(pairing.shape)
    for width in (_FIRST_WIDTH, _WIDEST):
        ranked = nearest_links(tokens[asking], vectors[asking], sources, keys, width, pairing.shape)
        needed = sparsemax(ranked).counts + SPARES
        unfinished = (needed > width) & (width < _WIDEST)
        links = links.followed_by(ranked.first(np.where(unfinished, 0, needed)))
        asking = asking[unfinished[tokens[asking]]]
    return links


def sparsemax(ranked: Alignment) -> Alignment:
    """Each row's nearest point on the simplex (Martins and Astudillo, 2016). Rows must be sorted, best first."""
    totals = np.concatenate([[0], ranked.values.cumsum(dtype=np.float64)])
    running = totals[1:] - totals[ranked.offsets[ranked.targets]]
    support = ranked.keep(1 + (ranked.positions + 1) * ranked.values > running)
    thresholds = (support.row_sums() - 1) / np.maximum(1, support.counts)
    return support.with_values(support.values - thresholds[support.targets])
