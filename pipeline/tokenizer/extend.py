"""`extend`: merges of the source's tokens, learned on the corpus. Old ids stay."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.tokenizer.grow import FEWEST_EXAMPLES, grow_to_spell, word_cutter
from tokengraft.pipeline.tokenizer.pretokenizers import across_words, choose_pretokenizer
from tokengraft.pipeline.tokenizer.prune import count_uses, essential, removal_order
from tokengraft.pipeline.tokenizer.request import Built, Request, grow_as_requested
from tokengraft.pipeline.tokenizer.terms import is_open_ended, split_terms, term_fates, with_terms
from tokengraft.pipeline.tokenizer.words import count_words
from tokengraft.pipeline.vocab.editing import rearranged, with_bytes, with_pretokenizer, with_tokens
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

EXTENDABLE = ("byte-level BPE", "SentencePiece BPE", "word-marked BPE", "Unigram", "WordPiece")


def extend_tokenizer(request: Request) -> Built:
    source, settings = request.source, request.settings
    base = extension_base(source, settings.pretokenizer)
    details = {"added_bytes": len(base) - len(source)}
    base = _with_listed(base, request)
    if settings.size is not None and len(base) > settings.size:
        key = "words_file" if request.terms else "words"
        raise InputError(
            f"tokenizer.{key} needs {len(base)} tokens in all, but tokenizer.vocab_size is {settings.size}; "
            "raise it, or set it to auto."
        )
    if settings.only_listed:
        built = Built(base)
    else:
        room = None if settings.size is None else (settings.size - len(base) + 1) // 2
        base = with_characters(base, request.texts.train, FEWEST_EXAMPLES if room is None else 2, room)
        # The source already has the tokens that retained text needs.
        built = grow_as_requested(base, replace(request, retain_share=0.0))
    details["added"] = len(built.target) - len(source)
    if not details["added"] and settings.max_loss is not None:
        raise InputError(
            f"No new token saves anything on this corpus within tokenizer.max_loss ({settings.max_loss:g}); "
            "raise it, or keep the model as it is."
        )
    target = _at_source_size(built.target, request) if settings.keep_size else built.target
    return Built(target, built.curve, details | {"pruned": len(built.target) - len(target)}, built.trade)


def extension_base(source: Vocabulary, preset: str) -> Vocabulary:
    """The source with the bytes that it lacks. Its pre-tokenizer changes only on request."""
    base = (
        with_bytes(source, source.missing_bytes)
        if source.reads_bytes and source.family != "word-marked BPE"
        else source
    )
    return base if preset in ("auto", "source") else with_pretokenizer(base, choose_pretokenizer(source, preset))


def with_characters(base: Vocabulary, texts: Sequence[str], fewest: int, room: int | None) -> Vocabulary:
    """Neither fallback bytes nor the unknown token can be merged, so a common character becomes a token outright."""
    if base.spelling.byte_level:
        return base
    characters: Counter[str] = Counter()
    for word, count in count_words(word_cutter(base), texts).items():
        for character in base.spelling.letters(word):
            characters[character] += count
    known = set(base.names)
    # With fallback bytes, an ASCII character is one token already.
    common = (name for name, count in characters.most_common() if count >= fewest and name not in known)
    wanted = [name for name in common if not (name.isascii() and base.reads_bytes)]
    return with_tokens(base, wanted[:room])


def listed_fates(request: Request, target: Vocabulary) -> list[Json]:
    words, cause = _words_of(request), _why_cuts_are_fixed(request)
    listed = list(dict.fromkeys([*words, *request.terms]))
    return term_fates(request.source, target, listed, request.texts.train, dict.fromkeys(words, cause) if cause else {})


def _words_of(request: Request) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, request.settings.words))))


def _why_cuts_are_fixed(request: Request) -> str | None:
    return "`export: [gguf]`" if request.for_gguf else "tokenizer.supertokens" if request.settings.supertokens else None


def _with_listed(base: Vocabulary, request: Request) -> Vocabulary:
    """Words get merges, which every engine follows. Those that merges do not reach are set apart, as terms are."""
    words = _words_of(request)
    if _why_cuts_are_fixed(request):
        return _with_words(base, words, request)
    merged = [word for word in words if not is_open_ended(word)]
    while split := set(split_terms(grown := _with_words(base, merged, request), merged)):
        merged = [word for word in merged if word not in split]
    apart = sorted(set(words) - set(merged))
    return with_terms(grown, [*apart, *request.terms])


def _with_words(base: Vocabulary, words: Sequence[str], request: Request) -> Vocabulary:
    """Merges that make one token of each word, with a space before it and without."""
    if not words:
        return base
    own = base.definition["pre_tokenizer"]
    forms = [form for word in words for form in (word, f" {word}")]
    if not base.spelling.byte_level:  # its pipeline may put a space in front itself
        forms = [f"{word} {word}" + f"\n{word}" * is_open_ended(word) for word in words]
    base = with_characters(base, forms, 1, None)
    if request.settings.supertokens:
        base = with_pretokenizer(base, across_words(request.source, own))
    base = grow_to_spell(base, forms)
    # SuperBPE's first stage is still to come, unless the words are all that is added.
    return base if request.settings.size is None else with_pretokenizer(base, own)


def _at_source_size(extended: Vocabulary, request: Request) -> Vocabulary:
    """The new tokens take the ids of the least used old ones, so every old token that stays keeps its id."""
    old = len(request.source)
    keep = essential(extended, keep_characters=True)
    keep[old:] = True
    removals, uses = removal_order(extended, count_uses(extended, request), keep)
    added = len(extended) - old
    if len(removals) < added:
        raise InputError(
            f"tokenizer.keep_size must prune {added} tokens, but only {len(removals)} can go; "
            "lower tokenizer.vocab_size, or turn keep_size off."
        )
    if used := np.count_nonzero(uses[:added]):
        log.warning("To keep the model's size, %d tokens that the corpus does use were pruned.", used)
    ids = np.arange(old)
    ids[sorted(removals[:added])] = np.arange(old, len(extended))
    return rearranged(extended, ids.tolist())
