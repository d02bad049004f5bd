"""Matching the source's states a third of the way up, wherever both tokenizations end a token on the same byte."""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.model.blocks import blocks_of, low_depth, low_states
from tokengraft.pipeline.model.loading import context_limit
from tokengraft.pipeline.teacher.retokenize import Retokenizer


def state_distance(states: Tensor, wanted: Tensor) -> Tensor:
    """Summed over places. It is relative and logarithmic, since a few places hold huge activations."""
    wanted = wanted.to(states.device, torch.float32)
    return ((states.float() - wanted).square().sum(1) / (wanted.square().sum(1) + 1e-12)).log1p().sum()


class SelfDistillation:
    """For `train.self_distillation`: the source's lowest blocks read every batch anew."""

    def __init__(self, model: PreTrainedModel, retokenize: Retokenizer) -> None:
        self.model, self.retokenize, self.depth = model, retokenize, low_depth(model)
        for block in blocks_of(model)[self.depth :]:
            block.to("meta")

    def distance(self, inputs: Tensor, states: Tensor) -> Tensor:
        total, limit = states.sum() * 0, context_limit(self.model)
        for ids, own in zip(inputs.cpu().numpy(), states, strict=True):
            spelled = self.retokenize(ids[1:])
            ours = np.flatnonzero((spelled.ends > 0) & (spelled.ends < limit))
            read = torch.from_numpy(np.append(self.retokenize.source.start, spelled.ids)[:limit])
            with torch.no_grad():
                (wanted,) = low_states(self.model, read[None].to(states.device), [self.depth])
            total = total + state_distance(own[ours + 1], wanted[0, spelled.ends[ours]])
        return total
