"""The input rows: each signal alone and a few blends, raced on held-out text by forward passes."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from tokengraft.pipeline.init.fitted.lm_head import HeadFitter
from tokengraft.pipeline.init.fitted.probe import Probe, States
from tokengraft.pipeline.init.fitted.signals import RowSignals, assembled
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.vocab.alignment import Alignment

Blend = dict[str, float]

_BLENDS: list[Blend] = [
    {"pieces": 0.9, "contexts": 0.6},
    {"pieces": 0.8, "contexts": 1.1},
    {"pieces": 0.4, "contexts": 0.9},
]
_ASSEMBLED_BLENDS: list[Blend] = [
    {"pieces": 0.45, "assembled": 1.6, "contexts": 0.7},
    {"pieces": 0.6, "assembled": 0.8, "contexts": 0.8},
]
# Each heat reads this share of the held-out windows, and keeps this many blends.
_HEATS = ((1 / 12, 2), (1 / 4, 1))
_ENOUGH_NEW_TOKENS = 16


@dataclass(frozen=True)
class Table:
    rows: Tensor
    """One for each of the side's `ids`."""
    states: States
    """On all the held-out windows."""
    links: Alignment
    report: Json


def fit_table(side: RowSignals, probe: Probe, fitter: HeadFitter) -> Table:
    """The side's tokens are the new ones. Shared tokens keep their rows."""
    signals = {
        "pieces": side.mixture(side.pieces_weighted(first=0.25, last=0.4, each=0.35)),
        "contexts": side.contexts(),
    }
    others = side.donor() | side.linked()
    signals |= others
    blends = [{name: 1.0} for name in signals] + _BLENDS
    blends += [{"pieces": pieces, "contexts": 0.3, name: 1.1 - pieces} for name in others for pieces in (0.3, 0.6)]
    if len(side.ids) and probe.kind.generates:
        signals["assembled"] = assembled(side, probe.model)
        blends += _ASSEMBLED_BLENDS
    evidence = side.evidence
    # The race is run on the first windows, so those should be the ones that tell blends apart.
    windows = np.argsort(-_distinct_new_tokens(evidence.windows, side.graft.copied), kind="stable")

    def rows(blend: Blend) -> Tensor:
        return side.centre + sum(weight * signals[name]() for name, weight in blend.items())

    racing = list(range(len(blends) if len(side.ids) else 1))
    states: dict[int, States] = {}
    read, losses, judge = 0, {}, None

    def read_on(i: int, end: int, activity: str) -> None:
        probe.set_rows(side.ids, rows(blends[i]))
        if end > read:
            more = probe.states(evidence, windows[read:end], activity)
            states[i] = states[i] + more if i in states else more

    for share, kept in _HEATS:
        if len(racing) > kept:
            end = max(1, round(share * len(windows)))
            for i in racing:
                read_on(i, end, "trying input rows")
                judge = judge or fitter.judge(states[i])
                losses[i] = judge(states[i])
            racing, read = sorted(racing, key=losses.__getitem__)[:kept], end
    best = racing[0]
    read_on(best, len(windows), "reading held-out text")
    mixed = [(weight, signals[name].links) for name, weight in blends[best].items()]
    matrix = sum(
        (weight * links.matrix() for weight, links in mixed if links),
        sp.csr_array((len(side.ids), len(side.graft.source))),
    )
    return Table(rows(blends[best]), states[best], side.links_of(matrix), blends[best])


def _distinct_new_tokens(windows: np.ndarray, copied: np.ndarray) -> np.ndarray:
    """In each window, up to as many as are enough; beyond that the windows keep their random order."""
    ordered = np.sort(windows, 1)
    return ((np.diff(ordered, prepend=-1) != 0) & ~copied[ordered]).sum(1).clip(max=_ENOUGH_NEW_TOKENS)
