"""Verifying under-trained tokens by prompting: a model cannot repeat a token that it never learned."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedModel

from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

UNREPEATABLE = 0.01
_BATCH = 16
# The token goes between the parts, and should come again after the last.
_PROMPTS = (
    ("Copy each word.\nword: river\ncopy: river\nword: 42\ncopy: 42\nword:", "\ncopy:"),
    ("The password is", ". Remember it. The password is"),
    ("", "\n", "\n", "\n", "\n"),
)


@torch.inference_mode()
def repeat_probability(model: PreTrainedModel, vocabulary: Vocabulary, ids: Sequence[int]) -> np.ndarray:
    """For each token, the highest probability that a causal model gives it under any prompt to repeat it."""
    best = torch.zeros(len(ids))
    for parts in track(_PROMPTS, "prompting"):
        first, *rest = (part.tolist() for part in vocabulary.encode(parts))
        prompt = torch.tensor([vocabulary.start, *first, *(i for part in rest for i in (-1, *part))])
        for start in range(0, len(ids), _BATCH):
            tokens = torch.tensor(ids[start : start + _BATCH])[:, None]
            logits = model(input_ids=torch.where(prompt < 0, tokens, prompt).to(model.device)).logits[:, -1]
            chances = logits.float().softmax(-1).cpu().gather(1, tokens)[:, 0]
            best[start : start + _BATCH] = best[start : start + _BATCH].maximum(chances)
    return best.numpy()
