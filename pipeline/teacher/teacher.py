"""A teacher: a model that reads a student's windows in its own tokens, live or from a cache.

Either way it gives hidden states. Logits are made from them where they are needed, and only for the tokens that are.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from numpy.lib.format import open_memmap
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.embeddings import Embeddings
from tokengraft.pipeline.model.blocks import FINAL, early_depth, hidden_states, middle_depth
from tokengraft.pipeline.model.lm_head import LMHead
from tokengraft.pipeline.model.loading import context_limit, map_over_devices
from tokengraft.pipeline.system.progress import parts
from tokengraft.pipeline.teacher.aligned_positions import Retokenizer, VocabularyProjection
from tokengraft.pipeline.teacher.surprisal import padded
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_TOKENS_PER_BATCH = 768
# A few early activations are too large for fp16, and final ones need more digits than bf16 has.
_STORED_AS = {"early": torch.bfloat16, "middle": torch.bfloat16, "final": torch.float16}


class Text(Protocol):
    @property
    def windows(self) -> np.ndarray:
        """The student's tokens, which it reads after its start token."""

    @property
    def vocabulary(self) -> Vocabulary: ...


@dataclass(frozen=True)
class Targets:
    ids: np.ndarray
    """The teacher's tokens for all windows, end to end, each window's after the start token."""
    positions: np.ndarray
    """For each of the student's positions, the one in `ids` that ends on the same byte and is not its window's last.

    It is -1 where there is none.
    """
    states: dict[int, Tensor]
    """By depth, one for each of `ids`."""


class TeacherCache:
    """The source's hidden states for some windows, mapped from disk, and what else training needs of it."""

    def __init__(self, folder: Path) -> None:
        self.windows, self.held_out, self.offsets = (
            np.load(folder / f"{name}.npy") for name in ("windows", "held_out", "offsets")
        )
        whole = np.searchsorted(self.offsets, len(np.load(folder / "final.npy", "r")))
        self.with_final = int(whole) - len(self.held_out)
        """How many of `windows` have middle and final states. The others have only the early ones."""
        self.projection = VocabularyProjection.load(folder)
        self._folder = folder
        # Of equal windows the first, which is the likeliest to have final states.
        self._numbers = {one.tobytes(): i for i, one in reversed(list(enumerate([*self.held_out, *self.windows])))}

    def states(self, windows: np.ndarray, name: str) -> Tensor | None:
        """The `early`, `middle` or `final` ones, unless it lacks any of these windows."""
        numbers = np.array([self._numbers.get(window.tobytes(), -1) for window in windows])
        stored = np.load(self._folder / f"{name}.npy", "r")  # anew, so that pages which were read do not pile up
        if numbers.min() < 0 or self.offsets[numbers.max() + 1] > len(stored):
            return None
        found = np.concatenate([stored[self.offsets[i] : self.offsets[i + 1]] for i in numbers])
        return torch.from_numpy(found).view(_STORED_AS[name])


