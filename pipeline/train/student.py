"""The model being trained: what it is given, what it gives back, and how losses are taken of that."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from tokengraft.pipeline.model.adapters.language import Examples
from tokengraft.pipeline.model.blocks import FINAL, hidden_states
from tokengraft.pipeline.model.softmax import VocabSubset
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.teacher.teacher import Targets
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

LOGITS_PER_BLOCK = 1 << 25


class Counted(Protocol):
    """A batch of any kind."""

    @property
    def count(self) -> int:
        """Of the labels or inputs that its losses are summed over."""

    @property
    def size(self) -> float:
        """What a loss is divided by to give the score."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Loss(ABC):
    """One term of what training minimizes, summed over a batch."""

    weight: float = 1.0
    teacher: Any = None
    """Its `targets(batch, depths)` are the second argument. Losses with one teacher share one pass of it."""
    depths: tuple[int, ...] = (FINAL,)
    """Of the hidden states that it needs. No model is run further than some loss needs."""
    reads_logits: bool = False
    """If so, it is called for one block of positions after another, with their `Predictions`."""
    judges: bool = False
    """Whether validation counts it, so that it decides which weights are kept. It may need only the final states."""

    @abstractmethod
    def __call__(self, student: Any, teacher: Any, batch: Any) -> Tensor: ...


@dataclass(frozen=True)
class ParamGroup:
    parameters: Sequence[nn.Parameter]
    rate: float
    damping: float | None = None
    """Adam's epsilon, in units of one label's gradient."""
    start: float = 0.0
    """The share of a phase's steps that pass before it joins, with a warm-up and decay of its own."""


class Embedder(nn.Module, ABC):
    """What is trained to give tokens their embeddings and their rows of the LM head."""

    @abstractmethod
    def groups(self, rate: float) -> list[ParamGroup]:
        """`rate` is train.learning_rate."""


class Student(nn.Module, ABC):
    def __init__(self, model: PreTrainedModel, embedder: Embedder, runtime: Runtime) -> None:
        super().__init__()
        self.model, self.embedder, self.runtime = model, embedder.to(runtime.device), runtime

    @abstractmethod
    def outputs(self, batch: Any, depths: Collection[int]) -> Any: ...

    def forward(self, batch: Any, losses: Sequence[Loss]) -> Tensor:
        """Each loss's sum, without its weight."""

        def depths(chosen: Sequence[Loss]) -> list[int]:
            return sorted({depth for loss in chosen for depth in loss.depths})

        teachers = dict.fromkeys(loss.teacher for loss in losses if loss.teacher)
        targets = {
            one: one.targets(batch, depths([loss for loss in losses if loss.teacher is one])) for one in teachers
        }
        outputs = self.outputs(batch, depths(losses))

        def sums(chosen: Sequence[Loss], given: Any) -> list[Tensor]:
            return [loss(given, targets.get(loss.teacher), batch) for loss in chosen]

        on_logits, others = ([loss for loss in losses if loss.reads_logits == side] for side in (True, False))
        found = dict(zip(others, sums(others, outputs), strict=True))
        if on_logits:
            # Beside a whole softmax, a teacher's is whole too, and may be far wider.
            heads = [len(loss.teacher.lm_head.weight) for loss in on_logits if loss.teacher and batch.subset is None]
            summed = outputs.sum_over_blocks(lambda block: torch.stack(sums(on_logits, block)), max(heads, default=0))
            found.update(zip(on_logits, summed, strict=True))
        return torch.stack([found[loss] for loss in losses])


