"""A task model's scores in plain words, and what to try next. docs/reports.md gives the thresholds."""

from collections.abc import Iterator

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.evaluate.task_measures import TITLES, headline, measures_in
from tokengraft.pipeline.system.json_files import Json
from tokengraft.tasks.report.findings import (
    FIRST_TOKENS,
    TIMING_NOISE,
    Finding,
    Tone,
    Verdict,
    relative,
    token_change,
    token_finding,
)

_GOOD, _BAD = 0.97, 0.9
# Outputs of many tokens part ways at any one of them.
_GOOD_OUTPUTS, _BAD_OUTPUTS = 0.8, 0.5


def judge_task(metrics: Json, workflow: Workflow) -> Verdict:
    source, result, main = metrics["source"], metrics["trained"], headline(metrics)
    findings = {"quality": _agreement(TITLES[main].capitalize(), result["agreement"], main)}
    if result["retain"]:
        findings["retention"] = _agreement("On retained text", result["retain"]["agreement"], main)
    if "labelled" in result:
        findings["labelled"] = _labelled(source["labelled"], result["labelled"])
    findings |= {"tokens": token_finding(metrics), "size": _size(source, result), "speed": _speed(source, result)}
    tones = {findings[name].tone for name in ("quality", "retention", "labelled") if name in findings}
    tone: Tone = "bad" if "bad" in tones else "mixed" if "mixed" in tones else "good"
    figure = result["agreement"][main]
    keeps = f"a cosine of {figure:.3f} to the source" if main == "cosine" else f"{figure:.1%} of {TITLES[main]}"
    share = result["parameters"] / source["parameters"]
    words = f"The new model has {share:.0%} of the parameters, needs {token_change(metrics)}, and gives {keeps}."
    return Verdict(words, tone, findings, list(_advise(workflow)) if tone != "good" else [])


def _agreement(title: str, figures: Json, main: str) -> Finding:
    good, bad = (_GOOD_OUTPUTS, _BAD_OUTPUTS) if main == "same_outputs" else (_GOOD, _BAD)
    tone: Tone = "good" if figures[main] >= good else "mixed" if figures[main] >= bad else "bad"
    others = [f"{TITLES[name].capitalize()}: {figures[name]:.3f}." for name in measures_in(figures)[1:]]
    return Finding(title, f"{figures[main]:.3f}", tone, " ".join([_interval(figures, main), *others]))


def _interval(figures: Json, name: str) -> str:
    return "{:.3f} to {:.3f} (95%).".format(*found) if (found := figures[f"{name}_interval"]) else ""


def _labelled(source: Json, result: Json) -> Finding:
    name = measures_in(result)[0]
    kept = 1 - (source[name] - result[name])
    tone: Tone = "good" if kept >= _GOOD else "mixed" if kept >= _BAD else "bad"
    detail = f"{_interval(result, name)} The source gets {source[name]:.3f}."
    return Finding(f"{TITLES[name].capitalize()} on your labels", f"{result[name]:.3f}", tone, detail)


def _size(source: Json, result: Json) -> Finding:
    own, other = result["file_bytes"], source["file_bytes"]
    detail = f"{own / 1e6:,.1f} MB of weights, from {other / 1e6:,.1f} MB."
    return Finding("File size", relative(own, other), "good" if own < other else "plain", detail)


def throughput_gain(source: Json, result: Json) -> float | None:
    """None unless both models were timed on one kind of device."""
    before, after = source["speed"], result["speed"]
    is_comparable = before["device"] == after["device"] and before["inputs_per_second"]
    return after["inputs_per_second"] / before["inputs_per_second"] if is_comparable else None


def _speed(source: Json, result: Json) -> Finding:
    if (gain := throughput_gain(source, result)) is None:
        return Finding("Throughput", "n/a", "plain", "The models were timed on different devices.")
    tone: Tone = "good" if gain > TIMING_NOISE else "plain" if gain * TIMING_NOISE > 1 else "mixed"
    speed = result["speed"]
    return Finding(
        "Throughput", f"{gain:.1f}×", tone, f"{speed['inputs_per_second']:,.1f} inputs a second, on {speed['device']}."
    )


def _advise(workflow: Workflow) -> Iterator[tuple[str, Json]]:
    train, tokenizer = workflow.train, workflow.tokenizer
    reason = "Train for longer." if train.tokens else "Train the rows to give the source's outputs."
    yield reason, {"train.tokens": max(FIRST_TOKENS, 8 * train.tokens)}
    if train.tokens and train.body == "frozen":
        yield "Let the body learn too.", {"train.body": "full", "train.body_start": 0}
    if tokenizer.mode in ("prune", "replace") and tokenizer.size:
        yield "Keep more tokens.", {"tokenizer.vocab_size": 2 * tokenizer.size}
