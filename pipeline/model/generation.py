"""Generating text from many prompts at once."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicLayer, PreTrainedConfig, PreTrainedModel

from tokengraft.pipeline.model.lm_head import LMHead
from tokengraft.pipeline.model.loading import context_limit, intercepted_head
from tokengraft.pipeline.system.progress import parts, track
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# A CPU multiplies no faster with more rows than the first.
_MOST_ROWS, _MOST_ROWS_ON_A_GPU = 64, 1024
_SHARE_OF_FREE_MEMORY = 0.5


def cached_values_per_token(config: PreTrainedConfig) -> int:
    """At most: a sliding window or a recurrent layer holds fewer."""
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    shared = getattr(config, "num_key_value_heads", None) or heads
    head = getattr(config, "head_dim", None) or config.hidden_size // heads
    return 2 * config.num_hidden_layers * shared * head


def reserve(cache: Cache | None, length: int) -> None:
    """Room for so many tokens, in each layer of plain attention."""
    layers = getattr(cache, "layers", [])
    for i, layer in enumerate(layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layers[i] = _ReservedLayer(layer, length)


class _ReservedLayer(DynamicLayer):
    """A key-value cache that grows in place. transformers' own spends two fifths of a step on copying itself."""

    def __init__(self, filled: Any, length: int) -> None:
        super().__init__()
        self.__dict__.update(vars(filled))
        self.rooms = [part.new_empty(*part.shape[:2], length, part.shape[3]) for part in (filled.keys, filled.values)]
        self.keys = self.values = filled.keys[:, :, :0]
        self.update(filled.keys, filled.values)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        rows, start = len(key_states), self.keys.shape[2]
        end = start + key_states.shape[2]
        for room, states in zip(self.rooms, (key_states, value_states), strict=True):
            room[:rows, :, start:end] = states
        self.keys, self.values = (room[:rows, :, :end] for room in self.rooms)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """To no more rows than it has. Only those that change their place are copied."""
        wanted, end = beam_idx.cpu(), self.keys.shape[2]
        (moved,) = torch.where(wanted != torch.arange(len(wanted)))
        for room in self.rooms:
            room[moved, :, :end] = room[wanted[moved], :, :end]
        self.keys, self.values = (room[: len(wanted), :, :end] for room in self.rooms)


def stop_tokens(model: PreTrainedModel, vocabulary: Vocabulary) -> np.ndarray:
    """Marks the tokens at which `generate` and the serving engines end a text."""
    listed = model.generation_config.eos_token_id
    return np.isin(np.arange(len(vocabulary)), vocabulary.end if listed is None else listed)


def next_logits(
    model: PreTrainedModel, ids: np.ndarray, cache: Cache | None, wanted: np.ndarray
) -> tuple[Tensor, Cache | None]:
    """In fp32, for the rows that are `wanted`. A model that gives no cache must be given the whole prefix again."""
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    memory: dict[str, object] = {} if cache is None else {keyword: cache}
    with intercepted_head(model) as states:
        output = model(input_ids=torch.from_numpy(ids).to(model.device), use_cache=True, **memory)
    kept = getattr(output, keyword, None)
    logits = LMHead(model)(states[0][np.flatnonzero(wanted).tolist(), -1])
    return logits, kept if isinstance(kept, Cache) else None


