"""Training windows. Each is a function of the seed and its number, so resuming needs no sampler state."""

import math
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokengraft.pipeline.config.stages import TrainSettings
from tokengraft.pipeline.data.questions import Asked, Questioner
from tokengraft.pipeline.data.token_files import TokenFiles
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_GOLDEN = (math.sqrt(5) - 1) / 2
_SCRAPS, _RETAINED_SCRAPS, _SCRAP_TOKENS = 8, 2, (2, 7)
_PASSAGE_SHARE, _QUOTE_TOKENS = 0.45, 7
_REMEMBERED = 1024
_THINNED, _FLATTENING, _WITH_NEXT_WORD, _UNSPACED_WORD = 16, 0.4, 0.6, 4


class RandomSplitter:
    """Random segmentation, so that pieces which longer tokens usually hide get trained too.

    Cuts tokens into two tokens with the same bytes. Special tokens, markers and numbers are never cut.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        index = {token: i for token, i in vocabulary.index.items() if i not in vocabulary.added}
        cuts = [
            (i, index[token[:cut]], index[token[cut:]])
            for token, i in index.items()
            if not token.strip().isdigit()
            for cut in range(1, len(token))
            if token[:cut] in index and token[cut:] in index
        ]
        table = np.array(sorted(cuts), np.int64).reshape(-1, 3)
        self._halves = table[:, 1:]
        self._choices = np.bincount(table[:, 0], minlength=len(vocabulary))
        self._first = np.cumsum(self._choices) - self._choices

    def __call__(self, ids: np.ndarray, rate: float, rng: np.random.Generator) -> np.ndarray:
        """Each token of the 1-D `ids` is cut with probability `rate`, and so is each half. The result is longer."""
        undecided = np.ones(len(ids), bool)
        while (cut := undecided & (self._choices[ids] > 0) & (rng.random(len(ids)) < rate)).any():
            halves = self._halves[self._first[ids[cut]] + rng.integers(self._choices[ids[cut]])]
            ids, undecided = np.repeat(ids, 1 + cut), np.repeat(cut, 1 + cut)
            ids[undecided] = halves.ravel()
        return ids


class Mix(NamedTuple):
    """The kinds of window besides replay and prose. Each share is of the windows that the kinds before it leave."""

    chats: float = 0.0
    questions: float = 0.0
    drills: float = 0.0
    quotes: float = 0.0
    drills_until: int = 0
    """No window from this number on is a drill."""
    as_generated: Callable[[np.ndarray], np.ndarray] = np.asarray
    """Gives ids as the model would generate their text."""
    with_prompts: bool = False
    """If so, only a window's first part holds read-only tokens, and the rest is as the model would write it."""


