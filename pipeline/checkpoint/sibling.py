"""One adaptation for many fine-tunes: result = adapted + (sibling - source), with embeddings carried through pieces."""

import math
from pathlib import Path

import numpy as np
import torch
from tokenizers import AddedToken, Tokenizer
from torch import Tensor

from tokengraft.pipeline.checkpoint.architecture import pad_relative_positions, shifted
from tokengraft.pipeline.checkpoint.embeddings import Embeddings, weighted_rows
from tokengraft.pipeline.checkpoint.layout import Layout, StoredTensor, check_model, read_layout
from tokengraft.pipeline.checkpoint.surgery import write_grafted
from tokengraft.pipeline.checkpoint.token_ids import stop_ids
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.vocab.chat import template_markers
from tokengraft.pipeline.vocab.files import load_vocabulary
from tokengraft.pipeline.vocab.shared import pieces_in
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# Fine-tuning leaves the embeddings pointing as they did; separate pretraining runs share no directions.
_LEAST_SIMILARITY = 0.5
_COMPARED_ROWS = 4096


def write_sibling(
    source_folder: Path,
    adapted_folder: Path,
    sibling_folder: Path,
    out: Path,
    multiple: int = 1,
    at_source_level: bool = True,
) -> Json:
    """The sibling, a fine-tune of the source, with the vocabulary that the source was adapted to.

    Its vocabulary is padded to a multiple of `multiple`. `at_source_level` is from the initializer's report.
    """
    check_model(sibling_folder)
    folders = (source_folder, adapted_folder, sibling_folder)
    source, adapted, sibling = map(read_layout, folders)
    old, new, own = map(load_vocabulary, folders)
    similarity = _check_related(source, sibling, old, own)
    markers = _markers(old, new, own, sibling_folder)
    if markers and not at_source_level:
        raise InputError(
            "This run moved the model's logits, so the sibling's chat markers would come too often or never; "
            "adapt a run of mode extend, or transplant the sibling itself."
        )
    target = _with_markers(new, own, markers)
    carried, tuned = _carried(source, adapted, sibling, old, new).padded(len(target)), sibling.stored_rows()
    embedded = [i for i in markers if i < len(tuned)]
    places = [target.tokenizer.token_to_id(own.names[i]) for i in embedded]
    for part, tuned_part in ((carried.head, tuned.head), (carried.input, tuned.input), (carried.bias, tuned.bias)):
        if part is not None and tuned_part is not None:
            part[places] = tuned_part[embedded].float()
    source_backbone, adapted_backbone, changed = _backbone(source), _backbone(adapted), set()
    positions = f"{pad_relative_positions(source.model)}.weight"

    def add_adaptation(name: str, tensor: Tensor) -> Tensor:
        name = _modern(name)
        if name not in source_backbone or name not in adapted_backbone:
            return tensor
        before, after = source_backbone[name].load(), adapted_backbone[name].load()
        if name == positions:
            after = shifted(after, len(before) - len(after))
        if torch.equal(before, after):
            return tensor
        changed.add(name)
        return tensor.float() + (after.float() - before.float())

    size = math.ceil(max(len(target), adapted.stored[adapted.input].shape[0]) / multiple) * multiple
    write_grafted(sibling_folder, own, target, carried.padded(size), out, add_adaptation)
    return {
        "tokens": len(target),
        "markers_kept": [own.names[i] for i in markers],
        "markers_added": target.names[len(new) :],
        "body_tensors_adapted": len(changed),
        "embedding_similarity": round(similarity, 4),
    }


def _modern(name: str) -> str:
    """A BERT and its fine-tune may differ in what they call a LayerNorm's parameters."""
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def _backbone(layout: Layout) -> dict[str, StoredTensor]:
    return {_modern(name): part for name, part in layout.backbone().items()}


def _check_related(source: Layout, sibling: Layout, old: Vocabulary, own: Vocabulary) -> float:
    def refuse(reason: str) -> InputError:
        return InputError(f"{sibling.folder} is no fine-tune of the run's source: {reason}; name one that is.")

    if (kind := sibling.model.config.model_type) != source.model.config.model_type:
        raise refuse(f"it is a {kind} model, not {source.model.config.model_type}")
    stored = _backbone(sibling)
    parameters = source.as_stored(dict(source.model.named_parameters()))
    for name, part in _backbone(source).items():
        if part.name in parameters and (name not in stored or stored[name].shape != part.shape):
            raise refuse(f"it has no {name} of shape {part.shape}")
    if len(list(sibling.model.parameters())) + sibling.tied > len(list(source.model.parameters())) + source.tied:
        raise refuse("it has more layers")
    ordinary = np.setdiff1d(np.arange(len(old)), list(old.added))
    if len(own) <= ordinary[-1] or any(own.tokens[i] != old.tokens[i] for i in ordinary):
        raise refuse("its tokenizer has other tokens")
    tables = source.stored_rows().input, sibling.stored_rows().input
    sample = ordinary[ordinary < min(map(len, tables))][:: max(1, len(ordinary) // _COMPARED_ROWS)]
    similarity = float(torch.cosine_similarity(tables[0][sample].float(), tables[1][sample].float()).median())
    if similarity < _LEAST_SIMILARITY:
        raise refuse(f"its embeddings are unrelated (cosine {similarity:.2f})")
    return similarity


def _markers(old: Vocabulary, new: Vocabulary, own: Vocabulary, folder: Path) -> list[int]:
    """The sibling's tokens that the adaptation has no embedding for: new ones, new roles, and those of its chats."""
    used = {*own.roles.values(), *stop_ids(folder)}
    written = template_markers(own)
    return [
        i
        for i, name in ((i, own.names[i]) for i in sorted(own.added))
        if old.tokenizer.token_to_id(name) != i
        or (i not in old.roles.values() and (i in used or name in written))
        or (name in written and new.tokenizer.token_to_id(name) is None)
    ]


def _with_markers(new: Vocabulary, own: Vocabulary, markers: list[int]) -> Vocabulary:
    """The adapted tokenizer, with every id as it is, and with the sibling's markers, roles and template."""
    tokenizer = Tokenizer.from_str(new.tokenizer.to_str())
    written = template_markers(own)
    for i in sorted({*markers, *(i for i in own.added if own.names[i] in written)}):
        tokenizer.add_tokens([AddedToken(**{key: value for key, value in own.added[i].items() if key != "id"})])
    roles = {role: new.names[i] for role, i in new.roles.items()}
    roles |= {role: own.names[i] for role, i in own.roles.items() if tokenizer.token_to_id(own.names[i]) is not None}
    return Vocabulary(tokenizer.to_str(), roles, new.options | own.options)


def _carried(source: Layout, adapted: Layout, sibling: Layout, old: Vocabulary, new: Vocabulary) -> Embeddings:
    """The adapted embeddings, each moved as the sibling moved its pieces on average."""
    before, after, base = source.stored_rows(), sibling.stored_rows(), adapted.rows().fitted_to(len(new))
    pieces = pieces_in(old, new)
    pieces = pieces.keep(pieces.sources < min(len(before), len(after))).normalized()

    def moved(part: Tensor, start: Tensor, end: Tensor) -> Tensor:
        return weighted_rows(pieces, end).sub_(weighted_rows(pieces, start)).add_(part)

    table = moved(base.input, before.input, after.input)
    head = table if base.tied and after.tied else moved(base.head, before.head, after.head)
    if base.bias is None or before.bias is None or after.bias is None:
        return Embeddings(table, head)
    return Embeddings(table, head, moved(base.bias, before.bias, after.bias))