@dataclass
class TextGenerator:
    model: PreTrainedModel
    vocabulary: Vocabulary
    seed: int = 0
    _generator: torch.Generator = field(init=False)

    def __post_init__(self) -> None:
        self._generator = torch.Generator().manual_seed(self.seed)

    @torch.inference_mode()
    def generate(
        self, prompts: Sequence[np.ndarray], length: int, temperature: float = 0, stops: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """Up to `length` tokens after each prompt, or as many as the context holds; greedy at temperature 0.

        A text ends with the first token that `stops` marks. With no `stops`, no special token is written.
        """
        generated = [np.zeros(0, np.int64)] * len(prompts)
        fitting = [i for i, prompt in enumerate(prompts) if len(prompt) < context_limit(self.model)]
        fitting.sort(key=lambda i: len(prompts[i]))
        # Drawn beforehand, so that no text depends on how many are written at once.
        draws = torch.rand(len(prompts), length, generator=self._generator)
        rows = self._rows_that_fit(max(map(len, prompts), default=0) + length)
        batches = np.array_split(fitting, math.ceil(len(fitting) / rows)) if fitting else []
        for batch, part in zip(batches, parts(*map(len, batches), nested=True), strict=True):
            with part:
                texts = self._batch([prompts[i] for i in batch], draws[batch], temperature, stops)
            for i, ids in zip(batch, texts, strict=True):
                generated[i] = ids
        return generated

    def _rows_that_fit(self, tokens: int) -> int:
        model = self.model
        each = tokens * cached_values_per_token(model.config) * model.dtype.itemsize + 16 * len(self.vocabulary)
        fitting = int(_SHARE_OF_FREE_MEMORY * Runtime(model.device, model.dtype).free_memory() / each)
        return max(1, min(fitting, _MOST_ROWS_ON_A_GPU if model.device.type == "cuda" else _MOST_ROWS))

    def _batch(
        self, prompts: list[np.ndarray], draws: Tensor, temperature: float, stops: np.ndarray | None
    ) -> list[np.ndarray]:
        """All rows move in step, and a row that is still inside its prompt reads that. So none needs padding."""
        length = draws.shape[1]
        sizes = np.array([len(prompt) for prompt in prompts])
        ids = np.full((len(prompts), min(sizes.max() + length, context_limit(self.model))), -1)
        ids[np.arange(ids.shape[1]) < sizes[:, None]] = np.concatenate(prompts)
        banned = torch.from_numpy(self.vocabulary.special & (stops is None)).to(self.model.device)
        rows, cache, read = np.arange(len(prompts)), None, 0
        # A chat template's opening is most of a short prompt, and is read once for all rows.
        if (common := int((ids == ids[0]).all(0)[: sizes.min()].cumprod().sum())) > 1:
            cache = next_logits(self.model, ids[:1, :common], None, np.zeros(1, bool))[1]
            if cache is not None and common < sizes.min():
                cache.reorder_cache(torch.zeros(len(rows), dtype=torch.long))
                read = common
            else:
                cache = None
        # One token at a time after a cache, since a recurrent layer cannot go on from its state with several.
        for place in track(range(read + 1 if read else sizes.min(), ids.shape[1]), "generating text"):
            decoding = sizes[rows] <= place
            logits, cache = next_logits(self.model, ids[rows, 0 if cache is None else read : place], cache, decoding)
            read, going = place, sizes[rows] + length > place + 1
            reserve(cache, ids.shape[1])
            if decoding.any():
                own = rows[decoding]
                ids[own, place] = drawn = _draw(logits, banned, temperature, draws[own, place - sizes[own]])
                going[decoding] &= True if stops is None else ~stops[drawn]
            if not going.any():
                break
            # The last rows fill the places of those that have ended, so that few are moved.
            order = np.arange(going.sum())
            order[~going[order]] = len(order) + np.flatnonzero(going[len(order) :])
            if cache is not None and not going.all():
                cache.reorder_cache(torch.from_numpy(order))
            rows = rows[order]
        return [row[size:][row[size:] >= 0] for row, size in zip(ids, sizes, strict=True)]


def _draw(logits: Tensor, banned: Tensor, temperature: float, uniform: Tensor) -> np.ndarray:
    logits = logits[:, : len(banned)].to(banned.device)
    logits.masked_fill_(banned[: logits.shape[1]], -math.inf)
    if not temperature:
        return logits.argmax(-1).cpu().numpy()
    cumulative = logits.sub_(logits.amax(1, keepdim=True)).div_(temperature).exp_().cumsum_(-1).contiguous()
    marks = uniform[:, None].to(logits.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, marks)[:, 0].clamp(max=logits.shape[1] - 1).cpu().numpy()
