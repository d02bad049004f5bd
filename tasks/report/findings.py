"""The figures that a report opens with. One is marked good or bad only by the checks that hold it to a limit."""

from dataclasses import dataclass
from typing import Literal

from tokengraft.pipeline.evaluate.checks import Check, tokens_saved
from tokengraft.pipeline.evaluate.task_measures import TITLES, headline, is_task, measures_in
from tokengraft.pipeline.system.json_files import Json

Tone = Literal["good", "bad", "plain"]
_Words = tuple[str, str, str]


@dataclass(frozen=True)
class Finding:
    title: str
    figure: str
    detail: str
    tone: Tone


def findings_of(metrics: Json, checks: list[Check]) -> list[Finding]:
    source, result = metrics["source"], metrics["trained"]
    found: list[tuple[str | None, _Words | None]]
    if is_task(metrics):
        main = headline(metrics)
        found = [
            ("loss", _agreement(TITLES[main].capitalize(), result["agreement"], main)),
            ("retention", result["retain"] and _agreement("On retained text", result["retain"]["agreement"], main)),
            (None, _labelled(source["labelled"], result["labelled"]) if "labelled" in result else None),
            ("saving", _tokens(metrics)),
            (None, _size(source, result)),
            (None, _throughput(metrics)),
        ]
    else:
        found = [
            ("saving", _tokens(metrics)),
            ("loss", _quality(metrics)),
            (None, _floor(metrics)),
            ("copying", _copying(source, result)),
            (None, _answering(source, result)),
            ("retention", _retention(source.get("retain"), result.get("retain"))),
            (None, _speed(metrics)),
        ]

    def tone(name: str | None) -> Tone:
        outcomes = {one.passed for one in checks if one.name == name}
        return "bad" if False in outcomes else "good" if True in outcomes else "plain"

    return [Finding(*words, tone(name)) for name, words in found if words]


def speed_up(metrics: Json, key: str | None = None) -> float | None:
    """Of writing, or of a task model's answers. None unless both models were timed on one kind of device."""
    source, result = metrics["source"].get("speed"), metrics["trained"].get("speed")
    key = key or ("inputs_per_second" if is_task(metrics) else "generation_bytes_per_second")
    is_comparable = source and result and source["device"] == result["device"] and source[key]
    return result[key] / source[key] if is_comparable else None


def _relative(own: float, other: float) -> str:
    if own >= 2 * other > 0:
        return f"{own / other:.1f}×"
    return f"{own / other - 1:+.1%}".replace("-", "−") if other else "n/a"


def _tokens(metrics: Json) -> _Words:
    source, result = metrics["source"], metrics["trained"]
    detail = f"{result['bytes_per_token']:.2f} bytes per token, from {source['bytes_per_token']:.2f}."
    if result["parameters"] != source["parameters"]:
        detail += f" Parameters: {_relative(result['parameters'], source['parameters'])}."
    return "Tokens saved", f"{tokens_saved(metrics):.0%}".replace("-", "−"), detail


def _quality(metrics: Json) -> _Words:
    source, result = metrics["source"], metrics["trained"]
    own, other = result["bits_per_byte"], source["bits_per_byte"]
    detail = f"{own:.3f} {'pseudo-' if result.get('masked') else ''}bits per byte, from {other:.3f}."
    if interval := result["change_interval"]:
        detail += " The change is {:+.3f} to {:+.3f} (95%).".format(*interval).replace("-", "−")
    if "control" in metrics:
        detail += f" The source, trained alike, gets {metrics['control']['bits_per_byte']:.3f}."
    if own > other and "segmentation" in result:
        extra = result["segmentation"]["gap"] - source["segmentation"]["gap"]
        detail += f" On short openings, {max(0, extra):.3f} of a rise is only segmentation."
    if result.get("read_only"):
        detail += " That is of each passage's second half, in the old tokens, after its first half as the prompt."
    if result.get("masked"):
        detail += " A masked model's score favours shorter tokens."
    if result["lossy_passages"] or source["lossy_passages"]:
        detail += " A tokenizer drops or changes some of the text, which flatters its score."
    return "Loss against the source", _relative(own, other), detail


def _floor(metrics: Json) -> _Words:
    title, own, floor = "Loss against bigrams", metrics["trained"]["bits_per_byte"], metrics["bigram"]["bits_per_byte"]
    if metrics["trained"].get("masked"):
        return title, "n/a", "A masked model sees both sides of a token, and a bigram table one."
    detail = (
        f"A table of token pairs from the training text gets {floor:.3f}. A model that knows the language beats it."
    )
    return title, _relative(own, floor), detail


def _copying(source: Json, result: Json) -> _Words:
    if result.get("echo") is None:
        return "Copying", "n/a", "It is measured only for models that write text."
    detail = f"Bits per byte of a line's second copy, from {source['echo']:.2f}."
    return "Copying", f"{result['echo']:.2f}", detail


def _answering(source: Json, result: Json) -> _Words | None:
    if result.get("answering") is None:
        return None
    own, other = result["answering"], source["answering"]
    detail = f"{own:.2f} bits per byte to fill a gap in a quote from a passage, from {other:.2f}. No check limits it."
    return "Loss on answers", _relative(own, other), detail


def _retention(source: Json | None, result: Json | None) -> _Words:
    title = "Loss on retained text"
    if not (source and result):
        return title, "n/a", "Set corpus.retain to measure what the model forgets."
    own, other = result["bits_per_byte"], source["bits_per_byte"]
    longer = source["bytes_per_token"] / result["bytes_per_token"]
    detail = f"{own:.3f} bits per byte, from {other:.3f}. That text takes {longer:.2f}× the tokens."
    return title, _relative(own, other), detail


def _speed(metrics: Json) -> _Words:
    title, writing, reading = "Writing speed", speed_up(metrics), speed_up(metrics, "prefill_bytes_per_second")
    if writing is None or reading is None:
        why = "The models were timed on different devices." if "speed" in metrics["trained"] else "It writes no text."
        return title, "n/a", why
    device = metrics["trained"]["speed"]["device"]
    return title, f"{writing:.1f}×", f"Reading: {reading:.1f}×. Short timings in bytes a second, on {device}."


def _agreement(title: str, figures: Json, main: str) -> _Words:
    others = [f"{TITLES[name].capitalize()}: {figures[name]:.3f}." for name in measures_in(figures) if name != main]
    return title, f"{figures[main]:.3f}", " ".join([_interval(figures, main), *others])


def _interval(figures: Json, name: str) -> str:
    return "{:.3f} to {:.3f} (95%).".format(*found) if (found := figures[f"{name}_interval"]) else ""


def _labelled(source: Json, result: Json) -> _Words:
    name = measures_in(result)[0]
    detail = f"{_interval(result, name)} The source gets {source[name]:.3f}."
    return f"{TITLES[name].capitalize()} on your labels", f"{result[name]:.3f}", detail


def _size(source: Json, result: Json) -> _Words:
    own, other = result["file_bytes"], source["file_bytes"]
    return "File size", _relative(own, other), f"{own / 1e6:,.1f} MB of weights, from {other / 1e6:,.1f} MB."


def _throughput(metrics: Json) -> _Words:
    if (gain := speed_up(metrics)) is None:
        return "Throughput", "n/a", "The models were timed on different devices."
    speed = metrics["trained"]["speed"]
    return "Throughput", f"{gain:.1f}×", f"{speed['inputs_per_second']:,.1f} inputs a second, on {speed['device']}."
