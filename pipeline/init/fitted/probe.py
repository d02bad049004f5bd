"""The model's last hidden states on held-out text, under any embeddings, and what an LM head makes of them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.architecture import move_pad
from tokengraft.pipeline.init.fitted.evidence import Evidence
from tokengraft.pipeline.init.graft import Graft
from tokengraft.pipeline.model.adapters.language import language_adapter
from tokengraft.pipeline.model.lm_head import LMHead, LogitRule, constant_direction, fold_bias
from tokengraft.pipeline.model.loading import final_hidden, linear, map_over_devices
from tokengraft.pipeline.model.softmax import VocabSubset, inclusion_probabilities

_FEWEST_TOKENS = 6144
_TOKENS_PER_DIMENSION = 6
_WINDOWS_PER_BATCH = 4
_TAIL_SAMPLES = 4096
_LOGITS_PER_BLOCK = 1 << 22

Read = tuple[Tensor, Tensor, Tensor, Tensor]
"""Of a batch: the hidden states, their labels, the tokens before those, and which are in retained text."""


def held_out_tokens(width: int) -> int:
    return max(_FEWEST_TOKENS, _TOKENS_PER_DIMENSION * width)


@dataclass(frozen=True)
class HeldOutStates:
    """A head is fitted in two parts: weights that read the `centred` states, and each token's logit at their mean."""

    hidden: Tensor
    """Scaled as the model scales its logits."""
    labels: Tensor
    """Places among the tokens that are fitted. One past the last is the tail bucket."""
    previous: Tensor
    is_retained: Tensor
    tail: Tensor
    """One column: a single logit for all the tokens that are not fitted. No column if there are none."""
    within_tail: Tensor
    """The cross-entropy of finding a label within the tail, which no fit can change."""
    rule: LogitRule
    has_bias: bool

    @cached_property
    def mean(self) -> Tensor:
        return self.hidden.mean(0)

    @cached_property
    def constant(self) -> Tensor:
        return constant_direction(self.hidden)

    @cached_property
    def along(self) -> Tensor:
        """What a bias is multiplied by at each state: exactly one, or nearly one where it is folded into weights."""
        return torch.ones_like(self.hidden[:, 0]) if self.has_bias else self.hidden @ self.constant

    @cached_property
    def centred(self) -> Tensor:
        return self.hidden - self.along[:, None] * self.mean

    @cached_property
    def covariance(self) -> Tensor:
        return torch.cov(self.centred.T, correction=0)

    def variances(self, weight: Tensor) -> Tensor:
        """Of each token's logit, over the states."""
        return (linear(weight, self.covariance) * weight).sum(1).clamp(min=0)

    def blocks(self, tokens: int, stride: int = 1) -> list[slice]:
        size = max(1, _LOGITS_PER_BLOCK // tokens) * stride
        return [slice(first, first + size, stride) for first in range(0, len(self.labels), size)]

    def logits(self, weight: Tensor, bias: Tensor, some: slice) -> Tensor:
        return torch.cat([linear(self.centred[some], weight).addr_(self.along[some], bias), self.tail[some]], 1)

    def as_stored(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor | None]:
        """The model's own weight and bias, which read states that are not centred."""
        bias = bias - weight @ self.mean
        return (weight, bias / self.rule.scale) if self.has_bias else (fold_bias(weight, bias, self.constant), None)

    def losses(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Each label's cross-entropy under a stored weight and bias."""

        def of(some: slice) -> Tensor:
            logits = self.rule.finish(linear(self.hidden[some] / self.rule.scale, weight, bias))
            return cross_entropy(torch.cat([logits, self.tail[some]], 1), self.labels[some], reduction="none")

        return torch.cat(list(map(of, self.blocks(len(weight))))) + self.within_tail


class Probe:
    """Forward passes only. From here on, the model's embeddings are the target's: at first, the shared tokens'."""

    def __init__(self, graft: Graft, model: PreTrainedModel, evidence: Evidence, fitted: np.ndarray) -> None:
        """`fitted` are the target tokens whose place in the LM head may change. The others keep the source's."""
        self.graft, self.model, self.evidence, self.fitted = graft, model, evidence, fitted
        move_pad(model, graft.target.roles.get("pad"))
        embedding = model.get_input_embeddings()
        self.embeddings: Tensor = embedding.weight[graft.shared * graft.copied]
        embedding.weight, embedding.padding_idx = torch.nn.Parameter(self.embeddings, requires_grad=False), None

    def states(
        self, ids: np.ndarray, embeddings: Tensor, activity: str, share: float = 1.0, done: list[Read] | None = None
    ) -> HeldOutStates:
        """On this share of the held-out windows, once `ids` have these embeddings.

        `done` has the batches that were read with them before, and gains those that are read now.
        """
        self.embeddings[ids] = embeddings.to(self.embeddings)
        adapter, evidence, device = language_adapter(self.model), self.evidence, self.graft.runtime.device

        def read(model: PreTrainedModel, first: int) -> Read:
            batch = slice(first, first + _WINDOWS_PER_BATCH)
            examples = adapter.examples(evidence.windows[batch], self.graft.target)
            is_retained = torch.from_numpy(evidence.is_retained[batch])[examples.scored.nonzero()[:, 0]]
            hidden = final_hidden(model, input_ids=examples.inputs.to(model.device))[examples.scored]
            return hidden.to(device, torch.float32), examples.labels, examples.previous, is_retained.to(device)

        done = [] if done is None else done
        firsts = range(0, max(1, round(share * len(evidence.windows))), _WINDOWS_PER_BATCH)
        done += map_over_devices(self.model, read, firsts[len(done) :], activity)
        hidden, tokens, previous, is_retained = map(torch.cat, zip(*done, strict=True))

        places = np.full(len(self.graft.target), len(self.fitted))
        places[self.fitted] = np.arange(len(self.fitted))
        head, others = LMHead(self.model), np.flatnonzero((places == len(self.fitted)) & self.graft.copied)
        tail, within = hidden[:, :0], torch.zeros_like(hidden[:, 0])
        if len(others):
            head.rule = replace(head.rule, cap=None)  # the fit is linear, so it cannot cap what it sets against these
            tail, within = self._tail(head, others, hidden, tokens.numpy())
        labels, has_bias = torch.from_numpy(places)[tokens].to(device), self.graft.stored_rows.bias is not None
        return HeldOutStates(hidden * head.rule.scale, labels, previous, is_retained, tail, within, head.rule, has_bias)

    def _tail(self, head: LMHead, others: np.ndarray, hidden: Tensor, tokens: np.ndarray) -> tuple[Tensor, Tensor]:
        """From a sample of the `others`, so that its cost does not grow with the source's vocabulary."""
        inclusion = np.zeros(len(self.graft.target))
        inclusion[others] = inclusion_probabilities(self.evidence.counts[others], _TAIL_SAMPLES)
        random = np.random.default_rng(self.graft.settings.seed)
        subset = VocabSubset.sampled(inclusion, np.intersect1d(others, tokens), random)
        columns = torch.from_numpy(subset.columns(tokens))[:, None]
        tail, own = torch.empty_like(hidden[:, :1]), torch.empty_like(hidden[:, :1])
        for some, logits in head.over(self.graft.shared[subset.ids]).logits(hidden):
            tail[some, 0] = subset.tail_bucket(logits).to(hidden.device)
            own[some] = logits.gather(1, columns[some].clamp(min=0).to(logits.device)).to(hidden.device)
        return tail, ((tail - own) * (columns >= 0).to(hidden.device))[:, 0]
