"""What text costs the source, and the start token after which it costs least."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokengraft.pipeline.corpus.folder import CorpusSample
from tokengraft.pipeline.model.lm_head import LMHead
from tokengraft.pipeline.model.loading import context_limit, final_hidden, map_over_devices
from tokengraft.pipeline.model.softmax import VocabSubset, inclusion_probabilities
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.progress import parts
from tokengraft.pipeline.teacher.passages import Passage, Surprisal
from tokengraft.pipeline.vocab.chat import ChatEncoder
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_PASSAGE_TOKENS = 128
_PASSAGES_PER_BATCH = 4
_SOFTMAX_TOKENS, _COUNTED_CHARACTERS = 16384, 1 << 20
_MOST_BYTES_PER_TOKEN = 16

_TOKENS = 384
_LINE_END = "\n"
# The declared token is what other tools start with, so it gives way only to one that is clearly better.
_CLEARLY_BETTER = 0.9
# Of the bits that guessing among all tokens would take.
_ABSURD = 0.7
_WITHOUT_TEXT = (
    "The river rises in the hills and flows north for two hundred miles. Several towns stand on its banks, and most "
    "of them grew up around a bridge or a mill. In spring the water is high, and the lower fields are often flooded."
)


def padded(sequences: Sequence[np.ndarray]) -> Tensor:
    """On the right, where a causal model needs no mask."""
    return torch.nn.utils.rnn.pad_sequence([torch.from_numpy(ids) for ids in sequences], batch_first=True)


@torch.no_grad()
def surprisal(
    model: PreTrainedModel, start: int, sequences: Sequence[np.ndarray], inclusion: np.ndarray | None = None
) -> list[np.ndarray]:
    """In bits, each sequence being read after `start`. With `inclusion`, by a sampled softmax."""

    def read(own: PreTrainedModel, batch: Sequence[np.ndarray]) -> list[np.ndarray]:
        states = final_hidden(own, input_ids=padded([np.append(start, ids[:-1]) for ids in batch]).to(own.device))
        hidden = torch.cat([part[: len(ids)] for ids, part in zip(batch, states, strict=True)])
        head, labels = LMHead(own), np.concatenate(batch)
        if inclusion is not None:
            subset = VocabSubset.sampled(inclusion, labels, np.random.default_rng(labels))
            logits, columns = subset.weigh(head(hidden, subset.ids)), subset.columns(labels)
            losses = logits.logsumexp(1) - logits[np.arange(len(labels)), columns]
        else:
            losses = head.cross_entropy(hidden, torch.from_numpy(labels))
        return np.split(losses.cpu().numpy() / np.log(2), np.cumsum([len(ids) for ids in batch[:-1]], dtype=int))

    batches = [sequences[i : i + _PASSAGES_PER_BATCH] for i in range(0, len(sequences), _PASSAGES_PER_BATCH)]
    return [bits for batch in map_over_devices(model, read, batches, "scoring text") for bits in batch]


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


def measure_surprisal(model: PreTrainedModel, source: Vocabulary, texts: CorpusSample, tokens: int) -> Surprisal:
    """On about `tokens` tokens, half from the training text and half from the validation text."""
    inclusion = None
    if (rows := len(model.get_input_embeddings().weight)) > 4 * _SOFTMAX_TOKENS:
        counted = source.encode([text[: _COUNTED_CHARACTERS // len(texts.train) + 64] for text in texts.train])
        inclusion = inclusion_probabilities(
            np.bincount(np.concatenate(counted), minlength=rows)[:rows], _SOFTMAX_TOKENS
        )
    halves = []
    for own, part in zip((texts.train, texts.validation or texts.train), parts(1, 1), strict=True):
        encoded = source.encode(passages := sample_passages(model, source, own, tokens // 2))
        with part:
            halves.append(list(map(Passage, passages, encoded, surprisal(model, source.start, encoded, inclusion))))
    return Surprisal(*halves)


def choose_start(model: PreTrainedModel, source: Vocabulary, texts: Sequence[str]) -> Json:
    """The token that text is read after. A declared BOS is no evidence that a model reads one: Granite 4 collapses.

    `text` is for `Vocabulary.starting_with`; it is None for the tokenizer's own start token.
    """
    passages = sample_passages(model, source, texts, _TOKENS) or sample_passages(model, source, [_WITHOUT_TEXT], 1)
    sequences, size = source.encode(passages), max(1, sum(len(passage.encode()) for passage in passages))
    own, line_end = source.start, source.starting_with(_LINE_END).start
    is_added = _is_added(source)
    scores = {
        start: sum(float(bits.sum()) for bits in surprisal(model, start, sequences)) / size
        for start in ({own} if is_added else {own, line_end})
    }
    is_own_poor = not is_added and not _CLEARLY_BETTER * scores[own] <= scores[line_end]  # or not a number
    chosen = line_end if is_own_poor else own
    guessing = math.log2(len(source)) * sum(map(len, sequences)) / size
    if scores[chosen] > _ABSURD * guessing:
        log.warning(
            "The source itself scores %.2f bits per byte on this text, where guessing scores %.2f, so a gain over it "
            "says little. Check that the tokenizer is the model's own, and that the corpus is plain text.",
            *(scores[chosen], guessing),
        )
    return {
        "text": None if chosen == own else _LINE_END,
        "token": source.label(chosen),
        "chosen_by": "tokenizer" if is_added else "measurement",
        "bits_per_byte": {source.label(start): round(score, 3) for start, score in sorted(scores.items())},
    }


def _is_added(source: Vocabulary) -> bool:
    """Whether the tokenizer, or its chat template, puts the start token in front by itself."""
    chat, openings = ChatEncoder(source), [source.tokenizer.encode("a").ids]
    with suppress(InputError):
        openings += [chat.encode([{"role": "user", "content": "a"}]).tolist()] if source.is_chat else []
    return bool(source.special[source.start]) and any(ids[:1] == [source.start] for ids in openings)
