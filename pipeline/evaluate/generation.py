"""Having the source and the result generate, only until every check of their text is decided."""

import codecs
import random
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np
import regex

from tokengraft.pipeline.evaluate.checks import undecided_samples
from tokengraft.pipeline.evaluate.generation_scores import Language, Written, score_generation
from tokengraft.pipeline.evaluate.instructions import ENGLISH_TEXT, TOOLS, Instruction, instructions, tool_requests
from tokengraft.pipeline.evaluate.passages import choose_passages, opening
from tokengraft.pipeline.evaluate.scorer import Scorer
from tokengraft.pipeline.model.generation import TextGenerator, stop_tokens
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.system.progress import parts
from tokengraft.pipeline.vocab.chat import ChatEncoder
from tokengraft.pipeline.vocab.shared import encode_after
from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# Strings that a model should copy exactly. New merges cut them in ways that it has never seen.

_TASK = "Original: {}\nCopy:"
# They teach a base model the task.
_EXAMPLES = "".join(f"{_TASK.format(text)} {text}\n" for text in ("Tilda Brennholt", "58,203.17", "queue.pop_left(n)"))
_EACH = 8
_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]{4,8}")
_CODE = ("{}_{}[{}]", "self.{}.{}({})", "{}/{}-{}.json", "--{}-{}={}")
_IDENTIFIERS = ("index", "buffer", "render", "parse", "width", "token", "server", "cache", "item", "offset")


def strings_to_copy(texts: Sequence[str], seed: int = 0) -> list[tuple[str, str]]:
    """Each a kind and a string. Names are spliced from the text's words, so they hold its tokens in a new order."""
    draw = random.Random(seed)
    words = [word.lower() for text in texts for word in _WORD.findall(text)] or list(_IDENTIFIERS)
    made = []
    for i in range(_EACH):
        first, second = draw.choices(words, k=2)
        made += [
            ("numbers", f"{draw.randrange(10**3, 10**8):{',' * (i % 2)}}.{draw.randrange(100)}"),
            ("names", (first[:4] + second[1:]).capitalize()),
            ("code", _CODE[i % len(_CODE)].format(*draw.sample(_IDENTIFIERS, 2), draw.randrange(100))),
        ]
    return made


def copy_prompt(text: str) -> str:
    return _EXAMPLES + _TASK.format(text)


# Having a model write: continuations, copies and replies. sampling.py decides how many.

KINDS = ("continuations", "copies", "chat.old", "chat.new", "tool_calls")
MOST_ROUNDS = 4
_PROMPT_BYTES = 120
_SAMPLE_TOKENS = 24
_TOKENS = 64
# Greedy text loops even in a sound model, which would hide the loops that a graft causes.
_TEMPERATURE = 0.7


@dataclass(frozen=True)
class Prompts:
    passages: Sequence[str]
    languages: Mapping[str | None, Sequence[str]]
    """Each language's passages, under the code that its instructions are worded for."""
    count: int
    """In each round."""


def _started(vocabulary: Vocabulary, texts: Sequence[str], room: int) -> list[np.ndarray]:
    return [np.concatenate([[vocabulary.start], ids[-max(1, room) :]]) for ids in vocabulary.encode(texts)]


def samples(reader: Scorer, passages: Sequence[str], count: int) -> list[Json]:
    """Greedy continuations of passages' first words."""
    texts, vocabulary = choose_passages(passages, count, _PROMPT_BYTES), reader.vocabulary
    prompts = _started(vocabulary, texts, reader.window - _SAMPLE_TOKENS)
    written = TextGenerator(reader.model, vocabulary).write(prompts, _SAMPLE_TOKENS)
    return [{"prompt": text, "continuation": vocabulary.decode(ids)} for text, ids in zip(texts, written, strict=True)]


