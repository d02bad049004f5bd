"""Figures of what the source and the result generated."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from operator import itemgetter

import numpy as np
import regex

from tokengraft.pipeline.evaluate.passages import Costs, summary
from tokengraft.pipeline.system.files import Json
from tokengraft.pipeline.tokenizer.statistics import within_budget

# Has a text left its prompt's language? Judged by the corpus's own commonest runs of four bytes.

_SAMPLE_BYTES = 500_000
_COVERED = 0.9
_JUDGED = 160
_FEWEST = 24
# Of real stretches of the language, this share is taken for drift.
_FALSE_ALARMS = 0.03


def _runs(text: str) -> np.ndarray:
    raw = np.frombuffer(regex.sub(r"[^\p{L}\p{M}]+", " ", text.lower()).encode(), np.uint8).astype(np.uint32)
    return raw[:-3] << 24 | raw[1:-2] << 16 | raw[2:-1] << 8 | raw[3:] if len(raw) > 3 else raw[:0]


class Language:
    def __init__(self, texts: Sequence[str]) -> None:
        runs = _runs(" ".join(within_budget(texts, _SAMPLE_BYTES))[:_SAMPLE_BYTES])
        counted, held_out = np.split(runs, [len(runs) * 4 // 5])
        seen, counts = np.unique(counted, return_counts=True)
        order = np.argsort(-counts, kind="stable")
        self.common = seen[order[counts[order].cumsum() <= _COVERED * len(counted)]]
        stretches = held_out[: len(held_out) // _JUDGED * _JUDGED].reshape(-1, _JUDGED)
        self.least = np.quantile(np.isin(stretches, self.common).mean(1), _FALSE_ALARMS) if len(stretches) else 0.0

    def familiarity(self, text: str) -> float:
        """Of the text's end. A text of few letters is in no other language either."""
        runs = _runs(text)[-_JUDGED:]
        return float(np.isin(runs, self.common).mean()) if len(runs) >= _FEWEST else 1.0


def has_drifted(languages: Sequence[Language], prompt: str, text: str) -> bool:
    own = max(languages, key=lambda language: language.familiarity(prompt))
    return bool(own.familiarity(text) < min(own.least, 0.9 * own.familiarity(prompt)))


# Figures of what the source and the result wrote.

Rounds = list[list[Json]]
Written = dict[str, Rounds]
"""One model's samples, by their kind."""

_Z = 1.959964
_REPEATED_BYTES = 16
# Of a smaller saving, the part that shows is noise.
_MEASURABLE_SAVING = 0.05


def score_generation(written: dict[str, Written], languages: Sequence[Language], saved: float) -> dict[str, Json]:
    """`written` is by model. `saved` is the share of tokens that the new tokenizer saves on the test text."""
    # A longer text has more to repeat, so the models' texts are compared at equal length.
    pairs = zip(*(_all(own["continuations"]) for own in written.values()), strict=True)
    sizes = [min(len(one["text"].encode()) for one in pair) for pair in pairs]
    scores = {name: _scores(own, sizes, languages) for name, own in written.items()}
    result = scores["trained"]
    result["saving_shown"] = round(result["saved"] / saved, 3) if saved >= _MEASURABLE_SAVING else None
    if result["saving_shown"] is not None and result["saved_interval"]:
        result["saving_shown_interval"] = [round(end / saved, 3) for end in result["saved_interval"]]
    return scores


def samples_in(written: Written) -> Json:
    """As generation.json holds them."""
    texts: Json = {kind: _all(rounds) for kind, rounds in written.items() if not kind.startswith("chat.")}
    chat = {kind.removeprefix("chat."): _all(rounds) for kind, rounds in written.items() if kind not in texts}
    return texts | ({"chat": chat} if chat else {})


def _all(rounds: Rounds) -> list[Json]:
    return [one for own in rounds for one in own]


def repetition(raw: bytes) -> float:
    """The share of a text's stretches that it has held before."""
    stretches = [raw[i : i + _REPEATED_BYTES] for i in range(len(raw) - _REPEATED_BYTES + 1)]
    return 1 - len(set(stretches)) / len(stretches) if stretches else 0.0


def _scores(written: Written, sizes: Sequence[int], languages: Sequence[Language]) -> Json:
    rounds, copies = written["continuations"], written["copies"]
    texts = _all(rounds)
    repeated = [repetition(one["text"].encode()[:size]) for one, size in zip(texts, sizes, strict=True)]
    scores = {"texts": len(texts)} | _token_use(texts) | summary("repetition", repeated, [1] * len(texts))
    scores |= _rate("broken_utf8", rounds, itemgetter("broken"))
    scores |= _rate("drift", rounds, lambda one: has_drifted(languages, one["prompt"], one["text"]))
    costs = Costs([one["source_nats"] for one in texts], [max(1, one["bytes"]) for one in texts])
    scores |= costs.summary("source_bits_per_byte") | _rate("copied", copies)
    for kind in dict.fromkeys(one["kind"] for one in copies[0]):
        scores |= _rate(f"copied_{kind}", _of_kind(copies, kind))
    if "chat.old" in written:
        chat = {name: written[f"chat.{name}"] for name in ("old", "new")}
        replies = [old + new for old, new in zip_longest(*chat.values(), fillvalue=[])]
        scores |= _conduct(replies) | _rate("json", _of_kind(replies, "json"))
        scores["chat"] = {name: _conduct(own) | _token_use(_all(own)) for name, own in chat.items()}
    return scores | _rate("tool_calls", written.get("tool_calls", []))


def _of_kind(rounds: Rounds, kind: str) -> Rounds:
    return [[one for one in own if one["kind"] == kind] for own in rounds]


def _conduct(replies: Rounds) -> Json:
    return _rate("stopped", replies, itemgetter("stopped")) | _rate("followed", replies)


def _token_use(texts: Sequence[Json]) -> Json:
    def each(key: str) -> list[int]:
        return [one[key] for one in texts]

    spared = [one["source_tokens"] - one["tokens"] for one in texts]
    return (
        summary("new_token_share", each("new_tokens"), each("tokens"))
        | summary("bytes_per_token", each("bytes"), each("tokens"))
        | summary("allowed_bytes_per_token", each("bytes"), each("fewest_tokens"))
        | summary("saved", spared, each("source_tokens"))
    )


def _rate(name: str, rounds: Rounds, holds: Callable[[Json], bool] = itemgetter("followed")) -> Json:
    """With Wilson's interval, which unlike a bootstrap has a width when all outcomes agree.

    `floor` is its lower end for one round's samples, so that more rounds make a verdict surer and not stricter.
    """
    if not (outcomes := list(map(holds, _all(rounds)))):
        return {}
    rate = sum(outcomes) / len(outcomes)
    figures = {
        "": round(rate, 4),
        "_interval": _wilson(rate, len(outcomes)),
        "_floor": _wilson(rate, len(rounds[0]))[0],
    }
    return {name + ending: figure for ending, figure in figures.items()}


def _wilson(rate: float, count: int) -> list[float]:
    spread = _Z * (rate * (1 - rate) / count + (_Z / 2 / count) ** 2) ** 0.5
    return [round(abs(rate + _Z**2 / 2 / count + side * spread) / (1 + _Z**2 / count), 4) for side in (-1, 1)]
