"""A task model's new rows: the blend of pieces under which its outputs on held-out text stay nearest the source's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.architecture import move_pad
from tokengraft.pipeline.checkpoint.embeddings import Embeddings, install_rows, weighted_rows
from tokengraft.pipeline.checkpoint.token_ids import TokenIds, update_configs
from tokengraft.pipeline.data.token_files import spread_sentences
from tokengraft.pipeline.init.graft import Graft, Initialized
from tokengraft.pipeline.model.adapters.task import Input, TaskAdapter, by_length
from tokengraft.pipeline.model.lm_head import constant_direction
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_SENTENCES = 32


def fit_task_rows(graft: Graft, as_task: Callable[[PreTrainedModel, Vocabulary], TaskAdapter]) -> Initialized:
    model, pieces = graft.load_model(), _pieces(graft)
    source = as_task(model, graft.source)
    held = source.inputs(spread_sentences(graft.texts.validation or graft.texts.train, _SENTENCES))
    batches = [source.prepared([held[i] for i in places]) for places in by_length(held)]
    wanted = list(map(source.read, batches))
    finish = _head_splitter(graft, pieces, source, batches) if model.config.is_encoder_decoder else lambda rows: rows

    def result(blend: Alignment) -> Initialized:
        mixed = graft.mix(blend, normalize=False)
        return replace(mixed, rows=finish(mixed.rows))

    blends = dict(_blends(graft, pieces))
    losses: dict[str, float] = {}
    for name in track(list(blends), "trying blends"):
        install_rows(model, rows := result(blends[name]).rows)
        if not losses:
            update_configs(model, TokenIds(graft.source, graft.target), rows)
            move_pad(model, graft.target.roles.get("pad"))
        task = as_task(model, graft.target)
        total = sum(
            task.distance(own.values, aim.values, own.is_read & aim.is_read) + own.state_distance(aim)
            for own, aim in zip(map(task.read, batches), wanted, strict=True)
        )
        losses[name] = round(float(total) / len(held), 4)
    best = min(losses, key=losses.__getitem__)
    return replace(result(blends[best]), report={"blend": best, "held_out_loss": losses})


def _pieces(graft: Graft) -> Alignment:
    """Text that the source cannot spell was its unknown token."""
    pieces = graft.links["pieces"]
    pieces = pieces.keep(graft.trained[pieces.sources])
    if (unknown := graft.source.roles.get("unk")) is None:
        return pieces
    bare = np.flatnonzero(graft.new & (pieces.counts == 0))
    return pieces.followed_by(
        Alignment.from_entries(bare, np.full(len(bare), unknown), np.ones(len(bare)), pieces.shape)
    )


def _blends(graft: Graft, pieces: Alignment) -> Iterator[tuple[str, Alignment]]:
    """A mean of rows is shorter than they are, so each blend is also tried at the length of a sum of unrelated rows."""
    lengths, places = graft.source.lengths[pieces.sources].clip(min=1), pieces.positions
    for name, weights in (("mean", np.ones(len(places))), ("by length", lengths), ("first", lengths * 0.5**places)):
        blend = pieces.with_values(weights).normalized()
        yield name, blend
        norms = np.sqrt(blend.with_values(blend.values**2).row_sums())
        yield f"{name}, lengthened", blend.with_values(blend.values / norms[blend.targets])


def _head_splitter(
    graft: Graft, pieces: Alignment, source: TaskAdapter, batches: Sequence[Sequence[Input]]
) -> Callable[[Embeddings], Embeddings]:
    """A new token is written where its first piece was, as often as the corpus has it there.

    The first piece keeps its row, so greedy decoding writes what the source would.
    """
    states: list[Tensor] = []
    with source.model.get_output_embeddings().register_forward_pre_hook(lambda _, given: states.append(given[0])):
        for inputs in batches:
            source.read(inputs)
    constant = constant_direction(torch.cat([part.flatten(0, 1) for part in states]).float().cpu())
    new = np.flatnonzero(graft.new & (pieces.counts > 0))
    firsts, counts = (
        pieces.first(1),
        np.bincount(graft.target.stream(graft.texts.train), minlength=len(graft.target)) + 0.5,
    )
    families = np.bincount(firsts.sources, counts[firsts.targets], len(graft.source))
    firsts, stored = firsts.of_rows(new), graft.stored_rows
    levels = torch.from_numpy(np.log(counts[new] / families[firsts.sources]).clip(max=-0.1)).float()

    def split(rows: Embeddings) -> Embeddings:
        if not rows.tied:
            rows.head[new] = weighted_rows(firsts, stored.head) + (
                0 if rows.bias is not None else levels[:, None] * constant
            )
        if rows.bias is not None and stored.bias is not None:
            rows.bias[new] = weighted_rows(firsts, stored.bias) + levels
        return rows

    return split