class Teacher:
    def __init__(
        self,
        model: PreTrainedModel,
        vocabulary: Vocabulary,
        stored: Embeddings | None = None,
        backbone: Callable[[], AbstractContextManager[PreTrainedModel]] | None = None,
        cached: TeacherCache | None = None,
    ) -> None:
        """`model` is the teacher itself, or another of its architecture, such as the student.

        For another, `stored` are the teacher's embeddings and LM head, and `backbone` lends a model with its blocks.
        """
        self.vocabulary, self.device, self.lm_head = vocabulary, model.device, LMHead(model, stored)
        self._model, self.cached = model, cached
        self._table, self._backbone = stored.input if stored else None, backbone or partial(nullcontext, model)
        self._rows = len(stored or model.get_input_embeddings().weight)
        self._limit = context_limit(model)
        self.retokenizer = cache(partial(Retokenizer, vocabulary))

    @cached_property
    def early_depth(self) -> int:
        return early_depth(self._model)

    @cached_property
    def depths(self) -> dict[str, int]:
        """Of the states that a cache holds."""
        return {"early": self.early_depth, "middle": middle_depth(self._model), "final": FINAL}

    @torch.no_grad()
    def targets(self, text: Text, depths: Collection[int]) -> Targets:
        spelled, positions = self.spell(text.windows, text.vocabulary)
        names = {depth: name for name, depth in reversed(self.depths.items())} if self.cached else {}
        states = {
            depth: found.to(self.device)
            for depth in depths
            if self.cached and depth in names and (found := self.cached.states(text.windows, names[depth])) is not None
        }
        if len(states) < len(depths):
            with self._backbone() as model:
                states = self.read(model, spelled, depths)
        return Targets(np.concatenate(spelled), positions, states)

    def spell(self, windows: np.ndarray, student: Vocabulary) -> tuple[list[np.ndarray], np.ndarray]:
        """Each window's ids, and `Targets.positions`."""
        spelled, positions, offset = [], [], 0
        for window in map(self.retokenizer(student), windows):
            ids = np.append(self.vocabulary.start, window.ids)
            # Up to the model's context, or to the first token that it has no embedding for.
            spelled.append(ids := ids[: min([self._limit, *np.flatnonzero(ids >= self._rows)[:1]])])
            ends = np.append(0, window.ends)
            positions.append(np.where((ends >= 0) & (ends < len(ids) - 1), offset + ends, -1))
            offset += len(ids)
        return spelled, np.stack(positions)

    def read(self, model: PreTrainedModel, spelled: Sequence[np.ndarray], depths: Collection[int]) -> dict[int, Tensor]:
        ids = padded(spelled)
        states = hidden_states(model, (ids if self._table is None else self._table[ids]).to(model.device), depths)
        is_text = np.nonzero(np.arange(ids.shape[1]) < np.array([[len(own)] for own in spelled]))
        return {depth: states[depth][is_text] for depth in depths}


def write_teacher_cache(
    model: PreTrainedModel,
    retokenize: Retokenizer,
    held_out: np.ndarray,
    windows: np.ndarray,
    with_final: int,
    out: Path,
) -> dict[str, float]:
    """Past the first `with_final` of `windows`, only the early blocks run.

    It is written a few windows at a time, so that memory does not grow with it.
    """
    teacher, whole = Teacher(model, retokenize.source), len(held_out) + with_final
    spelled, positions = teacher.spell(np.concatenate([held_out, windows]), retokenize.target)
    lengths = np.array(list(map(len, spelled)))
    offsets, width = np.append(0, lengths.cumsum()), model.config.get_text_config().hidden_size
    shapes = {
        "early": (int(offsets[-1]), width),
        "middle": (int(lengths[:whole].sum()), width),
        "final": (int(lengths[:whole].sum()), teacher.lm_head.weight.shape[1]),
    }
    stored = {name: open_memmap(out / f"{name}.npy", "w+", np.int16, shape) for name, shape in shapes.items()}

    def read(own: PreTrainedModel, numbers: np.ndarray) -> None:
        depths = teacher.depths if numbers[0] < whole else {"early": teacher.early_depth}
        states = teacher.read(own, [spelled[i] for i in numbers], depths.values())
        places = np.concatenate([np.arange(offsets[i], offsets[i + 1]) for i in numbers])
        for name, depth in depths.items():
            stored[name][places] = states[depth].to("cpu", _STORED_AS[name]).view(torch.int16).numpy()

    def batches(numbers: np.ndarray) -> list[np.ndarray]:
        order = numbers[np.argsort(lengths[numbers], kind="stable")]  # so that little is padding
        return np.split(order, np.flatnonzero(np.diff(lengths[order].cumsum() // _TOKENS_PER_BATCH)) + 1)

    deep, shallow = np.split(np.arange(len(spelled)), [whole])
    for numbers, share in zip((deep, shallow), parts(3 * len(deep), len(shallow)), strict=True):
        with share:
            list(map_over_devices(model, read, batches(numbers) if len(numbers) else [], "caching the teacher"))
    for name, values in {"held_out": held_out, "windows": windows, "offsets": offsets}.items():
        np.save(out / f"{name}.npy", values)
    return {
        "windows": len(spelled),
        "source_tokens": int(offsets[-1]) - len(spelled),
        "tokens_with_final_states": int((lengths[:whole] - 1).sum()),
        "shared_boundaries": round(float((positions[:, :-1] >= 0).mean()), 3),
    }
