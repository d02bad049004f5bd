"""`replace`: a new tokenizer trained on the corpus."""

import logging
from collections.abc import Sequence

import numpy as np

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.tokenizer.chat_core import with_chat_core
from tokengraft.pipeline.tokenizer.editing import rearranged
from tokengraft.pipeline.tokenizer.extend import EXTENDABLE, with_characters
from tokengraft.pipeline.tokenizer.grow import grow, grow_to_knee
from tokengraft.pipeline.tokenizer.initial import initial_bpe, initial_wordpiece
from tokengraft.pipeline.tokenizer.pretokenizers import choose_pretokenizer, digit_groups, is_mark_heavy
from tokengraft.pipeline.tokenizer.prune import pruning_base, pruning_order
from tokengraft.pipeline.tokenizer.request import Built, Request, grow_as_requested, requested_size
from tokengraft.pipeline.tokenizer.statistics import bytes_per_token
from tokengraft.pipeline.tokenizer.unigram import train_unigram
from tokengraft.pipeline.vocab.gguf_pretokenizers import llama_cpp_pretokenizer
from tokengraft.pipeline.vocab.loaded import overrides_pretokenizer
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

# For an encoder: how often the corpus must use a source token for it to stay, and the most that such tokens may take.
_FEWEST_USES, _KEPT_SHARE = 4, 0.875


def replace_tokenizer(request: Request) -> Built:
    source, settings = request.source, request.settings
    if settings.algorithm == "wordpiece":
        return _wordpiece(request)
    is_plain = (settings.algorithm, settings.pretokenizer, settings.supertokens) == ("bpe", "auto", False)
    if request.kind != "causal" and is_plain and not source.spelling.byte_level and source.family in EXTENDABLE:
        return _in_own_family(request)
    model_type = request.model_config.get("model_type")
    forced = source.spelling.byte_level and overrides_pretokenizer(model_type)

    def initial(preset: str) -> Vocabulary:
        normalizer = source.definition["normalizer"] if forced and preset == "source" else None
        start = initial_bpe(source, choose_pretokenizer(source, preset), normalizer)
        return with_chat_core(start, request) if settings.algorithm == "bpe" else start

    if settings.algorithm == "unigram":
        start = initial(settings.pretokenizer)
        size, curve = requested_size(start, request)
        return Built(train_unigram(start, request.mixture, size), curve)
    if settings.pretokenizer != "auto" or settings.supertokens:
        return grow_as_requested(initial(settings.pretokenizer), request)
    if not forced:
        preset = _llama_cpp_preset(source, request.texts.train) if request.for_gguf else "auto"
        return grow_as_requested(initial(preset), request)
    built = grow_as_requested(initial("source"), request)
    log.warning(
        "AutoTokenizer forces its own pre-tokenizer on %s models, so the source's is kept: "
        "%.2f bytes per token, where tokenizer.pretokenizer: marks would give %.2f.",
        model_type,
        bytes_per_token(built.target, request.texts.validation),
        bytes_per_token(grow(initial("auto"), request.mixture, len(built.target)), request.texts.validation),
    )
    return built


def _in_own_family(request: Request) -> Built:
    """An encoder must read words as it was trained to: normalized, and with a mark before the first. So its pipeline
    stays, and new tokens are merges of those of its own that the corpus uses."""
    base, size = pruning_base(request.source), request.settings.size
    removals, uses = pruning_order(base, request)
    rare = int(np.searchsorted(np.maximum.accumulate([0, *uses]), _FEWEST_USES)) - 1
    surplus = 0 if size is None else len(base) - int(_KEPT_SHARE * size)
    base = rearranged(base, np.delete(np.arange(len(base)), removals[: max(rare, surplus)]).tolist())
    if size is not None and len(base) > size:
        raise InputError(f"tokenizer.vocab_size is {size}, but {len(base)} markers and characters must fit; raise it.")
    room = None if size is None else (size - len(base) + 1) // 2
    return grow_as_requested(with_characters(base, request.texts.train, 2, room), request)


def _llama_cpp_preset(source: Vocabulary, texts: Sequence[str]) -> str:
    """The source's own if llama.cpp has it and it suits the text: it keeps digits and the most tokens shared.

    `qwen2` differs from `qwen35` only at combining marks, and every Ollama has it.
    """
    if is_mark_heavy(texts):
        return "qwen35"
    own = source.spelling.byte_level and initial_bpe(source, choose_pretokenizer(source, "source"))
    return "source" if own and llama_cpp_pretokenizer(own.definition) else "qwen2"


def _wordpiece(request: Request) -> Built:
    size = request.settings.size
    start = initial_wordpiece(request.source, [*request.texts.train, *request.mixture.retain], size)
    # Cutting digits apart would make WordPiece decode them with spaces between, so their merges are limited instead.
    longest_number = max(digit_groups(request.source) or [0]) or None
    if size is None:
        return Built(*grow_to_knee(start, request.mixture, request.cost, longest_number))
    return Built(grow(start, request.mixture, size, longest_number))
