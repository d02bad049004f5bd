"""Published initializers that blend the embeddings of similar tokens."""

import logging
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.align.distributional import sparsemax
from tokengraft.pipeline.init.graft import Graft, Initialized
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_VALUES_PER_BATCH = 1 << 25
_SHORTLIST = 128
_STEPS_PER_SEARCH = 8
_NEGLIGIBLE = 1e-5


def focus(graft: Graft) -> Initialized:
    """FOCUS: a sparse blend of the shared tokens that the corpus uses most like it."""
    cosines = graft.links["usage"]
    return graft.mix(sparsemax(cosines.keep(graft.trained[cosines.sources])), otherwise=graft.random_rows())


def tokenadapt(graft: Graft) -> Initialized:
    """TokenAdapt: a token's pieces (the local estimate) blended with its neighbours in meaning (the global one)."""
    settings = graft.settings.init.tokenadapt
    local, near = _local_weights(graft), _global_weights(graft)
    share = {"local": 0.0, "global": 1.0, "hybrid": settings.global_weight}[settings.variant]
    # A token that has only one of the estimates takes it whole.
    shares = np.where(near.counts == 0, 0.0, np.where(local.counts == 0, 1.0, share))
    local = local.with_values(local.values * (1 - shares[local.targets]))
    near = near.with_values(near.values * shares[near.targets])
    return graft.mix(Alignment.from_matrix(local.matrix() + near.matrix()), otherwise=graft.random_rows())


def _local_weights(graft: Graft) -> Alignment:
    pieces = graft.links["piece_similarity"]
    pieces = pieces.keep(graft.trained[pieces.sources])
    length_share = _characters(graft.source)[pieces.sources] / _characters(graft.target)[pieces.targets]
    scores = (pieces.softmax().values + length_share) / 2
    return pieces.with_values(scores).softmax(graft.settings.init.tokenadapt.temperature)


def _global_weights(graft: Graft) -> Alignment:
    settings, nearest = graft.settings.init.tokenadapt, graft.links["neighbours"]
    ranked = nearest.followed_by(graft.links["spare_neighbours"])
    usable = (ranked.values >= settings.threshold) & graft.trained[ranked.sources]
    return ranked.keep(usable).first(nearest.counts).softmax(settings.temperature)


def _characters(vocabulary: Vocabulary) -> np.ndarray:
    """A part of a character counts as one."""
    return np.array([max(1, len(token.decode(errors="replace"))) for token in vocabulary.tokens])


def tokalign(graft: Graft) -> Initialized:
    """TokAlign: each new token takes the embedding of one source token, the one that keeps the most similar company."""
    distinct = graft.settings.align.cooccurrence.assignment == "one_to_one"
    chosen = _choose(graft, distinct)
    unmapped = np.flatnonzero(chosen < 0)
    chosen[unmapped] = _draw(graft, len(unmapped), taken=chosen if distinct else chosen[:0])
    result = graft.mix(Alignment.from_entries(np.arange(len(chosen)), chosen, np.ones(len(chosen)), graft.shape))
    return replace(result, report=result.report | {"tokens_without_evidence": len(unmapped)})


def _choose(graft: Graft, distinct: bool) -> np.ndarray:
    """Each token's source, or -1. One that was mapped to an under-trained token takes its next best."""
    mapping, spares = graft.links["cooccurrence"], graft.links["spare_cooccurrence"]
    mapping = mapping.keep(~graft.copied[mapping.targets])
    usable = graft.trained[mapping.sources]
    chosen = np.where(graft.copied, graft.shared, -1)
    chosen[mapping.targets[usable]] = mapping.sources[usable]
    free = graft.trained.copy()
    free[chosen[chosen >= 0]] &= not distinct
    for target in mapping.targets[~usable]:
        candidates, _ = spares.row(target)
        for source in candidates[free[candidates]][:1]:
            chosen[target], free[source] = source, not distinct
    return chosen


def _draw(graft: Graft, count: int, taken: np.ndarray) -> np.ndarray:
    """Random trained source tokens. While any are left, they are distinct and not among `taken`."""
    random = np.random.default_rng(graft.settings.seed)
    pool = np.flatnonzero(graft.trained & ~graft.source.special)
    unused = random.permutation(np.setdiff1d(pool, taken))[:count]
    if len(taken) and len(unused) < count:
        log.warning("The source has too few tokens for one_to_one; %d new tokens reuse one.", count - len(unused))
    return np.concatenate([unused, random.choice(pool, count - len(unused))])


def transtokenizer(graft: Graft) -> Initialized:
    """TransTokenizer: every token, a shared one too, is the blend of the source tokens that it translates."""
    translations = graft.links["translations"]
    translations = translations.keep(graft.trained[translations.sources])
    if (unknown := graft.source.roles.get("unk")) is not None:
        lost = np.flatnonzero(translations.counts == 0)
        fallback = Alignment.from_entries(lost, np.full(len(lost), unknown), np.ones(len(lost)), graft.shape)
        translations = translations.followed_by(fallback)
    return graft.mix(translations, copy_shared=graft.settings.tokenizer.mode in ("extend", "prune"))


def omp(graft: Graft) -> Initialized:
    """Orthogonal matching pursuit: the sum of shared tokens that gives the donor's embedding, taken in the source."""
    donor = graft.donor
    if donor is None:
        raise InputError("Method omp needs a donor; adopt the tokenizer of a model that has weights (tokenizer.from).")
    if not graft.anchors.any():
        raise InputError("Method omp needs tokens that both tokenizers have, and these share none; choose another.")
    head_differs = not graft.stored_rows.tied and not donor.tied
    weights = _omp_weights(graft, donor.input)
    return graft.mix(weights, _omp_weights(graft, donor.head) if head_differs else None, normalize=False)


def _omp_weights(graft: Graft, table: Tensor) -> Alignment:
    settings, device = graft.settings.init.omp, graft.runtime.device
    anchors, wanted = np.flatnonzero(graft.anchors), np.flatnonzero(~graft.copied)
    atoms = table[anchors].to(device, torch.float32)
    steps = min(settings.anchors, *atoms.shape)
    chosen, coefficients = torch.empty(len(wanted), steps, dtype=torch.long), torch.empty(len(wanted), steps)
    batch_size = max(1, min(512, _VALUES_PER_BATCH // max(len(atoms), max(steps, _SHORTLIST) * atoms.shape[1])))
    for start in track(range(0, len(wanted), batch_size), "matching pursuit"):
        batch = slice(start, start + batch_size)
        chosen[batch], coefficients[batch] = pursue(table[wanted[batch]].to(atoms), atoms, steps, settings.exact)
    return Alignment.from_table(wanted, graft.shared[anchors][chosen.numpy()], coefficients.numpy(), graft.shape)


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
            shortlist = (residuals @ atoms.T).abs_().topk(width).indices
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
