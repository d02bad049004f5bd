"""A model that is judged by its outputs. The source's outputs are the labels, so no others are needed."""

import inspect
import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.hub.model_config import sentence_settings
from tokengraft.pipeline.model.adapters import adapter_class
from tokengraft.pipeline.model.blocks import state_distance
from tokengraft.pipeline.model.loading import context_limit
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# In a script without spaces, each letter counts as a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[^\W{_UNSPACED}]+|\S\p{{M}}*")

_LONGEST = 512
_BYTES_PER_BATCH = 2048
_QUERY_WORDS = 6


class Input(NamedTuple):
    text: str
    pair: str | None = None
    reply: str | None = None
    """What a decoder is to score."""
    words: list[tuple[int, int]] | None = None
    """Where a labelled file says that the words of `text` are."""

    @property
    def size(self) -> int:
        return len((self.text + (self.pair or "")).encode())


def word_spans(text: str) -> list[tuple[int, int]]:
    return [match.span() for match in _WORD.finditer(text)]


@dataclass(frozen=True)
class Encoded:
    """Inputs as tensors, with each token's word, so that two tokenizations can be compared word by word."""

    ids: Tensor
    mask: Tensor
    types: Tensor
    words: Tensor
    """Inputs × words × tokens: which tokens spell each word of the text, and then of its pair."""

    @classmethod
    def of(
        cls, inputs: Sequence[Input], vocabulary: Vocabulary, limit: int, pad: int, device: torch.device
    ) -> "Encoded":
        vocabulary.tokenizer.enable_truncation(limit, direction=vocabulary.options.get("truncation_side", "right"))
        try:
            encodings = vocabulary.tokenizer.encode_batch([one.text if one.pair is None else one[:2] for one in inputs])
        finally:
            vocabulary.tokenizer.no_truncation()
        spans = [
            np.array(
                [(0, *span) for span in one.words or word_spans(one.text)]
                + [(1, *span) for span in word_spans(one.pair or "")]
            ).reshape(-1, 3)
            for one in inputs
        ]
        length = max(1, *map(len, encodings))
        words = np.zeros((len(inputs), max(1, *map(len, spans)), length), bool)
        for row, (side, start, end), encoding in zip(
            words, (own.T[..., None] for own in spans), encodings, strict=True
        ):
            sides = np.array([-1 if which is None else which for which in encoding.sequence_ids])
            begins, ends = np.array(encoding.offsets).reshape(-1, 2).T
            row[: len(side), : len(sides)] = (side == sides) & (begins < end) & (ends > start)
            encoding.pad(length, pad_id=pad)
        columns = ([getattr(one, key) for one in encodings] for key in ("ids", "attention_mask", "type_ids"))
        return cls(*(torch.tensor(part, device=device) for part in (*columns, words)))

    @property
    def is_read(self) -> Tensor:
        """Inputs × words. A word may be cut off, or be dropped by a normalizer."""
        return self.words.any(2)

    def means(self, values: Tensor) -> Tensor:
        """Of inputs × tokens × width, over each word's tokens."""
        words = self.words.to(values.device, torch.float32)
        return words / words.sum(2, keepdim=True).clamp(min=1) @ values.float()

    def at_edge(self, values: Tensor, last: bool = False) -> Tensor:
        """Of inputs × tokens × width, at each word's first token or its last."""
        words = self.words.to(values.device, torch.uint8)
        places = words.shape[2] - 1 - words.flip(2).argmax(2) if last else words.argmax(2)
        return values.float().take_along_dim(places[..., None], 1)


@dataclass(frozen=True)
class Output:
    """In a form that does not depend on the tokenizer."""

    values: Tensor
    states: Tensor
    """Inputs × words × depths × width."""
    is_read: Tensor
    """Inputs × words."""

    def state_distance(self, teacher: "Output") -> Tensor:
        """The mean over the words that both have read, for each input."""
        is_read = self.is_read & teacher.is_read
        total = state_distance(self.states[is_read].flatten(0, 1), teacher.states[is_read].flatten(0, 1))
        return total / (is_read.sum() * self.states.shape[2]).clamp(min=1) * len(is_read)


