"""Signals from the company that tokens keep in the corpus: TokAlign's and FOCUS's."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize

from tokengraft.pipeline.align.neighbours import SCORES_PER_BLOCK, SPARES, align_nearest
from tokengraft.pipeline.align.signal import Signal, TokenizerPair
from tokengraft.pipeline.align.token_vectors import Stream, count_cooccurrences, fit_cbow, fit_glove
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_GLOVE_MIN_COUNT = 5
_ANCHORS = 300
_FEW_ANCHORS = 20
_SCORED_DOCUMENTS = 1000
_SHORTEST_SCORED = 10
_CBOW_MIN_COUNT = 10
_FIRST_WIDTH = 64
_WIDEST = 256
"""More shared tokens than this get weight only if the vectors have learned nothing, and then their ranks are noise."""


@dataclass(frozen=True)
class Space:
    """The tokens that have vectors, in order of id."""

    tokens: np.ndarray
    counts: np.ndarray
    vectors: Tensor


def align_cooccurrence(pair: TokenizerPair) -> Signal:
    """TokAlign's mapping: for each target token, the one source token that keeps the most similar company.

    Values are cosines. A token too rare to have a vector is left out.
    """
    sides = (pair.source, pair.target)
    texts = pair.texts.train if pair.new.any() else ()
    return map_spaces(pair, *(_learn_space(pair, vocabulary, texts) for vocabulary in sides))


def _learn_space(pair: TokenizerPair, vocabulary: Vocabulary, texts: Sequence[str]) -> Space:
    settings, stream = pair.settings.align.cooccurrence, Stream.of(vocabulary, texts, _GLOVE_MIN_COUNT)
    if not len(stream.tokens):
        return Space(stream.tokens, stream.counts, torch.empty(0, settings.dimensions))
    vectors = fit_glove(count_cooccurrences(stream), settings.dimensions, settings.epochs, pair.settings.seed)
    return Space(stream.tokens, stream.counts, vectors)


def map_spaces(pair: TokenizerPair, source: Space, target: Space) -> Signal:
    anchors = target.tokens[np.isin(pair.shared[target.tokens], source.tokens)]
    anchors = np.random.default_rng(pair.settings.seed).permutation(anchors)[:_ANCHORS]
    if len(anchors) < _FEW_ANCHORS and pair.new.any():
        log.warning(
            "Only %d shared tokens are common in the corpus, too few to align co-occurrences well; "
            "give more text or choose another init.method.",
            len(anchors),
        )
    keys = _relative(source, pair.shared[anchors]).to(pair.runtime.device)
    asking = np.flatnonzero(pair.new[target.tokens] & (len(anchors) > 0))
    asking = asking[np.argsort(-target.counts[asking], kind="stable")]  # the commonest choose first
    queries, askers = _relative(target, anchors)[asking].to(keys.device), target.tokens[asking]

    ranked = align_nearest(askers, queries, source.tokens, keys, SPARES, pair.shape)
    if pair.settings.align.cooccurrence.assignment == "one_to_one":
        free = np.flatnonzero(~np.isin(source.tokens, pair.shared))
        chosen, cosines = assign(queries, keys[free])
        found = Alignment.from_entries(askers[: len(chosen)], source.tokens[free[chosen]], cosines, pair.shape)
    else:
        found = ranked.first(1)
    shared = np.flatnonzero(pair.shared >= 0)
    mapping = found.followed_by(Alignment.from_entries(shared, pair.shared[shared], np.ones(len(shared)), pair.shape))
    report = {
        "anchors": len(anchors),
        "mapped_tokens": len(found.sources),
        "distinct_sources": len(np.unique(found.sources)),
        "unmapped_tokens": int((mapping.counts == 0).sum()),
        "bleu_1": bleu_1(pair, mapping, pair.texts.validation[:_SCORED_DOCUMENTS]),
    }
    return Signal({"cooccurrence": mapping, "spare_cooccurrence": ranked}, report)


def _relative(space: Space, anchors: np.ndarray) -> Tensor:
    """Each token's cosines to the anchors, which compare across spaces; scaled so that hubs gain nothing by length."""
    vectors = normalize(space.vectors, dim=1)
    return normalize(vectors @ vectors[np.searchsorted(space.tokens, anchors)].T, dim=1)


