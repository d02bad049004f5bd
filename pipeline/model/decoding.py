"""A causal model writing after many prompts at once."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from tokengraft.pipeline.model.loading import context_limit
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_BATCH = 64


def stop_tokens(model: PreTrainedModel, vocabulary: Vocabulary) -> np.ndarray:
    """Marks the tokens at which `generate` and the serving engines end a text."""
    listed = model.generation_config.eos_token_id
    return np.isin(np.arange(len(vocabulary)), vocabulary.end if listed is None else listed)


@dataclass
class Decoder:
    model: PreTrainedModel
    vocabulary: Vocabulary
    seed: int = 0
    _generator: torch.Generator = field(init=False)

    def __post_init__(self) -> None:
        self._generator = torch.Generator().manual_seed(self.seed)

    @torch.inference_mode()
    def write(
        self, prompts: Sequence[np.ndarray], length: int, temperature: float = 0, stops: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """Up to `length` tokens after each prompt, or as many as the context holds; greedy at temperature 0.

        A text ends with the first token that `stops` marks. With no `stops`, no special token is written.
        """
        written = [np.zeros(0, np.int64)] * len(prompts)
        fitting = [i for i, prompt in enumerate(prompts) if len(prompt) < context_limit(self.model)]
        fitting.sort(key=lambda i: len(prompts[i]))
        for first in range(0, len(fitting), _BATCH):
            batch = fitting[first : first + _BATCH]
            for i, ids in zip(batch, self._batch([prompts[i] for i in batch], length, temperature, stops), strict=True):
                written[i] = ids
        return written

    def _batch(
        self, prompts: list[np.ndarray], length: int, temperature: float, stops: np.ndarray | None
    ) -> list[np.ndarray]:
        """All rows move in step, and a row that is still inside its prompt reads that. So none needs padding."""
        sizes = np.array([len(prompt) for prompt in prompts])
        ids = np.full((len(prompts), min(sizes.max() + length, context_limit(self.model))), -1)
        ids[np.arange(ids.shape[1]) < sizes[:, None]] = np.concatenate(prompts)
        banned = torch.from_numpy(self.vocabulary.special & (stops is None)).to(self.model.device)
        rows, cache, read = np.arange(len(prompts)), None, 0
        # A chat template's opening is most of a short prompt, and is read once for all rows.
        if (common := int((ids == ids[0]).all(0)[: sizes.min()].cumprod().sum())) > 1:
            cache = self._step(ids[:1, :common], None, np.zeros(1, bool))[1]
            if cache is not None and common < sizes.min():
                cache.reorder_cache(torch.zeros(len(rows), dtype=torch.long))
                read = common
            else:
                cache = None
        # One token at a time after a cache, since a recurrent layer cannot go on from its state with several.
        for place in track(range(read + 1 if read else sizes.min(), ids.shape[1]), "generating text"):
            writing = sizes[rows] <= place
            logits, cache = self._step(ids[rows, 0 if cache is None else read : place], cache, writing)
            read, going = place, sizes[rows] + length > place + 1
            if writing.any():
                ids[rows[writing], place] = drawn = self._draw(logits, banned, temperature)
                going[writing] &= True if stops is None else ~stops[drawn]
            if not going.any():
                break
            if cache is not None and not going.all():
                cache.reorder_cache(torch.from_numpy(np.flatnonzero(going)))
            rows = rows[going]
        return [row[size:][row[size:] >= 0] for row, size in zip(ids, sizes, strict=True)]

    def _step(self, ids: np.ndarray, cache: Cache | None, writing: np.ndarray) -> tuple[Tensor, Cache | None]:
        """The logits of the rows that are `writing`. A model that gives no cache reads the whole prefix again."""
        model, chosen = self.model, np.flatnonzero(writing).tolist()
        keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        memory: dict[str, object] = {} if cache is None else {keyword: cache}
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, given: (given[0][chosen, -1:],)):
            output = model(input_ids=torch.from_numpy(ids).to(model.device), use_cache=True, **memory)
        kept = getattr(output, keyword, None)
        return output.logits[:, -1], kept if isinstance(kept, Cache) else None

    def _draw(self, logits: Tensor, banned: Tensor, temperature: float) -> np.ndarray:
        logits = logits[:, : len(banned)].float().to(banned.device)
        logits.masked_fill_(banned[: logits.shape[1]], -math.inf)
        if not temperature:
            return logits.argmax(-1).cpu().numpy()
        cumulative = (logits / temperature).softmax(-1).cumsum_(-1)
        draws = torch.rand(len(logits), 1, generator=self._generator).to(logits.device) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, draws)[:, 0].clamp(max=logits.shape[1] - 1).cpu().numpy()
