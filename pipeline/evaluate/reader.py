"""What a text costs a model."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedModel

from tokengraft.pipeline.model.kinds import kind_of
from tokengraft.pipeline.model.replicas import map_over_devices
from tokengraft.pipeline.teacher.retokenize import Retokenizer
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


class Reader:
    def __init__(self, model: PreTrainedModel, vocabulary: Vocabulary, writes: Vocabulary | None = None) -> None:
        """`writes` is the source's vocabulary, for a run whose new tokens are only read."""
        self.unmerge = writes and Retokenizer(writes, vocabulary)
        self.model, self.vocabulary, self.kind = model, vocabulary, kind_of(model)
        self.window = self.kind.longest_window(model)

    def encode(self, *texts: str) -> np.ndarray:
        """Each text by itself, then joined, so that a part's ids do not depend on its neighbours."""
        return np.concatenate(self.vocabulary.encode(texts))

    def written(self, ids: np.ndarray) -> np.ndarray:
        """The same text in the tokens that the model writes."""
        return self.unmerge(ids).ids if self.unmerge else ids

    def nats(self, ids: np.ndarray, given: np.ndarray | None = None) -> float:
        """The cost of `ids` after one start token and the unscored tokens `given`."""
        given, ids = ids[:0] if given is None else given, self.written(ids)
        return float(self.token_nats(np.concatenate([given, ids]), len(given)).sum())

    def each(self, pairs: Sequence[tuple[np.ndarray, np.ndarray]], activity: str) -> list[np.ndarray]:
        """For unscored tokens and the ids that follow them, the cost of each of those."""

        def read(model: PreTrainedModel, pair: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
            return Reader(model, self.vocabulary).token_nats(np.concatenate(pair), len(pair[0]))

        return list(map_over_devices(self.model, read, pairs, activity))

    @torch.inference_mode()
    def token_nats(self, ids: np.ndarray, first: int = 0) -> np.ndarray:
        """The cost of each token from `first` on. Text beyond the model's context goes on in a new window."""
        costs = [np.zeros(0)]
        for start in range(first // self.window * self.window, len(ids), self.window):
            window, skipped = ids[start : start + self.window], max(0, first - start)
            if len(window) > skipped:
                read = torch.from_numpy(window).to(self.model.device)
                costs.append(self.kind.token_nats(self.model, self.vocabulary, read, skipped).cpu().numpy())
        return np.concatenate(costs)
