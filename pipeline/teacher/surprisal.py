"""What each token of a text costs the source."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.model.head import OutputHead
from tokengraft.pipeline.model.loading import context_limit, final_hidden
from tokengraft.pipeline.model.replicas import map_over_devices
from tokengraft.pipeline.system.progress import parts
from tokengraft.pipeline.teacher.passages import Passage, Surprisal
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_PASSAGE_TOKENS = 128
_PASSAGES_PER_BATCH = 4
_MOST_BYTES_PER_TOKEN = 16


def padded(sequences: Sequence[np.ndarray]) -> Tensor:
    """On the right, where a causal model needs no mask."""
    return torch.nn.utils.rnn.pad_sequence([torch.from_numpy(ids) for ids in sequences], batch_first=True)


@torch.no_grad()
def surprisal(model: PreTrainedModel, start: int, sequences: Sequence[np.ndarray]) -> list[np.ndarray]:
    """In bits, each sequence being read after `start`."""

    def read(own: PreTrainedModel, batch: Sequence[np.ndarray]) -> list[np.ndarray]:
        states = final_hidden(own, input_ids=padded([np.append(start, ids[:-1]) for ids in batch]).to(own.device))
        nats = (
            OutputHead(own).nats(hidden[: len(ids)], torch.from_numpy(ids))
            for ids, hidden in zip(batch, states, strict=True)
        )
        return [part.cpu().numpy() / np.log(2) for part in nats]

    batches = [sequences[i : i + _PASSAGES_PER_BATCH] for i in range(0, len(sequences), _PASSAGES_PER_BATCH)]
    return [bits for batch in map_over_devices(model, read, batches, "pricing text") for bits in batch]


def sample_passages(model: PreTrainedModel, source: Vocabulary, texts: Sequence[str], tokens: int) -> list[str]:
    """About `tokens` tokens, from places spread evenly over the texts. None has a token that the model lacks."""
    length, rows = min(_PASSAGE_TOKENS, context_limit(model) - 8), len(model.get_input_embeddings().weight)
    ends = np.cumsum([len(text) for text in texts])
    passages: list[str] = []
    taken_to, count = 0, max(1, tokens // length)
    for place in (np.arange(count) * ends[-1] // count).tolist() if len(texts) and ends[-1] else ():
        i = int(np.searchsorted(ends, place, "right"))
        text, offset = texts[i], place - int(ends[i]) + len(texts[i])
        # From a line's start if one is near, and otherwise from a word's.
        near = max(0, offset - 2 * length)
        begin = 0 if not near else text.rfind("\n", near, offset) + 1 or text.rfind(" ", near, offset) + 1 or offset
        text = text[begin : begin + length * _MOST_BYTES_PER_TOKEN]
        encoding = source.tokenizer.encode(text, add_special_tokens=False)
        if place >= taken_to and encoding.ids and max(encoding.ids) < rows:
            passages.append(text[: encoding.offsets[length][0]] if len(encoding.ids) > length else text)
            taken_to = place - offset + begin + len(passages[-1])
    return [passage for passage in passages if passage.strip()]


def measure_surprisal(
    model: PreTrainedModel, source: Vocabulary, train: Sequence[str], validation: Sequence[str], tokens: int
) -> Surprisal:
    """On about `tokens` tokens, half from each text."""
    halves = []
    for texts, part in zip((train, validation or train), parts(1, 1), strict=True):
        with part:
            halves.append(_priced(model, source, texts, tokens // 2))
    return Surprisal(*halves)


def _priced(model: PreTrainedModel, source: Vocabulary, texts: Sequence[str], tokens: int) -> list[Passage]:
    passages = sample_passages(model, source, texts, tokens)
    encoded = source.encode(passages)
    costs = surprisal(model, source.start, encoded)
    return [Passage(*parts) for parts in zip(passages, encoded, costs, strict=True)]
