"""Figures of what the source and the result wrote."""

from collections.abc import Sequence

from scipy.stats import binomtest

from tokengraft.pipeline.corpus.sample import CorpusSample
from tokengraft.pipeline.evaluate.agreement import summary
from tokengraft.pipeline.evaluate.costs import Costs
from tokengraft.pipeline.evaluate.drift import Language, has_drifted
from tokengraft.pipeline.system.json_files import Json

_REPEATED_BYTES = 16
# Of a smaller saving, the part that shows is noise.
_MEASURABLE_SAVING = 0.05


def score_generation(written: dict[str, Json], texts: CorpusSample, saved: float) -> dict[str, Json]:
    """`written` is by model. `saved` is the share of tokens that the new tokenizer saves on the test text."""
    languages = [Language(own.train) for own in texts.languages.values()] or [Language(texts.train)]
    # A longer text has more to repeat, so the models' texts are compared at equal length.
    pairs = zip(*(own["continuations"] for own in written.values()), strict=True)
    sizes = [min(len(one["text"].encode()) for one in pair) for pair in pairs]
    scores = {name: _scores(own, sizes, languages) for name, own in written.items()}
    shown = round(scores["trained"]["saved"] / saved, 3) if saved >= _MEASURABLE_SAVING else None
    scores["trained"]["saving_shown"] = shown
    return scores


def repetition(raw: bytes) -> float:
    """The share of a text's stretches that it has held before."""
    stretches = [raw[i : i + _REPEATED_BYTES] for i in range(len(raw) - _REPEATED_BYTES + 1)]
    return 1 - len(set(stretches)) / len(stretches) if stretches else 0.0


def _scores(written: Json, sizes: Sequence[int], languages: Sequence[Language]) -> Json:
    texts, copies = written["continuations"], written["copies"]
    repeated = [repetition(one["text"].encode()[:size]) for one, size in zip(texts, sizes, strict=True)]
    scores = _token_use(texts) | summary("repetition", repeated, [1] * len(texts))
    scores |= _rate("broken_utf8", [one["broken"] for one in texts])
    scores |= _rate("drift", [has_drifted(languages, one["prompt"], one["text"]) for one in texts])
    scores |= Costs(written["source_nats"], [max(1, one["bytes"]) for one in texts]).summary("source_bits_per_byte")
    scores |= _rate("copied", [one["followed"] for one in copies])
    for kind in dict.fromkeys(one["kind"] for one in copies):
        scores |= _rate(f"copied_{kind}", [one["followed"] for one in copies if one["kind"] == kind])
    if chat := written.get("chat"):
        replies = [*chat["old"], *chat["new"]]
        scores |= _conduct(replies) | {"chat": {name: _conduct(own) | _token_use(own) for name, own in chat.items()}}
        scores |= _rate("json", [one["followed"] for one in replies if one["kind"] == "json"])
        scores |= _rate("tool_calls", [one["followed"] for one in written.get("tool_calls", [])])
    return scores


def _conduct(replies: Sequence[Json]) -> Json:
    return _rate("stopped", [one["stopped"] for one in replies]) | _rate(
        "followed", [one["followed"] for one in replies]
    )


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


def _rate(name: str, outcomes: Sequence[bool]) -> Json:
    """With Wilson's interval, which unlike a bootstrap has a width when all outcomes agree."""
    if not outcomes:
        return {}
    interval = binomtest(sum(outcomes), len(outcomes)).proportion_ci(method="wilson")
    return {name: round(sum(outcomes) / len(outcomes), 4), f"{name}_interval": [round(float(x), 4) for x in interval]}
