"""Questions about a passage, made without labels: noisy clozes (Lewis et al. 2019), put through the chat template.

A small source writes poor questions, and slowly. These cost nothing, and their answers are right by construction.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import date
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import regex

from tokengraft.pipeline.corpus.folder import SENTENCE_END
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.vocab.chat import ChatEncoder, Conversation, on_day
from tokengraft.pipeline.vocab.shared import common_length
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
"""Where no spaces mark words, a change of script does, or else a few letters stand for one."""
_LETTER = rf"[^\W{UNSPACED}]"
_WORD = regex.compile(
    rf"{_LETTER}+(?:[-.,'’]{_LETTER}+)*|\p{{Han}}{{1,4}}|\p{{Hiragana}}+|[\p{{Katakana}}ー]+"
    rf"|(?:(?=[{UNSPACED}])\X){{1,5}}"
)
_FEWEST_USES, _FUNCTION_WORDS = 5, 0.6
"""The commonest words make up so much of running text. A phrase is what stands between them (Rose et al. 2010)."""
_LONGEST_PHRASE, _NEIGHBOURS, _FEWEST_NEIGHBOURS, _DROPPED = 4, 6, 2, 0.15
_PASSAGE_SHARE, _SHORTEST_PASSAGE, _TURN_TOKENS, _COUNTED_TOKENS = 0.5, 24, 32, 1 << 16
# A window must be the same on any day.
_DAY = date(2025, 1, 1)
# Each asks for brevity, so that the model does not learn to be curt when nobody does. None is a benchmark's.
_REQUESTS = (
    "{passage}\n\nQuote just the words that I ask for.\n{question}",
    "Keep your replies very short, in the wording below.\n\n{passage}\n\n{question}",
    "{passage}\n\n{question} Short answer, please.",
    "Context: {passage}\nExtract the answer, no full sentence.\nQ: {question}",
    "{passage}\n\nI have some questions on this. Be as brief as you can. {question}",
)


class Asked(NamedTuple):
    ids: np.ndarray
    is_answer: np.ndarray
    """Marks each answer's tokens, and the one that ends its turn."""


class Questioner:
    def __init__(
        self,
        vocabulary: Vocabulary,
        corpus: Sequence[np.ndarray],
        length: int,
        as_generated: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        """`corpus` has a stream for each language, and `length` is a window's."""
        self._vocabulary, self._as_generated = vocabulary, as_generated
        self._chat = ChatEncoder(on_day(vocabulary, _DAY))
        self._common = {word for ids in corpus for word in _function_words(vocabulary.decode(ids[:_COUNTED_TOKENS]))}
        self._most = length // _TURN_TOKENS if self._is_as_served(2) else int(self._is_as_served(1))
        template = len(self._chat.encode(_turns([("", "")]))) if self._most else length
        self._room = round(_PASSAGE_SHARE * (length - template))
        self.can_ask = self._room >= _SHORTEST_PASSAGE

    def _is_as_served(self, questions: int) -> bool:
        """Whether the first answer follows what the model would be prompted with. A template that drops the thinking
        of past turns would otherwise teach it not to think."""
        turns = _turns([("Q", "A")] * questions)
        try:
            return self._chat.render(turns).startswith(self._chat.render(turns[:1], prompt=True))
        except InputError:
            return False

    def __call__(self, window: np.ndarray, rng: np.random.Generator) -> Asked:
        """As long as `window`, about a passage of it. If nothing can be asked of any, it is the window itself."""
        for start in range(0, len(window) - self._room + 1, self._room // 2):
            text = self._vocabulary.decode(window[start : start + self._room])
            words = list(_WORD.finditer(text))[1:-1]  # the outer ones may be cut
            if clozes := list(self._clozes(words, rng)):
                (question, answer), *later = (clozes[i] for i in rng.permutation(len(clozes))[: self._most])
                request = _REQUESTS[rng.integers(len(_REQUESTS))]
                first = request.format(passage=text[words[0].start() : words[-1].end()], question=question)
                return Asked(*(np.resize(part, len(window)) for part in self._encode([(first, answer), *later])))
        return Asked(window, np.zeros(len(window), bool))

    def _clozes(self, words: list[regex.Match], rng: np.random.Generator) -> Iterator[tuple[str, str]]:
        """For each phrase, a question made of words near it in its sentence, and the phrase."""
        if not words:
            return
        text = words[0].string
        gaps = ["", *(text[one.end() : other.start()] for one, other in pairwise(words)), ""]
        sentences = np.cumsum([bool(SENTENCE_END.search(gap)) for gap in gaps[:-1]])
        is_rare = np.array([word[0].lower() not in self._common for word in words])
        goes_on = np.append(False, is_rare[:-1]) & np.isin(gaps[:-1], ("", " "))
        phrases = np.where(is_rare, np.cumsum(is_rare & ~goes_on), 0)
        for phrase in range(1, phrases.max() + 1):
            own = np.flatnonzero(phrases == phrase)
            others = np.flatnonzero((sentences == sentences[own[0]]) & (phrases != phrase))
            near = np.sort(others[np.argsort(np.abs(others - own.mean()), kind="stable")[:_NEIGHBOURS]])
            near = near[rng.random(len(near)) >= _DROPPED]
            if len(own) <= _LONGEST_PHRASE and is_rare[near].sum() >= _FEWEST_NEIGHBOURS:
                # A real question seldom has the passage's order of words.
                near = np.roll(near, -rng.integers(len(near)))
                asked = "".join(words[i][0] + " " * (" " in gaps[i] + gaps[i + 1]) for i in near).strip()
                yield f"{asked[0].upper()}{asked[1:]}?", text[words[own[0]].start() : words[own[-1]].end()]

    def _encode(self, pairs: list[tuple[str, str]]) -> Asked:
        """A template may write anything around an answer, so it is found as what changes when it is left out."""
        ids = self._chat.encode(_turns(pairs))
        parts, done = [], 0
        for i, (question, _) in enumerate(pairs):
            other = self._chat.encode(_turns([*pairs[:i], (question, "\0"), *pairs[i + 1 :]]))
            start, after = (common_length(ids[::step], other[::step]) for step in (1, -1))
            if done <= start < len(ids) - after:  # a template may leave earlier turns out
                parts += [ids[done:start], self._as_generated(ids[start : (done := len(ids) - after + 1)])]
        parts.append(ids[done:])
        return Asked(np.concatenate(parts), np.repeat(np.arange(len(parts)) % 2 == 1, list(map(len, parts))))


def _function_words(text: str) -> list[str]:
    counted = Counter(_WORD.findall(text.lower())).most_common()
    totals = np.cumsum([0, *(count for _, count in counted)])
    commonest = counted[: np.searchsorted(totals, _FUNCTION_WORDS * totals[-1])]
    return [word for word, count in commonest if count >= _FEWEST_USES]


def _turns(pairs: list[tuple[str, str]]) -> Conversation:
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
