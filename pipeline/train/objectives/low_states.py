"""Matching the source's states a third of the way up, wherever both tokenizations end a token on the same byte."""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.align.signal import TokenizerPair
from tokengraft.pipeline.model.adapters.language import Examples
from tokengraft.pipeline.model.blocks import blocks_of, early_depth, early_states, state_distance
from tokengraft.pipeline.model.loading import context_limit, load_model
from tokengraft.pipeline.teacher.aligned_positions import Retokenizer
from tokengraft.pipeline.train.spec import TrainingSpec
from tokengraft.pipeline.train.student import Objective, Student


def objective(spec: TrainingSpec, pairing: TokenizerPair, student: Student) -> Objective | None:
    if not (weight := spec.settings.self_distillation):
        return None
    source = load_model(spec.source, student.runtime, spread=False)
    return SelfDistillation(source, Retokenizer(pairing.source, pairing.target), weight)


class SelfDistillation(Objective):
    """For `train.self_distillation`: the source's lowest blocks read every batch anew."""

    def __init__(self, model: PreTrainedModel, retokenize: Retokenizer, weight: float) -> None:
        self.model, self.retokenize, self.weight, self.depths = model, retokenize, weight, (early_depth(model),)
        for block in blocks_of(model)[early_depth(model) :]:
            block.to("meta")

    def on_states(self, examples: Examples, states: dict[int, Tensor]) -> Tensor:
        low = states[self.depths[0]]
        total, limit = low.sum() * 0, context_limit(self.model)
        for ids, own in zip(examples.inputs.cpu().numpy(), low, strict=True):
            spelled = self.retokenize(ids[1:])
            ours = np.flatnonzero((spelled.ends > 0) & (spelled.ends < limit))
            read = torch.from_numpy(np.append(self.retokenize.source.start, spelled.ids)[:limit])
            with torch.no_grad():
                (wanted,) = early_states(self.model, read[None].to(low.device), self.depths)
            total = total + state_distance(own[ours + 1], wanted[0, spelled.ends[ours]])
        return self.weight * total
