"""`fitted`: rows blended from every signal, with weights fitted on held-out text and no gradient through the body.

docs/fitted.md explains the method.
"""

import logging
from collections.abc import Iterator

import numpy as np
import torch

from tokengraft.pipeline.align.signal import new_or_piece
from tokengraft.pipeline.init.fitted.embeddings import Table, fit_table
from tokengraft.pipeline.init.fitted.evidence import gather_evidence, respelled
from tokengraft.pipeline.init.fitted.lm_head import Head, HeadFitter, SplitFitter
from tokengraft.pipeline.init.fitted.probe import Probe
from tokengraft.pipeline.init.fitted.signals import RowSignals
from tokengraft.pipeline.init.fitted.task_models import fit_task_rows
from tokengraft.pipeline.init.graft import Graft, Initialized
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.memory import give_back_memory
from tokengraft.pipeline.vocab.alignment import Alignment

log = logging.getLogger(__name__)

_TIED_STRENGTHS = (0.0, 0.2, 0.4, 0.8)
# The source's own choice among first pieces holds in every domain, so it gives way only to a clear gain.
_CLEARLY_BETTER = 0.98
# A smaller extension leaves most of the text in old tokens, whose rows of the head are what copies it. A chat model
# needs that more than it needs the better predictions.
_FEWEST_TO_OVERRULE = 1024
# Less has no part to hold out, and a head fitted to one sentence predicts nothing else.
_FEWEST_CHARACTERS = 100


@torch.no_grad()
def initialize(graft: Graft) -> Initialized:
    keeps_rows = graft.extends or graft.settings.tokenizer.mode == "prune"
    if keeps_rows and graft.copied.all():
        return graft.mix(graft.links["pieces"])
    if sum(map(len, graft.texts.train)) < _FEWEST_CHARACTERS:
        log.warning("The corpus is too short to fit on, so a new token's rows are its pieces' mean; give more text.")
        return graft.mix(graft.links["pieces"])
    if graft.as_task:
        return fit_task_rows(graft, graft.as_task)
    graft, stays_tied = respelled(graft, shared_too=not keeps_rows), graft.stays_tied
    if keeps_rows:
        in_play = new_or_piece(graft, graft.links["pieces"]) | ~graft.copied
        free = ~graft.copied if stays_tied or graft.settings.train.rows == "new" else in_play
    else:
        in_play = np.ones(len(graft.target), bool)
        # A chat model's markers are too rare in any sample to be fitted, and its answers end only while they work.
        free = ~(graft.copied & graft.target.special & graft.target.is_chat)
    ids, new = np.flatnonzero(in_play), np.flatnonzero(~graft.copied)
    table, head, report = _fit(graft, ids, free, SplitFitter if keeps_rows else HeadFitter, stays_tied)

    give_back_memory(cycles=True)
    # Only now, with the model gone, is there a matrix of the vocabulary's size.
    rows = graft.mix(graft.no_links(), None if stays_tied else graft.no_links()).rows
    rows.input[new], rows.head[ids] = table.rows.cpu(), head.rows.cpu()
    if rows.bias is not None and head.bias is not None:
        rows.bias[ids] = head.bias.cpu()
    return Initialized(rows, {"input": head.links if stays_tied else table.links, "head": head.links}, report)


def _fit(
    graft: Graft, ids: np.ndarray, free: np.ndarray, kind: type[HeadFitter], stays_tied: bool
) -> tuple[Table, Head, Json]:
    probe = Probe(graft, ids)
    evidence = gather_evidence(graft, probe.windows, probe.length)
    nearby: dict[int, Alignment] = {}
    fitter = kind(RowSignals(graft, evidence, "head", ids, nearby), free)
    table = fit_table(RowSignals(graft, evidence, "input", np.flatnonzero(~graft.copied), nearby), probe, fitter)
    plain = fitter.plain()
    if stays_tied:
        head, loss = _tied(table, plain, probe, fitter)
        losses = {"tied": loss}
    elif graft.settings.tokenizer.read_only:  # its head is set afterwards
        head, losses = plain, {}
    else:
        # The plain mean of pieces may do better on a handful of tokens.
        heads = {"pieces": plain, "blend": fitter.fit(table.states, probe.table)}
        losses = {name: table.states.loss(head.rows, head.bias) for name, head in heads.items()}
        head = heads[min(losses, key=losses.__getitem__)]
        must_copy = graft.source.is_chat and 0 < graft.added < _FEWEST_TO_OVERRULE
        if kind is SplitFitter and not must_copy:
            # In a language that the source hardly knows, the corpus also chooses first pieces better.
            best = min(losses.values())
            freer = SplitFitter(fitter.side, free, across=True).fit(table.states, probe.table)
            losses["across families"] = table.states.loss(freer.rows, freer.bias)
            head = freer if losses["across families"] < _CLEARLY_BETTER * best else head
    report = {
        "held_out_tokens": evidence.windows.size,
        "input_weights": table.report,
        "head_weights": head.report,
        "at_source_level": head.at_source_level or (stays_tied and head.bias is None),
        "held_out_nats_per_token": {name: round(loss, 3) for name, loss in losses.items()},
    }
    return table, head, report


def _tied(table: Table, plain: Head, probe: Probe, fitter: HeadFitter) -> tuple[Head, float]:
    """One matrix for both sides. Levels folded into it disturb the input too, so they go in only as far as helps."""
    ids, evidence = fitter.side.ids, fitter.side.evidence
    windows = np.arange(max(1, len(evidence.windows) // 4))
    raced = fitter.side.own.clone()
    raced[~fitter.side.graft.copied[ids]] = table.rows

    def candidates() -> Iterator[Head]:
        # The race was won under a head of its own, so its winner may make a poor head. The pieces' mean never does.
        for rows, links in ((plain.rows, plain.links), (raced, table.links)):
            probe.set_rows(ids, rows)
            states = (
                table.states
                if rows is raced
                else probe.states(evidence, np.arange(len(evidence.windows)), "tying rows")
            )
            levelled = fitter.fit_signals(states, {}, fixed=rows)
            change = levelled.rows - rows
            if fitter.free.all() and not states.remainder.numel():
                change -= fitter.rates @ change  # a level that all tokens share changes no probability
            for strength in _TIED_STRENGTHS if levelled.bias is None else (0.0,):
                yield Head(rows + strength * change, levelled.bias, links, levelled.report, levelled.at_source_level)

    def judged(head: Head) -> tuple[Head, float]:
        probe.set_rows(ids, head.rows)
        return head, probe.states(evidence, windows, "tying rows").loss(head.rows, head.bias)

    return min(map(judged, candidates()), key=lambda candidate: candidate[1])
