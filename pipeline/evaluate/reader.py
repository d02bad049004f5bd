"""What a text costs a model."""

import numpy as np
import torch
from transformers import PreTrainedModel

from tokengraft.pipeline.model.kinds import kind_of
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


class Reader:
    def __init__(self, model: PreTrainedModel, vocabulary: Vocabulary) -> None:
        self.model, self.vocabulary, self.kind = model, vocabulary, kind_of(model)
        self.window = self.kind.longest_window(model)

    def encode(self, *texts: str) -> np.ndarray:
        """Each text by itself, then joined, so that a part's ids do not depend on its neighbours."""
        return np.concatenate(self.vocabulary.encode(texts))

    def nats(self, ids: np.ndarray, given: np.ndarray | None = None) -> float:
        """The cost of `ids` after one start token and the unscored tokens `given`."""
        given = ids[:0] if given is None else given
        return float(self.token_nats(np.concatenate([given, ids]), len(given)).sum())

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
