"""An encoder-decoder that is told its languages: its translations, and how likely given ones are."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tokengraft.pipeline.model.adapters.seq2seq import Seq2Seq
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.languages import Direction, Framer

_IGNORED = -100
_TRANSLATED_AT_ONCE = 32
# A translation that is longer than this is stuck in a loop.
_TOKENS_PER_INPUT_TOKEN, _SPARE_TOKENS = 3, 16


class Example(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray
    forced: int
    """How many of the labels are given to the decoder, and never predicted."""
    bytes: int
    """Of the translation."""

    @property
    def tokens(self) -> int:
        return len(self.inputs) + len(self.labels)


class Translator(Seq2Seq):
    @cached_property
    def framer(self) -> Framer:
        return Framer(self.vocabulary, self.limit)

    def examples(self, direction: Direction, texts: Sequence[str], translations: Sequence[str]) -> list[Example]:
        sides = self.framer.inputs(direction, texts), self.framer.labels(direction, translations), translations
        return [Example(a, b, bool(direction.forced), len(text.encode())) for a, b, text in zip(*sides, strict=True)]

    def nats(self, examples: Sequence[Example]) -> Tensor:
        """Examples × labels. Zero for padding and for a forced token."""
        start = self.model.generation_config.decoder_start_token_id
        given = self._padded([np.append(start, one.labels[:-1]) for one in examples], self.pad)
        wanted = [np.append([_IGNORED] * one.forced, one.labels[one.forced :]) for one in examples]
        asked = self._asked([one.inputs for one in examples])
        logits = self.model(**asked, decoder_input_ids=given, use_cache=False).logits.float()
        labels = self._padded(wanted, _IGNORED).to(logits.device)
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return losses.view_as(labels)

    @torch.no_grad()
    def translate(self, direction: Direction, texts: Sequence[str]) -> list[str]:
        """Greedily."""
        inputs, found = self.framer.inputs(direction, texts), dict[int, str]()
        forced = self.vocabulary.tokenizer.token_to_id(direction.forced) if direction.forced else None
        greedy = {"do_sample": False, "num_beams": 1, "min_length": 0, "max_new_tokens": None}
        order = np.argsort(list(map(len, inputs)), kind="stable").tolist()
        for first in track(range(0, len(order), _TRANSLATED_AT_ONCE), f"translating {direction.name}"):
            places = order[first : first + _TRANSLATED_AT_ONCE]
            asked = self._asked([inputs[i] for i in places])
            longest = min(self.limit, _SPARE_TOKENS + _TOKENS_PER_INPUT_TOKEN * asked["input_ids"].shape[1])
            written = self.model.generate(**asked, **greedy, max_length=longest, forced_bos_token_id=forced)
            found.update(zip(places, (self.vocabulary.decode(ids).strip() for ids in written.tolist()), strict=True))
        return [found[i] for i in range(len(texts))]

    def _asked(self, inputs: Sequence[np.ndarray]) -> dict[str, Tensor]:
        masks = list(map(np.ones_like, inputs))
        return {"input_ids": self._padded(inputs, self.pad), "attention_mask": self._padded(masks, 0)}

    def _padded(self, rows: Sequence[np.ndarray], value: int) -> Tensor:
        return pad_sequence([torch.from_numpy(row).long() for row in rows], True, value).to(self.model.device)
