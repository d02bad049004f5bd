"""`prune`: dropping the tokens that a corpus uses least, leaves of the merge graph first."""

import heapq
import logging
import unicodedata
from collections import Counter
from itertools import chain

import numpy as np

from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.tokenizer.editing import rearranged, with_bytes
from tokengraft.pipeline.tokenizer.mixture import size_in_bytes, within_budget
from tokengraft.pipeline.tokenizer.request import Built, Request
from tokengraft.pipeline.tokenizer.sizing import candidate_sizes, choose_size
from tokengraft.pipeline.tokenizer.unknown import check_teachable, count_tokens
from tokengraft.pipeline.tokenizer.words import count_words
from tokengraft.pipeline.vocab.merge_graph import parents
from tokengraft.pipeline.vocab.spelling import NEVER_IN_UTF8
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_CURVE_BYTES = 200_000
# Every character stays if they are this few, or take at most this share of the size.
_FEW_CHARACTERS, _CHARACTER_SHARE = 512, 1 / 8
_SPARE_CHARACTERS = 128
_SCRIPT_SHARE = 0.001
_ALWAYS = 1e12
_MOST_CURVE_POINTS = 16


def prune_tokenizer(request: Request) -> Built:
    check_teachable(request.source, request.kind, request.texts.train)
    base = pruning_base(request.source)
    removals, _ = pruning_order(base, request)

    def pruned(size: int) -> Vocabulary:
        return rearranged(base, np.delete(np.arange(len(base)), removals[: max(0, len(base) - size)]).tolist())

    if request.settings.size is not None:
        return Built(pruned(request.settings.size))
    held_out = within_budget(request.texts.validation, _CURVE_BYTES)
    sizes = candidate_sizes(len(base) - len(removals), len(base))
    sizes = sorted({sizes[0], *sizes[-_MOST_CURVE_POINTS:]})
    lengths = [count_tokens(pruned(size), held_out) for size in track(sizes, "trying sizes")]
    # Every row is already trained, so no size is short of examples.
    curve = choose_size(sizes, lengths, [None] * len(sizes), size_in_bytes(held_out), request.cost)
    return Built(pruned(curve["chosen"]), curve)


def least_size(base: Vocabulary, keep_characters: bool) -> int:
    return int(essential(base, keep_characters or len(_characters(base)) <= _FEW_CHARACTERS).sum())


def pruning_base(source: Vocabulary) -> Vocabulary:
    """The source without holes in its ids, and with any byte that it would drop from valid text."""
    if holes := source.holes:
        source = rearranged(source, np.delete(np.arange(len(source)), holes).tolist())
    if source.family != "byte-level BPE":
        return source
    return with_bytes(source, [byte for byte in source.missing_bytes if byte not in NEVER_IN_UTF8])


def pruning_order(base: Vocabulary, request: Request) -> tuple[list[int], list[float]]:
    """As `removal_order`. The characters of scripts that the corpus never uses go too, if they would crowd it."""
    counts, characters = count_uses(base, request), _characters(base)
    if request.kind == "embedding":  # a vector loses most when a long word is cut at its start
        counts *= base.lengths.clip(1, 8) * np.where([token.startswith(b" ") for token in base.tokens], 3, 1) / 8
    counts[base.stream(request.prompts)] += _ALWAYS
    room = max(_FEW_CHARACTERS, _CHARACTER_SHARE * (request.settings.size or 0))
    keeps_all = request.settings.keep_characters or len(characters) <= room
    if not base.spelling.byte_level:
        seen: Counter[str] = Counter()
        for word, count in count_words(base.definition, [*request.texts.train, *request.mixture.retain]).items():
            for character in word:
                seen[character] += count
        # Of the tokens that the corpus lacks, those in its alphabet are the likeliest to come up.
        counts += [0.5 * (seen.keys() >= set(base.spelling.bare(name))) for name in base.names]
        if not keeps_all:
            scripts: Counter[str] = Counter()
            for character, count in seen.items():
                scripts[_script(character)] += count
            used = {"", *(name for name, count in scripts.items() if count >= _SCRIPT_SHARE * scripts.total())}
            spare = [i for i, character in characters.items() if character not in seen and _script(character) in used]
            counts[spare[:_SPARE_CHARACTERS]] += _ALWAYS / 2
            counts[[i for i, character in characters.items() if character in seen]] += _ALWAYS
    return removal_order(base, counts, essential(base, keeps_all))


def warn_of_lost_characters(source: Vocabulary, target: Vocabulary) -> None:
    if lost := len(set(_characters(source).values()) - set(_characters(target).values())):
        log.warning(
            "%d characters that the corpus never uses were dropped, and are now read as unknown; "
            "tokenizer.keep_characters keeps them.",
            lost,
        )


def _script(character: str) -> str:
    """Empty for digits, punctuation and symbols."""
    return unicodedata.name(character, "").partition(" ")[0] if unicodedata.category(character)[0] in "LM" else ""


def _characters(base: Vocabulary) -> dict[int, str]:
    """The tokens of one character, by id, unless bytes can spell them."""
    if base.spelling.byte_level or (base.reads_bytes and not base.missing_bytes):
        return {}
    return {i: bare for i, bare in enumerate(map(base.spelling.bare, base.names)) if len(bare) == 1}


def essential(base: Vocabulary, keep_characters: bool) -> np.ndarray:
    """True for markers, bytes and ASCII, and on request for all else without which some text could not be written."""
    keep = base.special | (base.lengths == 1)
    keep[list(base.added)] = True
    keep[[i for i, character in _characters(base).items() if keep_characters or character.isascii()]] = True
    if base.spelling.byte_level and base.family == "word-marked BPE":  # each byte, in each place in a word
        keep |= [len(base.spelling.bare(name)) == 1 for name in base.names]
    keep[[] if base.unknown is None else [base.unknown]] = True
    return keep


def count_uses(base: Vocabulary, request: Request) -> np.ndarray:
    """How often each token occurs in the training text and, at its share, the retained text."""
    mixture = request.mixture
    own, retained = (
        np.bincount(base.stream(texts), minlength=len(base)) for texts in (request.texts.train, mixture.retain)
    )
    return own + mixture.retain_weights()[0] * retained


def removal_order(base: Vocabulary, counts: np.ndarray, keep: np.ndarray) -> tuple[list[int], list[float]]:
    """The ids that can go, in an order that never strands another token, and how often each is in use by then."""
    built_from = parents(base)
    children = Counter(chain.from_iterable(built_from.values()))
    uses = counts.astype(float).tolist()
    # Of equally rare tokens the highest id goes first: it was the rarest when the source was trained.
    leaves = [(uses[i], -i) for i in np.flatnonzero(~keep).tolist() if not children[i]]
    heapq.heapify(leaves)
    removals = []
    while leaves:
        count, negated = heapq.heappop(leaves)
        removals.append(-negated)
        for parent in built_from.get(-negated, ()):
            uses[parent] += count
            children[parent] -= 1
            if not children[parent] and not keep[parent]:
                heapq.heappush(leaves, (uses[parent], -parent))
    return removals, [uses[i] for i in removals]
