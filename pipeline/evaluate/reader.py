"""What a text costs a model."""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.data.examples import MASK_STRIDE
from tokengraft.pipeline.model.loading import context_limit, final_hidden, is_masked
from tokengraft.pipeline.model.logits import LogitRule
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
            window, skipped = ids[start : start + self.window], max(0, first - start)
            if len(window) > skipped:
                costs.append(self._window_nats(torch.from_numpy(window).to(self.model.device), skipped).cpu().numpy())
        return np.concatenate(costs)

    def _window_nats(self, ids: Tensor, skipped: int) -> Tensor:
        read, scored = torch.cat([ids.new_tensor([self.vocabulary.start]), ids[:-1]]), len(ids) - skipped
        logits = self.model(input_ids=read[None], use_cache=False, logits_to_keep=scored).logits[0, -scored:]
        return torch.nn.functional.cross_entropy(logits.float(), ids[skipped:].to(logits.device), reduction="none")


class MaskedReader(Reader):
    """Pseudo-likelihood: each token's cost given the text on both sides of it."""

    def __init__(self, model: PreTrainedModel, vocabulary: Vocabulary) -> None:
        super().__init__(model, vocabulary)
        self.window -= 2

    def _window_nats(self, ids: Tensor, skipped: int) -> Tensor:
        vocabulary, head = self.vocabulary, self.model.get_output_embeddings()
        places = torch.arange(len(ids))  # on the CPU, since a spread model's states may be on any GPU
        read = torch.cat([ids.new_tensor([vocabulary.start]), ids, ids.new_tensor([vocabulary.end])])
        read = read.repeat(min(MASK_STRIDE, len(ids)), 1)
        read[places % MASK_STRIDE, places + 1] = vocabulary.roles["mask"]
        hidden = final_hidden(self.model, input_ids=read)[places % MASK_STRIDE, places + 1]
        logits = LogitRule.of(self.model)(hidden[skipped:].to(head.weight.device), head.weight, head.bias)
        return torch.nn.functional.cross_entropy(logits, ids[skipped:].to(logits.device), reduction="none")


def reader_for(model: PreTrainedModel, vocabulary: Vocabulary) -> Reader:
    return (MaskedReader if is_masked(model) else Reader)(model, vocabulary)
