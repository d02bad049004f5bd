"""Language models, causal and masked: what they read, what they predict and what a text costs them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.model.adapters import adapter_class
from tokengraft.pipeline.model.lm_head import LMHead, token_losses
from tokengraft.pipeline.model.loading import context_limit, final_hidden
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# Every seventh token is hidden, much as in pretraining.
_STRIDE = 7


@dataclass(frozen=True)
class Examples:
    inputs: Tensor
    """Windows × places."""
    scored: Tensor
    """Which places' states predict a label."""
    labels: Tensor
    """One for each scored place, in order."""
    previous: Tensor
    """The token before each label."""

    def to(self, device: torch.device) -> "Examples":
        return Examples(*(part.to(device) for part in vars(self).values()))


class LanguageAdapter(ABC):
    """What a model reads, what it predicts, and what a text costs it."""

    generates: bool
    """Whether it reads left to right, and so can generate text and teach."""
    extra_positions: int
    """Those that markers add to a window."""
    text_factor: int
    """How much more text than a causal model it is given, where a fit needs a number of predictions."""

    @abstractmethod
    def examples(self, windows: np.ndarray, vocabulary: Vocabulary) -> Examples:
        """For training and fitting. No padding exists, so every document's end is a label."""

    @abstractmethod
    def token_losses(self, model: PreTrainedModel, vocabulary: Vocabulary, ids: Tensor, skipped: int) -> Tensor:
        """The cost of each token of one window, but for the first `skipped`."""

    def longest_window(self, model: PreTrainedModel) -> int:
        return context_limit(model) - self.extra_positions


def language_adapter(model: PreTrainedModel) -> LanguageAdapter:
    """Of a language model. The other kinds are tasks."""
    return adapter_class(model)()


class Causal(LanguageAdapter):
    generates, extra_positions, text_factor = True, 0, 1

    def examples(self, windows: np.ndarray, vocabulary: Vocabulary) -> Examples:
        ids = torch.from_numpy(windows.astype(np.int64))
        previous = torch.nn.functional.pad(ids[:, :-1], (1, 0), value=vocabulary.start)
        return Examples(previous, torch.ones_like(ids, dtype=torch.bool), ids.flatten(), previous.flatten())

    def token_losses(self, model: PreTrainedModel, vocabulary: Vocabulary, ids: Tensor, skipped: int) -> Tensor:
        return token_losses(model, torch.cat([ids.new_tensor([vocabulary.start]), ids]), 1 + skipped)


class Masked(LanguageAdapter):
    """Masked tokens are predicted from both sides, and a text's loss is a pseudo-likelihood."""

    generates, extra_positions, text_factor = False, 2, 3

    def examples(self, windows: np.ndarray, vocabulary: Vocabulary) -> Examples:
        ids = torch.from_numpy(windows.astype(np.int64))
        start, end = (torch.full((len(ids), 1), token) for token in (vocabulary.start, vocabulary.end))
        # The pattern's phase comes from the window's own tokens, so it needs no random state.
        hidden = (torch.arange(ids.shape[1]) + ids.sum(1, keepdim=True)) % min(_STRIDE, ids.shape[1]) == 0
        inputs = torch.cat([start, ids.masked_fill(hidden, vocabulary.roles["mask"]), end], 1)
        previous = torch.cat([start, ids[:, :-1]], 1)
        return Examples(inputs, torch.nn.functional.pad(hidden, (1, 1)), ids[hidden], previous[hidden])

    def token_losses(self, model: PreTrainedModel, vocabulary: Vocabulary, ids: Tensor, skipped: int) -> Tensor:
        places = torch.arange(len(ids))  # on the CPU, since a spread model's states may be on any GPU
        read = torch.cat([ids.new_tensor([vocabulary.start]), ids, ids.new_tensor([vocabulary.end])])
        read = read.repeat(min(_STRIDE, len(ids)), 1)
        read[places % _STRIDE, places + 1] = vocabulary.roles["mask"]
        hidden = final_hidden(model, input_ids=read)[places % _STRIDE, places + 1]
        return LMHead(model).cross_entropy(hidden[skipped:], ids[skipped:])
