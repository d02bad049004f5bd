"""A task model's new embeddings: the blend of pieces that keeps its outputs on held-out text nearest the source's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.align.signal import Families
from tokengraft.pipeline.checkpoint.architecture import move_pad
from tokengraft.pipeline.checkpoint.embeddings import Embeddings, install_rows, weighted_rows
from tokengraft.pipeline.checkpoint.token_ids import TokenIds, update_configs
from tokengraft.pipeline.data.token_files import spread_sentences
from tokengraft.pipeline.init.graft import Graft, Initialized
from tokengraft.pipeline.model.adapters.task import Input, TaskAdapter, by_length
from tokengraft.pipeline.model.lm_head import constant_direction, fold_bias
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_SENTENCES = 32


def fit_task_embeddings(graft: Graft, as_task: Callable[[PreTrainedModel, Vocabulary], TaskAdapter]) -> Initialized:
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
    """A mean of vectors is shorter than they are, so each blend is also tried at the length of an unrelated sum."""
    lengths, places = graft.source.lengths[pieces.sources].clip(min=1), pieces.positions
    for name, weights in (("mean", np.ones(len(places))), ("by length", lengths), ("first", lengths * 0.5**places)):
        blend = pieces.with_values(weights).normalized()
        yield name, blend
        norms = np.sqrt(blend.with_values(blend.values**2).row_sums())
        yield f"{name}, lengthened", blend.with_values(blend.values / norms[blend.targets])


def _head_splitter(
    graft: Graft, pieces: Alignment, source: TaskAdapter, batches: Sequence[Sequence[Input]]
) -> Callable[[Embeddings], Embeddings]:
    """A new token is generated where its first piece was, as often as the corpus has it there.

    The first piece keeps its weights, so greedy decoding gives what the source would.
    """
    states: list[Tensor] = []
    with source.model.get_output_embeddings().register_forward_pre_hook(lambda _, given: states.append(given[0])):
        for inputs in batches:
            source.read(inputs)
    constant = constant_direction(torch.cat([part.flatten(0, 1) for part in states]).float().cpu())
    new, stored = np.flatnonzero(graft.new & (pieces.counts > 0)), graft.stored_rows
    counts = np.bincount(graft.target.stream(graft.texts.train), minlength=len(graft.target)) + 0.5
    shares = Families.of(pieces, torch.from_numpy(counts)).shares[new].log().clamp(max=-0.1).float()
    firsts = pieces.first(1).of_rows(new)

    def split(result: Embeddings) -> Embeddings:
        if not result.tied:
            weight = weighted_rows(firsts, stored.head)
            result.head[new] = fold_bias(weight, shares, constant) if result.bias is None else weight
        if result.bias is not None and stored.bias is not None:
            result.bias[new] = weighted_rows(firsts, stored.bias) + shares
        return result

    return split
