"""A key-value cache that grows in place. transformers' own spends two fifths of a step on copying itself."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer, PreTrainedConfig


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
