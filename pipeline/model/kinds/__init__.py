"""Kinds of model, one to a file. hub/model_config.py has their table."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib import import_module

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.architecture import kind_name
from tokengraft.pipeline.model.loading import context_limit
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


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


class Kind(ABC):
    """What a model reads, what it predicts, and what a text costs it."""

    generates: bool
    """Whether it reads left to right, and so can write text and teach."""
    extra_positions: int
    """Those that markers add to a window."""
    text_factor: int
    """How much more text than a causal model it is given, where a fit needs a number of predictions."""

    @abstractmethod
    def examples(self, windows: np.ndarray, vocabulary: Vocabulary) -> Examples:
        """For training and fitting. No padding exists, so every document's end is a label."""

    @abstractmethod
    def token_nats(self, model: PreTrainedModel, vocabulary: Vocabulary, ids: Tensor, skipped: int) -> Tensor:
        """The cost of each token of one window, but for the first `skipped`."""

    def longest_window(self, model: PreTrainedModel) -> int:
        return context_limit(model) - self.extra_positions


def kind_of(model: PreTrainedModel) -> Kind:
    """Of a language model. The other kinds are tasks."""
    return import_module(f"{__name__}.{kind_name(model)}").KIND