class Windows:
    def __init__(
        self,
        files: TokenFiles,
        vocabulary: Vocabulary,
        length: int,
        settings: TrainSettings,
        retain_share: float,
        seed: int,
        mix: Mix | None = None,
    ) -> None:
        self.files, self.vocabulary, self.length, self.seed, self.settings = files, vocabulary, length, seed, settings
        self.replay_share, mix = retain_share if len(files.retain) else 0.0, mix or Mix()
        self.splitter = RandomSplitter(vocabulary) if settings.random_splits else None
        self.questioner = Questioner(vocabulary, files.corpus, length, mix.as_generated) if mix.questions else None
        can_ask = bool(self.questioner and self.questioner.can_ask)
        self.mix = mix._replace(chats=mix.chats * bool(files.conversations), questions=mix.questions * can_ask)
        self._asked = lru_cache(_REMEMBERED)(self._ask)  # a batch needs its ids, and then its answers

    def replayed(self, count: int) -> int:
        """How many of the first `count` windows are retained text."""
        return int(count * self.replay_share)

    def chats(self, count: int) -> int:
        """How many of the first `count` windows are conversations."""
        return int((count - self.replayed(count)) * self.mix.chats)

    def questions(self, count: int) -> int:
        """How many of the first `count` windows ask about a passage."""
        return int((count - self.replayed(count) - self.chats(count)) * self.mix.questions)

    def _others(self, count: int) -> int:
        return count - self.replayed(count) - self.chats(count) - self.questions(count)

    def drills(self, count: int) -> int:
        """How many of the first `count` windows are copying drills."""
        return int(self._others(min(count, self.mix.drills_until)) * self.mix.drills)

    def quotes(self, count: int) -> int:
        """How many of the first `count` windows quote from a passage."""
        return int((self._others(count) - self.drills(count)) * self.mix.quotes)

    def is_prose(self, number: int) -> bool:
        """Whether that window is the corpus's own text, or quotes it."""
        kinds = self.replayed, self.chats, self.questions, self.drills
        return all(count(number + 1) == count(number) for count in kinds)

    def training(self, numbers: Iterable[int]) -> np.ndarray:
        return np.stack([self._training_window(number) for number in numbers])

    def answers(self, numbers: Iterable[int]) -> np.ndarray:
        """Marks the answers to questions in these training windows."""
        return np.stack([one.is_answer if one else np.zeros(self.length, bool) for one in map(self._asked, numbers)])

    def validation(self, tokens: int) -> np.ndarray:
        stream = self.files.validation
        count = max(1, min(tokens, len(stream)) // self.length)
        windows = (self._cut(stream, i * len(stream) // count) for i in range(count))
        return np.stack([self._prompted(window, self.length // 3) for window in windows])

    def _prompted(self, window: np.ndarray, prompt: int) -> np.ndarray:
        if not self.mix.with_prompts:
            return window
        return np.append(window[:prompt], self.mix.as_generated(window[prompt:]))[: self.length]

    def _ask(self, number: int) -> Asked | None:
        if not self.questioner or self.questions(number + 1) == (place := self.questions(number)):
            return None
        rng, stream = np.random.default_rng([self.seed, number]), self.language_of(place)[0]
        return self.questioner(self._cut(stream, int(rng.integers(len(stream)))), rng)

    def _training_window(self, number: int) -> np.ndarray:
        if asked := self._asked(number):
            return asked.ids
        rng = np.random.default_rng([self.seed, number])
        window, is_quote = self._as_read(number, rng), self.quotes(number + 1) > self.quotes(number)
        return self._prompted(window, self.length if is_quote else int(rng.integers(self.length)))

    def _as_read(self, number: int, rng: np.random.Generator) -> np.ndarray:
        replays = self.replayed(number)
        if self.replayed(number + 1) > replays:
            return self._window_at(self.files.retain, replays)
        if self.chats(number + 1) > (chats := self.chats(number)):
            return self._conversations_at(chats)
        if self.drills(number + 1) > (drills := self.drills(number)):
            return self._drill(self.language_of(drills)[0], rng)
        quotes = self.quotes(number)
        window = self._window_at(*self.language_of(self._others(number) - drills))
        if self.quotes(number + 1) > quotes:
            return self._quoted(window, rng)
        if self.splitter:
            window = self.splitter(window, self.settings.random_splits, rng)[: self.length]
        share, place = self.settings.repeated_spans, self._others(number) - drills - quotes
        return with_repeated_span(window, rng) if int((place + 1) * share) > int(place * share) else window

    def _drill(self, stream: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Scraps of the corpus and of retained text, each stretch of them said twice.

        Prose lets a model guess what it should copy, and never asks for a new token in the midst of the old language.
        """
        streams = [stream] * (_SCRAPS - _RETAINED_SCRAPS) + [self.files.retain] * _RETAINED_SCRAPS
        said: list[np.ndarray] = []
        while sum(map(len, said)) < self.length:
            chosen = (streams[i] if len(streams[i]) else stream for i in rng.permutation(_SCRAPS))
            said += 2 * [self._cut(own, int(rng.integers(len(own))))[: rng.integers(*_SCRAP_TOKENS)] for own in chosen]
        return np.concatenate(said)[: self.length]

    def _quoted(self, window: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A passage, and then its phrases in any order, each opening a line as an answer would.

        Most wrong answers are misspelled ones. A phrase is cut otherwise than in the passage, so the model must fetch
        its letters from inside the tokens that it read, which prose seldom asks for.
        """
        passage = window[: math.ceil(_PASSAGE_SHARE * self.length)]
        text, count = self.vocabulary.decode(passage).replace("\ufffd", ""), len(passage) // _QUOTE_TOKENS
        spaces = [found.start() for found in re.finditer(r"\s+", text)]
        places = spaces if len(spaces) > count else range(len(text))  # some scripts have no spaces
        cuts = np.sort(rng.permutation(places)[:count]).astype(int).tolist()
        phrases = [text[start:end].strip() for start, end in pairwise([0, *cuts, len(text)])]
        lines = "".join(f"\n{phrases[i]}" for _ in range(2) for i in rng.permutation(len(phrases)))
        return np.resize(np.append(passage, self.mix.as_generated(self.vocabulary.encode([lines])[0])), self.length)

    def _conversations_at(self, place: int) -> np.ndarray:
        """From one's beginning, since a template cut in half tells the model nothing. Others fill what is left."""
        known = self.files.conversations
        epoch, slot = divmod(place, len(known))
        chosen = [known[np.random.default_rng([self.seed, epoch]).permutation(len(known))[slot]]]
        draw = np.random.default_rng([self.seed, epoch, slot])
        while sum(map(len, chosen)) < self.length:
            chosen.append(known[int(draw.integers(len(known)))])
        return np.concatenate(chosen)[: self.length].astype(np.int64)

    def language_of(self, place: int) -> tuple[np.ndarray, int]:
        """The stream that the corpus's window number `place` comes from, and its number within that stream."""
        left = sum(self.files.weights)
        for stream, weight in zip(self.files.corpus[:-1], self.files.weights, strict=False):
            taken = int(place * weight / left)
            if int((place + 1) * weight / left) > taken:
                return stream, taken
            place, left = place - taken, left - weight
        return self.files.corpus[-1], place

    def _window_at(self, stream: np.ndarray, place: int) -> np.ndarray:
        slots = max(1, len(stream) // self.length)
        epoch, slot = divmod(place, slots)
        # Stepping through the slots by a stride near the golden ratio visits each once an epoch, well spread.
        stride = next(n for n in range(int(slots * _GOLDEN) or 1, 2 * slots + 1) if math.gcd(n, slots) == 1)
        shift = int(np.random.default_rng([self.seed, epoch, len(stream)]).integers(len(stream)))
        return self._cut(stream, shift + slot * stride % slots * self.length)

    def _cut(self, stream: np.ndarray, start: int) -> np.ndarray:
        return np.asarray(stream[np.arange(start, start + self.length) % len(stream)], np.int64)


class DenseWindows:
    """The corpus without most of its words that have no new token, or only a common one.

    Embeddings learn only where their tokens stand, and their early states hardly depend on what was left out.
    """

    def __init__(self, windows: Windows, is_new: np.ndarray) -> None:
        self.windows, counts = windows, 1 + windows.files.counts(len(is_new))
        self.is_spaced = np.array([token[:1].isspace() for token in windows.vocabulary.tokens])
        self.kept = is_new * (np.median(counts[is_new]) / counts) ** _FLATTENING

    def __call__(self, number: int) -> np.ndarray:
        windows, rng = self.windows, np.random.default_rng([self.windows.seed, number])
        stream = windows.language_of(number)[0]
        ids = np.take(stream, rng.integers(len(stream)) + np.arange(_THINNED * windows.length), mode="wrap")
        starts = self.is_spaced[ids]
        starts[::_UNSPACED_WORD] |= starts.mean() < 1 / (2 * _UNSPACED_WORD)
        words, shares = starts.cumsum(), np.zeros(len(ids) + 1)
        np.maximum.at(shares, words, self.kept[ids])
        is_kept = rng.random(len(shares)) < shares
        is_kept[1:] |= is_kept[:-1] & (rng.random(len(ids)) < _WITH_NEXT_WORD)  # which reads the new token
        return np.append(ids[is_kept[words]], ids)[: windows.length].astype(np.int64)


def with_repeated_span(window: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A stretch of the window is said again later. Ordinary text has too few repeats to keep copying in tune."""
    length = len(window)
    span = int(rng.integers(length // 8, 3 * length // 8 + 1))
    first = int(rng.integers(length - 2 * span + 1))
    second = int(rng.integers(first + span, length - span + 1))
    return np.concatenate([window[:second], window[first : first + span], window[second:]])[:length]
