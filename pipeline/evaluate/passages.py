"""The held-out passages that every model is scored on, and their costs with bootstrap intervals."""

import logging
import math
import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from tokengraft.pipeline.system.files import Json, read_json, write_json

log = logging.getLogger(__name__)

# Figures with their central 95% over resampled inputs.

_BATCHES, _RESAMPLES_PER_BATCH = 10, 100


def summary(name: str, sums: Sequence[float] | np.ndarray, counts: Sequence[float] | np.ndarray) -> Json:
    """Of a ratio, from each input's sum and what that is a sum over."""
    top, bottom = np.asarray(sums, float), np.asarray(counts, float)
    return estimate(name, lambda picks: top[picks].sum(1) / bottom[picks].sum(1).clip(min=1e-12), len(top))


def estimate(name: str, figures: Callable[[np.ndarray], np.ndarray], count: int) -> Json:
    """`figures` gives one for each row of inputs' numbers."""
    draw, interval = np.random.default_rng(0), None
    if count > 1:
        resampled = [figures(draw.integers(count, size=(_RESAMPLES_PER_BATCH, count))) for _ in range(_BATCHES)]
        interval = np.quantile(resampled, [0.025, 0.975]).round(4).tolist()
    return {name: round(float(figures(np.arange(count)[None])[0]), 4), f"{name}_interval": interval}


# Costs kept per passage, so that any figure made from them can have a bootstrap interval.


@dataclass(frozen=True)
class Costs:
    nats: list[float]
    bytes: list[int]

    @property
    def bits_per_byte(self) -> float:
        return sum(self.nats) / math.log(2) / sum(self.bytes)

    def minus(self, other: "Costs") -> "Costs":
        """Passage by passage: a paired difference has a far narrower interval than either score."""
        return Costs((np.array(self.nats) - other.nats).tolist(), self.bytes)

    def summary(self, name: str) -> Json:
        if not sum(self.bytes):
            return {name: None, f"{name}_interval": None}
        return summary(name, np.array(self.nats) / math.log(2), self.bytes)


# The text that every model is scored on, chosen by bytes so that it does not depend on a tokenizer.

Item = TypeVar("Item")

PASSAGE_BYTES = 1000
_SENTENCE_END = re.compile(r"[.!?।]\s+|[。！？\n]\s*")


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    count = min(count, len(items))
    return [items[i * len(items) // count] for i in range(count)]


def opening(text: str, size: int) -> str:
    return text.encode()[:size].decode(errors="ignore")


def choose_passages(documents: Sequence[str], count: int | str, size: int = PASSAGE_BYTES) -> list[str]:
    """The openings of evenly spaced documents; for `all`, every document whole, in consecutive passages."""
    if isinstance(count, int):
        return [_first_passage(document.strip(), size) for document in evenly(documents, count)]
    passages = []
    for document in documents:
        rest = document.strip()
        while rest:
            passages.append(_first_passage(rest[: size + 1], size) or rest[: len(rest) - len(rest.lstrip())][:size])
            rest = rest[len(passages[-1]) :]
    return passages


def passages_across(document: str, most: int) -> list[str]:
    """Its opening, and others at even steps after it, each from the start of a sentence if one is near."""
    text = document.strip()
    count = min(most, max(1, int(len(text.encode()) / PASSAGE_BYTES + 0.8)))
    passages: list[str] = []
    end = 0
    for place in (i * len(text) // count for i in range(count)):
        if place := max(place, end):
            near = place + len(passages[-1]) // 4
            sentence = _SENTENCE_END.search(text, place, near)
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


def halves(passage: str) -> tuple[str, str]:
    """Cut before a space, if there is one near the middle."""
    middle = len(passage) // 2
    space = passage.rfind(" ", middle // 2, middle + 1)
    prompt = passage[: space if space > 0 else middle].rstrip()
    return prompt, passage[len(prompt) :]


# The passages that a run is judged on: from all over its test documents, and none that its training text holds.

HELD_OUT = "passages.json"
_FEWEST_DOCUMENTS, _PER_DOCUMENT, _MOST_SPARE = 64, 8, 256
# Long enough that a language's stock phrases do not count as seen.
_WINDOW_BYTES = 128
_MULTIPLIERS = np.random.default_rng(0).integers(0, 2**64, _WINDOW_BYTES // 8, np.uint64) | np.uint64(1)
_MOST_SEEN = 0.2
# Less would fail a check by chance.
_FEWEST_INSIDE, _FEWEST_INSIDE_BYTES = 6, 4000


@dataclass(frozen=True)
class Passages:
    """Of one body of text."""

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
    validation: Passages | None = None
    languages: dict[str, Passages] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        write_json(folder / HELD_OUT, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "HeldOut":
        stored = read_json(folder / HELD_OUT)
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
    is_seen = dict(zip(texts, seen_shares(texts, training) > _MOST_SEEN, strict=True))
    chosen = [{name: _choose(name, own, is_seen, count) for name, own in group.items()} for group in groups]
    return HeldOut(**chosen[0], languages=chosen[1])


def _candidates(documents: Sequence[str], count: int | str) -> list[list[str]]:
    """By document. The first `count` are evenly spaced, and the others make up for those that were seen."""
    if not isinstance(count, int):
        return [choose_passages([document], count) for document in documents]
    numbers = range(len(documents))
    chosen = dict.fromkeys([*evenly(numbers, count), *evenly(numbers, max(_FEWEST_DOCUMENTS, 2 * count))])
    each = max(_PER_DOCUMENT, 4 * count // len(chosen))
    return [passages_across(documents[i], each) for i in chosen]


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
    inside = evenly(later, max(_FEWEST_INSIDE, count // 2) + count - len(first))
    return Passages(first, inside if len("".join(inside).encode()) >= _FEWEST_INSIDE_BYTES else [], spare)


def seen_shares(texts: Sequence[str], training: Iterable[Sequence[str]]) -> np.ndarray:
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
