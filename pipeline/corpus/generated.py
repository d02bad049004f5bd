"""A sample of what a model knows, in its own words."""

import math

import torch
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.models import context_limit
from tokengraft.pipeline.progress import track
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_LENGTH = 128
_BATCH = 64
_FEWEST_DOCUMENTS = 8


@torch.inference_mode()
def generate_documents(model: PreTrainedModel, vocabulary: Vocabulary, tokens: int, seed: int) -> list[str]:
    """Documents sampled at temperature 1 with no cut-off, so that their words are as varied as the model's."""
    length = min(_LENGTH, context_limit(model) - 1, tokens // _FEWEST_DOCUMENTS)
    count = math.ceil(tokens / length)
    generator = torch.Generator().manual_seed(seed)
    ordinary = torch.from_numpy(~vocabulary.special).to(model.device)
    ids = torch.full((count, length + 1), vocabulary.start, device=model.device)
    cache = None
    for first, place in track([(row, i) for row in range(0, count, _BATCH) for i in range(length)], "generating text"):
        batch = ids[first : first + _BATCH]
        cache = cache if place else None
        # A model that keeps no such cache reads the whole prefix again.
        unread = batch[:, place if cache else 0 : place + 1]
        output = model(input_ids=unread, use_cache=True, **({"past_key_values": cache} if cache else {}))
        cache = getattr(output, "past_key_values", None)
        logits = output.logits[:, -1, : len(vocabulary)].float()
        cumulative = logits.masked_fill(~ordinary[: logits.shape[1]], -math.inf).softmax(-1).cumsum(-1)
        draws = torch.rand(len(batch), 1, generator=generator).to(model.device) * cumulative[:, -1:]
        batch[:, place + 1] = torch.searchsorted(cumulative, draws)[:, 0].clamp(max=logits.shape[1] - 1)
    documents = (vocabulary.decode(row).replace("\ufffd", "").replace("\0", "") for row in ids[:, 1:].tolist())
    return [text for text in documents if text.strip()]