class TaskAdapter(ABC):
    """A model with its tokenizer. Each kind says what it is asked, what it gives, and how two answers differ."""

    generates = False

    def __init__(self, model: PreTrainedModel, vocabulary: Vocabulary, folder: Path | None = None) -> None:
        """`folder` holds the files of sentence-transformers, if there are any."""
        self.model, self.vocabulary = model, vocabulary
        self.settings: Json = sentence_settings(folder) if folder else {}
        declared = self.settings.get("max_seq_length") or vocabulary.options.get("model_max_length", _LONGEST)
        self.limit = int(min(declared, context_limit(model), _LONGEST))
        config = model.config.get_text_config()
        if getattr(config, "pad_token_id", None) is None:  # a decoder that classifies finds its last token by it
            config.pad_token_id = vocabulary.roles.get("pad", vocabulary.end)
        self.pad: int = config.pad_token_id
        reads_types = "token_type_ids" in vocabulary.options.get("model_input_names", ())
        self.has_types = reads_types and "token_type_ids" in inspect.signature(model.base_model.forward).parameters

    def inputs(self, sentences: Sequence[str]) -> list[Input]:
        """What the model would be asked about this text."""
        return [Input(sentence) for sentence in sentences]

    def prepared(self, inputs: Sequence[Input]) -> Sequence[Input]:
        """With whatever the source must add before it can teach."""
        return inputs

    def values(self, inputs: Sequence[Input], encoded: Encoded, result: Any) -> Tensor:
        """From what the model returned."""
        return result.logits.float()

    @abstractmethod
    def distance(self, student: Tensor, teacher: Tensor, is_read: Tensor) -> Tensor:
        """Of two models' values, summed over the inputs."""

    def answers(self, inputs: Sequence[Input]) -> list[Any]:
        """For each input, what a user of the model would get, as JSON."""
        return self.read(inputs).values.tolist()

    def encode(self, inputs: Sequence[Input]) -> Encoded:
        return Encoded.of(inputs, self.vocabulary, self.limit, self.pad, self.model.device)

    def run(self, encoded: Encoded, **more: Any) -> Any:
        more |= {"token_type_ids": encoded.types} if self.has_types else {}
        return self.model(input_ids=encoded.ids, attention_mask=encoded.mask, output_hidden_states=True, **more)

    def read(self, inputs: Sequence[Input], encoded: Encoded | None = None) -> Output:
        encoded = encoded or self.encode(inputs)
        result = self.run(encoded)
        return Output(self.values(inputs, encoded, result), word_states(encoded, result), encoded.is_read)

    @torch.no_grad()
    def answer_all(self, inputs: Sequence[Input], activity: str) -> list[Any]:
        found: dict[int, Any] = {}
        for places in track(by_length(inputs), activity):
            found.update(zip(places, self.answers([inputs[i] for i in places]), strict=True))
        return [found[i] for i in range(len(inputs))]


def word_states(encoded: Encoded, result: Any) -> Tensor:
    """Halfway up and at the top."""
    layers = result.get("encoder_hidden_states") or result["hidden_states"]
    return torch.stack([encoded.means(layers[depth]) for depth in (len(layers) // 2, -1)], 2)


def by_length(inputs: Sequence[Input]) -> list[list[int]]:
    """The inputs' places, in batches that need little padding."""
    batches: list[list[int]] = []
    for i in sorted(range(len(inputs)), key=lambda i: -inputs[i].size):
        if not batches or len(batches[-1]) * inputs[batches[-1][0]].size >= _BYTES_PER_BATCH:
            batches.append([])
        batches[-1].append(i)
    return batches


def query_from(sentence: str) -> str:
    """A few consecutive words of it. A query made so needs no knowledge of the language."""
    spans = word_spans(sentence) or [(0, len(sentence))]
    first = random.Random(sentence).randrange(max(1, len(spans) - _QUERY_WORDS))
    return sentence[spans[first][0] : spans[min(first + _QUERY_WORDS, len(spans)) - 1][1]]


def task_adapter(model: PreTrainedModel, vocabulary: Vocabulary, folder: Path | None = None) -> TaskAdapter:
    return adapter_class(model)(model, vocabulary, folder)


def overlap(first: str, second: str) -> float:
    """The share of characters that lie in stretches which both texts have."""
    return SequenceMatcher(None, first, second, autojunk=False).ratio()
