"""Tokens that are read and never written: the source's head, with rows for them that no sampler will choose."""

from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from tokengraft.pipeline.checkpoint.rows import Rows, weighted_rows
from tokengraft.pipeline.init.graft import Graft, Initialized
from tokengraft.pipeline.model.head import OutputHead
from tokengraft.pipeline.model.loading import context_limit, final_hidden
from tokengraft.pipeline.model.logits import LogitRule
from tokengraft.pipeline.system.memory import give_back_memory
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.teacher.surprisal import sample_passages

# In nats: how unlikely a new token is made after every state that is tried.
_DEPTH = 30.0
_RIDGE = 0.01
_SILENT_BIAS = -1e4
_STATES = 1024
_RANDOM_BATCHES, _RANDOM_WINDOWS, _RANDOM_LENGTH = 6, 32, 16


@torch.no_grad()
def silent_row(graft: Graft) -> Tensor:
    """A head with a bias needs no more than that."""
    if graft.stored_rows.bias is not None:
        return graft.mean_rows().head[0]
    mean, (states, totals) = graft.mean_rows().head[0], _read(graft)
    give_back_memory(cycles=True)
    # The mean row is never the likeliest, after any state. So it is moved no further than these states ask.
    return mean + _least_change(states, states @ mean - totals + _DEPTH)


def with_silent_head(result: Initialized, graft: Graft, silent: Tensor) -> Initialized:
    own, stored, is_new = graft.usable(graft.no_links()), graft.stored_rows, torch.from_numpy(~graft.copied)
    bias = None if stored.bias is None else weighted_rows(own, stored.bias).masked_fill_(is_new, _SILENT_BIAS)
    head = weighted_rows(own, stored.head)
    head[is_new] = silent
    return replace(result, rows=Rows(result.rows.input, head, bias), weights=result.weights | {"head": own})


def _read(graft: Graft) -> tuple[Tensor, Tensor]:
    """Last states, scaled, and the log of their softmax's sum. Random tokens stand for text of every other kind."""
    model, source, draw = graft.load_model(), graft.source, np.random.default_rng(graft.settings.seed)
    texts = [sample_passages(model, source, part, _STATES // 2) for part in (graft.texts.train, graft.texts.retain)]
    shape = _RANDOM_BATCHES, _RANDOM_WINDOWS, min(_RANDOM_LENGTH, context_limit(model))
    batches = [np.append(source.start, ids)[None] for ids in source.encode([*texts[0], *texts[1]])]
    batches += list(draw.choice(np.flatnonzero(graft.trained), shape))
    states = torch.cat(
        [
            final_hidden(model, input_ids=torch.from_numpy(ids).to(model.device)).flatten(0, 1)
            for ids in track(batches, "silencing new tokens")
        ]
    )
    totals = torch.cat([logits.logsumexp(1) for _, logits in OutputHead(model).logits(states)])
    return states.float().cpu() * LogitRule.of(model).scale, totals.cpu()


def _least_change(states: Tensor, excess: Tensor) -> Tensor:
    """To a row, that lowers its logit at each state by at least the excess there."""
    size = float(states.norm(dim=1).median())
    unit, wanted = states.double().numpy() / size, excess.double().numpy()

    def cost(change: np.ndarray) -> tuple[float, np.ndarray]:
        left = (wanted + unit @ change).clip(min=0)
        return left @ left + _RIDGE * change @ change, 2 * (left @ unit + _RIDGE * change)

    found = minimize(cost, np.zeros(unit.shape[1]), jac=True, method="L-BFGS-B", options={"maxiter": 500})
    return torch.from_numpy(found.x / size).float()
