"""A glossary's terms as single tokens.

Merges would change other words too, and cannot cross the pre-tokenizer's cuts. So the pre-tokenizer sets a term
apart and cuts it no further, and the model looks it up whole.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, islice

import numpy as np
import regex

from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.tokenizer.pretokenizers import sparing
from tokengraft.pipeline.vocab.editing import with_pretokenizer, with_tokens
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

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


def is_open_ended(term: str) -> bool:
    """Whether text may run on into it with no space between."""
    return bool(_OPEN_ENDED.search(term))


def with_terms(base: Vocabulary, terms: Sequence[str]) -> Vocabulary:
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
    distinct = {_normalized(base, term): term for term in split_terms(base, terms)}
    names = [term for read, term in distinct.items() if read and base.tokenizer.token_to_id(term) is None]
    added = [
        _ADDED | {"id": i, "content": name, "single_word": not is_open_ended(name)}
        for i, name in enumerate(names, len(base))
    ]
    grown = with_tokens(base, names).definition
    return base.redefined(grown | {"added_tokens": [*grown["added_tokens"], *added]})


def split_terms(vocabulary: Vocabulary, terms: Sequence[str], texts: Sequence[str] = ()) -> list[str]:
    """Those that are not one known token everywhere: alone, between spaces, and where they need none, between letters.

    There, merges with a neighbour may come first, so the places where the `texts` hold them are tried too.
    """
    whole = "\n".join(texts)

    def frames(term: str) -> list[tuple[str, str]]:
        if not is_open_ended(term):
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


def term_fates(
    source: Vocabulary, target: Vocabulary, terms: Sequence[str], texts: Sequence[str], fixed: dict[str, str]
) -> list[Json]:
    """Each term's tokens in running text, before and after, how often the texts hold it, and why it is still split.

    `fixed` has the terms that could not be set apart, each with the setting that forbade it.
    """
    uses = np.bincount(target.stream(texts), minlength=len(target))
    split = {*split_terms(target, terms), *split_terms(target, list(fixed), texts if fixed else ())}
    fates, by_reason = [], defaultdict(list)
    for term, old, new, own in zip(
        terms, _in_text(source, terms), _in_text(target, terms), _own_tokens(target, terms), strict=True
    ):
        is_old = len(old) == 1 and old[0] != source.unknown
        fate = "still split" if term in split else "already one token" if is_old else "new token"
        why = _why_split(target, term, fixed.get(term)) if term in split else None
        counts = {"tokens_before": len(old), "tokens_after": len(new), "seen": None if why else int(uses[own].sum())}
        fates.append({"term": term, "fate": fate} | counts | {"why": why})
        by_reason[why].append(term)
    for why, named in by_reason.items():
        more = f" and {len(named) - _SHOWN} more, which `inspect` lists" * (len(named) > _SHOWN)
        if why:
            log.warning("Not one token, since %s: %s%s.", why, ", ".join(map(repr, named[:_SHOWN])), more)
    return fates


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
    bare = vocabulary.encode([_UNSPACED_FRAME[0] + term if is_open_ended(term) else term for term in terms])
    return [list({*a[-1:].tolist(), *b[-1:].tolist()}) for a, b in zip(_in_text(vocabulary, terms), bare, strict=True)]


def _in_text(vocabulary: Vocabulary, terms: Sequence[str]) -> list[np.ndarray]:
    opening = len(vocabulary.encode(["a"])[0])
    return [ids[opening:] for ids in vocabulary.encode([f"a {term}" for term in terms])]
