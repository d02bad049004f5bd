"""A causal language model: each token is predicted from those before it."""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.model.head import token_nats
from tokengraft.pipeline.model.kinds import Examples, Kind
from tokengraft.pipeline.vocab.vocabulary import Vocabulary


class Causal(Kind):
    generates, extra_positions, text_factor = True, 0, 1

    def examples(self, windows: np.ndarray, vocabulary: Vocabulary) -> Examples:
        ids = torch.from_numpy(windows.astype(np.int64))
        previous = torch.nn.functional.pad(ids[:, :-1], (1, 0), value=vocabulary.start)
        return Examples(previous, torch.ones_like(ids, dtype=torch.bool), ids.flatten(), previous.flatten())

    def token_nats(self, model: PreTrainedModel, vocabulary: Vocabulary, ids: Tensor, skipped: int) -> Tensor:
        return token_nats(model, torch.cat([ids.new_tensor([vocabulary.start]), ids]), 1 + skipped)


KIND = Causal()
