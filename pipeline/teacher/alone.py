"""What the source's lowest blocks make of a token's pieces, read with no context."""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.model.blocks import low_depth, low_states
from tokengraft.pipeline.model.loading import context_limit
from tokengraft.pipeline.system.progress import track

_TOKENS_PER_BATCH = 768


@torch.no_grad()
def read_alone(model: PreTrainedModel, start: int, pieces: np.ndarray, counts: np.ndarray) -> Tensor:
    """Depths × tokens × width: the states at each token's last piece. `pieces` holds all tokens', end to end."""
    low, ends = low_depth(model), counts.cumsum()
    depths, lengths = (min(2, low), (low + 1) // 2, low), counts.clip(max=context_limit(model) - 1)
    states = torch.zeros(len(depths), len(counts), model.config.get_text_config().hidden_size)
    batches = [
        batch
        for length in np.unique(lengths[lengths > 0])
        for alike in [np.flatnonzero(lengths == length)]
        for batch in np.array_split(alike, 1 + len(alike) * (length + 1) // _TOKENS_PER_BATCH)
        if len(batch)
    ]
    for batch in track(batches, "reading new tokens"):
        ids = np.insert(pieces[ends[batch, None] + np.arange(-lengths[batch[0]], 0)], 0, start, axis=1)
        found = low_states(model, torch.from_numpy(ids).to(model.device), depths)
        states[:, batch] = torch.stack([part[:, -1].to("cpu", torch.float32) for part in found])
    return states
