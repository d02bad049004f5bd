"""`prune`: dropping the tokens that a language uses least, leaves of the merge graph first."""

import heapq
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np
from scipy import sparse

from tokengraft.pipeline.hub.model_config import ModelCost
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.tokenizer.grow import ROUND_TO, candidate_sizes, choose_size
from tokengraft.pipeline.tokenizer.merges import count_letters
from tokengraft.pipeline.tokenizer.request import Built, Request
from tokengraft.pipeline.tokenizer.statistics import count_tokens, size_in_bytes, within_budget
from tokengraft.pipeline.vocab.chat import EMPTY_TURNS, ChatEncoder
from tokengraft.pipeline.vocab.editing import parents, with_bytes, without_tokens
from tokengraft.pipeline.vocab.spelling import NEVER_IN_UTF8
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

log = logging.getLogger(__name__)

# The share of a language's tokens that the automatic size may cut up. A language model's bits per byte rise by up to
# three times that, and a task model's whole answer can turn on one word.
_MOST_CUT = 0.0035
# A model expects the words of its best language whole, and pays more for one in pieces than it does in other languages.
_RETAINED_SAY = 3
_WARN_FROM = 3
_CURVE_BYTES = 200_000
_CURVE_STRIDE, _CURVE_POINTS = 4, 4
# Every character stays if they are this few, or take at most this share of the size.
_FEW_CHARACTERS, _CHARACTER_SHARE = 512, 1 / 8
_SCRIPT_SHARE = 0.001
_ALWAYS = 1e12
# A chat model closes a tool call with one rare token, such as `"}}` with its line end, and cannot spell that in pieces.
_JSON_PUNCTUATION = re.compile(rb'[ \n,:]*["{}\[\]][ \n,:"{}\[\]]*')

_BEYOND = 0.1
"""The share of a language's text that is taken to be unlike the corpus, however large that is."""
_LONGEST_GRAM = 4
# Every language borrows names in Latin letters, and writes emoji.
_LEAST_ASCII, _LEAST_SYMBOLS = 0.05, 0.02
_ZIPF_OFFSET = 256
_SCALINGS = 12
_PARTS = 10
# The first bytes of emoji, and of arrows, dingbats and the like.
_SYMBOL_STARTS = (b"\xf0\x9f", b"\xe2")


