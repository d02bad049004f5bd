"""`fitted`: rows blended from every signal, with weights fitted on held-out text and no gradient through the body.

docs/fitted.md explains the method.
"""

import numpy as np
import torch

from tokengraft.pipeline.checkpoint.rows import Rows
from tokengraft.pipeline.init.fitted.evidence import gather_evidence
from tokengraft.pipeline.init.fitted.head_rows import Head, HeadFitter
from tokengraft.pipeline.init.fitted.input_rows import Table, fit_table
from tokengraft.pipeline.init.fitted.probe import Probe
from tokengraft.pipeline.init.fitted.signals import Side
from tokengraft.pipeline.init.graft import Graft, Initialized
from tokengraft.pipeline.progress import track

_ROUNDS = 2
_TIED_PULLS = (0.0, 0.4)


@torch.no_grad()
def initialize(graft: Graft) -> Initialized:
    free = _free_tokens(graft)
    if not free.any():
        return graft.mix(graft.links["pieces"])
    probe = Probe(graft)
    evidence = gather_evidence(graft, probe.windows, probe.length)
    fitter = HeadFitter(Side(graft, evidence, "head"), free)
    table = fit_table(Side(graft, evidence, "input"), probe, fitter)
    head, losses = _best_head(fitter, table)
    report = {"held_out_tokens": evidence.windows.size, "input_weights": table.report, "head_weights": head.report}
    rows = Rows(table.rows, head.rows, head.bias)
    if graft.stored_rows.tied and not graft.workflow.init.untie:
        rows, losses["tied"] = _tied(table, head, probe, fitter)
    weights = {"input": table.links, "head": table.links if rows.tied else head.links}
    report["held_out_nats_per_token"] = {name: round(loss, 3) for name, loss in losses.items()}
    return Initialized(rows.map(torch.Tensor.cpu), weights, report)


def _free_tokens(graft: Graft) -> np.ndarray:
    """Whose head rows may change. A shared token's must, where it stands in for tokens that are gone.

    `extend` and `prune` promise the old rows as they were, and so does a vocabulary that drops nothing.
    """
    drops_nothing = np.isin(np.flatnonzero(graft.source.lengths), graft.shared).all()
    keeps_rows = drops_nothing or graft.workflow.tokenizer.mode in ("extend", "prune")
    return ~graft.copied if keeps_rows else np.ones(len(graft.target), bool)


def _best_head(fitter: HeadFitter, table: Table) -> tuple[Head, dict[str, float]]:
    """The fitted blend, unless the plain mean of pieces does better, as it may on a handful of tokens."""
    graft, states = fitter.side.graft, table.states
    plain = graft.mix(graft.links["pieces"])
    rows = plain.rows.map(lambda part: part.to(fitter.side.device))
    heads = {"pieces": Head(rows.head, rows.bias, plain.weights["head"], {})}
    for name in track(["blend"], "fitting the head"):
        heads[name] = fitter.fit(states, table.rows, _ROUNDS)
    losses = {name: states.loss(head.rows, head.bias) for name, head in heads.items()}
    return heads["blend" if losses["blend"] < losses["pieces"] else "pieces"], losses


def _tied(table: Table, head: Head, probe: Probe, fitter: HeadFitter) -> tuple[Rows, float]:
    """One matrix for both sides: new tokens' input rows, pulled toward their head rows if that helps, and levelled."""
    new = torch.from_numpy(~fitter.side.graft.copied).to(table.rows.device)[:, None]
    windows = fitter.side.evidence.windows
    windows = windows[: max(1, len(windows) // 3)]
    candidates = []
    for pull in _TIED_PULLS:
        rows = table.rows + pull * new * (head.rows - table.rows)
        states = probe.states(rows, windows, "tying rows") if pull else table.states
        levelled = fitter.fit_signals(states, {}, _ROUNDS, fixed=rows)
        loss = probe.states(levelled.rows, windows, "tying rows").loss(levelled.rows, levelled.bias)
        candidates.append((Rows(levelled.rows, levelled.rows, levelled.bias), loss))
    return min(candidates, key=lambda candidate: candidate[1])
