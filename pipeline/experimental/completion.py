"""Going on from a prompt that may end inside a token, or inside a character."""

import codecs
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import softmax
from transformers import PreTrainedModel

from tokengraft.pipeline.checkpoint.architecture import kind_name
from tokengraft.pipeline.model.covers import END, ByteModel, Cover
from tokengraft.pipeline.model.generation import TextGenerator, stop_tokens
from tokengraft.pipeline.model.loading import context_limit
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.vocab.files import as_vocabulary
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# Other tokenizations of earlier text hardly bear on what follows, so only so much of a prompt's end is respelled.
_RESPELLED_BYTES = 48
_BEAMS, _MARGIN = 32, 14.0


def next_byte_probabilities(model: PreTrainedModel, tokenizer: Any, prompt: str | bytes) -> np.ndarray:
    """257 probabilities: of each byte, and last of a special token, such as the end of the text."""
    covers = _covers(model, _vocabulary(tokenizer, len(tokenizer)), prompt)[1]
    probabilities = softmax(np.concatenate([cover.log_probabilities for cover in covers]))
    return np.bincount(np.concatenate([cover.following for cover in covers]), probabilities, END + 1)


def complete(
    model: PreTrainedModel,
    tokenizer: Any,
    prompt: str | bytes,
    max_new_tokens: int = 32,
    *,
    temperature: float = 0.0,
    seed: int = 0,
) -> str:
    """The text that follows the prompt; greedy at temperature 0. It begins with a character that the prompt began."""
    if max_new_tokens < 1 or temperature < 0:
        raise InputError("max_new_tokens must be at least 1, and temperature at least 0; raise it.")
    vocabulary = _vocabulary(tokenizer, len(tokenizer))
    given, covers, spelled = _covers(model, vocabulary, prompt)
    scores = np.concatenate([cover.log_probabilities for cover in covers])
    chosen = int((scores + temperature * np.random.default_rng(seed).gumbel(size=len(scores))).argmax())
    cover = covers[np.repeat(range(len(covers)), [len(one.last) for one in covers])[chosen]]
    ids = np.array([*cover.ids, np.concatenate([one.last for one in covers])[chosen]])
    stops = stop_tokens(model, vocabulary)
    if max_new_tokens > 1 and not stops[ids[-1]]:
        (more,) = TextGenerator(model, vocabulary, seed).generate(
            [np.append(given, ids)], max_new_tokens - 1, temperature, stops
        )
        ids = np.append(ids, more)
    generated = b"".join(vocabulary.tokens[i] for i in ids[~vocabulary.special[ids]])[spelled:]
    return codecs.getincrementaldecoder("utf-8")("replace").decode(_split(prompt)[1] + generated)


@lru_cache(maxsize=2)
def _vocabulary(tokenizer: Any, size: int) -> Vocabulary:
    """`size` tells a tokenizer from itself with tokens added."""
    vocabulary = as_vocabulary(tokenizer)
    vocabulary.tokenizer.encode_special_tokens = tokenizer.split_special_tokens
    return vocabulary


def _split(prompt: str | bytes) -> tuple[str, bytes]:
    """Its whole characters, and the bytes of a last one that is not."""
    if isinstance(prompt, str):
        return prompt, b""
    if not isinstance(prompt, bytes | bytearray):
        raise InputError(f"The prompt is a {type(prompt).__name__}; pass one string, or its bytes.")
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        return decoder.decode(prompt), decoder.getstate()[0]
    except UnicodeDecodeError as error:
        raise InputError(f"The prompt is not UTF-8 at byte {error.start}; decode it, and pass the text.") from None


def _covers(model: PreTrainedModel, vocabulary: Vocabulary, prompt: str | bytes) -> tuple[np.ndarray, list[Cover], int]:
    """The tokens that are taken as they are, the covers of the rest, and its bytes."""
    if kind_name(model) != "causal":
        raise InputError(f"A {type(model).__name__} does not generate from left to right; pass a causal model.")
    text, loose = _split(prompt)
    encoding = vocabulary.tokenizer.encode(text)
    # The markers that the tokenizer puts in front stay, and those that it puts behind would end the text.
    marks = encoding.special_tokens_mask
    end = len(marks) - marks[::-1].index(0) if 0 in marks else int(encoding.ids[:1] == [vocabulary.start])
    ids = np.array([*encoding.ids[:end], *(vocabulary.split(loose) if loose else ())], np.int64)
    if ids.max(initial=0) >= len(model.get_input_embeddings().weight):
        raise InputError("The prompt has a token that the model has no embedding for; pass the model's own tokenizer.")
    lengths = vocabulary.lengths[ids]
    is_fixed = (lengths[::-1].cumsum()[::-1] - lengths >= _RESPELLED_BYTES) | (lengths == 0)
    given, rest = np.split(ids, [np.flatnonzero(is_fixed).max(initial=-1) + 1])
    given, size = given if len(given) else np.array([vocabulary.start]), int(vocabulary.lengths[rest].sum())
    if len(given) + len(rest) > context_limit(model):
        raise InputError(f"The prompt has {len(ids)} tokens, but the model reads {context_limit(model)}; shorten it.")
    return given, ByteModel(model, vocabulary, _BEAMS, _MARGIN).cover(given, [rest])[0].covers, size
