"""A masked language model: hidden tokens are predicted from both sides, and a text's cost is a pseudo-likelihood."""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.model.head import OutputHead
from tokengraft.pipeline.model.kinds import Examples, Kind
from tokengraft.pipeline.model.loading import final_hidden
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# Every seventh token is hidden, much as in pretraining.
_STRIDE = 7


class Masked(Kind):
    generates, extra_positions, text_factor = False, 2, 3

    def examples(self, windows: np.ndarray, vocabulary: Vocabulary) -> Examples:
        ids = torch.from_numpy(windows.astype(np.int64))
        start, end = (torch.full((len(ids), 1), token) for token in (vocabulary.start, vocabulary.end))
        # The pattern's phase comes from the window's own tokens, so it needs no random state.
        hidden = (torch.arange(ids.shape[1]) + ids.sum(1, keepdim=True)) % min(_STRIDE, ids.shape[1]) == 0
        inputs = torch.cat([start, ids.masked_fill(hidden, vocabulary.roles["mask"]), end], 1)
        previous = torch.cat([start, ids[:, :-1]], 1)
        return Examples(inputs, torch.nn.functional.pad(hidden, (1, 1)), ids[hidden], previous[hidden])

    def token_nats(self, model: PreTrainedModel, vocabulary: Vocabulary, ids: Tensor, skipped: int) -> Tensor:
        places = torch.arange(len(ids))  # on the CPU, since a spread model's states may be on any GPU
        read = torch.cat([ids.new_tensor([vocabulary.start]), ids, ids.new_tensor([vocabulary.end])])
        read = read.repeat(min(_STRIDE, len(ids)), 1)
        read[places % _STRIDE, places + 1] = vocabulary.roles["mask"]
        hidden = final_hidden(model, input_ids=read)[places % _STRIDE, places + 1]
        return OutputHead(model).nats(hidden[skipped:], ids[skipped:])


KIND = Masked()
