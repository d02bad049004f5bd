"""What an initializer is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.align.signal import TokenizerPair
from tokengraft.pipeline.checkpoint.embeddings import BLOCK_ROWS, Embeddings, under_trained, weighted_rows
from tokengraft.pipeline.model.adapters.task import TaskAdapter
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.languages import Languages
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# A row this much shorter than a typical one tells its token from no other.
_VANISHED_NORM = 1e-3


@dataclass(frozen=True)
class Initialized:
    rows: Embeddings
    """One row per target token."""
    weights: dict[str, Alignment] = field(default_factory=dict)
    """For `inspect`: the source tokens that went into each token's embedding (`input`) and LM head (`head`)."""
    report: Json = field(default_factory=dict)


@dataclass(kw_only=True)
class Graft(TokenizerPair):
    """A tokenizer pair, with its signals and the source's weights."""

    stored_rows: Embeddings
    """As the checkpoint has them: in its dtype, and perhaps more or fewer than there are tokens."""
    links: dict[str, Alignment]
    load_model: Callable[[], PreTrainedModel]
    """A frozen copy of the source model on the runtime's device, for the caller to change as it likes."""
    donor: Embeddings | None = None
    """The embeddings of a model that was trained with the target tokenizer, one per target token."""
    as_task: Callable[[PreTrainedModel, Vocabulary], TaskAdapter] | None = None
    """None for a language model."""
    may_untie: bool = True
    """A plan for speed may have no room for a second matrix."""
    languages: Languages | None = None
    """Of a translation model."""

    @cached_property
    def under_trained(self) -> np.ndarray:
        """Which source tokens have no row, or one that pretraining never shaped."""
        return under_trained(self.source, self.stored_rows)

    @cached_property
    def trained(self) -> np.ndarray:
        """Which source tokens have a row to learn from.

        A rare byte counts unless its row has vanished: some characters have no other spelling, and without it they
        would all get the same row.
        """
        table, tokens = self.stored_rows.input, self.source.tokens
        flagged = np.flatnonzero((self.under_trained & ~self.source.special)[: len(table)])
        fragments = [
            i for i in flagged if len(tokens[i]) == 1 or tokens[i].decode(errors="ignore").encode() != tokens[i]
        ]
        trained = ~self.under_trained
        if fragments:
            typical = table[np.flatnonzero(trained)[:BLOCK_ROWS]].float().norm(dim=1).median()
            norms = table[np.array(fragments)].float().norm(dim=1)
            trained[fragments] = (norms.isfinite() & (norms > _VANISHED_NORM * typical)).numpy()
        return trained

    @cached_property
    def copied(self) -> np.ndarray:
        """Which target tokens have a source row of their own."""
        return (self.shared >= 0) & (self.shared < len(self.stored_rows))

    @cached_property
    def read_only(self) -> np.ndarray:
        """Which target tokens must never be generated."""
        return ~self.copied if self.settings.tokenizer.read_only else np.arange(len(self.target)) >= self.target.written

    @property
    def stays_tied(self) -> bool:
        return self.stored_rows.tied and not (self.settings.unties and self.stored_rows.can_untie and self.may_untie)

    @cached_property
    def anchors(self) -> np.ndarray:
        """Which target tokens are ordinary, shared and trained: the ones to fit maps on."""
        return self.copied & ~self.under_trained[self.shared] & ~self.target.special

    def mix(
        self,
        weights: Alignment,
        head_weights: Alignment | None = None,
        *,
        normalize: bool = True,
        copy_shared: bool = True,
        otherwise: Embeddings | None = None,
    ) -> Initialized:
        """rows = W @ source rows, leaving untrained rows out.

        A tied model stays tied unless `head_weights` are given. Tokens with no weights take their row from
        `otherwise`, or else the mean row.
        """
        sides = {"input": self.usable(weights, normalize, copy_shared)}
        sides["head"] = sides["input"] if head_weights is None else self.usable(head_weights, normalize, copy_shared)
        stored = self.stored_rows
        table = weighted_rows(sides["input"], stored.input)
        head = table if stored.tied and head_weights is None else weighted_rows(sides["head"], stored.head)
        bias = None if stored.bias is None else weighted_rows(sides["head"], stored.bias)
        for name, side, part in (("input", "input", table), ("head", "head", head), ("bias", "head", bias)):
            empty = torch.from_numpy(sides[side].counts == 0)
            if part is not None and empty.any() and not (name == "head" and head is table):
                part[empty] = getattr(otherwise or self.mean_rows(), name)[empty]
        report = {"tokens_without_evidence": int((sides["input"].counts == 0).sum())}
        return Initialized(Embeddings(table, head, bias), sides, report)

    def no_links(self) -> Alignment:
        return Alignment.empty(self.shape)

    def mean_rows(self) -> Embeddings:
        """The mean trained source row, for every target token."""
        return self._mean.map(lambda part: part.expand(len(self.target), *part.shape))

    @cached_property
    def _mean(self) -> Embeddings:
        ids = torch.from_numpy(np.flatnonzero(self.trained))

        def mean(part: Tensor) -> Tensor:
            return torch.stack([part[block].float().sum(0) for block in ids.split(BLOCK_ROWS)]).sum(0) / len(ids)

        return self.stored_rows.map(mean)

    def random_rows(self) -> Embeddings:
        """For every target token, a draw from the per-dimension Gaussian of the trained source rows."""
        generator = torch.Generator().manual_seed(self.settings.seed)

        def draw(part: Tensor) -> Tensor:
            deviation, mean = torch.std_mean(part[np.flatnonzero(self.trained)].float(), dim=0)
            return mean + deviation * torch.randn(len(self.target), *part.shape[1:], generator=generator)

        return self.stored_rows.map(draw)

    def usable(self, weights: Alignment, normalize: bool = True, copy_shared: bool = True) -> Alignment:
        """Without under-trained source tokens, and with each copied token's own in place of its weights."""
        copied = self.copied & (copy_shared | self.target.special)
        weights = weights.keep(self.trained[weights.sources] & ~copied[weights.targets] & (weights.values != 0))
        own = np.flatnonzero(copied)
        copies = Alignment.from_entries(own, self.shared[own], np.ones(len(own)), self.shape)
        return (weights.normalized() if normalize else weights).followed_by(copies)
