"""The one judge: each figure of a run against its limit. docs/evaluation.md gives the limits.

`run`, `check`, `eval`, the report and the model card all say what these say.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tokengraft.pipeline.config.tokenizer import DEARER_ANSWERS, DEFAULT_MAX_LOSS
from tokengraft.pipeline.config.workflow import Workflow, dotted
from tokengraft.pipeline.evaluate.metrics import (
    MEASURES,
    Figures,
    Measure,
    Metrics,
    direction_check,
    direction_measures,
    is_task,
    main_measure,
    other_texts,
    quality_lost,
    tokens_saved,
)
from tokengraft.pipeline.system.files import Json

_MAX_DISAGREEMENT, _MAX_FORGETTING = 0.05, 0.25
_MAX_CHRF_LOST, _LEAST_CHRF_TO_SOURCE, _MAX_UNKNOWN = 0.02, 80.0, 0.001
_MIN_SAVED, _MIN_SAVED_IF_SMALLER, _MIN_SHOWN = 0.05, -0.1, 0.5
_UNKNOWN_PASSAGES, _ROUNDING = 0.05, 1e-3
_COPIES, _DEARER_ECHO, _ECHO_SLACK = 0.75, 1.25, 0.1
"""A model copies if a repeated line costs it less than the first share of what fresh text does."""
# In standard errors: how far past its limit a sampled figure surely fails, and how far within it likely passes.
_SURELY_FAILS, _LIKELY_PASSES = 2.0, 1.0
_MOST_RISE = {"repetition": 0.15, "broken_utf8": 0.15, "drift": 0.25}
_LESS_PLAUSIBLE = 0.5
_GREEDY_RATES = {
    "copied": {"copies"},
    "chat.old.stopped": {"chat.old"},
    "chat.new.stopped": {"chat.new"},
    "chat.old.followed": {"chat.old"},
    "chat.new.followed": {"chat.new"},
    "json": {"chat.old", "chat.new"},
    "tool_calls": {"tool_calls"},
}
"""Each with the kinds of sample that it rests on."""


@dataclass(frozen=True)
class Check:
    name: str
    measure: Measure
    figure: float | None = None
    """None if the run did not measure it. Then it neither passes nor fails."""
    limit: float | None = None
    cause: str | None = None
    """It may name local paths, so it is not for a model card."""

    @property
    def title(self) -> str:
        return self.measure.title

    @property
    def bound(self) -> str:
        return "at least" if self.measure.better == "higher" else "at most"

    @property
    def margin(self) -> float | None:
        if self.figure is None or self.limit is None:
            return None
        return self.limit - self.figure if self.bound == "at most" else self.figure - self.limit

    @property
    def passed(self) -> bool | None:
        return None if self.margin is None else self.margin >= 0

    @property
    def cells(self) -> list[str]:
        if self.passed is None:
            return [self.name, self.title, "", "", "not measured"]
        figure, limit = map(self.measure.shown, (self.figure, self.limit))
        return [self.name, self.title, figure, f"{self.bound} {limit}", "pass" if self.passed else "FAIL"]

    def __str__(self) -> str:
        return "{1}: {2}, where {3} passes".format(*self.cells)


def check_run(
    metrics: Metrics, workflow: Workflow, max_loss: float | None = None, min_saved: float | None = None
) -> list[Check]:
    """Each text is checked alone, so that a gain on one cannot hide the ruin of another."""
    max_loss = workflow.tokenizer.max_loss if max_loss is None else max_loss
    least = _least_saving(metrics, workflow) if min_saved is None else min_saved
    source, result, checks = metrics["source"], metrics["trained"], []
    if "directions" in source:
        saving = Check("saving", MEASURES["tokens_saved"], tokens_saved(metrics), least)
        return [*_translation(metrics, max_loss), saving, *_round_trips(metrics.get("round_trip"))]
    for text in dict.fromkeys(["", *other_texts(result), "retain"]):
        name = {"retain": "retention", "beyond": "beyond"}.get(text, "loss")
        checks.append(_loss(name, metrics, text, _MAX_FORGETTING if text == "retain" else max_loss))
        if (is_language := text.startswith("languages.")) or text in ("", "inside"):
            # A language may be listed only to be kept, so unless asked to, it need not get shorter.
            limit = min(0.0, least) if is_language and min_saved is None else least
            checks.append(Check("saving", MEASURES["tokens_saved"].on(text), tokens_saved(metrics, text), limit))
    if source.get("echo") is not None:
        checks.append(Check("copying", MEASURES["echo"], result["echo"], _most_echo(metrics)))
        rise = result.get("answering_change")
        checks.append(Check("answering", MEASURES["answering_change"], rise, _most_answering_rise(metrics, max_loss)))
        generated = check_generation(source.get("generation", {}), result.get("generation", {}))
        checks += generated or [Check("generation", Measure("generation", "generated text"))]
    return [*checks, *_round_trips(metrics.get("round_trip"))]


def check_generation(source: Figures, result: Figures) -> list[Check]:
    """These are the models' `generation` scores."""
    return [check for check, _ in _generation(source, result)]


def undecided_samples(source: Figures, result: Figures) -> set[str]:
    """The kinds of sample, such as `copies`, of which more could still turn a check."""
    return {kind for _, kinds in _generation(source, result) for kind in kinds}


def failures(checks: Sequence[Check]) -> list[Check]:
    return [one for one in checks if one.passed is False]


def outcome(checks: Sequence[Check]) -> str:
    failed, measured = failures(checks), sum(one.passed is not None for one in checks)
    if failed:
        return f"Fails {len(failed)} of {measured} checks: {', '.join(dict.fromkeys(one.name for one in failed))}."
    return f"Passes all {measured} checks{'' if measured == len(checks) else ' that were measured'}."


