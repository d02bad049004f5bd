"""The cross-entropy of text under a model: plain, after a context, and over all its segmentations.

Those after a context tell whether a model still uses what it has just read. A table of n-grams can fake none of them.
"""

import random
from collections.abc import Sequence

import numpy as np
import regex
import torch
from transformers import PreTrainedModel

from tokengraft.pipeline.corpus.folder import opening
from tokengraft.pipeline.data.questions import UNSPACED
from tokengraft.pipeline.evaluate.intervals import Costs
from tokengraft.pipeline.evaluate.metrics import Figures
from tokengraft.pipeline.evaluate.passages import halves
from tokengraft.pipeline.model.adapters.language import language_adapter
from tokengraft.pipeline.model.covers import ByteModel
from tokengraft.pipeline.model.loading import map_over_devices
from tokengraft.pipeline.system.progress import track
from tokengraft.pipeline.teacher.aligned_positions import Retokenizer
from tokengraft.pipeline.vocab.shared import encode_after
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

ECHO_BYTES, RECALL_BYTES, _CONTEXT_BYTES = 300, 400, 600
_NAME_LETTERS = 9
_LONG_TEXTS = 2
_QUIZZED_BYTES, _QUOTED_BYTES = 500, 24
_QUESTIONS = 6
"""For each passage. The first shows the task, and is not scored."""
_WORD = regex.compile(
    rf"(?V1)\p{{Han}}{{2,4}}|[\p{{Katakana}}ー]{{3,12}}|[\p{{Thai}}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}]{{6}}"
    rf"|\p{{Hangul}}{{2,12}}|[\w--[{UNSPACED}]]{{4,24}}"
)
# Segmentations multiply with a text's length, so a few beams hold the likely ones only for a short text.
_SPELLED_BYTES, _SPELLED_TEXTS = 96, 8
_BEAMS, _BEAM_MARGIN = 6, 7.0


