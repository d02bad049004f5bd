"""The held-out text that every model is scored on.

It is chosen by bytes, so that it depends on no tokenizer. It comes from all over the test documents, and none of it is
in the training text.
"""

import logging
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from tokengraft.pipeline.corpus.folder import SENTENCE_END, opening
from tokengraft.pipeline.system.files import read_json, write_json

log = logging.getLogger(__name__)

_Item = TypeVar("_Item")

PASSAGE_BYTES = 1000
_FILE = "passages.json"
_FEWEST_DOCUMENTS, _PER_DOCUMENT, _MOST_SPARE = 64, 8, 256
# Long enough that a language's stock phrases do not count as seen.
_WINDOW_BYTES = 128
_MULTIPLIERS = np.random.default_rng(0).integers(0, 2**64, _WINDOW_BYTES // 8, np.uint64) | np.uint64(1)
_MOST_SEEN = 0.2
# Less would fail a check by chance.
_FEWEST_INSIDE, _FEWEST_INSIDE_BYTES = 6, 4000


@dataclass(frozen=True)
class Passages:
    """Of one split or language."""

    first: list[str]
    """Of each of evenly spaced documents, the first passage that training did not see."""
    inside: list[str] = field(default_factory=list)
    """Half as many others, from further on in the documents."""
    spare: list[str] = field(default_factory=list)
    """Any of the unseen passages, shuffled, for measures that take as many as they need."""


@dataclass(frozen=True)
class HeldOut:
    test: Passages
    retain: Passages | None = None
    languages: dict[str, Passages] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        write_json(folder / _FILE, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "HeldOut":
        stored = read_json(folder / _FILE)
        languages = {name: Passages(**own) for name, own in stored.pop("languages").items()}
        return cls(**{name: Passages(**own) for name, own in stored.items() if own}, languages=languages)


def hold_out(
    splits: Mapping[str, Sequence[str]],
    languages: Mapping[str, Sequence[str]],
    training: Iterable[Sequence[str]],
    count: int | str,
) -> HeldOut:
    """`splits` holds documents under `HeldOut`'s names. `training` is all that a run may learn from, in batches."""
    groups = [{name: _candidates(own, count) for name, own in some.items() if own} for some in (splits, languages)]
    texts = list({text: None for group in groups for own in group.values() for cut in own for text in cut})
    is_seen = dict(zip(texts, _seen_shares(texts, training) > _MOST_SEEN, strict=True))
    chosen = [{name: _choose(name, own, is_seen, count) for name, own in group.items()} for group in groups]
    return HeldOut(**chosen[0], languages=chosen[1])


def choose_passages(documents: Sequence[str], count: int | str, size: int = PASSAGE_BYTES) -> list[str]:
    """The openings of evenly spaced documents; for `all`, every document whole, in consecutive passages."""
    if isinstance(count, int):
        return [_first_passage(document.strip(), size) for document in _evenly(documents, count)]
    passages = []
    for document in documents:
        rest = document.strip()
        while rest:
            passages.append(_first_passage(rest[: size + 1], size) or rest[: len(rest) - len(rest.lstrip())][:size])
            rest = rest[len(passages[-1]) :]
    return passages


def halves(passage: str) -> tuple[str, str]:
    """Cut before a space, if there is one near the middle."""
    middle = len(passage) // 2
    space = passage.rfind(" ", middle // 2, middle + 1)
    prompt = passage[: space if space > 0 else middle].rstrip()
    return prompt, passage[len(prompt) :]


def _candidates(documents: Sequence[str], count: int | str) -> list[list[str]]:
    """By document. The first `count` are evenly spaced, and the others make up for those that were seen."""
    if not isinstance(count, int):
        return [choose_passages([document], count) for document in documents]
    numbers = range(len(documents))
    chosen = dict.fromkeys([*_evenly(numbers, count), *_evenly(numbers, max(_FEWEST_DOCUMENTS, 2 * count))])
    each = max(_PER_DOCUMENT, 4 * count // len(chosen))
    return [_passages_across(documents[i], each) for i in chosen]


def _choose(name: str, cuts: list[list[str]], is_seen: Mapping[str, bool], count: int | str) -> Passages:
    unseen = [own for cut in cuts if (own := [text for text in cut if not is_seen[text]])]
    if not unseen:
        log.warning("Training saw all of the %s text, which flatters its score; test on text from elsewhere.", name)
        unseen = cuts
    every = [text for cut in unseen for text in cut]
    spare = random.Random(0).sample(every, min(_MOST_SPARE, len(every)))
    if not isinstance(count, int):
        return Passages(every, spare=spare)
    first = list(dict.fromkeys(cut[0] for cut in unseen))[:count]
    later = list(dict.fromkeys(text for cut in unseen for text in cut[1:] if text not in first))
    # A few long documents give few openings, so more of their insides are read.
    inside = _evenly(later, max(_FEWEST_INSIDE, count // 2) + count - len(first))
    return Passages(first, inside if len("".join(inside).encode()) >= _FEWEST_INSIDE_BYTES else [], spare)


def _evenly(items: Sequence[_Item], count: int) -> list[_Item]:
    count = min(count, len(items))
    return [items[i * len(items) // count] for i in range(count)]


def _passages_across(document: str, most: int) -> list[str]:
    """Its opening, and others at even steps after it, each from the start of a sentence if one is near."""
    text = document.strip()
    count = min(most, max(1, int(len(text.encode()) / PASSAGE_BYTES + 0.8)))
    passages: list[str] = []
    end = 0
    for place in (i * len(text) // count for i in range(count)):
        if place := max(place, end):
            near = place + len(passages[-1]) // 4
            sentence = SENTENCE_END.search(text, place, near)
            place = sentence.end() if sentence else text.find(" ", place, near) + 1 or place
        if passage := _first_passage(text[place : place + 2 * PASSAGE_BYTES].lstrip(), PASSAGE_BYTES):
            passages.append(passage)
            end = place + len(passage)
    return passages


def _first_passage(text: str, size: int) -> str:
    """Cut at a space, if there is one near the end."""
    passage = opening(text, size)
    space = passage.rfind(" ")
    if len(passage) < len(text) and space > 0.9 * len(passage):
        passage = passage[:space]
    return passage.rstrip()


def _seen_shares(texts: Sequence[str], training: Iterable[Sequence[str]]) -> np.ndarray:
    """About how much of each text the training text holds.

    That is hashed in consecutive windows, and the texts at every byte, so one pass finds any copy of two windows.
    """
    raw = [text.encode() for text in texts]
    data = np.frombuffer(b"".join(raw) + bytes(_WINDOW_BYTES), np.uint8)
    size = len(data) - _WINDOW_BYTES
    words = np.ndarray((size, len(_MULTIPLIERS)), np.uint64, data, strides=(1, 8))
    wanted, places = np.unique(_hashed(words), return_inverse=True)
    is_found = np.zeros(len(wanted), bool)
    for batch in training:
        joined = "".join(batch).encode()
        blocks = np.frombuffer(joined, np.uint64, len(joined) // _WINDOW_BYTES * len(_MULTIPLIERS))
        hashes = _hashed(blocks.reshape(-1, len(_MULTIPLIERS)))
        nearest = np.searchsorted(wanted, hashes).clip(max=len(wanted) - 1)
        is_found[nearest[wanted[nearest] == hashes]] = True
    begun = is_found[places].cumsum()
    is_covered = begun > np.append(np.zeros(_WINDOW_BYTES), begun)[:size]
    lengths = np.array([len(one) for one in raw])
    return np.bincount(np.arange(len(raw)).repeat(lengths), is_covered, len(raw)) / lengths.clip(min=1)


def _hashed(words: np.ndarray) -> np.ndarray:
    hashes = np.zeros(len(words), np.uint64)
    for column, multiplier in zip(words.T, _MULTIPLIERS, strict=True):
        hashes += (column ^ (column >> np.uint64(29))) * multiplier
    return hashes