def prune_tokenizer(request: Request) -> Built:
    request.check_teachable()
    base = pruning_base(request.source)
    removals, free, cut = removals_and_cuts(base, request)
    most = min(free, *(int(np.searchsorted(own, _MOST_CUT, "right")) - 1 for own in cut.values()))
    safe = min(len(base), -(-(len(base) - most) // ROUND_TO) * ROUND_TO)

    def pruned(size: int) -> Vocabulary:
        return without_tokens(base, removals[: max(0, len(base) - size)])

    target = pruned(request.settings.size or safe)
    expected = {name: round(float(own[len(base) - len(target)]), 4) for name, own in cut.items()}
    if expected[worst := max(expected, key=expected.__getitem__)] > _WARN_FROM * _MOST_CUT:
        log.warning(
            "In new text of the %s language, about %.1f%% of the tokens will be cut into pieces, which the model "
            "reads badly; tokenizer.vocab_size: auto would keep %d tokens.",
            *(worst, 100 * expected[worst], safe),
        )
    if request.settings.size is not None:
        return Built(target, details={"expected_cut": expected})
    held_out = within_budget(request.texts.validation, _CURVE_BYTES)
    smaller = candidate_sizes(len(base) - len(removals), safe)[::-_CURVE_STRIDE][1:_CURVE_POINTS]
    tried = {safe: target, len(base): base}
    sizes = sorted({*smaller, *tried})
    lengths = [count_tokens(tried.get(size) or pruned(size), held_out) for size in track(sizes, "trying sizes")]
    cost = ModelCost.of(request.model_config)
    curve = choose_size(sizes, lengths, [None] * len(sizes), size_in_bytes(held_out), cost)
    curve["chosen"] = safe
    return Built(target, curve, details={"expected_cut": expected})


def removals_and_cuts(
    base: Vocabulary, request: Request, spared: np.ndarray | bool = False
) -> tuple[list[int], int, dict[str, np.ndarray]]:
    """The ids that can go, in order; how many go before any that is `spared`, or that every input needs; and for each
    language, its `_cut_shares`."""
    shares, uses = _expected_uses(base, request)
    removals, used = _order(base, request, uses + _ALWAYS * spared)
    held = {name: own.validation for name, own in request.texts.languages.items()}
    held |= {"corpus": request.texts.validation, "retained": request.texts.retain_validation}
    cuts = {
        name: _cut_shares(removals, own, _side(base, request, name).stream(held[name])) for name, own in shares.items()
    }
    return removals, sum(count < _ALWAYS / 2 for count in used), cuts


def least_size(base: Vocabulary, keep_characters: bool) -> int:
    return int(essential(base, keep_characters or len(_characters(base)) <= _FEW_CHARACTERS).sum())


def pruning_base(source: Vocabulary) -> Vocabulary:
    """The source without holes in its ids, and with any byte that it would drop from valid text."""
    if source.holes:
        source = without_tokens(source, source.holes)
    if source.family != "byte-level BPE":
        return source
    return with_bytes(source, [byte for byte in source.missing_bytes if byte not in NEVER_IN_UTF8])


def pruning_order(base: Vocabulary, request: Request) -> tuple[list[int], list[float]]:
    """As `removal_order`, by the uses that are expected in as much text as the corpus."""
    return _order(base, request, _expected_uses(base, request)[1])


def essential(base: Vocabulary, keep_characters: bool) -> np.ndarray:
    """True for markers, bytes and ASCII, and on request for all else without which some text could not be written."""
    keep = base.special | (base.lengths == 1)
    keep[list(base.added)] = True
    keep[[i for i, character in _characters(base).items() if keep_characters or character.isascii()]] = True
    if base.spelling.byte_level and base.family == "word-marked BPE":  # each byte, in each place in a word
        keep |= [len(base.spelling.bare(name)) == 1 for name in base.names]
    keep[[] if base.unknown is None else [base.unknown]] = True
    return keep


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


def warn_of_lost_characters(source: Vocabulary, target: Vocabulary) -> None:
    if lost := len(set(_characters(source).values()) - set(_characters(target).values())):
        log.warning(
            "%d characters that the corpus never uses were dropped, and are now read as unknown; "
            "tokenizer.keep_characters keeps them.",
            lost,
        )


def _cut_shares(removals: list[int], shares: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """The share of a language's tokens that is cut up after each number of removals: as expected, or what held-out
    text shows beyond chance, if that is more."""
    counted = np.bincount(held_out, minlength=len(shares))[removals].cumsum()
    return np.pad(np.maximum(shares[removals].cumsum(), (counted - np.sqrt(counted)) / max(1, len(held_out))), (1, 0))


def _expected_uses(base: Vocabulary, request: Request) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each token's share of each language, and its uses in all."""
    prior, languages = Prior(base), {name: own for name, own in request.texts.languages.items() if own.train}
    sides = {name: _side(base, request, name) for name in languages}
    streams = {name: sides[name].stream(own.train) for name, own in languages.items()}
    streams = streams or {"corpus": base.stream(request.texts.train)}
    total, weights = sum(map(len, streams.values())), [own.weight for own in languages.values()] or [1]
    says = [weight / sum(weights) for weight in weights]
    if retained := request.mixture.retain:
        streams["retained"], says = base.stream(retained), [*says, _RETAINED_SAY]
    priors = {name: Prior(side) for name, side in sides.items() if side is not base}
    shares = {name: priors.get(name, prior).shares(own) for name, own in streams.items()}
    return shares, total * np.array(says) @ np.stack(list(shares.values()))


def _side(base: Vocabulary, request: Request, language: str) -> Vocabulary:
    """The one that cuts this language, where a translation model has two."""
    return request.languages.side(base, language) if request.languages else base


def _order(base: Vocabulary, request: Request, uses: np.ndarray) -> tuple[list[int], list[float]]:
    """The characters of scripts that the corpus never uses go too, if they would crowd it."""
    characters, size = _characters(base), request.settings.size
    uses = uses.copy()
    if request.kind == "embedding":  # a vector loses most when a long word is cut at its start
        uses *= base.lengths.clip(1, 8) * np.where([token.startswith(b" ") for token in base.tokens], 3, 1) / 8
    room = max(_FEW_CHARACTERS, _CHARACTER_SHARE * (size or 0))
    keeps_all = request.settings.keep_characters or len(characters) <= room
    if not keeps_all:
        mixture = request.mixture
        seen, spare = _characters_in_use(base, characters, [*request.texts.train, *mixture.retain, *mixture.unmerged])
        spare.sort(key=lambda i: -uses[i])
        uses[spare[: size and int(_CHARACTER_SHARE / 2 * size)]] += _ALWAYS / 2
        uses[seen] += _ALWAYS
    uses[_framing(base, request.prompts)] += _ALWAYS
    return removal_order(base, uses, essential(base, keeps_all))


def _characters(base: Vocabulary) -> dict[int, str]:
    """The tokens of one character, by id, unless bytes can spell them."""
    if base.spelling.byte_level or (base.reads_bytes and not base.missing_bytes):
        return {}
    return {i: bare for i, bare in enumerate(map(base.spelling.bare, base.names)) if len(bare) == 1}


def _characters_in_use(
    base: Vocabulary, characters: dict[int, str], texts: Sequence[str]
) -> tuple[list[int], list[int]]:
    """The ids of those in the texts; and of the symbols, and the other letters of the texts' scripts."""
    seen = count_letters(base.definition, texts)
    scripts: Counter[str] = Counter()
    for character, count in seen.items():
        scripts[_script_of(character)] += count
    used = {"", "LATIN", *(name for name, count in scripts.items() if count >= _SCRIPT_SHARE * scripts.total())}
    spare = [i for i, character in characters.items() if character not in seen and _script_of(character) in used]
    return [i for i, character in characters.items() if character in seen], spare


def _framing(base: Vocabulary, prompts: Sequence[str]) -> np.ndarray:
    """The tokens that come around every input: prompts, a chat template's own words, and the JSON of tool calls."""
    parts = [base.stream(prompts)]
    if base.is_chat:
        parts.append(np.flatnonzero([bool(_JSON_PUNCTUATION.fullmatch(token)) for token in base.tokens]))
        parts.append(base.stream([str(base.options["chat_template"])]))
        with suppress(InputError):
            parts.append(ChatEncoder(base).encode(EMPTY_TURNS))
    return np.concatenate(parts)


class Prior:
    """How often a language uses each of the source's tokens, beyond the text at hand.

    A corpus lacks most words of other domains. The source's ranks say how common a token was over all its languages,
    and the corpus says which scripts, shapes and runs of letters belong to this one.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.ranked = _ranked(vocabulary)
        joined = b"\0".join(token.replace(b"\0", b"\1") for token in vocabulary.tokens).decode(errors="surrogateescape")
        of_token = np.unique(np.array(_shapes(joined), object), return_inverse=True)[1]
        is_shape = sparse.csr_array((np.ones(len(of_token)), (np.arange(len(of_token)), of_token)))
        self.features = [is_shape, *_grams(joined.lower())]
        is_word = np.array([token.strip().isalpha() for token in vocabulary.tokens])
        is_symbol = np.array([token.strip().startswith(_SYMBOL_STARTS) for token in vocabulary.tokens])
        self.floors = ((is_word, _LEAST_ASCII), (is_symbol, _LEAST_SYMBOLS))

    def language(self, counts: np.ndarray) -> np.ndarray:
        """Each token's share of general text in the language that was counted.

        Only whether a token occurs is used, which depends far less on the domain than how often. Feature by feature,
        a token's rate is scaled by how many tokens with that feature occur, over how many were expected to.
        """
        seen, rates = (counts > 0) & (self.ranked > 0), self.ranked.copy()
        if not seen.any():
            return rates
        for _ in range(_SCALINGS):
            rates *= seen.sum() / -np.expm1(-rates).sum()
        for has in self.features:
            lifts = np.log((has.T @ seen + 1) / (has.T @ -np.expm1(-rates) + 1))
            rates *= np.exp(has @ lifts / has.sum(1).clip(min=1))
        rates /= rates.sum()
        for members, least in self.floors:
            if (own := self.ranked * members).any():
                rates += max(0, least - rates @ members) * own / own.sum()
        return rates / rates.sum()

    def shares(self, stream: np.ndarray) -> np.ndarray:
        """Each token's share of the text that the model will meet, from a sample's ids.

        Tokens that the sample lacks get the share that those in just one part of it have, after Good and Turing.
        """
        parts = np.stack([np.bincount(part, minlength=len(self.ranked)) for part in np.array_split(stream, _PARTS)])
        own = parts.sum(0) / max(1, len(stream))
        general, missed = self.language(own), own[np.count_nonzero(parts, 0) == 1].sum() * (1 - 1 / _PARTS)
        lacking = general * (own == 0)
        alike = (1 - missed) * own + missed * lacking / max(lacking.sum(), 1e-12)
        return (1 - _BEYOND) * alike + _BEYOND * general


def _ranked(vocabulary: Vocabulary) -> np.ndarray:
    """A Unigram model has its probabilities. Other families number their tokens from the commonest, and Zipf's law
    turns that into one."""
    model, shares = vocabulary.definition["model"], 1 / (_ZIPF_OFFSET + np.arange(len(vocabulary)))
    if model["type"] == "Unigram":
        scores = np.array([score for _, score in model["vocab"]])
        shares[: len(scores)] = np.exp(np.where(scores < 0, scores, scores.min()))  # 0 marks a piece that was listed
    shares[list(vocabulary.added)] = 0
    shares *= vocabulary.lengths > 0
    return shares / shares.sum()


def _shapes(joined: str) -> list[str]:
    """Each token as its runs of one script and case, or of digits, spaces or punctuation."""
    classes: dict[tuple[str, str], str] = {}
    table = {
        ord(character): classes.setdefault((_script_of(character), _category(character)), character)
        for character in sorted(set(joined) - {"\0"})
    }
    return re.sub(r"([^\0])\1+", r"\1", joined.translate(table)).split("\0")


def _category(character: str) -> str:
    category = unicodedata.category(character)
    return category if category in ("Lu", "So") else category[0].replace("M", "L").replace("S", "P")


def _script_of(character: str) -> str:
    """Empty for digits, punctuation and symbols."""
    if unicodedata.category(character)[0] not in "LM":
        return ""
    return unicodedata.name(character, "").partition(" ")[0].replace("VARIATION", "")  # that one follows an emoji


def _grams(joined: str) -> Iterator[sparse.csr_array]:
    """For each length, tokens × runs of characters."""
    codes = np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), np.uint32).astype(np.uint64)
    owners, hashes, is_whole = np.cumsum(codes == 0), np.zeros_like(codes), np.ones(len(codes), bool)
    for skipped in range(_LONGEST_GRAM):
        following = np.pad(codes, (0, skipped))[skipped:]
        hashes, is_whole = hashes * np.uint64(1_114_117) + following, is_whole & (following > 0)
        distinct, grams = np.unique(hashes[is_whole], return_inverse=True)
        yield sparse.csr_array((np.ones(len(grams)), (owners[is_whole], grams)), (owners[-1] + 1, len(distinct)))
