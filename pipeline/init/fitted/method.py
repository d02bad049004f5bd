"""Embeddings and an LM head blended from cheap signals, with weights fitted on held-out text and no backward pass."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from tokengraft.pipeline.align.signal import new_or_piece
from tokengraft.pipeline.init.fitted.embeddings import NewEmbeddings, estimate_embeddings, race_blends
from tokengraft.pipeline.init.fitted.evidence import gather_evidence, respelled
from tokengraft.pipeline.init.fitted.lm_head import FittedHead, HeadFitter, SplitFitter
from tokengraft.pipeline.init.fitted.probe import Probe, held_out_tokens
from tokengraft.pipeline.init.fitted.signals import Estimator
from tokengraft.pipeline.init.fitted.task_models import fit_task_embeddings
from tokengraft.pipeline.init.fitted.translators import fit_translator_embeddings
from tokengraft.pipeline.init.graft import Graft, Initialized
from tokengraft.pipeline.model.adapters.language import language_adapter
from tokengraft.pipeline.model.loading import context_limit
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.memory import give_back_memory

log = logging.getLogger(__name__)

# Less has no part to hold out, and an LM head fitted to one sentence predicts nothing else.
_FEWEST_CHARACTERS = 100
_WINDOW_TOKENS = 128
_TIED_STRENGTHS = (0.0, 0.2, 0.4, 0.8)
_TIED_SHARE = 0.25
"""Of the held-out windows, on which each strength is tried."""


@torch.no_grad()
def initialize(graft: Graft) -> Initialized:
    keeps_old = graft.extends or graft.settings.tokenizer.mode == "prune"
    if keeps_old and graft.copied.all():
        return graft.mix(graft.links["pieces"])
    if sum(map(len, graft.texts.train)) < _FEWEST_CHARACTERS:
        log.warning("The corpus is too short to fit on, so a new token is its pieces' mean; give more text.")
        return graft.mix(graft.links["pieces"])
    if graft.languages:
        return fit_translator_embeddings(graft, graft.languages)
    if graft.as_task:
        return fit_task_embeddings(graft, graft.as_task)
    graft = respelled(graft, shared_too=not keeps_old)
    if keeps_old:
        in_play = new_or_piece(graft, graft.links["pieces"]) | ~graft.copied
        is_free = ~graft.copied if graft.stays_tied or graft.settings.train.rows == "new" else in_play
    else:
        in_play = np.ones(len(graft.target), bool)
        # A chat model's markers are too rare in any sample to be fitted, and its answers end only while they work.
        is_free = ~(graft.copied & graft.target.special & graft.target.is_chat)
    ids = np.flatnonzero(in_play & ~graft.read_only if graft.unmerge else in_play)
    new, head, report = _fit(graft, ids, is_free, SplitFitter if keeps_old else HeadFitter)

    give_back_memory(cycles=True)
    # Only now, with the model gone, is there a matrix of the vocabulary's size.
    result = graft.mix(graft.no_links(), None if graft.stays_tied else graft.no_links()).rows
    result.input[~graft.copied], result.head[ids] = new.vectors.cpu(), head.weight.cpu()
    if result.bias is not None and head.bias is not None:
        result.bias[ids] = head.bias.cpu()
    return Initialized(result, {"input": (head if graft.stays_tied else new).mixture, "head": head.mixture}, report)


def _fit(
    graft: Graft, ids: np.ndarray, is_free: np.ndarray, kind: type[HeadFitter]
) -> tuple[NewEmbeddings, FittedHead, Json]:
    model, new_ids = graft.load_model(), np.flatnonzero(~graft.copied)
    length = min(_WINDOW_TOKENS, context_limit(model) - 2)
    tokens = held_out_tokens(graft.stored_rows.head.shape[1]) * language_adapter(model).text_factor
    evidence = gather_evidence(graft, tokens // length, length)
    fitter = kind(Estimator(graft, evidence, "head", ids), is_free)
    estimator = Estimator(graft, evidence, "input", new_ids)
    estimates = estimate_embeddings(estimator, model)
    probe = Probe(graft, model, evidence, ids)
    new = race_blends(estimator, estimates, probe, fitter.rough_loss)
    if graft.stays_tied:
        head, losses = _tied(new, probe, fitter)
    elif graft.settings.tokenizer.read_only:  # whose LM head is set afterwards
        head, losses = fitter.plain(), {}
    else:
        states = probe.states(new_ids, new.vectors, "reading held-out text", done=new.done)
        embeddings = probe.embeddings
        del model, probe  # the fit needs their memory
        give_back_memory(cycles=True)
        head, losses = fitter.best(states, embeddings)
    report = {
        "held_out_tokens": evidence.windows.size,
        "input_weights": new.blend,
        "head_weights": head.report,
        "at_source_level": head.at_source_level or (graft.stays_tied and head.bias is None),
        "held_out_nats_per_token": {name: round(loss, 3) for name, loss in losses.items()},
    }
    return new, head, report


def _tied(new: NewEmbeddings, probe: Probe, fitter: HeadFitter) -> tuple[FittedHead, dict[str, float]]:
    """One matrix for both sides. A bias folded into it disturbs the input too, so it goes in only as far as helps."""
    ids, plain, blended = probe.fitted, fitter.plain(), fitter.estimator.own.clone()
    blended[~probe.graft.copied[ids]] = new.vectors

    def candidates() -> Iterator[FittedHead]:
        # A blend that makes good embeddings may make a poor LM head. The pieces' mean never does.
        for weight, mixture in ((plain.weight, plain.mixture), (blended, new.mixture)):
            states = probe.states(ids, weight, "tying the LM head")
            biased = fitter.fit(states, {}, fixed=weight)
            change = biased.weight - weight
            if fitter.is_free.all() and not states.tail.numel():
                change -= fitter.rates @ change  # a bias that all tokens share changes no probability
            for strength in _TIED_STRENGTHS if biased.bias is None else (0.0,):
                yield replace(biased, weight=weight + strength * change, mixture=mixture)

    def judged(head: FittedHead) -> tuple[FittedHead, dict[str, float]]:
        return head, {"tied": head.loss(probe.states(ids, head.weight, "tying the LM head", _TIED_SHARE))}

    return min(map(judged, candidates()), key=lambda candidate: candidate[1]["tied"])