def describe_checks(checks: Sequence[Check]) -> Json:
    """As every command's JSON gives them."""
    fields = ("name", "title", "figure", "bound", "limit", "passed")
    listed = [{key: getattr(one, key) for key in fields} for one in checks]
    failed = [f"{one} ({one.cause})" if one.cause else str(one) for one in failures(checks)]
    return {"passed": not failed, "verdict": outcome(checks), "failed": failed, "checks": listed}


def _loss(name: str, metrics: Metrics, text: str, most: float | None) -> Check:
    # Greedy outputs part ways at any one token, so a decoder is judged by the text that they share.
    main = MEASURES["agreement.text_overlap"] if metrics.get("kind") == "seq2seq" else main_measure(metrics)
    figure = main.on(text).of(metrics["trained"])
    if is_task(metrics):
        return Check(name, main.on(text), figure, 1 - (_MAX_DISAGREEMENT if most is None else most))
    lost = None if figure is None else quality_lost(metrics, text)
    return Check(name, MEASURES["quality_lost"].on(text), lost, DEFAULT_MAX_LOSS if most is None else most)


def _translation(metrics: Metrics, max_loss: float | None) -> Iterator[Check]:
    """A new direction must beat the source, and text of its language that translates something else."""
    source, result, directions = metrics["source"], metrics["trained"], direction_measures(metrics["source"])
    for measure, own in directions:
        name = direction_check(source, own)
        if own["chrf"] is None or (own["is_new"] and not own["has_references"]):
            yield Check(name, measure)
        elif own["is_new"]:
            yield Check(name, measure, measure.of(result), max(own["chrf"], own["chance_chrf"]))
        else:
            kept = (1 - (_MAX_CHRF_LOST if max_loss is None else max_loss)) * own["chrf"]
            yield Check(name, measure, measure.of(result), kept if own["has_references"] else _LEAST_CHRF_TO_SOURCE)
    for language in source["unknown"]:
        measure = MEASURES["unknown_share"].on(f"unknown.{language}")
        before = 0 if source["new_language"] == language else measure.of(source)
        yield Check("unknown", measure, measure.of(result), before + _MAX_UNKNOWN)


def _least_saving(metrics: Metrics, workflow: Workflow) -> float:
    """Fewer tokens are not what every run is for."""
    tokenizer = workflow.tokenizer
    if tokenizer.mode in ("prune", "adopt") or metrics["trained"]["parameters"] < metrics["source"]["parameters"]:
        return _MIN_SAVED_IF_SMALLER
    return 0.0 if tokenizer.only_listed or workflow.translation.like else _MIN_SAVED


def _most_echo(metrics: Metrics) -> float | None:
    """Above this cost of a repeated line, copying is lost. None if the source hardly copies."""
    source = metrics["source"]
    if source["echo"] >= _COPIES * source["bits_per_byte"]:
        return None
    return max(_DEARER_ECHO * source["echo"] + _ECHO_SLACK, _COPIES * metrics["trained"]["bits_per_byte"])


def _most_answering_rise(metrics: Metrics, max_loss: float | None) -> float | None:
    """None if the passage saves the source so little that a model which never read it would pass."""
    source, result = metrics["source"], metrics["trained"]
    rise, interval = result.get("answering_change"), result.get("answering_change_interval")
    if rise is None or not interval or (source.get("answering_gain") or 0) <= DEARER_ANSWERS * source["bits_per_byte"]:
        return None
    # On few passages, a rise whose interval still reaches zero is no evidence.
    return max(max(DEARER_ANSWERS, max_loss or 0) * source["bits_per_byte"], rise - interval[0])


def _generation(source: Figures, result: Figures) -> Iterator[tuple[Check, set[str]]]:
    """Each check, and the kinds of sample that it rests on if they do not settle it yet."""
    if not (source and result):
        return
    source, result = dotted(source), dotted(result)
    limits = {key: source.get(f"{key}_floor", source[f"{key}_interval"][0]) for key in _GREEDY_RATES if key in source}
    limits["saving_shown"] = _MIN_SHOWN
    limits |= {key: min(1.0, source[key] + rise) for key, rise in _MOST_RISE.items()}
    limits["source_bits_per_byte"] = (1 + _LESS_PLAUSIBLE) * source["source_bits_per_byte"]
    for key in (key for key in limits if result.get(key) is not None):
        name = "copying" if key == "copied" else "generation"
        check = Check(name, MEASURES[f"generation.{key}"], result[key], limits[key])
        intervals = filter(None, (own.get(f"{key}_interval") for own in (source, result)))
        error = sum(((high - low) / 4) ** 2 for low, high in intervals) ** 0.5
        passes = 0 if key in _GREEDY_RATES else _LIKELY_PASSES  # a greedy rate's limit is a confidence bound already
        is_open = check.margin is not None and -_SURELY_FAILS * error < check.margin < passes * error
        yield check, _GREEDY_RATES.get(key, {"continuations"}) if is_open else set()


def _round_trips(found: Figures | None) -> Iterator[Check]:
    if not found:
        yield from (Check(name, Measure("round_trip", "the round trip")) for name in ("tokenizer", "export"))
        return
    # A tokenizer without bytes has an unknown token for rare characters.
    limit = 0.0 if found["reads_bytes"] else _UNKNOWN_PASSAGES
    yield Check("tokenizer", MEASURES["round_trip.changed_passages"], found["changed_passages"], limit)
    if problem := found.get("export_problem"):
        yield Check("export", MEASURES["round_trip.export_problem"], 1, 0, cause=problem)
        return
    yield Check("export", MEASURES["round_trip.other_ids"], found["other_ids"], 0.0)
    yield Check("export", MEASURES["round_trip.output_difference"], found["output_difference"], _ROUNDING)