class Writer:
    def __init__(self, reader: Scorer, source: Vocabulary, seed: int = 0) -> None:
        self.vocabulary, self.source, self.window, self.seed = reader.vocabulary, source, reader.window, seed
        self.model, self.chat = reader.model, ChatEncoder(reader.vocabulary)

    def write(self, prompts: Prompts, kinds: Collection[str], number: int) -> dict[str, list[Json]]:
        """Round `number` of these `KINDS` of sample. Each round has other prompts, the same for every model."""
        self.decoder = TextGenerator(self.model, self.vocabulary, self.seed * MOST_ROUNDS + number)
        count, share = prompts.count, -(-prompts.count // len(prompts.languages))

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
        (continuing, copying, replying, calling), written = parts(*costs, nested=True), {}
        with continuing:
            if "continuations" in kinds:
                written["continuations"] = self._continuations(some(prompts.passages))
        with copying:
            if "copies" in kinds:
                written["copies"] = self._copies(some(prompts.passages), number)
        with replying:
            replies = iter(self._replies([one for own in asked.values() for one in own]))
            written |= {kind: list(islice(replies, len(own))) for kind, own in asked.items()}
        with calling:
            return written | ({"tool_calls": self._replies(tool_requests(number), TOOLS)} if calls else {})

    def _can_ask(self, tools: list[Json] | None = None) -> str | None:
        """A question in the template, or None if there is none, or it wants other roles or no tools."""
        with suppress(InputError):
            if self.chat.vocabulary.is_chat:
                return self.chat.render([{"role": "user", "content": "?"}], True, tools)
        return None

    def _continuations(self, passages: Sequence[str]) -> list[Json]:
        texts = [opening(text, _PROMPT_BYTES).rsplit(" ", 1)[0].rstrip() for text in passages]
        written = self.decoder.write(_started(self.vocabulary, texts, self.window // 2), _TOKENS, _TEMPERATURE)
        return [self._described(text, ids) for text, ids in zip(texts, written, strict=True)]

    def _copies(self, passages: Sequence[str], seed: int) -> list[Json]:
        wanted = strings_to_copy(passages, seed)
        prompts = _started(self.vocabulary, [copy_prompt(text) for _, text in wanted], self.window // 2)
        line_ends = np.array([b"\n" in token for token in self.vocabulary.tokens]) | self.vocabulary.special
        longest = max(len(text.encode()) for _, text in wanted)
        lines = (
            self._text(ids)[0].partition("\n")[0] for ids in self.decoder.write(prompts, longest + 2, 0, line_ends)
        )
        return [
            {"kind": kind, "prompt": text, "text": line, "followed": line.strip() == text}
            for (kind, text), line in zip(wanted, lines, strict=True)
        ]

    def _replies(self, asked: Sequence[Instruction], tools: list[Json] | None = None) -> list[Json]:
        rendered = (self.chat.render([{"role": "user", "content": one.text}], True, tools) for one in asked)
        stops, replies = stop_tokens(self.decoder.model, self.vocabulary), []
        written = self.decoder.write([self.chat.encode_rendered(text) for text in rendered], _TOKENS, 0, stops)
        for one, ids in zip(asked, written, strict=True):
            reply: Json = self._described(one.text, ids) | {"kind": one.kind, "stopped": bool(stops[ids].any())}
            replies.append(reply | {"followed": one.is_followed(reply["text"])})
        return replies

    def _text(self, ids: np.ndarray) -> tuple[str, bool]:
        """And whether its bytes are broken. A last character that the limit cut in half is not."""
        raw = b"".join(self.vocabulary.tokens[i] for i in ids[~self.vocabulary.special[ids]])
        text = codecs.getincrementaldecoder("utf-8")("replace").decode(raw)
        return text, not raw.startswith(text.encode())

    def _described(self, prompt: str, ids: np.ndarray) -> Json:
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


def add_source_nats(source: Scorer, continuations: Sequence[Json]) -> None:
    """What each costs the source after its prompt."""
    pairs = [encode_after(source.vocabulary, one["prompt"], one["text"]) for one in continuations]
    for one, nats in zip(continuations, source.each(pairs, "scoring what was written"), strict=True):
        one["source_nats"] = float(nats.sum())


# Sampling from the source and the result only until every check of their writing is decided.

_WRITING_PER_SCORING = 6


def source_round(
    source: Scorer, prompts: Prompts, seed: int, kinds: Collection[str] = KINDS, number: int = 0
) -> dict[str, list[Json]]:
    writing, scoring = parts(_WRITING_PER_SCORING, 1, nested=True)
    with writing:
        written = Writer(source, source.vocabulary, seed).write(prompts, kinds, number)
    with scoring:
        add_source_nats(source, written.get("continuations", []))
    return written


def sample_until_decided(
    first: dict[str, list[Json]],
    load: Callable[[str], Scorer],
    old: Vocabulary,
    prompts: Prompts,
    languages: Sequence[Language],
    saved: float,
    seeds: tuple[int, int],
) -> tuple[dict[str, Written], dict[str, Json]]:
    """What the `source` and the `trained` model wrote, and their scores.

    `first` is the source's first round. `load` gives either model, and only one is held at a time. With equal `seeds`
    both draw the same random numbers, so their texts part ways only where the models do.
    """
    written: dict[str, Written] = {"source": {kind: [own] for kind, own in first.items()}, "trained": {}}
    kinds: Collection[str] = list(first)
    # A further round is seldom needed, so it is not counted in the progress.
    for number, part in enumerate(parts(1, *[0] * (MOST_ROUNDS - 1), nested=True)):
        with part:
            writing, scoring = parts(_WRITING_PER_SCORING, 1, nested=True)
        with writing:
            found = {"trained": Writer(load("trained"), old, seeds[1]).write(prompts, kinds, number)}
        with scoring:
            add_source_nats(load("source"), found["trained"].get("continuations", []))
            found |= {"source": source_round(load("source"), prompts, seeds[0], kinds, number)} if number else {}
        for name, own in found.items():
            for kind, samples in own.items():
                written[name].setdefault(kind, []).append(samples)
        scores = score_generation(written, languages, saved)
        if not (kinds := undecided_samples(scores["source"], scores["trained"])):
            break
    return written, scores
