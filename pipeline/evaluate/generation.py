"""What the source and the result generate, and its figures. They go on only until every check of it is decided."""

import codecs
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, cycle, islice, zip_longest
from operator import itemgetter
from typing import Literal, TypedDict

import numpy as np
import regex

from tokengraft.pipeline.corpus.folder import opening
from tokengraft.pipeline.evaluate.checks import undecided_samples
from tokengraft.pipeline.evaluate.instructions import (
    ENGLISH_TEXT,
    TOOLS,
    Instruction,
    copy_prompt,
    instructions,
    strings_to_copy,
    tool_requests,
)
from tokengraft.pipeline.evaluate.intervals import Costs, ratio, wilson
from tokengraft.pipeline.evaluate.metrics import Figures
from tokengraft.pipeline.evaluate.passages import choose_passages
from tokengraft.pipeline.evaluate.scorer import Scorer
from tokengraft.pipeline.model.generation import TextGenerator, stop_tokens
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.progress import parts
from tokengraft.pipeline.tokenizer.statistics import within_budget
from tokengraft.pipeline.vocab.chat import ChatEncoder
from tokengraft.pipeline.vocab.shared import encode_after
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

MOST_ROUNDS = 4
_KINDS = ("continuations", "copies", "chat.old", "chat.new", "tool_calls")
_PROMPT_BYTES = 120
_SAMPLE_TOKENS, _TOKENS = 24, 64
# Greedy text loops even in a sound model, which would hide the loops that a graft causes.
_TEMPERATURE = 0.7
_GENERATION_PER_SCORING = 6
_REPEATED_BYTES = 16
# Of a smaller saving, the part that shows is noise.
_MEASURABLE_SAVING = 0.05
_PROFILED_BYTES, _COVERED_RUNS = 500_000, 0.9
_JUDGED_RUNS, _FEWEST_RUNS = 160, 24
# Of real stretches of the language, this share is taken for drift.
_FALSE_ALARMS = 0.03


class Generated(TypedDict, total=False):
    """One sample, as generation.json holds it."""

    prompt: str
    text: str
    kind: str
    """Of the instruction, or of the string to copy."""
    followed: bool
    stopped: bool
    broken: bool
    bytes: int
    tokens: int
    new_tokens: int
    fewest_tokens: int
    """As the model's own tokenizer encodes the text."""
    source_tokens: int
    source_nats: float


Round = dict[str, list[Generated]]
"""One model's samples, by their kind."""
Rounds = dict[str, list[list[Generated]]]
"""By kind, the samples of each round that had it."""


@dataclass(frozen=True)
class Prompts:
    passages: Sequence[str]
    languages: Mapping[str | None, Sequence[str]]
    """Each language's passages, under the code that its instructions are worded for."""
    count: int
    """In each round."""


