"""From windows of text to what a model reads and must predict, for causal and masked models alike."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.vocab.vocabulary import Vocabulary

MASK_STRIDE = 7
"""Every seventh token is hidden from a masked model, much as in its pretraining."""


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


def make_examples(windows: np.ndarray, vocabulary: Vocabulary, masked: bool) -> Examples:
    """Each window is read after one start token. No padding exists, so every document's end is a label."""
    ids = torch.from_numpy(windows.astype(np.int64))
    start, end = (torch.full((len(ids), 1), token) for token in (vocabulary.start, vocabulary.end))
    previous = torch.cat([start, ids[:, :-1]], 1)
    if not masked:
        return Examples(previous, torch.ones_like(ids, dtype=torch.bool), ids.flatten(), previous.flatten())
    # The pattern's phase comes from the window's own tokens, so it needs no random state.
    hidden = (torch.arange(ids.shape[1]) + ids.sum(1, keepdim=True)) % min(MASK_STRIDE, ids.shape[1]) == 0
    inputs = torch.cat([start, ids.masked_fill(hidden, vocabulary.roles["mask"]), end], 1)
    return Examples(inputs, torch.nn.functional.pad(hidden, (1, 1)), ids[hidden], previous[hidden])


def with_repeated_span(window: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A stretch of the window is said again later. Ordinary text has too few repeats to keep copying in tune."""
    length = len(window)
    span = int(rng.integers(length // 8, 3 * length // 8 + 1))
    first = int(rng.integers(length - 2 * span + 1))
    second = int(rng.integers(first + span, length - span + 1))
    return np.concatenate([window[:second], window[first : first + span], window[second:]])[:length]
