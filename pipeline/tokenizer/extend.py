"""`extend`: merges of the source's tokens, learned on the corpus, and a token for each listed term. Old ids stay.

Merges that spell a term would change other words too, and cannot cross the pre-tokenizer's cuts. So the pre-tokenizer
sets a term apart and cuts it no further, and the model looks it up whole.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, islice
from typing import TypedDict

import numpy as np
import regex

from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.tokenizer.grow import FEWEST_EXAMPLES, grow_as_requested, grow_to_spell, word_cutter
from tokengraft.pipeline.tokenizer.merges import count_letters
from tokengraft.pipeline.tokenizer.plan import plan_vocabulary
from tokengraft.pipeline.tokenizer.pretokenizers import across_words, choose_pretokenizer, sparing
from tokengraft.pipeline.tokenizer.prune import essential, removal_order
from tokengraft.pipeline.tokenizer.request import Built, Request
from tokengraft.pipeline.vocab.editing import rearranged, with_bytes, with_pretokenizer, with_tokens
from tokengraft.pipeline.vocab.languages import with_code
from tokengraft.pipeline.vocab.read_only import with_read_only
from tokengraft.pipeline.vocab.spm_files import as_published
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

EXTENDABLE = ("byte-level BPE", "SentencePiece BPE", "word-marked BPE", "Unigram", "WordPiece")

# Where a script has no spaces, or joins particles to words, a term may begin and end anywhere.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_OPEN_ENDED = regex.compile(rf"^[{_UNSPACED}]|[{_UNSPACED}]$")
_IN_WORD = rf"[\p{{L}}\p{{M}}\p{{N}}_&&[^{_UNSPACED}]]"
_EDGE = f"(?:(?<!{_IN_WORD})|(?!{_IN_WORD}))"
_ADDED = {"lstrip": False, "rstrip": False, "normalized": True, "special": False}
_PIECE_BONUS = 1e-5
_SHOWN = 20
_FRAMES = (("a ", " a"), ("", ""))
_UNSPACED_FRAME = ("乙", "乙")
_REAL_FRAMES = 8


class TermFate(TypedDict):
    term: str
    fate: str
    tokens_before: int
    tokens_after: int
    seen: int | None
    """How often the corpus holds it, if it is one token."""
    why: str | None
    """Why it is still split."""


def extend_tokenizer(request: Request) -> Built:
    source, settings = request.source, request.settings
    base = extension_base(source, settings.pretokenizer)
    details = {"added_bytes": len(base) - len(source)}
    base = _with_listed(base, request)
    if request.languages and request.languages.adds:
        base = _with_language(base, request.languages.code, request)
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
        if settings.plans_for_speed:
            built = plan_vocabulary(base, request)
            return replace(built, details=details | built.details)
        # The source already has the tokens that retained text needs.
        built = grow_as_requested(base, replace(request, retain_share=0.0))
    built = replace(built, target=as_published(source, built.target, request.texts.train))
    details["added"] = len(built.target) - len(source)
    if not details["added"] and settings.max_loss is not None:
        raise InputError(
            f"No new token saves anything on this corpus within tokenizer.max_loss ({settings.max_loss:g}); "
            "raise it, or keep the model as it is."
        )
    target = _at_source_size(built.target, request) if settings.keep_size else built.target
    target = with_read_only(target, details["added"]) if settings.read_only else target
    return replace(built, target=target, details=details | {"pruned": len(built.target) - len(target)})


def extension_base(source: Vocabulary, preset: str) -> Vocabulary:
    """The source with the bytes that it lacks. Its pre-tokenizer changes only on request."""
    takes_bytes = source.reads_bytes and source.family != "word-marked BPE"
    base = with_bytes(source, source.missing_bytes) if takes_bytes else source
    return base if preset in ("auto", "source") else with_pretokenizer(base, choose_pretokenizer(source, preset))


def with_characters(base: Vocabulary, texts: Sequence[str], fewest: int, room: int | None) -> Vocabulary:
    """Neither fallback bytes nor the unknown token can be merged, so a common character becomes a token outright."""
    if base.spelling.byte_level:
        return base
    characters, known = count_letters(word_cutter(base), texts, base.spelling.letters), set(base.names)
    # With fallback bytes, an ASCII character is one token already.
    common = (name for name, count in characters.most_common() if count >= fewest and name not in known)
    wanted = [name for name in common if not (name.isascii() and base.reads_bytes)]
    return with_tokens(base, wanted[:room])


def term_fates(request: Request, target: Vocabulary) -> list[TermFate]:
    """What became of each listed word and term, in running text. It warns of those that are still split."""
    source, words, texts = request.source, _words_of(request), request.texts.train
    terms, fixed_by = list(dict.fromkeys([*words, *request.terms])), _why_cuts_are_fixed(request)
    uses = np.bincount(target.stream(texts), minlength=len(target))
    split = {*_split_terms(target, terms), *(_split_terms(target, words, texts) if fixed_by else ())}
    fates, by_reason = [], defaultdict(list)
    for term, old, new, own in zip(
        terms, _in_text(source, terms), _in_text(target, terms), _own_tokens(target, terms), strict=True
    ):
        is_old = len(old) == 1 and old[0] != source.unknown
        fate = "still split" if term in split else "already one token" if is_old else "new token"
        why = _why_split(target, term, fixed_by if term in words else None) if term in split else None
        seen = None if why else int(uses[own].sum())
        fates.append(TermFate(term=term, fate=fate, tokens_before=len(old), tokens_after=len(new), seen=seen, why=why))
        if why:
            by_reason[why].append(term)
    for why, named in by_reason.items():
        more = f" and {len(named) - _SHOWN} more, which `inspect` lists" * (len(named) > _SHOWN)
        log.warning("Not one token, since %s: %s%s.", why, ", ".join(map(repr, named[:_SHOWN])), more)
    return fates


def _with_language(base: Vocabulary, code: str, request: Request) -> Vocabulary:
    """Its code, and every character of its text in either case: one that is unknown can never be written."""
    seen = sorted(set("".join(request.texts.train)))
    cased = " ".join([*seen, *(other for one in seen if len(other := one.swapcase()) == 1)])
    base = with_characters(with_code(base, code) if code else base, [*request.texts.train, cased], 1, None)
    if (size := request.settings.size) is not None and len(base) > size:
        raise InputError(
            f"The new language's characters need {len(base)} tokens in all, but tokenizer.vocab_size is {size}; "
            "raise it, or set it to auto."
        )
    return base


def _at_source_size(extended: Vocabulary, request: Request) -> Vocabulary:
    """The new tokens take the ids of the least used old ones, so every old token that stays keeps its id."""
    old, train, mixture = len(request.source), request.texts.train, request.mixture
    keep = essential(extended, keep_characters=True)
    keep[old:] = True
    own, retained = (np.bincount(extended.stream(texts), minlength=len(extended)) for texts in (train, mixture.retain))
    removals, uses = removal_order(extended, own + mixture.retain_weights()[0] * retained, keep)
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


def _words_of(request: Request) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, request.settings.words))))


def _why_cuts_are_fixed(request: Request) -> str | None:
    return "`export: [gguf]`" if request.for_gguf else "tokenizer.supertokens" if request.settings.supertokens else None


def _with_listed(base: Vocabulary, request: Request) -> Vocabulary:
    """Words get merges, which every engine follows. Those that merges do not reach are set apart, as terms are."""
    words = _words_of(request)
    if _why_cuts_are_fixed(request):
        return _with_words(base, words, request)
    merged = [word for word in words if not _is_open_ended(word)]
    while split := set(_split_terms(grown := _with_words(base, merged, request), merged)):
        merged = [word for word in merged if word not in split]
    apart = sorted(set(words) - set(merged))
    return _with_terms(grown, [*apart, *request.terms])


def _with_words(base: Vocabulary, words: Sequence[str], request: Request) -> Vocabulary:
    """Merges that make one token of each word, with a space before it and without."""
    if not words:
        return base
    own = base.definition["pre_tokenizer"]
    forms = [form for word in words for form in (word, f" {word}")]
    if not base.spelling.byte_level:  # its pipeline may put a space in front itself
        forms = [f"{word} {word}" + f"\n{word}" * _is_open_ended(word) for word in words]
    base = with_characters(base, forms, 1, None)
    if request.settings.supertokens:
        base = with_pretokenizer(base, across_words(request.source, own))
    base = grow_to_spell(base, forms)
    # SuperBPE's first stage is still to come, unless the words are all that is added.
    return base if request.settings.size is None else with_pretokenizer(base, own)


def _with_terms(base: Vocabulary, terms: Sequence[str]) -> Vocabulary:
    """With a token for each term after a space, and one for it after a bracket or at a line's start."""
    if base.family in ("WordPiece", "word-marked BPE"):
        return _as_added_tokens(base, terms)
    read = sorted({_normalized(base, term) for term in terms} - {""})
    if not read:
        return base
    forms = dict.fromkeys(base.spelling.to_name(form.encode()) for term in read for form in (f" {term}", term))
    names = [name for name in forms if base.tokenizer.token_to_id(name) is None]
    grown = with_tokens(base, names).definition
    model = dict(grown["model"])
    if base.family == "Unigram":
        model["vocab"] = [*model["vocab"][: len(base)], *_scored(base, names)]
    else:
        model["ignore_merges"] = True
    pretokenizer = sparing(grown["pre_tokenizer"], _EDGE + _any_of(read) + _EDGE)
    return with_pretokenizer(base.redefined(grown | {"model": model}), pretokenizer)


