"""Dynamic tokenization: shorter inputs for the unchanged source, with embeddings from a hypernetwork."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from transformers import BatchEncoding, PreTrainedModel

from tokengraft.pipeline.checkpoint.architecture import skeleton
from tokengraft.pipeline.config.hypernetwork import source_of
from tokengraft.pipeline.experimental.stored_hypernetwork import StoredHypernetwork
from tokengraft.pipeline.experimental.tokenizations import merge_tokens
from tokengraft.pipeline.hub.repository import fetch, pin_model
from tokengraft.pipeline.model.loading import load_model, scale_of
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.pipeline.vocab.alignment import Alignment
from tokengraft.pipeline.vocab.files import as_vocabulary, load_tokenizer

_SAVING = 0.2


class DynamicTokenizer:
    """Merges the most frequent pairs of each batch, and gives `inputs_embeds` and `attention_mask`."""

    def __init__(self, stored: StoredHypernetwork, tokenizer: Any, embedding: nn.Embedding, cache_size: int) -> None:
        self._tokenizer, self._vocabulary, self._embedding = tokenizer, as_vocabulary(tokenizer), embedding
        stored.check_tokens(self._vocabulary)
        stored.check_embeddings(embedding.weight.detach())
        self._network, self._scale, self._cache_size = stored.network, scale_of(embedding), cache_size
        self._cache: OrderedDict[bytes, Tensor] = OrderedDict()

    @classmethod
    def load(
        cls, folder: str | Path, model: PreTrainedModel | str | Path | None = None, *, cache_size: int = 16384
    ) -> "DynamicTokenizer":
        """`folder` is one that `tokengraft hypernetwork` wrote.

        Args:
            model: the source or a fine-tune of it, loaded or by name. A loaded one lends its embedding, so that the
                rows have its device and dtype. By default it is the source, on the CPU and in its stored dtype.
            cache_size: how many composed rows are kept between calls.
        """
        stored = StoredHypernetwork.load(Path(folder).expanduser())
        config = stored.config
        if not isinstance(model, str | Path | None):
            inner = [part for part in getattr(model, "modules", tuple)() if isinstance(part, PreTrainedModel)]
            if not inner:
                raise InputError(f"A {type(model).__name__} holds no transformer; pass a model, its folder or its id.")
            own = inner[0].name_or_path
            # A fine-tune may have markers of its own. A model that was built in memory or saved alone has no tokenizer.
            lacks_tokenizer = not own or (Path(own).is_dir() and not Path(own, "tokenizer_config.json").is_file())
            is_source = (
                lacks_tokenizer
                or (own == config["source"] and config.get("revision"))
                or (Path(own).is_absolute() and not Path(own).exists())
            )
            pin = pin_model(source_of(config), "The source") if is_source else pin_model(own, "model")
            return cls(stored, load_tokenizer(fetch(pin, "tokenizer"))[0], inner[0].get_input_embeddings(), cache_size)
        files = fetch(pin_model(str(model or source_of(config)), "model" if model else "The source"), "weights")
        loaded = load_model(files, Runtime(torch.device("cpu"), skeleton(files).dtype))
        return cls(stored, load_tokenizer(files)[0], loaded.get_input_embeddings(), cache_size)

    @torch.no_grad()
    def __call__(
        self,
        texts: str | Sequence[str],
        *,
        merges: int | None = None,
        saving: float | None = None,
        max_length: int | None = None,
        add_special_tokens: bool = True,
        padding_side: Literal["left", "right"] | None = None,
        return_offsets_mapping: bool = False,
    ) -> BatchEncoding:
        """
        Args:
            merges: how many distinct pairs to merge. With 0, the result is the source's own input.
            saving: or the share of the batch's tokens to save, as far as its words allow. By default 0.2.
            max_length: where to cut each text, in the source's tokens.
            return_offsets_mapping: adds `offset_mapping`, each token's span of characters in its text.
        """
        texts = [texts] if isinstance(texts, str) else list(texts)
        _check(texts, merges, saving, max_length, padding_side)
        encoded = self._tokenizer(
            texts,
            add_special_tokens=add_special_tokens,
            truncation=max_length is not None,
            max_length=max_length,
            return_offsets_mapping=return_offsets_mapping,
        )
        pieces, lengths = merge_tokens(
            self._vocabulary,
            [np.array(ids, np.int64) for ids in encoded["input_ids"]],
            math.inf if merges is None else merges,
            (_SAVING if merges is None else 1.0) if saving is None else saving,
        )
        mask = np.arange(lengths.max()) < lengths[:, None]
        mask = np.ascontiguousarray(mask[:, ::-1]) if (padding_side or self._tokenizer.padding_side) == "left" else mask
        found = {"inputs_embeds": self._embedded(pieces, mask), "attention_mask": torch.from_numpy(mask).long()}
        if return_offsets_mapping:
            spans = np.array([span for own in encoded["offset_mapping"] for span in own], np.int64).reshape(-1, 2)
            offsets = np.zeros((*mask.shape, 2), np.int64)
            offsets[mask] = np.column_stack([spans[pieces.offsets[:-1], 0], spans[pieces.offsets[1:] - 1, 1]])
            found["offset_mapping"] = torch.from_numpy(offsets)
        return BatchEncoding({name: part.to(self._embedding.weight.device) for name, part in found.items()})

    def _embedded(self, pieces: Alignment, mask: np.ndarray) -> Tensor:
        ids = np.full(mask.shape, self._vocabulary.roles.get("pad", self._vocabulary.end))
        ids[mask], merged = pieces.sources[pieces.offsets[:-1]], np.flatnonzero(pieces.counts > 1)
        embedded = self._embedding(torch.from_numpy(ids).to(self._embedding.weight.device))
        if len(merged):
            row, place = np.nonzero(mask)
            embedded[row[merged], place[merged]] = self._composed(pieces.of_rows(merged)).to(embedded)
        return embedded

    def _composed(self, pieces: Alignment) -> Tensor:
        """The cache holds the rows that were used last."""
        keys = [part.tobytes() for part in np.split(pieces.sources, pieces.offsets[1:-1])]
        if missing := {key: i for i, key in enumerate(keys) if key not in self._cache}:
            table = self._embedding.weight
            rows = self._network.to(table.device).embeddings_of(pieces.of_rows(np.array([*missing.values()])), table)
            self._cache.update(zip(missing, (self._scale * row for row in rows), strict=True))
        composed = torch.stack([self._cache[key] for key in keys])
        for key in keys:
            self._cache.move_to_end(key)
        while len(self._cache) > max(0, self._cache_size):
            self._cache.popitem(last=False)
        return composed


def _check(
    texts: list[str], merges: int | None, saving: float | None, max_length: int | None, padding_side: str | None
) -> None:
    if not texts or not all(isinstance(text, str) for text in texts):
        raise InputError("There is nothing to tokenize, or something other than text; pass a list of strings.")
    if merges is not None and saving is not None:
        raise InputError("merges and saving both say how far to merge; pass one of them.")
    if padding_side not in (None, "left", "right"):
        raise InputError(f"padding_side is {padding_side!r}; pass 'left' or 'right'.")
    if max_length is not None and max_length < 1:
        raise InputError(f"max_length is {max_length}; pass at least 1, or None for no limit.")
    if (merges or 0) < 0 or (merges or 0) % 1 or not 0 <= (saving or 0) <= 1:
        raise InputError(
            "merges is a count, and saving a share between 0 and 1; pass one like merges=50 or saving=0.2."
        )
