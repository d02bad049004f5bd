"""Rows from a trained hypernetwork. It reads no text, and the model is not run."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from tokengraft.pipeline.init.fitted.respelling import respelled
from tokengraft.pipeline.init.graft import Graft, Initialized
from tokengraft.pipeline.init.hypernetwork.composing import Composing
from tokengraft.pipeline.init.hypernetwork.folder import Hypernetwork
from tokengraft.pipeline.system.progress import track

log = logging.getLogger(__name__)

_ROWS_PER_BLOCK = 2048
_MOSTLY = 0.8


@torch.no_grad()
def initialize(graft: Graft) -> Initialized:
    network, source = Hypernetwork.load(Path(str(graft.settings.init.hypernetwork))), graft.stored_rows
    network.check_tokens(graft.source)
    network.check_rows(source.input)
    if graft.copied.all() and (graft.extends or graft.settings.mode == "prune"):
        return graft.mix(graft.links["pieces"])
    composer, has_head = network.composer.to(graft.runtime.device), not (graft.as_task or graft.settings.read_only)
    if has_head:
        network.check_head(graft.stays_tied)
    graft = respelled(graft, shared_too=has_head and not graft.extends)
    words = network.word_counts()
    counts = (words.of_tokens(one) if has_head else np.zeros(len(one)) for one in (graft.target, graft.source))
    pieces = graft.links["pieces"]
    composing = Composing.of(graft, pieces.keep(pieces.sources < len(source)), ~graft.copied, *counts)
    if has_head and (unseen := (composing.counts[composing.is_new] == 0).mean()) > _MOSTLY:
        log.warning(
            "The hypernetwork's corpus lacks %.0f%% of the new tokens, so their rows may be worse than retok's; "
            "use init.method fitted, or train it on this language.",
            100 * unseen,
        )
    if graft.extends and graft.settings.keeps_old_rows:
        composing = replace(composing, is_free=composing.is_new)
    result = graft.mix(pieces, pieces if has_head else None)
    rows, new, free = result.rows, np.flatnonzero(composing.is_new), np.flatnonzero(composing.is_free & has_head)
    for ids in track(_blocks(new), "composing input rows"):
        rows.input[ids] = composing.input_rows(composer, source, ids).cpu()
    for ids in track(_blocks(free), "composing head rows"):
        head, bias = composing.head_rows(composer, source, ids, network.config["logit_scale"])
        rows.head[ids] = head.cpu()
        if rows.bias is not None and bias is not None:
            rows.bias[ids] = bias.cpu()
    return result


def _blocks(ids: np.ndarray) -> list[np.ndarray]:
    return [ids[first : first + _ROWS_PER_BLOCK] for first in range(0, len(ids), _ROWS_PER_BLOCK)]