@dataclass(frozen=True)
class Batch:
    """Windows of text for a language model."""

    windows: np.ndarray
    """What follows the start token, as a teacher is to read it."""
    vocabulary: Vocabulary
    examples: Examples
    """On the CPU."""
    subset: VocabSubset | None = None
    """The tokens that get a logit, if not all do. Every label is among them."""
    is_prose: np.ndarray | bool = True
    """For each window, whether it is the corpus's own text."""
    is_answer: np.ndarray | bool = False
    """For each token, whether it answers a question about its window's passage."""
    hidden: Tensor | None = None
    """The final hidden states at the scored positions, if they are known, so that the backbone need not run."""
    in_bits_per_byte: bool = True

    @property
    def count(self) -> int:
        return len(self.examples.labels)

    @property
    def size(self) -> float:
        size = self.vocabulary.lengths[self.examples.labels.numpy()].sum()
        return float(size) * math.log(2) if self.in_bits_per_byte else self.count

    @property
    def in_prompt(self) -> np.ndarray:
        """For each label, whether a read-only token is still to come in its window."""
        is_read_only = self.windows >= self.vocabulary.written
        return np.logical_or.accumulate(is_read_only[:, ::-1], 1)[:, ::-1][self.examples.scored.numpy()]

    def aligned(self, teacher: Targets) -> np.ndarray:
        """For each input, the teacher's position that has read the same text, or -1."""
        return teacher.positions[:, : self.examples.inputs.shape[1]]

    def on_teacher_states(self, teacher: Targets) -> "Batch":
        """With the teacher's final hidden states for the student's, and only the labels that have one."""
        positions, examples = self.aligned(teacher), self.examples
        is_aligned = torch.from_numpy(positions >= 0)
        kept = is_aligned[examples.scored]
        examples = Examples(
            examples.inputs, examples.scored & is_aligned, examples.labels[kept], examples.previous[kept]
        )
        return replace(
            self, examples=examples, hidden=teacher.states[FINAL][positions[examples.scored.numpy()]].float()
        )


class Head(NamedTuple):
    logits: Callable[[Tensor], Tensor]
    subset: VocabSubset
    """Whose they are, in their order."""


class Predictions(NamedTuple):
    block: slice
    """Among the batch's scored positions."""
    log_probabilities: Tensor
    subset: VocabSubset


@dataclass(frozen=True)
class Outputs:
    states: dict[int, Tensor]
    """By depth, windows × positions × width. The final ones are only those of the scored positions."""
    lm_head: Callable[[], Head]

    def sum_over_blocks(self, function: Callable[[Predictions], Tensor], widest: int = 0) -> Tensor:
        """No positions × vocabulary matrix is kept, since the backward pass computes each block's logits again.

        `widest` is how many logits of its own the function makes for a position.
        """
        head, hidden = self.lm_head(), self.states[FINAL]

        def of_block(block: slice, states: Tensor) -> Tensor:
            return function(Predictions(block, head.subset.weigh(head.logits(states)).log_softmax(-1), head.subset))

        # Each block makes a gradient as large as the LM head, so a GPU takes fewer and larger ones.
        size = max(1, LOGITS_PER_BLOCK * (8 if hidden.is_cuda else 1) // max(widest, len(head.subset)))
        if size >= len(hidden):
            return of_block(slice(0, len(hidden)), hidden)
        blocks = [slice(start, start + size) for start in range(0, len(hidden), size)]
        return torch.stack([checkpoint(of_block, one, hidden[one], use_reentrant=False) for one in blocks]).sum(0)


class LanguageEmbedder(Embedder):
    @abstractmethod
    def embed(self, batch: Any) -> Tensor:
        """The embeddings of its inputs."""

    @abstractmethod
    def lm_head(self, batch: Any) -> Head:
        """Over its subset, in any order."""


class LanguageStudent(Student):
    embedder: LanguageEmbedder

    def outputs(self, batch: Batch, depths: Collection[int]) -> Outputs:
        if batch.hidden is not None:
            return Outputs({FINAL: batch.hidden}, lambda: self.embedder.lm_head(batch))
        embeddings = self.embedder.embed(batch)
        with self.runtime.autocast():
            states = hidden_states(self.model, embeddings, depths)
        if FINAL in states:
            states[FINAL] = states[FINAL][batch.examples.scored].float()
        return Outputs(states, lambda: self.embedder.lm_head(batch))
