"""A sentence encoder: one vector for a text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.layout import read_header
from tokengraft.pipeline.hub.model_config import modules_of
from tokengraft.pipeline.hub.repository import listed_files
from tokengraft.pipeline.model.adapters.task import Encoded, Input, TaskAdapter
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import read_json
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# Older files have a switch for each mode, and join them in this order.
_SWITCHES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


class SentenceHead(nn.Module):
    """A bare encoder gets the mean of its tokens' states."""

    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self.modes, self.includes_prompt, self.layers = ["mean"], True, nn.Sequential()
        for name, place in modules_of(folder) if folder else ():
            config = read_json(place / "config.json")
            if name == "Pooling":
                switched = [mode for key, mode in _SWITCHES.items() if config.get(f"pooling_mode_{key}")]
                modes = config.get("pooling_mode") or switched or "mean"
                self.modes = [modes] if isinstance(modes, str) else modes
                self.includes_prompt = config.get("include_prompt", True)
            elif name in ("Dense", "Normalize"):
                self.layers.append(_Dense(place) if name == "Dense" else _Normalize())

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        return self.layers(torch.cat([_pooled(mode, states, mask[..., None].float()) for mode in self.modes], 1))


def _pooled(mode: str, states: Tensor, mask: Tensor) -> Tensor:
    if mode in ("cls", "lasttoken"):
        return states.take_along_dim((mask if mode == "cls" else mask.cumsum(1)).argmax(1, keepdim=True), 1)[:, 0]
    if mode == "max":
        return states.masked_fill(mask == 0, -1e9).amax(1)
    if mode == "weightedmean":
        mask = mask * torch.ones_like(mask).cumsum(1)
    count = mask.sum(1).clamp(min=1e-9)
    return (states * mask).sum(1) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=1)


class _Dense(nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        config = read_json(folder / "config.json")
        try:
            sizes = config["in_features"], config["out_features"]
            self.linear = nn.Linear(*sizes, bias=config.get("bias", True))
            # Looked up among torch's own, so that a file cannot name code to import.
            self.activation = getattr(nn, config.get("activation_function", "Tanh").rpartition(".")[2])()
            projects = sizes[0] != sizes[1]
            self.residual = None
            if config.get("use_residual"):
                self.residual = nn.Linear(*sizes, bias=False) if projects else nn.Identity()
            self.load_state_dict({name: part.load() for name, part in read_header(listed_files(folder)[0]).items()})
        except (LookupError, AttributeError, TypeError, RuntimeError) as error:
            raise InputError(f"{folder} is no whole Dense module; download or save the model again.") from error

    def forward(self, vectors: Tensor) -> Tensor:
        result = self.activation(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


class Embedding(TaskAdapter):
    def __init__(self, model: PreTrainedModel, vocabulary: Vocabulary, folder: Path | None = None) -> None:
        super().__init__(model, vocabulary, folder)
        self.head = SentenceHead(folder).to(model.device).requires_grad_(False)
        self.prompts: list[str] = sorted(set((self.settings.get("prompts") or {}).values())) or [""]

    def inputs(self, sentences: Sequence[str]) -> list[Input]:
        """Its prompts take turns."""
        return [Input(self.prompts[i % len(self.prompts)] + sentence) for i, sentence in enumerate(sentences)]

    def encode(self, inputs: Sequence[Input]) -> Encoded:
        lowers = self.settings.get("do_lower_case")
        return super().encode([Input(one.text.lower()) for one in inputs] if lowers else inputs)

    def values(self, inputs: Sequence[Input], encoded: Encoded, result: Any) -> Tensor:
        mask = encoded.mask.clone()
        for row, one in () if self.head.includes_prompt else zip(mask, inputs, strict=True):
            if prompt := max(filter(one.text.startswith, ["", *self.prompts]), key=len):
                ids = self.encode([Input(prompt)]).ids[0].tolist()
                row[: len(ids) - int(self.vocabulary.special[ids[-1]])] = 0
        return self.head(result.last_hidden_state.to(mask.device, torch.float32), mask)

    def distance(self, student: Tensor, teacher: Tensor, is_read: Tensor) -> Tensor:
        """One minus the cosine, for vectors of one length. Lengths matter where similarity is a dot product."""
        return ((student - teacher).square().sum(1) / (2 * teacher.square().sum(1) + 1e-12)).sum()
