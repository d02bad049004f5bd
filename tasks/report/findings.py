"""A run's checks in plain words, its main figures, and what to try next. Only the checks say what is good or bad."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from tokengraft.pipeline.config.stages import FEWEST_TOKENS
from tokengraft.pipeline.config.workflow import Workflow
from tokengraft.pipeline.evaluate.checks import Check, check_run, failures
from tokengraft.pipeline.evaluate.metrics import (
    MEASURES,
    Measure,
    Metrics,
    direction_check,
    direction_measures,
    is_task,
    main_measure,
    measures_in,
    quality_lost,
    speed_ups,
    tokens_saved,
)
from tokengraft.pipeline.system.files import Json

Tone = Literal["good", "bad", "plain"]
Advice = tuple[str, Json]
"""A reason, and the settings to try."""

_LONGER = 4
_MODEST_SAVING = 0.2
"""An extension of automatic size saves no more."""


@dataclass(frozen=True)
class Finding:
    title: str
    figure: str
    detail: str
    check: str | None = None
    """The name of the checks that hold it to a limit."""


@dataclass(frozen=True)
class Verdict:
    headline: str
    checks: list[Check]
    findings: list[Finding]
    advice: list[Advice]
    """The likeliest to help comes first. Empty if the run passes."""
    training: str | None
    """Whether more of it would help."""

    @property
    def tone(self) -> Tone:
        return "bad" if failures(self.checks) else "good"

    def tone_of(self, finding: Finding) -> Tone:
        outcomes = {one.passed for one in self.checks if one.name == finding.check}
        return "bad" if False in outcomes else "good" if True in outcomes else "plain"


def judge(metrics: Metrics, workflow: Workflow, tokenizers: Json, training: Json) -> Verdict:
    """`tokenizers` and `training` are the reports of those stages."""
    checks = check_run(metrics, workflow)
    advice = list(_advise({one.name for one in failures(checks)}, metrics, workflow, tokenizers, training))
    for _, settings in advice:
        if workflow.train.origin and any(key.startswith("tokenizer.") for key in settings):
            settings["train.from"] = "null"  # that model has the old tokens
    return Verdict(_headline(metrics), checks, list(_findings(metrics)), advice, _about_training(training))


def _about_training(report: Json) -> str | None:
    if "more_would_help" not in report:
        return None
    spent = f"{report['tokens']:,} tokens"
    if report["stopped_early"]:
        return f"More training would not help: validation stalled, so it ended after {spent} of {report['budget']:,}."
    if report["more_would_help"]:
        return f"More training should help: validation still fell by {report['late_gain']:.1%} late in its {spent}."
    return f"More training is unlikely to help: validation was no longer falling by the end of its {spent}."


def _headline(metrics: Metrics) -> str:
    source, result, saved = metrics["source"], metrics["trained"], tokens_saved(metrics)
    tokens = f"{abs(saved):.0%} {'fewer' if saved > 0 else 'more'} tokens" if abs(saved) >= 0.005 else "as many tokens"
    if is_task(metrics):
        figure = (main := main_measure(metrics)).of(result)
        keeps = f"a cosine of {figure:.3f} to the source" if "cosine" in main.key else f"{figure:.1%} of {main.title}"
        if main.key == "chrf":
            keeps = f"a chrF of {figure:.1f}, where the source gives {source['chrf']:.1f}"
        share = result["parameters"] / source["parameters"]
        return f"The new model has {share:.0%} of the parameters, needs {tokens}, and gives {keeps}."
    low, high = result["change_interval"] or [result["change"]] * 2
    amount = f"{abs(quality_lost(metrics)):.1%}"
    standing = f"{amount} better than" if high < 0 else "about as well as" if low <= 0 else f"{amount} worse than"
    return f"The new model needs {tokens}, and predicts this text {standing} the source."


def _findings(metrics: Metrics) -> Iterator[Finding]:
    source, result = metrics["source"], metrics["trained"]
    detail = _from_source(MEASURES["bytes_per_token"], metrics)
    if result["parameters"] != source["parameters"]:
        detail += f" Parameters: {_change(source['parameters'], result['parameters'])}."
    yield Finding("Tokens saved", f"{tokens_saved(metrics):.0%}".replace("-", "−"), detail, "saving")
    yield from _task_findings(metrics) if is_task(metrics) else _language_findings(metrics)
    if speeds := speed_ups(metrics):
        *others, (main, gain) = speeds.items()
        detail = "".join(f"{one.title.capitalize()}: {own:.1f}×. " for one, own in others)
        yield Finding(
            main.title.capitalize(), f"{gain:.1f}×", f"{detail}Short timings, on {result['speed']['device']}."
        )
    elif result.get("speed"):
        yield Finding("Speed", "n/a", "The models were timed on different devices.")


def _language_findings(metrics: Metrics) -> Iterator[Finding]:
    source, result, bits = metrics["source"], metrics["trained"], MEASURES["bits_per_byte"]
    yield Finding("Loss against the source", _change(*bits.before_and_after(metrics)), _about_loss(metrics), "loss")
    if not result.get("masked"):  # which sees both sides of a token, where a bigram table sees one
        floor = metrics["bigram"]["bits_per_byte"]
        detail = f"A bigram table of the training text gets {floor:.3f}. A model that knows the language beats it."
        yield Finding("Loss against bigrams", _change(floor, result["bits_per_byte"]), detail)
    if result.get("echo") is not None:
        detail = f"Bits per byte of a line's second copy, from {source['echo']:.2f}."
        yield Finding("Copying", f"{result['echo']:.2f}", detail, "copying")
    if (answering := MEASURES["answering"]).of(result) is not None:
        detail = _from_source(answering, metrics) + _about_change(result.get("answering_change_interval"))
        yield Finding("Loss on answers", _change(*answering.before_and_after(metrics)), detail, "answering")
    figure, detail = "n/a", "Set corpus.retain to measure what the model forgets."
    if result.get("retain"):
        figure, longer = _change(*bits.on("retain").before_and_after(metrics)), 1 - tokens_saved(metrics, "retain")
        detail = f"{_from_source(bits.on('retain'), metrics)} That text takes {longer:.2f}× the tokens."
    yield Finding("Loss on retained text", figure, detail, "retention")


def _about_loss(metrics: Metrics) -> str:
    source, result = metrics["source"], metrics["trained"]
    own, other = result["bits_per_byte"], source["bits_per_byte"]
    detail = f"{own:.3f} {'pseudo-' if result.get('masked') else ''}bits per byte, from {other:.3f}."
    detail += _about_change(result["change_interval"])
    if "control" in metrics:
        detail += f" The source, trained alike, gets {metrics['control']['bits_per_byte']:.3f}."
    if own > other and "segmentation" in result:
        extra = result["segmentation"]["gap"] - source["segmentation"]["gap"]
        detail += f" On short openings, {max(0, extra):.3f} of a rise is only segmentation."
    if result.get("read_only"):
        detail += " That is of each passage's second half, as the model writes it, after its first half as the prompt."
    if result.get("masked"):
        detail += " A masked model's score favours shorter tokens."
    if result["lossy_passages"] or source["lossy_passages"]:
        detail += " A tokenizer drops or changes some of the text, which flatters its score."
    return detail


def _about_change(interval: list[float] | None) -> str:
    return " The change is {:+.3f} to {:+.3f} (95%).".format(*interval).replace("-", "−") if interval else ""


def _task_findings(metrics: Metrics) -> Iterator[Finding]:
    source, result = metrics["source"], metrics["trained"]

    def finding(measure: Measure, more: list[str], check: str | None = None) -> Finding:
        interval = [f"{measure.shown(ends)} (95%)."] if (ends := measure.interval.of(result)) else []
        title = measure.title if measure.title.startswith("nDCG") else measure.title.capitalize()
        return Finding(title, measure.shown(measure.of(result)), " ".join(interval + more), check)

    for text, check in {"": "loss", "retain": "retention"}.items():
        measures = (one.on(text) for one in measures_in(result, "agreement"))
        if found := [one for one in measures if one.of(result) is not None]:
            main, *others = found
            yield finding(main, [f"{one.title.capitalize()}: {one.shown(one.of(result))}." for one in others], check)
    for measure, own in (one for one in direction_measures(source) if one[1]["chrf"] is not None):
        chance = [f"Unrelated text gets {own['chance_chrf']:.1f}."] if own["is_new"] else []
        more = [f"The source gets {own['chrf']:.1f}.", *chance] if own["has_references"] else []
        yield replace(finding(measure, more, direction_check(source, own)), title=measure.title)
    for labelled in measures_in(result, "labelled")[:1]:
        recalls = [_from_source(one, metrics) for one in measures_in(result, "labelled.recall")]
        yield finding(labelled, [f"The source gets {labelled.shown(labelled.of(source))}.", *recalls])
    before, after = source["file_bytes"], result["file_bytes"]
    yield Finding(
        "File size", _change(before, after), f"{after / 1e6:,.1f} MB of weights, from {before / 1e6:,.1f} MB."
    )


def _from_source(measure: Measure, metrics: Metrics) -> str:
    before, after = map(measure.shown, measure.before_and_after(metrics))
    return f"{after} {measure.title}, from {before}."


def _change(before: float, after: float) -> str:
    if after >= 2 * before > 0:
        return f"{after / before:.1f}×"
    return f"{after / before - 1:+.1%}".replace("-", "−") if before else "n/a"


def _advise(
    failed: set[str], metrics: Metrics, workflow: Workflow, tokenizers: Json, training: Json
) -> Iterator[Advice]:
    tokenizer, train = workflow.tokenizer, workflow.train
    old, new = (tokenizers[side]["vocab_size"] for side in ("source", "target"))
    if "translation" in failed and train.tokens:
        yield "Train for longer, and on more pairs if you have them.", {"train.tokens": _LONGER * train.tokens}
    if "unknown" in failed and tokenizer.mode == "prune":
        yield "Keep every character.", {"tokenizer.keep_characters": "true"}
    if is_worse := failed & {"loss", "beyond", "copying", "answering", "generation", "retention"}:
        if tokenizer.mode == "replace":
            extension = {"tokenizer.mode": "extend"} | ({"tokenizer.vocab_size": "auto"} if tokenizer.size else {})
            extension |= {"tokenizer.algorithm": "bpe"} if tokenizer.algorithm != "bpe" else {}
            yield "Keep the old tokens and their embeddings, and add to them.", extension
        if workflow.init.method not in ("fitted", "auto") and tokenizer.mode != "prune":
            yield "Start from embeddings that are fitted to the model.", {"init.method": "fitted"}
        if tokenizer.mode == "prune" and new < old:
            size = min(2 * new, (old + new) // 2)
            yield "Keep more tokens.", {"tokenizer.mode": "prune", "tokenizer.vocab_size": size}
        elif not train.tokens:
            yield "Train the new embeddings.", {"train.tokens": "none"}
        takes_a_size = not (tokenizer.only_listed or tokenizer.plans_for_speed)
        if tokenizer.mode == "extend" and takes_a_size and (fewer := (new - old) // 3):
            # Answers suffer with the share of the text that is merged, and the first third of the tokens merge most.
            is_sized = tokenizer.size and tokenizer.max_loss is None and not (tokenizer.words or tokenizer.words_file)
            if "answering" in failed and is_sized and tokens_saved(metrics) > _MODEST_SAVING:
                yield "Merge fewer words, at a size that the run chooses.", {"tokenizer.vocab_size": "auto"}
            yield "Add fewer tokens.", {"tokenizer.vocab_size": old + fewer}
        if failed & {"answering", "copying"} and tokenizer.reading_share and metrics["trained"].get("read_only"):
            yield "Merge less of the prompt: plan for replies alone.", {"tokenizer.reading_share": 0}
    if "retention" in failed and not tokenizer.read_only and (share := workflow.corpus.retain_share) < 0.3:
        yield "Replay more of the retained text.", {"corpus.retain_share": round(share + 0.2, 2)}
    if is_worse and train.tokens:
        if not is_task(metrics) and metrics["trained"]["bits_per_byte"] >= metrics["init"]["bits_per_byte"]:
            yield "Training did not help, so lower its rate.", {"train.learning_rate": train.learning_rate / 4}
        elif training.get("more_would_help", True):  # an earlier release did not say
            tokens = {"train.tokens": max(FEWEST_TOKENS, _LONGER * train.tokens)}
            yield "Train for longer.", {"train.minutes": _LONGER * train.minutes} if train.minutes else tokens
        if is_task(metrics) and train.body == "frozen":
            yield "Let the backbone learn too.", {"train.body": "full", "train.body_start": 0}
    if "copying" in failed and train.tokens and not train.repeated_spans:
        yield "Rehearse copying in training.", {"train.repeated_spans": 0.5}
    if "saving" in failed and tokenizer.mode != "adopt":
        spans = tokenizer.mode == "replace" or tokenizers["source"].get("family") == "byte-level BPE"
        spans = spans and not (tokenizer.words_file or workflow.for_llama_cpp or tokenizer.plans_for_speed)
        if tokenizer.size and not (tokenizer.words or tokenizer.words_file):
            yield "Let the compression curve choose the size.", {"tokenizer.vocab_size": "auto"}
        elif tokenizer.max_loss is not None:
            yield "Allow more loss.", {"tokenizer.max_loss": min(0.5, 2 * tokenizer.max_loss) or 0.02}
        elif spans and tokenizer.mode != "prune" and tokenizer.algorithm == "bpe" and not tokenizer.supertokens:
            yield "Let tokens span words.", {"tokenizer.supertokens": "true"}