def _is_open_ended(term: str) -> bool:
    """Whether text may run on into it with no space between."""
    return bool(_OPEN_ENDED.search(term))


def _normalized(base: Vocabulary, term: str) -> str:
    normalizer = base.tokenizer.normalizer
    return (normalizer.normalize_str(term) if normalizer else term).replace("▁", " ").strip()


def _any_of(terms: Sequence[str]) -> str:
    """A pattern for the longest of these sorted terms. As a trie, so that its time hardly grows with their number."""
    branches = []
    for first, group in groupby(filter(None, terms), lambda term: term[0]):
        branches.append(("[ ▁]" if first == " " else re.escape(first)) + _any_of([term[1:] for term in group]))
    if len(branches) == 1 and terms[0]:
        return branches[0]
    return f"(?:{'|'.join(branches)}){'' if terms[0] else '?'}" if branches else ""


def _scored(base: Vocabulary, names: Sequence[str]) -> list[tuple[str, float]]:
    """Each just beats its own pieces, and any shorter terms among them."""
    model = base.definition["model"]
    scores = np.array([score for _, score in model["vocab"]])

    def score(name: str) -> float:
        pieces = base.tokenizer.model.tokenize(name)
        own = (scores.min() * len(one.value) if one.id == model["unk_id"] else scores[one.id] for one in pieces)
        return float(sum(own)) + _PIECE_BONUS * len(name) ** 2

    return [(name, score(name)) for name in names]


