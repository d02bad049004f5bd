"""Answering from context, with no labels and in any language: the model fills gaps in quotes from a passage.

    …the passage…

    wurde 1962 in ___ gegründet und
    Bremerhaven

An answer must be found by the words around it, and opens a line as a reply would. So it is cut otherwise than in the
passage, and the model must fetch it from inside the tokens that it read, as it must for a real question.
"""

import random
from collections.abc import Sequence

import numpy as np
import regex

from tokengraft.pipeline.evaluate.costs import Costs
from tokengraft.pipeline.evaluate.passages import opening
from tokengraft.pipeline.evaluate.reader import Reader
from tokengraft.pipeline.vocab.boundaries import encode_after

PASSAGES, PASSAGE_BYTES, _QUOTED_BYTES = 10, 500, 24
_QUESTIONS = 6
"""For each passage. The first shows the task, and is not scored."""
# Where no spaces mark words, a change of script does, or else a few letters stand for one.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(
    rf"(?V1)\p{{Han}}{{2,4}}|[\p{{Katakana}}ー]{{3,12}}|[\p{{Thai}}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}]{{6}}"
    rf"|\p{{Hangul}}{{2,12}}|[\w--[{_UNSPACED}]]{{4,24}}"
)


def gaps_in(passage: str) -> list[tuple[str, str]]:
    """Each a quote with a gap, and its answer. Long words that occur once stand for names and terms."""
    found = [word for word in _WORD.finditer(passage) if passage.count(word[0]) == 1]
    chosen: list[regex.Match] = []
    for word in sorted(found, key=lambda word: -len(word[0].encode())):
        between = (passage[min(word.end(), one.end()) : max(word.start(), one.start())] for one in chosen)
        if len(chosen) < _QUESTIONS and all(len(text.encode()) >= _QUOTED_BYTES for text in between):
            chosen.append(word)  # no quote shows another's answer
    random.Random(0).shuffle(chosen)
    return [(_quote(passage[: word.start()], passage[word.end() :]), word[0]) for word in chosen]


def _quote(before: str, after: str) -> str:
    left, right = before.encode()[-_QUOTED_BYTES:].decode(errors="ignore"), opening(after, _QUOTED_BYTES)
    # Words that were cut in half go.
    return " ".join(f"{regex.sub(r'^[^ ]* (?=.)', '', left)}___{regex.sub(r'(?<=.) [^ ]*$', '', right)}".split())


def answering(reader: Reader, passages: Sequence[str]) -> Costs:
    """The cost of each passage's answers. It is read once, with its questions and their answers after it."""
    sequences, is_answer, sizes = [], [], []
    for passage in (opening(text, PASSAGE_BYTES) for text in passages[:PASSAGES]):
        pieces, gaps = [reader.encode(passage + "\n")], gaps_in(passage)
        for quote, answer in gaps:
            pieces.append(encode_after(reader.vocabulary, ".\n", f"\n{quote}\n")[1])
            pieces.append(reader.written(encode_after(reader.vocabulary, f"{quote}\n", f"{answer}\n")[1]))
        if len(gaps) > 1:
            sequences.append((np.concatenate(pieces[:4]), np.concatenate(pieces[4:])))
            is_answer.append(np.concatenate([np.full(len(ids), i % 2 == 0) for i, ids in enumerate(pieces[4:])]))
            sizes.append(sum(len(answer.encode()) + 1 for _, answer in gaps[1:]))
    costs = reader.each(sequences, "scoring answers")
    return Costs([float(nats[own].sum()) for nats, own in zip(costs, is_answer, strict=True)], sizes)
