"""The cross-entropy of text under a model: plain, after a context, and over all its segmentations."""

import random
from collections.abc import Sequence

import numpy as np
import regex
import torch
from transformers import PreTrainedModel

from tokengraft.pipeline.evaluate.passages import Costs, halves, opening
from tokengraft.pipeline.model.adapters.language import language_adapter
from tokengraft.pipeline.model.covers import ByteModel
from tokengraft.pipeline.model.loading import map_over_devices
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.teacher.aligned_positions import Retokenizer
from tokengraft.pipeline.vocab.shared import encode_after
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# What a text costs a model.


class Scorer:
    def __init__(self, model: PreTrainedModel, vocabulary: Vocabulary, writes: Vocabulary | None = None) -> None:
        """`writes` is the source's vocabulary, for a run whose new tokens are only read."""
        self.unmerge = writes and Retokenizer(writes, vocabulary)
        self.model, self.vocabulary, self.kind = model, vocabulary, language_adapter(model)
        self.window = self.kind.longest_window(model)

    def encode(self, *texts: str) -> np.ndarray:
        """Each text by itself, then joined, so that a part's ids do not depend on its neighbours."""
        return np.concatenate(self.vocabulary.encode(texts))

    def written(self, ids: np.ndarray) -> np.ndarray:
        """The same text in the tokens that the model writes."""
        return self.unmerge(ids).ids if self.unmerge else ids

    def nats(self, ids: np.ndarray, given: np.ndarray | None = None) -> float:
        """The cost of `ids` after one start token and the unscored tokens `given`."""
        given, ids = ids[:0] if given is None else given, self.written(ids)
        return float(self.token_losses(np.concatenate([given, ids]), len(given)).sum())

    def each(self, pairs: Sequence[tuple[np.ndarray, np.ndarray]], activity: str) -> list[np.ndarray]:
        """For unscored tokens and the ids that follow them, the cost of each of those."""

        def read(model: PreTrainedModel, pair: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
            return Scorer(model, self.vocabulary).token_losses(np.concatenate(pair), len(pair[0]))

        return list(map_over_devices(self.model, read, pairs, activity))

    @torch.inference_mode()
    def token_losses(self, ids: np.ndarray, first: int = 0) -> np.ndarray:
        """The cost of each token from `first` on. Text beyond the model's context goes on in a new window."""
        costs = [np.zeros(0)]
        for start in range(first // self.window * self.window, len(ids), self.window):
            window, skipped = ids[start : start + self.window], max(0, first - start)
            if len(window) > skipped:
                read = torch.from_numpy(window).to(self.model.device)
                costs.append(self.kind.token_losses(self.model, self.vocabulary, read, skipped).cpu().numpy())
        return np.concatenate(costs)


# Does a model still use what it has just read? A table of n-grams can fake none of these.

_ECHO_BYTES = 300
_RECALL_BYTES = 400
_CONTEXT_BYTES = 600
_NAME_LETTERS = 9
_LONG_TEXTS = 2


def _line(passage: str) -> str:
    return opening(passage, _ECHO_BYTES).rstrip() + "\n"


def echo(reader: Scorer, passages: Sequence[str]) -> Costs:
    """The cost of the second copy of a repeated line."""
    lines = [_line(passage) for passage in passages]
    nats = [reader.nats(reader.encode(line), given=reader.encode(line)) for line in track(lines, "scoring echo")]
    return Costs(nats, [len(line.encode()) for line in lines])


def context_gain(reader: Scorer, passages: Sequence[str]) -> Costs:
    """What a passage's own opening saves on its end, against another's. The tenth between is given both times."""
    parts = []
    for text in (opening(passage, _CONTEXT_BYTES) for passage in passages if len(passages) > 1):
        a, b = (max(text.rfind(" ", 0, tenth * len(text) // 10), (tenth - 1) * len(text) // 10) for tenth in (5, 6))
        parts.append((text[:a], text[a:b], text[b:]))
    saved = []
    for i in track(range(len(parts)), "scoring context gain"):
        (own, middle, end), other = parts[i], parts[(i + len(parts) // 2) % len(parts)][0]
        ids = reader.encode(end)
        saved.append(reader.nats(ids, reader.encode(other, middle)) - reader.nats(ids, reader.encode(own, middle)))
    return Costs(saved, [len(end.encode()) for *_, end in parts])


def name_recall(reader: Scorer, passages: Sequence[str]) -> tuple[Costs, Costs]:
    """The cost of a made-up name late in a passage: when the passage named it early on, and when it named another.

    No phrase around it repeats, so training on repeated spans does not rehearse this.
    """
    mentioned, unmentioned, sizes = [], [], []
    for i in track(range(len(passages)), "scoring name recall"):
        text, draw = opening(passages[i], _RECALL_BYTES), random.Random(i)
        letters = [character.lower() for character in text if character.isalpha()] or ["x", "y", "z"]
        name, other = (" " + "".join(draw.choices(letters, k=_NAME_LETTERS)).capitalize() for _ in range(2))
        early, late = (max(text.rfind(" ", 0, n * len(text) // 5), (n - 1) * len(text) // 5) for n in (1, 5))
        ids = reader.encode(name)
        mentioned.append(reader.nats(ids, reader.encode(text[:early] + name + text[early:late])))
        unmentioned.append(reader.nats(ids, reader.encode(text[:early] + other + text[early:late])))
        sizes.append(len(name.encode()))
    return Costs(mentioned, sizes), Costs(unmentioned, sizes)


def long_context(reader: Scorer, documents: Sequence[str], passages: Sequence[str], tokens: int) -> Json:
    """A passage's score and echo with nothing before it, and with other text up to `tokens` tokens before it."""
    tokens = min(tokens, reader.window)
    chosen = passages[:: max(1, len(passages) // _LONG_TEXTS)][:_LONG_TEXTS]
    costs: dict[str, list[float]] = {"alone": [], "late": [], "echo_near": [], "echo_far": []}
    for passage in track(chosen, "scoring long context"):
        line = _line(passage)
        others = [text for text in documents[:256] if line.strip() not in text]
        filler = reader.encode("\n".join(others)[: tokens * 20] + "\n")
        ids, line_ids = reader.encode(passage), reader.encode(line)
        tokens = min(tokens, len(filler) + len(ids))
        costs["alone"].append(reader.nats(ids))
        costs["late"].append(reader.nats(ids, filler[max(0, len(filler) + len(ids) - tokens) :]))
        costs["echo_near"].append(reader.nats(line_ids, line_ids))
        between = filler[max(0, len(filler) + 2 * len(line_ids) - tokens) :]
        costs["echo_far"].append(reader.nats(line_ids, np.concatenate([line_ids, between])))
    sizes = {False: [len(text.encode()) for text in chosen], True: [len(_line(text).encode()) for text in chosen]}
    rates = {name: round(Costs(nats, sizes["echo" in name]).bits_per_byte, 4) for name, nats in costs.items()}
    return {"tokens": tokens} | rates


# Answering from context, with no labels and in any language: the model fills gaps in quotes from a passage.
#     …the passage…
#     wurde 1962 in ___ gegründet und     Bremerhaven
# An answer must be found by the words around it, and opens a line as a reply would. So it is cut otherwise than in the
# passage, and the model must fetch it from inside the tokens that it read, as it must for a real question.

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


def answering(reader: Scorer, passages: Sequence[str]) -> Costs:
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


# How much of a model's score is only segmentation: probability that it gives to other spellings of the same text.

# Spellings multiply with a text's length, so a few beams hold the likely ones only for a short text.
_BYTES, _TEXTS = 96, 8
_BEAMS, _MARGIN = 6, 7.0


def score_spellings(reader: Scorer, passages: Sequence[str]) -> Json:
    """The nats of some passages' openings: in the tokenizer's own ids, and summed over the spellings that are found."""
    vocabulary, size = reader.vocabulary, min(_BYTES, reader.window - 2)
    texts = [halves(opening(text, 2 * size))[0] or text[:1] for text in passages[:: -(-len(passages) // _TEXTS)]]
    encoded = [ids[vocabulary.lengths[ids] > 0][:size] for ids in vocabulary.encode(texts)]
    found = ByteModel(reader.model, vocabulary, _BEAMS, _MARGIN).cover(np.array([vocabulary.start]), encoded)
    return {
        "bytes": [len(text.encode()) for text in texts],
        "canonical": [-one.canonical for one in found],
        "summed": [-max(one.spelled, one.canonical) for one in found],
    }


def describe_spellings(scored: Json) -> Json:
    canonical, summed = (Costs(scored[name], scored["bytes"]) for name in ("canonical", "summed"))
    figures = {"canonical_bits_per_byte": canonical.bits_per_byte, "summed_bits_per_byte": summed.bits_per_byte}
    rounded = {name: round(figure, 4) for name, figure in figures.items()}
    return rounded | canonical.minus(summed).summary("gap") | {"bytes": sum(scored["bytes"])}