def _as_added_tokens(base: Vocabulary, terms: Sequence[str]) -> Vocabulary:
    """These models would find a term inside longer words. They keep no spaces, so an added token loses none."""
    distinct = {_normalized(base, term): term for term in _split_terms(base, terms)}
    names = [term for read, term in distinct.items() if read and base.tokenizer.token_to_id(term) is None]
    added = [
        _ADDED | {"id": i, "content": name, "single_word": not _is_open_ended(name)}
        for i, name in enumerate(names, len(base))
    ]
    grown = with_tokens(base, names).definition
    return base.redefined(grown | {"added_tokens": [*grown["added_tokens"], *added]})


def _split_terms(vocabulary: Vocabulary, terms: Sequence[str], texts: Sequence[str] = ()) -> list[str]:
    """Those that are not one known token everywhere: alone, between spaces, and where they need none, between letters.

    There, merges with a neighbour may come first, so the places where the `texts` hold them are tried too.
    """
    whole = "\n".join(texts)

    def frames(term: str) -> list[tuple[str, str]]:
        if not _is_open_ended(term):
            return [*_FRAMES]
        places = (found.span() for found in islice(re.finditer(re.escape(term), whole), _REAL_FRAMES))
        return [*_FRAMES, _UNSPACED_FRAME, *((whole[max(0, a - 8) : a], whole[b : b + 8]) for a, b in places)]

    def is_whole(term: str, before: str, after: str) -> bool:
        encoding = vocabulary.tokenizer.encode(before + term + after, add_special_tokens=False)
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        inside = [i for i, (start, end) in spans if start < len(before + term) and end > len(before)]
        # The space that SentencePiece puts before a text has the place of its first letter.
        inside = [i for i in inside[:1] if before or vocabulary.tokens[i] != b" "] + inside[1:]
        return len(inside) == 1 and inside[0] != vocabulary.unknown

    return [term for term in terms if not all(is_whole(term, *frame) for frame in frames(term))]


def _why_split(target: Vocabulary, term: str, fixed_by: str | None) -> str:
    if not _normalized(target, term):
        return "the source's normalizer deletes it"
    if any(name in term and name != term for name in (target.names[i] for i in target.added if not target.special[i])):
        return "it holds one of the added tokens, which are found first"
    if fixed_by:
        return f"merges alone do not reach it in all text, and {fixed_by} allows nothing else"
    if target.family in ("WordPiece", "word-marked BPE"):
        return "the vocabulary already has its name, for another use"
    return "the source's pre-tokenizer cuts it before any token is looked up"


def _own_tokens(vocabulary: Vocabulary, terms: Sequence[str]) -> list[list[int]]:
    """For each term that is one token: that token, with a space before it and without."""
    bare = vocabulary.encode([_UNSPACED_FRAME[0] + term if _is_open_ended(term) else term for term in terms])
    return [list({*a[-1:].tolist(), *b[-1:].tolist()}) for a, b in zip(_in_text(vocabulary, terms), bare, strict=True)]


def _in_text(vocabulary: Vocabulary, terms: Sequence[str]) -> list[np.ndarray]:
    opening = len(vocabulary.encode(["a"])[0])
    return [ids[opening:] for ids in vocabulary.encode([f"a {term}" for term in terms])]
