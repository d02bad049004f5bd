"""A glossary's terms as single tokens.

Merges would change other words too, and cannot cross the pre-tokenizer's cuts. So the pre-tokenizer sets a term
apart and cuts it no further, and the model looks it up whole.
"""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.tokenizer.editing import with_pretokenizer, with_tokens
from tokengraft.pipeline.tokenizer.pretokenizers import sparing
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

# Where a script has no spaces, or joins particles to words, a term may begin and end anywhere.
_IN_WORD = r"[\p{L}\p{M}\p{N}_&&[^\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]]"
_EDGE = f"(?:(?<!{_IN_WORD})|(?!{_IN_WORD}))"
_WHOLE_WORD = {"single_word": True, "lstrip": False, "rstrip": False, "normalized": True, "special": False}
_PIECE_BONUS = 1e-5
_SHOWN = 5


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
    unknown = base.roles.get("unk")
    split = (term for term, ids in zip(terms, base.encode(terms), strict=True) if len(ids) > 1 or unknown in ids)
    distinct = {_normalized(base, term): term for term in split}
    names = [term for term in distinct.values() if base.tokenizer.token_to_id(term) is None]
    added = [_WHOLE_WORD | {"id": i, "content": name} for i, name in enumerate(names, len(base))]
    grown = with_tokens(base, names).definition
    return base.redefined(grown | {"added_tokens": [*grown["added_tokens"], *added]})


def term_fates(source: Vocabulary, target: Vocabulary, terms: Sequence[str], texts: Sequence[str]) -> list[Json]:
    """Each term's tokens in running text, before and after, and how often the texts hold it."""
    uses = np.bincount(target.stream(texts), minlength=len(target))
    fates = []
    for term, old, new, alone in zip(
        terms, *(_in_text(v, terms) for v in (source, target)), target.encode(terms), strict=True
    ):
        fate = "still split" if len(new) != 1 else "already one token" if len(old) == 1 else "new token"
        seen = uses[list({*new.tolist(), *alone[: len(alone) == 1].tolist()})].sum() if len(new) == 1 else None
        counts = {"tokens_before": len(old), "tokens_after": len(new), "seen": None if seen is None else int(seen)}
        fates.append({"term": term, "fate": fate} | counts)
    if count := Counter(one["fate"] for one in fates)["still split"]:
        split = [repr(one["term"]) for one in fates if one["fate"] == "still split"]
        log.warning(
            "%d of the terms stay in several tokens, such as %s: this tokenizer cuts them before its model sees them.",
            *(count, ", ".join(split[:_SHOWN])),
        )
    return fates


def _in_text(vocabulary: Vocabulary, terms: Sequence[str]) -> list[np.ndarray]:
    opening = len(vocabulary.encode(["a"])[0])
    return [ids[opening:] for ids in vocabulary.encode([f"a {term}" for term in terms])]
