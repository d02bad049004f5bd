"""Orthogonal matching pursuit: spell the donor's row from its shared rows, then use that recipe on the source's."""

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.align.search import best_keys
from tokengraft.pipeline.init.graft import Graft, Initialized
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.links import Links

_VALUES_PER_BATCH = 1 << 25
_SHORTLIST = 128
_STEPS_PER_SEARCH = 8
_NEGLIGIBLE = 1e-5


def initialize(graft: Graft) -> Initialized:
    donor = graft.donor
    if donor is None:
        raise InputError("Method omp needs a donor; adopt the tokenizer of a model that has weights (tokenizer.from).")
    if not graft.anchors.any():
        raise InputError("Method omp needs tokens that both tokenizers have, and these share none; choose another.")
    head_differs = not graft.stored_rows.tied and not donor.tied
    weights = _weights(graft, donor.input)
    return graft.mix(weights, _weights(graft, donor.head) if head_differs else None, normalize=False)


def _weights(graft: Graft, table: Tensor) -> Links:
    settings, device = graft.settings.init.omp, graft.runtime.device
    anchors, wanted = np.flatnonzero(graft.anchors), np.flatnonzero(~graft.copied)
    atoms = table[anchors].to(device, torch.float32)
    steps = min(settings.anchors, *atoms.shape)
    chosen, coefficients = torch.empty(len(wanted), steps, dtype=torch.long), torch.empty(len(wanted), steps)
    batch_size = max(1, min(512, _VALUES_PER_BATCH // (max(steps, _SHORTLIST) * atoms.shape[1])))
    for start in track(range(0, len(wanted), batch_size), "matching pursuit"):
        batch = slice(start, start + batch_size)
        chosen[batch], coefficients[batch] = pursue(table[wanted[batch]].to(atoms), atoms, steps, settings.exact)
    return Links.from_table(wanted, graft.shared[anchors][chosen.numpy()], coefficients.numpy(), graft.shape)


def pursue(goals: Tensor, atoms: Tensor, steps: int, exact: bool) -> tuple[Tensor, Tensor]:
    """For each goal, the atoms chosen and their least-squares coefficients, by an incremental QR factorization.

    Searching all atoms is nearly the whole cost. The first steps change the residual most, so after them a search is
    made only now and then, and the steps between choose from its best results.
    """
    each = torch.arange(len(goals), device=goals.device)
    residuals, floor = goals.clone(), _NEGLIGIBLE * goals.norm(dim=1)
    chosen = each.new_zeros(len(goals), steps)
    basis = goals.new_zeros(len(goals), steps, goals.shape[1])
    triangle, projections = goals.new_zeros(len(goals), steps, steps), goals.new_zeros(len(goals), steps)
    width = 1 if exact else min(_SHORTLIST, len(atoms))
    listed = goals.new_empty(len(goals), width, goals.shape[1])
    for step in range(steps):
        # The residual is orthogonal to every atom in use, so those score nothing and need no mask.
        if exact or step in (1, 2, 4) or step % _STEPS_PER_SEARCH == 0:
            _, shortlist = best_keys(residuals, atoms, width, absolute=True)
            torch.index_select(atoms, 0, shortlist.flatten(), out=listed.flatten(0, 1))
        scores, best = (residuals[:, None] @ listed.mT)[:, 0].abs().max(1)
        chosen[:, step], atom = shortlist[each, best], listed[each, best]

        overlaps = atom[:, None] @ basis[:, :step].mT
        fresh = atom - (overlaps @ basis[:, :step])[:, 0]
        length, size = fresh.norm(dim=1), atom.norm(dim=1)
        # Once a goal is met, or no atom adds a direction, further steps get a coefficient of zero.
        useful = (scores > floor * size) & (length > _NEGLIGIBLE * size)
        triangle[:, :step, step], triangle[:, step, step] = overlaps[:, 0], length.where(useful, 1)
        basis[:, step] = fresh * (useful / triangle[:, step, step])[:, None]
        projections[:, step] = (basis[:, step] * residuals).sum(1)
        residuals -= projections[:, step, None] * basis[:, step]
    return chosen, torch.linalg.solve_triangular(triangle, projections[..., None], upper=True)[..., 0]
