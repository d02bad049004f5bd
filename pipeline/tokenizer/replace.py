"""`replace`: a new tokenizer trained on the corpus."""

import logging
from collections.abc import Sequence

from tokengraft.pipeline.tokenizer.blank import blank_bpe, blank_wordpiece, check_room
from tokengraft.pipeline.tokenizer.grow import grow, grow_to_knee
from tokengraft.pipeline.tokenizer.loading import overrides_pretokenizer
from tokengraft.pipeline.tokenizer.order import Made, Order, grow_as_ordered, ordered_size
from tokengraft.pipeline.tokenizer.pretokenizers import choose_pretokenizer, digit_groups, is_mark_heavy
from tokengraft.pipeline.tokenizer.statistics import bytes_per_token
from tokengraft.pipeline.tokenizer.unigram import train_unigram
from tokengraft.pipeline.vocab.gguf_pretokenizers import llama_cpp_pretokenizer
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)


def replace_tokenizer(order: Order) -> Made:
    source, settings = order.source, order.settings
    check_room(source, settings.size)
    if settings.algorithm == "wordpiece":
        return _wordpiece(order)
    forced = source.spelling.byte_level and overrides_pretokenizer(order.model_type)

    def blank(preset: str) -> Vocabulary:
        normalizer = source.definition["normalizer"] if forced and preset == "source" else None
        return blank_bpe(source, choose_pretokenizer(source, preset), normalizer)

    if settings.algorithm == "unigram":
        start = blank(settings.pretokenizer)
        size, curve = ordered_size(start, order)
        return Made(train_unigram(start, order.mixture, size), curve)
    if settings.pretokenizer != "auto" or settings.supertokens:
        return grow_as_ordered(blank(settings.pretokenizer), order)
    if not forced:
        preset = _llama_cpp_preset(source, order.texts.train) if order.for_gguf else "auto"
        return grow_as_ordered(blank(preset), order)
    made = grow_as_ordered(blank("source"), order)
    log.warning(
        "AutoTokenizer forces its own pre-tokenizer on %s models, so the source's is kept: "
        "%.2f bytes per token, where tokenizer.pretokenizer: marks would give %.2f.",
        order.model_type,
        bytes_per_token(made.target, order.texts.validation),
        bytes_per_token(grow(blank("auto"), order.mixture, len(made.target)), order.texts.validation),
    )
    return made


def _llama_cpp_preset(source: Vocabulary, texts: Sequence[str]) -> str:
    """The source's own keeps its digits and the most tokens shared, so it is left only for a reason."""
    if source.spelling.byte_level and not is_mark_heavy(texts):
        own = blank_bpe(source, choose_pretokenizer(source, "source"))
        if llama_cpp_pretokenizer(own.definition):
            return "source"
    return "qwen35"


def _wordpiece(order: Order) -> Made:
    size = order.settings.size
    start = blank_wordpiece(order.source, [*order.texts.train, *order.mixture.retain], size)
    # Cutting digits apart would make WordPiece decode them with spaces between, so their merges are limited instead.
    longest_number = max(digit_groups(order.source) or [0]) or None
    if size is None:
        return Made(*grow_to_knee(start, order.mixture, order.cost, longest_number))
    return Made(grow(start, order.mixture, size, longest_number))