class LanguageProfile:
    """A corpus's commonest runs of four bytes, which tell whether a text has left its language."""

    def __init__(self, texts: Sequence[str]) -> None:
        runs = _runs(" ".join(within_budget(texts, _PROFILED_BYTES))[:_PROFILED_BYTES])
        counted, held_out = np.split(runs, [len(runs) * 4 // 5])
        seen, counts = np.unique(counted, return_counts=True)
        order = np.argsort(-counts, kind="stable")
        self.common = seen[order[counts[order].cumsum() <= _COVERED_RUNS * len(counted)]]
        stretches = held_out[: len(held_out) // _JUDGED_RUNS * _JUDGED_RUNS].reshape(-1, _JUDGED_RUNS)
        self.least = np.quantile(np.isin(stretches, self.common).mean(1), _FALSE_ALARMS) if len(stretches) else 0.0

    def familiarity(self, text: str) -> float:
        """Of the text's end. A text of few letters is in no other language either."""
        runs = _runs(text)[-_JUDGED_RUNS:]
        return float(np.isin(runs, self.common).mean()) if len(runs) >= _FEWEST_RUNS else 1.0


def greedy_samples(scorer: Scorer, passages: Sequence[str], count: int) -> list[dict[str, str]]:
    """Continuations of passages' first words, to be shown."""
    texts, vocabulary = choose_passages(passages, count, _PROMPT_BYTES), scorer.vocabulary
    prompts = _started(vocabulary, texts, scorer.window - _SAMPLE_TOKENS)
    generated = map(vocabulary.decode, TextGenerator(scorer.model, vocabulary).generate(prompts, _SAMPLE_TOKENS))
    return [{"prompt": text, "continuation": more} for text, more in zip(texts, generated, strict=True)]


def source_round(
    source: Scorer, prompts: Prompts, seed: int, kinds: Collection[str] = _KINDS, number: int = 0
) -> Round:
    generating, scoring = parts(_GENERATION_PER_SCORING, 1, nested=True)
    with generating:
        samples = _Sampler(source, source.vocabulary, seed, number).sample(prompts, kinds)
    with scoring:
        _add_source_nats(source, samples)
    return samples


def sample_until_decided(
    first: Round,
    load: Callable[[str], Scorer],
    old: Vocabulary,
    prompts: Prompts,
    languages: Sequence[LanguageProfile],
    saved: float,
    seeds: tuple[int, int],
) -> tuple[dict[str, Rounds], dict[str, Figures]]:
    """What the `source` and the `trained` model generated, and their scores.

    `first` is the source's first round. `load` gives either model, and only one is held at a time. With equal `seeds`
    both draw the same random numbers, so their texts part ways only where the models do.
    """
    generated: dict[str, Rounds] = {"source": {kind: [own] for kind, own in first.items()}, "trained": {}}
    kinds: Collection[str] = list(first)
    # A further round is seldom needed, so it is not counted in the progress.
    for number, part in enumerate(parts(1, *[0] * (MOST_ROUNDS - 1), nested=True)):
        with part:
            generating, scoring = parts(_GENERATION_PER_SCORING, 1, nested=True)
        with generating:
            found = {"trained": _Sampler(load("trained"), old, seeds[1], number).sample(prompts, kinds)}
        with scoring:
            _add_source_nats(load("source"), found["trained"])
            found |= {"source": source_round(load("source"), prompts, seeds[0], kinds, number)} if number else {}
        for name, own in found.items():
            for kind, samples in own.items():
                generated[name].setdefault(kind, []).append(samples)
        scores = score_generation(generated, languages, saved)
        if not (kinds := undecided_samples(scores["source"], scores["trained"])):
            break
    return generated, scores


def score_generation(
    generated: dict[str, Rounds], languages: Sequence[LanguageProfile], saved: float
) -> dict[str, Figures]:
    """`generated` is by model. `saved` is the share of tokens that the new tokenizer saves on the test text."""
    # A longer text has more to repeat, so the models' texts are compared at equal length.
    pairs = zip(*(chain(*own["continuations"]) for own in generated.values()), strict=True)
    sizes = [min(len(one["text"].encode()) for one in pair) for pair in pairs]
    scores = {name: _scores(own, sizes, languages) for name, own in generated.items()}
    result = scores["trained"]
    result["saving_shown"] = round(result["saved"] / saved, 3) if saved >= _MEASURABLE_SAVING else None
    if result["saving_shown"] is not None and result["saved_interval"]:
        result["saving_shown_interval"] = [round(end / saved, 3) for end in result["saved_interval"]]
    return scores


def samples_in(rounds: Rounds) -> Json:
    """As generation.json holds them."""
    texts: Json = {kind: list(chain(*own)) for kind, own in rounds.items()}
    chat = {kind.removeprefix("chat."): texts.pop(kind) for kind in rounds if kind.startswith("chat.")}
    return texts | ({"chat": chat} if chat else {})


def repetition(raw: bytes) -> float:
    """The share of a text's stretches that it has held before."""
    stretches = [raw[i : i + _REPEATED_BYTES] for i in range(len(raw) - _REPEATED_BYTES + 1)]
    return 1 - len(set(stretches)) / len(stretches) if stretches else 0.0


def has_drifted(languages: Sequence[LanguageProfile], prompt: str, text: str) -> bool:
    own = max(languages, key=lambda language: language.familiarity(prompt))
    return bool(own.familiarity(text) < min(own.least, 0.9 * own.familiarity(prompt)))


class _Sampler:
    """For one round. Each round has other prompts, the same for every model."""

    def __init__(self, scorer: Scorer, source: Vocabulary, seed: int, number: int) -> None:
        self.vocabulary, self.source, self.window, self.number = scorer.vocabulary, source, scorer.window, number
        self.generator = TextGenerator(scorer.model, scorer.vocabulary, seed * MOST_ROUNDS + number)
        self.chat = ChatEncoder(scorer.vocabulary)

    def sample(self, prompts: Prompts, kinds: Collection[str]) -> Round:
        number, count, share = self.number, prompts.count, -(-prompts.count // len(prompts.languages))

        def some(passages: Sequence[str]) -> list[str]:
            return list(islice(cycle(passages), number * count, (number + 1) * count))

        asked = {
            "chat.old": instructions("en", ENGLISH_TEXT, count, number),
            "chat.new": [
                one for name, own in prompts.languages.items() for one in instructions(name, some(own), share, number)
            ],
        }
        asked = {kind: own for kind, own in asked.items() if kind in kinds and self._can_ask()}
        calls = "tool_calls" in kinds and self._can_ask(TOOLS) not in (None, self._can_ask())
        costs = ("continuations" in kinds, "copies" in kinds, len(asked), calls)
        (continuing, copying, replying, calling), samples = parts(*costs, nested=True), {}
        with continuing:
            if "continuations" in kinds:
                samples["continuations"] = self._continuations(some(prompts.passages))
        with copying:
            if "copies" in kinds:
                samples["copies"] = self._copies(some(prompts.passages))
        with replying:
            replies = iter(self._replies([one for own in asked.values() for one in own]))
            samples |= {kind: list(islice(replies, len(own))) for kind, own in asked.items()}
        with calling:
            return samples | ({"tool_calls": self._replies(tool_requests(self.chat, number), TOOLS)} if calls else {})

    def _can_ask(self, tools: list[Json] | None = None) -> str | None:
        """A question in the template, or None if there is none, or it wants other roles or no tools."""
        with suppress(InputError):
            if self.vocabulary.is_chat:
                return self.chat.render([{"role": "user", "content": "?"}], True, tools)
        return None

    def _continuations(self, passages: Sequence[str]) -> list[Generated]:
        texts = [opening(text, _PROMPT_BYTES).rsplit(" ", 1)[0].rstrip() for text in passages]
        generated = self.generator.generate(_started(self.vocabulary, texts, self.window // 2), _TOKENS, _TEMPERATURE)
        return [self._described(text, ids) for text, ids in zip(texts, generated, strict=True)]

    def _copies(self, passages: Sequence[str]) -> list[Generated]:
        wanted = strings_to_copy(passages, self.number)
        prompts = _started(self.vocabulary, [copy_prompt(text) for _, text in wanted], self.window // 2)
        line_ends = np.array([b"\n" in token for token in self.vocabulary.tokens]) | self.vocabulary.special
        longest = max(len(text.encode()) for _, text in wanted)
        generated = self.generator.generate(prompts, longest + 2, 0, line_ends)
        lines = (self._text(ids)[0].partition("\n")[0] for ids in generated)
        return [
            {"kind": kind, "prompt": text, "text": line, "followed": line.strip() == text}
            for (kind, text), line in zip(wanted, lines, strict=True)
        ]

    def _replies(self, asked: Sequence[Instruction], tools: list[Json] | None = None) -> list[Generated]:
        rendered = (self.chat.render([{"role": "user", "content": one.text}], True, tools) for one in asked)
        stops, replies = stop_tokens(self.generator.model, self.vocabulary), []
        generated = self.generator.generate([self.chat.encode_rendered(text) for text in rendered], _TOKENS, 0, stops)
        for one, ids in zip(asked, generated, strict=True):
            reply = self._described(one.text, ids)
            text = self.vocabulary.tokenizer.decode(ids.tolist(), skip_special_tokens=False) if tools else reply["text"]
            reply |= {"kind": one.kind, "stopped": bool(stops[ids].any()), "followed": one.is_followed(text)}
            replies.append(reply)
        return replies

    def _text(self, ids: np.ndarray) -> tuple[str, bool]:
        """And whether its bytes are broken. A last character that the limit cut in half is not."""
        raw = b"".join(self.vocabulary.tokens[i] for i in ids[~self.vocabulary.special[ids]])
        text = codecs.getincrementaldecoder("utf-8")("replace").decode(raw)
        return text, not raw.startswith(text.encode())

    def _described(self, prompt: str, ids: np.ndarray) -> Generated:
        (text, is_broken), ids = self._text(ids), ids[~self.vocabulary.special[ids]]
        return {
            "prompt": prompt,
            "text": text,
            "broken": is_broken,
            "bytes": int(self.vocabulary.lengths[ids].sum()),
            "tokens": len(ids),
            "new_tokens": sum(self.vocabulary.tokens[i] not in self.source.index for i in ids),
            "fewest_tokens": len(encode_after(self.vocabulary, prompt, text)[1]),
            "source_tokens": len(encode_after(self.source, prompt, text)[1]),
        }


def _started(vocabulary: Vocabulary, texts: Sequence[str], room: int) -> list[np.ndarray]:
    return [np.concatenate([[vocabulary.start], ids[-max(1, room) :]]) for ids in vocabulary.encode(texts)]


def _add_source_nats(source: Scorer, samples: Round) -> None:
    """What each continuation costs the source after its prompt."""
    continuations = samples.get("continuations", [])
    pairs = [encode_after(source.vocabulary, one["prompt"], one["text"]) for one in continuations]
    for one, losses in zip(continuations, source.losses_after(pairs, "scoring generated text"), strict=True):
        one["source_nats"] = float(losses.sum())


def _scores(rounds: Rounds, sizes: Sequence[int], languages: Sequence[LanguageProfile]) -> Figures:
    continuations, copies = rounds["continuations"], rounds["copies"]
    texts = list(chain(*continuations))
    repeated = [repetition(one["text"].encode()[:size]) for one, size in zip(texts, sizes, strict=True)]
    scores = {"texts": len(texts)} | _token_use(texts) | ratio("repetition", repeated)
    scores |= _rate("broken_utf8", continuations, itemgetter("broken"))
    scores |= _rate("drift", continuations, lambda one: has_drifted(languages, one["prompt"], one["text"]))
    costs = Costs([one["source_nats"] for one in texts], [max(1, one["bytes"]) for one in texts])
    scores |= costs.summary("source_bits_per_byte") | _rate("copied", copies)
    for kind in dict.fromkeys(one["kind"] for one in copies[0]):
        scores |= _rate(f"copied_{kind}", _of_kind(copies, kind))
    if "chat.old" in rounds:
        chat = {name: rounds[f"chat.{name}"] for name in ("old", "new")}
        replies = [old + new for old, new in zip_longest(*chat.values(), fillvalue=[])]
        scores |= _conduct(replies) | _rate("json", _of_kind(replies, "json"))
        scores["chat"] = {name: _conduct(own) | _token_use(list(chain(*own))) for name, own in chat.items()}
    return scores | _rate("tool_calls", rounds.get("tool_calls", []))


def _of_kind(rounds: list[list[Generated]], kind: str) -> list[list[Generated]]:
    return [[one for one in own if one["kind"] == kind] for own in rounds]


def _conduct(replies: list[list[Generated]]) -> Figures:
    return _rate("stopped", replies, itemgetter("stopped")) | _rate("followed", replies)


def _token_use(texts: Sequence[Generated]) -> Figures:
    def each(key: Literal["bytes", "tokens", "new_tokens", "fewest_tokens", "source_tokens"]) -> np.ndarray:
        return np.array([one[key] for one in texts])

    return (
        ratio("new_token_share", each("new_tokens"), each("tokens"))
        | ratio("bytes_per_token", each("bytes"), each("tokens"))
        | ratio("allowed_bytes_per_token", each("bytes"), each("fewest_tokens"))
        | ratio("saved", each("source_tokens") - each("tokens"), each("source_tokens"))
    )


def _rate(
    name: str, rounds: list[list[Generated]], holds: Callable[[Generated], bool] = itemgetter("followed")
) -> Figures:
    """`floor` is the interval's lower end for one round, so that more rounds make a verdict surer and not stricter."""
    if not (outcomes := list(map(holds, chain(*rounds)))):
        return {}
    rate = sum(outcomes) / len(outcomes)
    interval, floor = wilson(rate, len(outcomes)), wilson(rate, len(rounds[0]))[0]
    return {name: round(rate, 4), f"{name}_interval": interval, f"{name}_floor": floor}


def _runs(text: str) -> np.ndarray:
    raw = np.frombuffer(regex.sub(r"[^\p{L}\p{M}]+", " ", text.lower()).encode(), np.uint8).astype(np.uint32)
    return raw[:-3] << 24 | raw[1:-2] << 16 | raw[2:-1] << 8 | raw[3:] if len(raw) > 3 else raw[:0]
