"""The source's reading of windows of target tokens, wherever both tokenizations have a boundary.

It is written and read a few windows at a time, so memory does not grow with it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from numpy.lib.format import open_memmap
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.model.blocks import early_depth, watching
from tokengraft.pipeline.model.lm_head import LMHead
from tokengraft.pipeline.model.loading import context_limit, final_hidden, map_over_devices
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.progress import parts
from tokengraft.pipeline.teacher.aligned_positions import Retokenized, Retokenizer, VocabularyProjection
from tokengraft.pipeline.teacher.surprisal import padded

# A distribution is kept as this many evenly spaced draws. Its most likely tokens alone would be too sharp.
_DRAWS = 128
_TOKENS_PER_BATCH = 768
_MATRIX = "translation.npz"


@dataclass(frozen=True)
class TeacherCache:
    """Arrays are windows × places. At a place, the window's earlier tokens have been read."""

    windows: np.ndarray
    """Training's first windows, and then a few of validation text."""
    is_retained: np.ndarray
    is_held_out: np.ndarray
    following: np.ndarray
    """The source token that comes next; -1 where the source has no boundary, and the other arrays hold nothing."""
    chance: np.ndarray
    """What the source gave that token."""
    low: np.ndarray
    """States after the lowest third of the blocks, as the bits of bf16: a few are too large for fp16."""
    final: np.ndarray
    total: np.ndarray
    """The log of the summed exponentials of the logits of the tokens that are not `changing`."""
    draws: np.ndarray
    weights: np.ndarray
    """Of the draws, given that the target has a boundary here."""
    matrix: sp.csr_array
    """See `VocabularyProjection.matrix`."""
    changing: np.ndarray
    """The target tokens whose head rows are in play: all, unless the target extends the source."""
    alone: np.ndarray
    """For each new token in order of id, what `read_alone` gives."""

    @property
    def training_windows(self) -> int:
        return int((~self.is_held_out).sum())

    def low_states(self, numbers: np.ndarray) -> Tensor:
        return torch.from_numpy(self.low[numbers]).view(torch.bfloat16)

    @classmethod
    def open(cls, folder: Path) -> "TeacherCache":
        arrays = {path.stem: np.load(path, "r") for path in folder.glob("*.npy")}
        return cls(**arrays, matrix=sp.csr_array(sp.load_npz(folder / _MATRIX)))


@torch.no_grad()
def write_reading(
    model: PreTrainedModel,
    retokenize: Retokenizer,
    translation: VocabularyProjection,
    in_total: np.ndarray,
    out: Path,
    **given: np.ndarray,
) -> Json:
    """`in_total` marks the source tokens whose head rows the result will keep.

    `given` are the arrays of a `TeacherCache` that do not come of reading the windows, and those themselves.
    """
    windows = given["windows"]
    head, depth = LMHead(model), early_depth(model)
    spelled = [readable(model, retokenize(window)) for window in windows]
    layout: dict[str, tuple[Any, ...]] = {
        "following": (np.int32,),
        "chance": (np.float32,),
        "low": (np.int16, model.config.get_text_config().hidden_size),
        "final": (np.float16, head.weight.shape[1]),
        "total": (np.float32,),
        "draws": (np.int32, _DRAWS),
        "weights": (np.float16, _DRAWS),
    }
    arrays = {
        name: open_memmap(out / f"{name}.npy", "w+", kind, (*windows.shape, *rest))
        for name, (kind, *rest) in layout.items()
    }
    arrays["following"][:] = -1
    is_kept = torch.from_numpy(in_total[: len(head.weight)]).float()
    drawn = np.zeros(len(in_total), bool)

    def read(own: PreTrainedModel, batch: np.ndarray) -> None:
        ids = padded([np.append(retokenize.source.start, spelled[i].ids) for i in batch])
        with watching(own, [depth]) as lower:
            final = final_hidden(own, input_ids=ids.to(own.device))
        starts = np.stack([np.append(0, spelled[i].ends[:-1]) for i in batch])
        row, ours = np.nonzero((starts >= 0) & (starts < np.array([[len(spelled[i].ids)] for i in batch])))
        if not len(ours):
            return
        theirs = starts[row, ours]
        previous, following = ids.numpy()[row, theirs], ids.numpy()[row, theirs + 1]
        rng = np.random.default_rng(batch[0])
        total, draws, chance = _predictions(LMHead(own), final[row, theirs], following, is_kept, rng)
        kept = translation.kept(previous.repeat(_DRAWS), draws.ravel()).reshape(draws.shape)
        found = {
            "following": following,
            "chance": chance * translation.kept(previous, following) / kept.mean(1),
            "low": lower[depth][row, theirs].to("cpu", torch.bfloat16).view(torch.int16).numpy(),
            "final": final[row, theirs].to("cpu", torch.float16).numpy(),
            "total": total,
            "draws": draws,
            "weights": kept / kept.sum(1, keepdims=True),
        }
        for name, values in found.items():
            arrays[name][batch[row], ours] = values
        drawn[draws] = True

    with parts(1)[0]:
        list(map_over_devices(model, read, _batches([len(one.ids) + 1 for one in spelled]), "reading as the teacher"))
    for name, values in given.items():
        np.save(out / f"{name}.npy", values)
    sp.save_npz(out / _MATRIX, translation.matrix(retokenize, np.flatnonzero(drawn)))
    return {
        "windows": len(windows),
        "source_tokens": sum(len(one.ids) for one in spelled),
        "shared_boundaries": round(float((arrays["following"] >= 0).mean()), 3),
    }


def readable(model: PreTrainedModel, spelled: Retokenized) -> Retokenized:
    """Up to the model's context, or to the first token that it has no row for."""
    limit, rows = context_limit(model) - 1, len(model.get_input_embeddings().weight)
    return Retokenized(spelled.ids[: min([limit, *np.flatnonzero(spelled.ids >= rows)[:1]])], spelled.ends)


def _batches(lengths: Sequence[int]) -> list[np.ndarray]:
    """Of like lengths, so that little is padding."""
    order = np.argsort(lengths, kind="stable")
    numbers = np.cumsum(np.array(lengths)[order]) // _TOKENS_PER_BATCH
    return np.split(order, np.flatnonzero(np.diff(numbers)) + 1)


def _predictions(
    head: LMHead, states: Tensor, following: np.ndarray, is_kept: Tensor, rng: np.random.Generator
) -> list[np.ndarray]:
    """A reading's `total` and `draws`, and the chance of the `following` tokens."""
    found, is_kept = [], is_kept.to(head.weight.device)
    for block, logits in head.logits(states):
        peak = logits[:, : len(is_kept)].amax(1, keepdim=True)
        chances = logits[:, : len(is_kept)].sub_(peak).exp_()
        total = (chances @ is_kept).clamp(min=1e-30).log() + peak[:, 0]
        chance = chances[np.arange(len(chances)), following[block]]
        cumulative = chances.cumsum_(1)
        marks = cumulative.new_tensor((np.arange(_DRAWS) + rng.random((len(logits), 1))) / _DRAWS)
        draws = torch.searchsorted(cumulative, marks * cumulative[:, -1:]).clamp_(max=len(is_kept) - 1)
        found.append((total, draws, chance / cumulative[:, -1]))
    return [torch.cat(column).cpu().numpy() for column in zip(*found, strict=True)]
