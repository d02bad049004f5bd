"""What a text costs a model."""

import numpy as np
import torch
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.models import context_limit
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


class Reader:
    def __init__(self, model: PreTrainedModel, vocabulary: Vocabulary) -> None:
        self.model, self.vocabulary = model, vocabulary
        self.window = context_limit(model)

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
            window = torch.from_numpy(np.append(self.vocabulary.start, ids[start : start + self.window]))
            window = window.to(self.model.device)
            scored = len(window) - 1 - max(0, first - start)
            if scored:
                logits = self.model(input_ids=window[None, :-1], use_cache=False, logits_to_keep=scored).logits
                losses = torch.nn.functional.cross_entropy(
                    logits[0, -scored:].float(), window[-scored:], reduction="none"
                )
                costs.append(losses.cpu().numpy())
        return np.concatenate(costs)
