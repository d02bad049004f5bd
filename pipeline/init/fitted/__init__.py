"""`fitted`: rows blended from every signal, with weights fitted on held-out text and no gradient through the body.

docs/fitted.md explains the method.
"""

from collections.abc import Iterator

import numpy as np
import torch

from tokengraft.pipeline.align.links import Links
from tokengraft.pipeline.checkpoint.rows import Rows
from tokengraft.pipeline.init.fitted.evidence import gather_evidence
from tokengraft.pipeline.init.fitted.head_rows import Head, HeadFitter
from tokengraft.pipeline.init.fitted.input_rows import Table, fit_table
from tokengraft.pipeline.init.fitted.probe import Probe
from tokengraft.pipeline.init.fitted.respelling import respelled
from tokengraft.pipeline.init.fitted.signals import Side
from tokengraft.pipeline.init.graft import Graft, Initialized

_TIED_STRENGTHS = (0.0, 0.4, 0.8)


@torch.no_grad()
def initialize(graft: Graft) -> Initialized:
    keeps_rows = _keeps_shared_rows(graft)
    # A chat model's markers are too rare in any sample to be fitted, and its answers end only while they work.
    is_marker = graft.target.special & bool(graft.target.options.get("chat_template"))
    free = ~(graft.copied & (keeps_rows | is_marker))
    if not free.any():
        return graft.mix(graft.links["pieces"])
    graft = respelled(graft, shared_too=not keeps_rows)
    probe = Probe(graft)
    evidence = gather_evidence(graft, probe.windows, probe.length)
    nearby: dict[int, Links] = {}
    fitter = HeadFitter(Side(graft, evidence, "head", nearby), free)
    table = fit_table(Side(graft, evidence, "input", nearby), probe, fitter)
    head, losses = _best_head(fitter, table)
    report = {"held_out_tokens": evidence.windows.size, "input_weights": table.report, "head_weights": head.report}
    rows = Rows(table.rows, head.rows, head.bias)
    if graft.stored_rows.tied and not graft.workflow.unties:
        rows, losses["tied"] = _tied(table, probe, fitter)
    weights = {"input": table.links, "head": table.links if rows.tied else head.links}
    report["at_source_level"] = head.at_source_level or (rows.tied and rows.bias is None)
    report["held_out_nats_per_token"] = {name: round(loss, 3) for name, loss in losses.items()}
    return Initialized(rows.map(torch.Tensor.cpu), weights, report)


def _keeps_shared_rows(graft: Graft) -> bool:
    """A shared token's head row must change where it stands in for tokens that are gone.

    `extend` and `prune` promise the old rows as they were, and so does a vocabulary that drops nothing.
    """
    drops_nothing = np.isin(np.flatnonzero(graft.source.lengths), graft.shared).all()
    return bool(drops_nothing) or graft.workflow.tokenizer.mode in ("extend", "prune")


def _best_head(fitter: HeadFitter, table: Table) -> tuple[Head, dict[str, float]]:
    """The fitted blend, unless the plain mean of pieces does better, as it may on a handful of tokens."""
    graft, states = fitter.side.graft, table.states
    plain = graft.mix(graft.links["pieces"])
    rows = plain.rows.map(lambda part: part.to(fitter.side.device))
    heads = {"pieces": Head(rows.head, rows.bias, plain.weights["head"], {})}
    heads["blend"] = fitter.fit(states, table.rows)
    losses = {name: states.loss(head.rows, head.bias) for name, head in heads.items()}
    return heads["blend" if losses["blend"] < losses["pieces"] else "pieces"], losses


def _tied(table: Table, probe: Probe, fitter: HeadFitter) -> tuple[Rows, float]:
    """One matrix for both sides. Levels folded into it disturb the input too, so they go in only as far as helps."""
    graft, states, windows = fitter.side.graft, table.states, fitter.side.evidence.windows
    plain = graft.mix(graft.links["pieces"]).rows.map(lambda part: part.to(fitter.side.device))
    levelled = fitter.fit_signals(states, {}, fixed=table.rows)
    change = levelled.rows - table.rows
    if fitter.free.all():
        change -= fitter.rates @ change  # a level that all tokens share changes no probability

    def candidates() -> Iterator[Rows]:
        yield plain
        for strength in _TIED_STRENGTHS if levelled.bias is None else (0.0,):
            rows = table.rows + strength * change
            yield Rows(rows, rows, levelled.bias)

    def judged(rows: Rows) -> tuple[Rows, float]:
        return rows, probe.states(rows.input, windows[: max(1, len(windows) // 4)], "tying rows").loss(
            rows.head, rows.bias
        )

    return min(map(judged, candidates()), key=lambda candidate: candidate[1])