class Scorer:
    def __init__(self, model: PreTrainedModel, vocabulary: Vocabulary, generates: Vocabulary | None = None) -> None:
        """`generates` is the vocabulary without its read-only tokens, for a model that may have some."""
        self.unmerge = Retokenizer(generates, vocabulary) if generates else None
        self.model, self.vocabulary, self.adapter = model, vocabulary, language_adapter(model)
        self.window = self.adapter.longest_window(model)

    def encode(self, *texts: str) -> np.ndarray:
        """Each text by itself, then joined, so that a part's ids do not depend on its neighbours."""
        return np.concatenate(self.vocabulary.encode(texts))

    def as_generated(self, ids: np.ndarray) -> np.ndarray:
        """The same text in the tokens that the model generates."""
        return self.unmerge(ids).ids if self.unmerge else ids

    def cross_entropy(self, ids: np.ndarray, given: np.ndarray | None = None) -> float:
        """Summed over `ids`, after one start token and the unscored tokens `given`."""
        given, ids = ids[:0] if given is None else given, self.as_generated(ids)
        return float(self.token_losses(np.concatenate([given, ids]), len(given)).sum())

    def losses_after(self, pairs: Sequence[tuple[np.ndarray, np.ndarray]], activity: str) -> list[np.ndarray]:
        """For unscored tokens and the ids that follow them, the loss on each of those."""

        def score(model: PreTrainedModel, pair: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
            return Scorer(model, self.vocabulary).token_losses(np.concatenate(pair), len(pair[0]))

        return list(map_over_devices(self.model, score, pairs, activity))

    @torch.inference_mode()
    def token_losses(self, ids: np.ndarray, first: int = 0) -> np.ndarray:
        """The loss on each token from `first` on. Text beyond the model's context goes on in a new window."""
        costs = [np.zeros(0)]
        for start in range(first // self.window * self.window, len(ids), self.window):
            window, skipped = ids[start : start + self.window], max(0, first - start)
            if len(window) > skipped:
                input_ids = torch.from_numpy(window).to(self.model.device)
                costs.append(self.adapter.token_losses(self.model, self.vocabulary, input_ids, skipped).cpu().numpy())
        return np.concatenate(costs)


def echo(scorer: Scorer, passages: Sequence[str]) -> Costs:
    """The cost of the second copy of a repeated line."""
    lines = [_line(passage) for passage in passages]
    encoded = track(scorer.vocabulary.encode(lines), "scoring echo")
    return Costs.of([scorer.cross_entropy(ids, given=ids) for ids in encoded], lines)


def context_gain(scorer: Scorer, passages: Sequence[str]) -> Costs:
    """What a passage's own opening saves on its end, against another's. The tenth between is given both times."""
    parts = []
    for text in (opening(passage, _CONTEXT_BYTES) for passage in passages if len(passages) > 1):
        a, b = (max(text.rfind(" ", 0, tenth * len(text) // 10), (tenth - 1) * len(text) // 10) for tenth in (5, 6))
        parts.append((text[:a], text[a:b], text[b:]))
    saved = []
    for i in track(range(len(parts)), "scoring context gain"):
        (own, middle, end), other = parts[i], parts[(i + len(parts) // 2) % len(parts)][0]
        ids = scorer.encode(end)
        after_other, after_own = (scorer.cross_entropy(ids, scorer.encode(start, middle)) for start in (other, own))
        saved.append(after_other - after_own)
    return Costs.of(saved, [end for *_, end in parts])


def name_recall(scorer: Scorer, passages: Sequence[str]) -> tuple[Costs, Costs]:
    """The cost of a made-up name late in a passage: when the passage named it early on, and when it named another.

    No phrase around it repeats, so training on repeated spans does not rehearse this.
    """
    mentioned, unmentioned, sizes = [], [], []
    for i in track(range(len(passages)), "scoring name recall"):
        text, draw = opening(passages[i], RECALL_BYTES), random.Random(i)
        letters = [character.lower() for character in text if character.isalpha()] or ["x", "y", "z"]
        name, other = (" " + "".join(draw.choices(letters, k=_NAME_LETTERS)).capitalize() for _ in range(2))
        early, late = (max(text.rfind(" ", 0, n * len(text) // 5), (n - 1) * len(text) // 5) for n in (1, 5))
        ids = scorer.encode(name)
        mentioned.append(scorer.cross_entropy(ids, scorer.encode(text[:early] + name + text[early:late])))
        unmentioned.append(scorer.cross_entropy(ids, scorer.encode(text[:early] + other + text[early:late])))
        sizes.append(len(name.encode()))
    return Costs(mentioned, sizes), Costs(unmentioned, sizes)


def long_context(scorer: Scorer, documents: Sequence[str], passages: Sequence[str], tokens: int) -> Figures:
    """A passage's score and echo with nothing before it, and with other text up to `tokens` tokens before it."""
    tokens = min(tokens, scorer.window)
    chosen = passages[:: max(1, len(passages) // _LONG_TEXTS)][:_LONG_TEXTS]
    costs: dict[str, list[float]] = {"alone": [], "late": [], "echo_near": [], "echo_far": []}
    for passage in track(chosen, "scoring long context"):
        line = _line(passage)
        others = [text for text in documents[:256] if line.strip() not in text]
        filler = scorer.encode("\n".join(others)[: tokens * 20] + "\n")
        ids, line_ids = scorer.encode(passage), scorer.encode(line)
        tokens = min(tokens, len(filler) + len(ids))
        costs["alone"].append(scorer.cross_entropy(ids))
        costs["late"].append(scorer.cross_entropy(ids, filler[max(0, len(filler) + len(ids) - tokens) :]))
        costs["echo_near"].append(scorer.cross_entropy(line_ids, line_ids))
        between = filler[max(0, len(filler) + 2 * len(line_ids) - tokens) :]
        costs["echo_far"].append(scorer.cross_entropy(line_ids, np.concatenate([line_ids, between])))
    lines = list(map(_line, chosen))
    rates = {name: Costs.of(nats, lines if "echo" in name else chosen).bits_per_byte for name, nats in costs.items()}
    return {"tokens": tokens} | {name: round(rate, 4) for name, rate in rates.items()}


def answering(scorer: Scorer, passages: Sequence[str], withheld: bool = False) -> Costs:
    """The cost of filling gaps in quotes from each passage, which needs no labels and suits any language:

        wurde 1962 in ___ gegründet und
        Bremerhaven

    An answer must be found by the words around it, and opens a line as a reply would. So it is cut otherwise than in
    the passage, and the model must fetch it from inside the tokens that it read, as it must for a real question.
    If the passages are `withheld`, it has only the quotes to guess from.
    """
    sequences, is_answer, sizes = [], [], []
    for passage in (opening(text, _QUIZZED_BYTES) for text in passages):
        pieces, gaps = [scorer.encode("\n" if withheld else passage + "\n")], gaps_in(passage)
        for quote, answer in gaps:
            pieces.append(encode_after(scorer.vocabulary, ".\n", f"\n{quote}\n")[1])
            pieces.append(scorer.as_generated(encode_after(scorer.vocabulary, f"{quote}\n", f"{answer}\n")[1]))
        if len(gaps) > 1:
            sequences.append((np.concatenate(pieces[:4]), np.concatenate(pieces[4:])))
            is_answer.append(np.concatenate([np.full(len(ids), i % 2 == 0) for i, ids in enumerate(pieces[4:])]))
            sizes.append(sum(len(answer.encode()) + 1 for _, answer in gaps[1:]))
    costs = scorer.losses_after(sequences, "scoring answers")
    return Costs([float(nats[own].sum()) for nats, own in zip(costs, is_answer, strict=True)], sizes)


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


def score_spellings(scorer: Scorer, passages: Sequence[str]) -> Figures:
    """The cross-entropy of some passages' openings: in the tokenizer's own ids, and over the segmentations found.

    The difference is probability that the model gives to the same text, and that its usual score leaves out.
    """
    vocabulary, size = scorer.vocabulary, min(_SPELLED_BYTES, scorer.window - 2)
    texts = [
        halves(opening(text, 2 * size))[0] or text[:1] for text in passages[:: -(-len(passages) // _SPELLED_TEXTS)]
    ]
    encoded = [ids[vocabulary.lengths[ids] > 0][:size] for ids in vocabulary.encode(texts)]
    found = ByteModel(scorer.model, vocabulary, _BEAMS, _BEAM_MARGIN).cover(np.array([vocabulary.start]), encoded)
    return {
        "bytes": [len(text.encode()) for text in texts],
        "canonical": [-one.canonical for one in found],
        "summed": [-max(one.spelled, one.canonical) for one in found],
    }


def describe_spellings(scored: Figures) -> Figures:
    canonical, summed = (Costs(scored[name], scored["bytes"]) for name in ("canonical", "summed"))
    figures = {"canonical_bits_per_byte": canonical.bits_per_byte, "summed_bits_per_byte": summed.bits_per_byte}
    rounded = {name: round(figure, 4) for name, figure in figures.items()}
    return rounded | canonical.minus(summed).summary("gap") | {"bytes": sum(scored["bytes"])}


def _line(passage: str) -> str:
    return opening(passage, ECHO_BYTES).rstrip() + "\n"


def _quote(before: str, after: str) -> str:
    left, right = before.encode()[-_QUOTED_BYTES:].decode(errors="ignore"), opening(after, _QUOTED_BYTES)
    # Words that were cut in half go.
    return " ".join(f"{regex.sub(r'^[^ ]* (?=.)', '', left)}___{regex.sub(r'(?<=.) [^ ]*$', '', right)}".split())
