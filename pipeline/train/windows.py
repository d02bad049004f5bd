"""Training windows. Each is a function of the seed and its number, so resuming needs no sampler state."""

import numpy as np
import torch
from torch import Tensor

from tokengraft.pipeline.corpus.texts import Texts
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


class Windows:
    """A start token and `length` tokens of the documents, packed end to end: no padding, and every EOS is a label."""

    def __init__(self, vocabulary: Vocabulary, texts: Texts, length: int, replay_share: float, seed: int) -> None:
        self.start, self.length, self.seed = vocabulary.start, length, seed
        self.corpus, self.retain = vocabulary.stream(texts.train), vocabulary.stream(texts.retain)
        self.replay_share = replay_share if len(self.retain) else 0.0
        self.validation_stream = vocabulary.stream(texts.validation)

    def replayed(self, count: int) -> int:
        """How many of the first `count` windows are retain text."""
        return int(count * self.replay_share)

    def training(self, first: int, count: int) -> Tensor:
        return torch.stack([self._training_window(number) for number in range(first, first + count)])

    def validation(self, tokens: int) -> Tensor:
        stream = self.validation_stream
        count = max(1, min(tokens, len(stream)) // self.length)
        return torch.stack([self._cut(stream, i * len(stream) // count) for i in range(count)])

    def _training_window(self, number: int) -> Tensor:
        replays = self.replayed(number)
        is_replay = self.replayed(number + 1) > replays
        stream, place = (self.retain, replays) if is_replay else (self.corpus, number - replays)
        slots = max(1, len(stream) // self.length)
        epoch, slot = divmod(place, slots)
        # Stepping through the slots by a stride near the golden ratio visits each once an epoch, well spread.
        stride = next(n for n in range(int(slots * 0.618) or 1, 2 * slots + 1) if np.gcd(n, slots) == 1)
        shift = int(np.random.default_rng([self.seed, epoch]).integers(len(stream)))
        return self._cut(stream, shift + slot * stride % slots * self.length)

    def _cut(self, stream: np.ndarray, start: int) -> Tensor:
        return torch.from_numpy(np.append(self.start, stream.take(np.arange(start, start + self.length), mode="wrap")))
