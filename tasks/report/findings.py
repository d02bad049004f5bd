"""What a report opens with: the figures, the checks in plain words, and what to try next."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.evaluate.checks import Check, check_run, failures, quality_lost, tokens_saved
from tokengraft.pipeline.evaluate.measures import TITLES, headline, is_task, measures_in
from tokengraft.pipeline.system.files import Json

# The figures that a report opens with. One is marked good or bad only by the checks that hold it to a limit.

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


# A run's checks in plain words, and what to try next. Whether it passes is for the checks alone to say.

Advice = tuple[str, Json]
"""A reason, and the settings to try."""

_FIRST_TOKENS = 16384


@dataclass(frozen=True)
class Verdict:
    headline: str
    checks: list[Check]
    findings: list[Finding]
    advice: list[Advice]
    """The likeliest to help comes first. Empty if the run passes."""

    @property
    def tone(self) -> Tone:
        return "bad" if failures(self.checks) else "good"


def judge(metrics: Json, workflow: Workflow, tokenizers: Json) -> Verdict:
    """`tokenizers` is the report of that stage."""
    checks = check_run(metrics, workflow)
    failed = {one.name for one in failures(checks)}
    advice = [
        (reason, settings | ({"train.from": "null"} if workflow.train.origin and _changes_tokens(settings) else {}))
        for reason, settings in _advise(failed, metrics, workflow, tokenizers)
    ]
    return Verdict(_headline(metrics), checks, findings_of(metrics, checks), advice)


def _changes_tokens(settings: Json) -> bool:
    return any(key.startswith("tokenizer.") for key in settings)


def _headline(metrics: Json) -> str:
    source, result, saved = metrics["source"], metrics["trained"], tokens_saved(metrics)
    tokens = f"{abs(saved):.0%} {'fewer' if saved > 0 else 'more'} tokens" if abs(saved) >= 0.005 else "as many tokens"
    if is_task(metrics):
        figure = result["agreement"][main := headline(metrics)]
        keeps = f"a cosine of {figure:.3f} to the source" if main == "cosine" else f"{figure:.1%} of {TITLES[main]}"
        share = result["parameters"] / source["parameters"]
        return f"The new model has {share:.0%} of the parameters, needs {tokens}, and gives {keeps}."
    low, high = result["change_interval"] or [result["change"]] * 2
    amount = f"{abs(quality_lost(metrics)):.1%}"
    standing = f"{amount} better than" if high < 0 else "about as well as" if low <= 0 else f"{amount} worse than"
    return f"The new model needs {tokens}, and predicts this text {standing} the source."


def _advise(failed: set[str], metrics: Json, workflow: Workflow, tokenizers: Json) -> Iterator[Advice]:
    tokenizer, train = workflow.tokenizer, workflow.train
    old, new = (tokenizers[side]["vocab_size"] for side in ("source", "target"))
    if is_worse := failed & {"loss", "beyond", "copying", "generation", "retention"}:
        if tokenizer.mode == "replace":
            extension = {"tokenizer.mode": "extend"} | ({"tokenizer.vocab_size": "auto"} if tokenizer.size else {})
            extension |= {"tokenizer.algorithm": "bpe"} if tokenizer.algorithm != "bpe" else {}
            yield "Keep the old tokens and their embeddings, and add to them.", extension
        if workflow.init.method not in ("fitted", "auto") and tokenizer.mode != "prune":
            yield "Start from embeddings that are fitted to the model.", {"init.method": "fitted"}
        if tokenizer.mode == "prune" and new < old:
            yield (
                "Keep more tokens.",
                {"tokenizer.mode": "prune", "tokenizer.vocab_size": min(2 * new, (old + new) // 2)},
            )
        elif not train.tokens:
            yield "Train the new embeddings.", {"train.tokens": _FIRST_TOKENS}
        if tokenizer.mode == "extend" and not tokenizer.only_listed and (fewer := (new - old) // 3):
            yield "Add fewer tokens.", {"tokenizer.vocab_size": old + fewer}
    if "retention" in failed and not tokenizer.read_only and (share := workflow.corpus.retain_share) < 0.3:
        yield "Give retained text a larger share.", {"corpus.retain_share": round(share + 0.2, 2)}
    if is_worse and train.tokens:
        if not is_task(metrics) and metrics["trained"]["bits_per_byte"] >= metrics["init"]["bits_per_byte"]:
            yield "Training did not help, so lower its rate.", {"train.learning_rate": train.learning_rate / 4}
        else:
            yield "Train for longer.", {"train.tokens": max(_FIRST_TOKENS, 8 * train.tokens)}
        if is_task(metrics) and train.body == "frozen":
            yield "Let the body learn too.", {"train.body": "full", "train.body_start": 0}
    if "copying" in failed and train.tokens and not train.repeated_spans:
        yield "Rehearse copying in training.", {"train.repeated_spans": 0.5}
    if "saving" in failed and tokenizer.mode != "adopt":
        spans = tokenizer.mode == "replace" or tokenizers["source"].get("family") == "byte-level BPE"
        spans = spans and not (tokenizer.words_file or workflow.for_llama_cpp)
        if tokenizer.size and not (tokenizer.words or tokenizer.words_file):
            yield "Let the compression curve choose the size.", {"tokenizer.vocab_size": "auto"}
        elif tokenizer.max_loss is not None:
            yield "Allow more loss.", {"tokenizer.max_loss": min(0.5, 2 * tokenizer.max_loss) or 0.02}
        elif spans and tokenizer.mode != "prune" and tokenizer.algorithm == "bpe" and not tokenizer.supertokens:
            yield "Let tokens span words.", {"tokenizer.supertokens": "true"}
