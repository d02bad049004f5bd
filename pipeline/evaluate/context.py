"""Does a model still use what it has just read? A table of n-grams can fake none of these."""

import random
from collections.abc import Sequence

import numpy as np

from tokengraft.pipeline.evaluate.costs import Costs
from tokengraft.pipeline.evaluate.passages import opening
from tokengraft.pipeline.evaluate.reader import Reader
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.system.progress import track

_ECHO_BYTES = 300
_RECALL_BYTES = 400
_CONTEXT_BYTES = 600
_NAME_LETTERS = 9
_LONG_TEXTS = 2


def _line(passage: str) -> str:
    return opening(passage, _ECHO_BYTES).rstrip() + "\n"


def echo(reader: Reader, passages: Sequence[str]) -> Costs:
    """The cost of the second copy of a repeated line."""
    lines = [_line(passage) for passage in passages]
    nats = [reader.nats(reader.encode(line), given=reader.encode(line)) for line in track(lines, "scoring echo")]
    return Costs(nats, [len(line.encode()) for line in lines])


def context_gain(reader: Reader, passages: Sequence[str]) -> Costs:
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


def name_recall(reader: Reader, passages: Sequence[str]) -> tuple[Costs, Costs]:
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


def long_context(reader: Reader, documents: Sequence[str], passages: Sequence[str], tokens: int) -> Json:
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
