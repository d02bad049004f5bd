"""The new tokens' embeddings: a few blends of their pieces, contexts and early states, raced on held-out text."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import PreTrainedModel

from tokengraft.pipeline.init.fitted.probe import HeldOutStates, Probe, Read
from tokengraft.pipeline.init.fitted.signals import Estimator, Guess
from tokengraft.pipeline.model.adapters.language import language_adapter
from tokengraft.pipeline.model.blocks import early_depth, hidden_states
from tokengraft.pipeline.model.loading import context_limit
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.alignment import Alignment

Blend = dict[str, float]

# The better the source knows the language, the more it assembles. A masked model assembles nothing.
_CAUSAL_BLENDS = [
    {"pieces": 0.45, "assembled": 1.6, "contexts": 0.7},
    {"pieces": 0.6, "assembled": 0.8, "contexts": 0.8},
    {"pieces": 0.8, "contexts": 1.1},
]
_MASKED_BLENDS = [{"pieces": 1.0}, {"pieces": 0.9, "contexts": 0.6}, {"pieces": 0.8, "contexts": 1.1}]
# Each heat of the race reads this share of the held-out windows, and keeps this many blends.
_HEATS = ((1 / 12, 2), (1 / 4, 1))
_ANCHORS = 4096
# A residual stream still holds its input, so the states also count as they are.
_UNMAPPED = 0.08
_TOKENS_PER_BATCH = 768


@dataclass(frozen=True)
class NewEmbeddings:
    vectors: Tensor
    """A row for each of the estimator's `ids`."""
    mixture: Alignment
    blend: Blend
    done: list[Read]
    """The held-out windows that the race has read with them."""


def estimate_embeddings(estimator: Estimator, model: PreTrainedModel) -> dict[str, Guess]:
    """`model` must still have the source's embeddings."""
    estimates = {
        "pieces": estimator.mixture(estimator.weighted_pieces(first=0.25, last=0.4, each=0.35)),
        "contexts": estimator.contexts(),
    }
    if len(estimator.ids) and language_adapter(model).generates:
        estimates["assembled"] = _assembled(estimator, model)
    return estimates | estimator.optional()


def race_blends(
    estimator: Estimator, estimates: dict[str, Guess], probe: Probe, loss: Callable[[HeldOutStates], float]
) -> NewEmbeddings:
    blends = list(_CAUSAL_BLENDS if "assembled" in estimates else _MASKED_BLENDS)
    for name in (name for name in estimates if name not in _CAUSAL_BLENDS[0]):
        blends += [{name: 1.0}, *({"pieces": pieces, "contexts": 0.3, name: 1.1 - pieces} for pieces in (0.3, 0.6))]

    def vectors(blend: Blend) -> Tensor:
        return estimator.centre + sum(share * estimates[name]() for name, share in blend.items())

    ids = estimator.ids
    racing: list[tuple[Blend, list[Read]]] = [(blend, []) for blend in blends]
    for share, kept in _HEATS if len(ids) else ():
        tried = [loss(probe.states(ids, vectors(blend), "trying embeddings", share, done)) for blend, done in racing]
        racing = [racing[i] for i in np.argsort(tried, kind="stable")[:kept]]
    best, done = racing[0]
    mixtures = (share * one for name, share in best.items() if (one := estimates[name].mixture) is not None)
    mixture = estimator.for_all_tokens(sum(mixtures, 0 * estimator.first_piece.matrix()))
    return NewEmbeddings(vectors(best), mixture, best, done)


def _assembled(estimator: Estimator, model: PreTrainedModel) -> Guess:
    """The early blocks turn a word's pieces into much the state that one token for it would have (Kaplan et al., 2025).

    So the map from shared tokens' states back to their embeddings also gives one for a token that the source lacks.
    """
    graft, counts = estimator.graft, estimator.evidence.counts
    anchors = np.flatnonzero(graft.anchors)
    anchors = anchors[np.argsort(-counts[anchors], kind="stable")[:_ANCHORS]]
    read, trust = np.union1d(anchors, estimator.ids), np.isin(np.arange(len(counts)), anchors)
    pieces = estimator.pieces.keep(estimator.pieces.sources < len(graft.stored_rows)).of_rows(read)
    by_depth = normalize(_last_piece_states(model, graft.source.start, pieces), dim=2)

    def mapped(states: Tensor) -> Tensor:
        fit = estimator.regression(lambda ids: states[read.searchsorted(ids)].to(estimator.device), trust, ridge=1.0)
        return fit(estimator.ids)

    vectors = (mapped(by_depth[1]) + mapped(by_depth[2])) / 2
    if len(anchors) and by_depth.shape[2] == vectors.shape[1]:
        own = by_depth[:, read.searchsorted(estimator.ids)].to(estimator.device)
        size = (estimator.source_vectors(anchors) - estimator.centre).norm(dim=1).median()
        vectors += _UNMAPPED * size * normalize(own - own.mean(1, keepdim=True), dim=2).sum(0)
    return Guess(lambda: vectors)


def _last_piece_states(model: PreTrainedModel, start: int, pieces: Alignment) -> Tensor:
    """Three early depths × tokens × width. Each token is read alone, or as the beginning of a longer one."""
    deepest, longest = early_depth(model), context_limit(model) - 1
    spellings = [tuple(ids[-longest:].tolist()) for ids in np.split(pieces.sources, pieces.offsets[1:-1])]
    hosts = {ids[:end]: ids for ids in sorted(spellings, key=len) for end in range(1, len(ids) + 1)}
    guests: dict[tuple[int, ...], list[int]] = {}
    for token in np.flatnonzero(pieces.counts).tolist():
        guests.setdefault(hosts[spellings[token]], []).append(token)
    batches = []
    for length, group in groupby(sorted(guests, key=len), len):
        alike, size = list(group), max(1, _TOKENS_PER_BATCH // (length + 1))
        batches += [alike[first : first + size] for first in range(0, len(alike), size)]

    depths = min(2, deepest), (deepest + 1) // 2, deepest
    states = torch.zeros(len(depths), len(spellings), model.config.get_text_config().hidden_size)
    for batch in track(batches, "reading new tokens"):
        found = hidden_states(model, torch.tensor([(start, *host) for host in batch]).to(model.device), depths)
        tokens, lines = np.array([(token, i) for i, host in enumerate(batch) for token in guests[host]]).T
        ends = pieces.counts[tokens].clip(max=longest)
        states[:, tokens] = torch.stack([found[depth][lines, ends].to("cpu", torch.float32) for depth in depths])
    return states
