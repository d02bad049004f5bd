"""Tokens whose rows pretraining never shaped, after the indicators of Land and Bartolo's "Fishing for Magikarp"."""

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.checkpoint.rows import Rows
from tokengraft.pipeline.vocab.spelling import NEVER_IN_UTF8
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_BLOCK = 128
_VANISHED_NORM = 0.05
"""As a share of the median norm. Weight decay takes an input row that gets no gradient towards zero."""
_SAME_DIRECTION = 0.9
_FEWEST_UNUSED = 4
_MOST_OUTLIERS = 0.1


def under_trained(vocabulary: Vocabulary, rows: Rows) -> np.ndarray:
    """True for each token with no row, a vanished or non-finite row, or a head row like those of unused tokens."""
    count = min(len(vocabulary), len(rows))
    norms = torch.cat([block.float().norm(dim=1) for block in rows.input.detach()[:count].split(_BLOCK)]).cpu()
    flags = np.ones(len(vocabulary), bool)
    flags[:count] = (~norms.isfinite() | (norms <= _VANISHED_NORM * norms.nanmedian())).numpy()
    flags[:count] |= _like_unused(rows.head.detach(), count, _unused_ids(vocabulary, len(rows)))
    return flags


def _unused_ids(vocabulary: Vocabulary, size: int) -> list[int]:
    """Rows that no text can have trained; failing those, the reserved special tokens, which mostly are the same."""
    ids = [vocabulary.index.get(bytes([byte]), size) for byte in NEVER_IN_UTF8]
    ids = [i for i in ids if i < size]
    if len(ids) < _FEWEST_UNUSED:
        ids += [i for i in np.flatnonzero(vocabulary.special[:size]).tolist() if i not in vocabulary.roles.values()]
    return ids


def _like_unused(head: Tensor, count: int, unused: list[int]) -> np.ndarray:
    """Head rows of tokens that never occur all get the same gradient, so they end up pointing the same way."""
    nothing = np.zeros(count, bool)
    if len(unused) < _FEWEST_UNUSED:
        return nothing
    blocks = head[:count].split(_BLOCK)
    centre = torch.stack([block.float().nan_to_num(0, 0, 0).sum(0) for block in blocks]).sum(0) / count
    direction = (head[unused].float() - centre).nanmedian(0).values
    cosines = torch.cat([torch.cosine_similarity(block.float() - centre, direction[None]) for block in blocks])
    alike = (cosines > _SAME_DIRECTION).cpu().numpy()
    unused_agree = alike[unused].mean() > 0.5
    return alike if unused_agree and alike.mean() <= _MOST_OUTLIERS else nothing