def assign(queries: Tensor, keys: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Distinct keys for the first queries, as many as there are keys for, and each one's dot product.

    Queries choose in blocks, in the order given. Each block takes the free keys that maximise its total.
    """
    count = min(len(queries), len(keys))
    chosen, scores = np.empty(count, np.int64), np.empty(count, np.float32)
    free = np.ones(len(keys), bool)
    block_size = max(1, SCORES_PER_BLOCK // max(1, len(keys)))
    for start in track(range(0, count, block_size), "assigning"):
        block = slice(start, min(count, start + block_size))
        products = (queries[block] @ keys.T).cpu().numpy().compress(free, axis=1)
        rows, columns = linear_sum_assignment(products, maximize=True)
        chosen[block], scores[block] = np.flatnonzero(free)[columns], products[rows, columns]
        free[chosen[block]] = False
    return chosen, scores


def bleu_1(pair: TokenizerPair, mapping: Alignment, texts: Sequence[str]) -> float | None:
    """How much of each text's source tokenization its mapped target tokens give back, averaged over the texts."""
    mapped, true = _token_counts(pair.target, texts), _token_counts(pair.source, texts)
    lengths, true_lengths = mapped.sum(1), true.sum(1)
    scored = np.minimum(lengths, true_lengths) >= _SHORTEST_SCORED
    if not scored.any():
        return None
    matches = (mapped @ mapping.with_values(np.ones(len(mapping.sources))).matrix()).minimum(true).sum(1)
    brevity = np.exp(np.minimum(0, 1 - true_lengths[scored] / lengths[scored]))
    return round(float(np.mean(brevity * matches[scored] / lengths[scored])), 4)


def _token_counts(vocabulary: Vocabulary, texts: Sequence[str]) -> sp.csr_array:
    return Alignment.from_lists([ids.tolist() for ids in vocabulary.encode(texts)], len(vocabulary)).matrix()


def align_usage(pair: TokenizerPair) -> Signal:
    """FOCUS's evidence: the shared tokens that the corpus uses most like each new token.

    Values are cosines, best first: those that sparsemax keeps, and some spares.
    """
    stream = Stream.of(pair.target, pair.texts.train if pair.new.any() else (), _CBOW_MIN_COUNT)
    new = pair.new[stream.tokens]
    usage = Alignment.empty(pair.shape)
    if new.any() and not new.all():
        spellings = [pair.target.tokens[i] for i in stream.tokens]
        usage = rank_shared(pair, stream.tokens, fit_cbow(stream, spellings, pair.settings.seed))
    elif pair.new.any():
        log.warning(
            "The corpus has no %s token that occurs %d times, so focus has nothing to go on; "
            "give more text or choose another init.method.",
            "shared" if new.any() else "new",
            _CBOW_MIN_COUNT,
        )
    report = {"anchors": int((~new).sum()), "new_tokens_with_vectors": int(new.sum())}
    return Signal({"usage": usage}, report)


def rank_shared(pair: TokenizerPair, tokens: np.ndarray, vectors: Tensor) -> Alignment:
    """`vectors` has a row for each of the target's `tokens`."""
    vectors = normalize(vectors, dim=1).to(pair.runtime.device)
    asking, answering = np.flatnonzero(pair.new[tokens]), np.flatnonzero(~pair.new[tokens])
    sources, keys = pair.shared[tokens[answering]], vectors[torch.from_numpy(answering)]
    found = Alignment.empty(pair.shape)
    for width in (_FIRST_WIDTH, _WIDEST):
        ranked = align_nearest(tokens[asking], vectors[asking], sources, keys, width, pair.shape)
        needed = sparsemax(ranked).counts + SPARES
        unfinished = (needed > width) & (width < _WIDEST)
        found = found.followed_by(ranked.first(np.where(unfinished, 0, needed)))
        asking = asking[unfinished[tokens[asking]]]
    return found


def sparsemax(ranked: Alignment) -> Alignment:
    """Each row's nearest point on the simplex (Martins and Astudillo, 2016). Rows must be sorted, best first."""
    totals = np.concatenate([[0], ranked.values.cumsum(dtype=np.float64)])
    running = totals[1:] - totals[ranked.offsets[ranked.targets]]
    support = ranked.keep(1 + (ranked.positions + 1) * ranked.values > running)
    thresholds = (support.row_sums() - 1) / np.maximum(1, support.counts)
    return support.with_values(support.values - thresholds[support.targets])
