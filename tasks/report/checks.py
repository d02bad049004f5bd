"""The gate: each figure of a run against its limit. docs/evaluation.md gives the limits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tokengraft.pipeline.config.workflow import Workflow, dotted
from tokengraft.pipeline.evaluate.task_measures import TITLES, headline, is_task
from tokengraft.pipeline.system.json_files import Json
from tokengraft.tasks.report.findings import tokens_saved
from tokengraft.tasks.report.verdict import echo_limit, quality_lost

_MAX_LOSS, _MAX_DISAGREEMENT, _MAX_FORGETTING = 0.1, 0.05, 0.25
_MIN_SAVED, _MIN_SAVED_IF_SMALLER, _MIN_SHOWN = 0.05, -0.1, 0.5
_MORE_REPETITION, _MORE_DRIFT, _MORE_BROKEN, _LESS_PLAUSIBLE = 0.15, 0.25, 0.15, 0.5
_UNKNOWN_PASSAGES, _ROUNDING = 0.05, 1e-3
_RATES = {
    "copied": ("copying", "numbers, names and code copied exactly"),
    "chat.old.stopped": ("generation", "replies that stop, in English"),
    "chat.new.stopped": ("generation", "replies that stop, in the corpus's language"),
    "chat.old.followed": ("generation", "instructions followed, in English"),
    "chat.new.followed": ("generation", "instructions followed, in the corpus's language"),
    "json": ("generation", "JSON as asked"),
    "tool_calls": ("generation", "tool calls that parse"),
}


@dataclass(frozen=True)
class Check:
    name: str
    title: str
    figure: float | None = None
    """None if the run did not measure it. Then it neither passes nor fails."""
    limit: float | None = None
    bound: str = "at most"
    form: str = ".1%"

    @property
    def passed(self) -> bool | None:
        if self.figure is None or self.limit is None:
            return None
        return self.figure <= self.limit if self.bound == "at most" else self.figure >= self.limit

    @property
    def cells(self) -> list[str]:
        if self.passed is None:
            return [self.name, self.title, "", "", "not measured"]
        limit = f"{self.bound} {self.limit:{self.form}}"
        return [self.name, self.title, f"{self.figure:{self.form}}", limit, "pass" if self.passed else "FAIL"]


def check_run(
    metrics: Json, workflow: Workflow, max_loss: float | None = None, min_saved: float | None = None
) -> list[Check]:
    max_loss = workflow.tokenizer.max_loss if max_loss is None else max_loss
    loss, retention = (_agreement if is_task(metrics) else _losses)(metrics, max_loss)
    least = _least_saving(metrics, workflow) if min_saved is None else min_saved
    checks = [loss, Check("saving", "tokens saved", tokens_saved(metrics), least, "at least"), retention]
    if beyond := metrics["trained"].get("beyond"):
        figure = beyond["agreement"][_task_measure(metrics)]
        checks.append(replace(loss, name="beyond", title=f"{loss.title}, beyond the corpus", figure=figure))
    if metrics["source"].get("echo") is not None:
        limit = echo_limit(metrics)
        checks.append(
            Check("copying", "bits per byte of a repeated line", metrics["trained"]["echo"], limit, form=".2f")
        )
        checks += _generation(*(dotted(metrics[name].get("generation", {})) for name in ("source", "trained")))
    return [*checks, *_round_trips(metrics.get("round_trip"))]


def outcome(checks: list[Check]) -> str:
    failed, measured = [one for one in checks if one.passed is False], sum(one.passed is not None for one in checks)
    if failed:
        return f"Fails {len(failed)} of {measured} checks: {', '.join(dict.fromkeys(one.name for one in failed))}."
    return f"Passes all {measured} checks{'' if measured == len(checks) else ' that were measured'}."


def _losses(metrics: Json, max_loss: float | None) -> tuple[Check, Check]:
    retained = {name: metrics[name].get("retain") for name in ("source", "trained")}
    forgotten = quality_lost(retained) if all(retained.values()) else None
    return (
        Check("loss", "rise in bits per byte", quality_lost(metrics), _MAX_LOSS if max_loss is None else max_loss),
        Check("retention", "rise in bits per byte on retained text", forgotten, _MAX_FORGETTING),
    )


def _task_measure(metrics: Json) -> str:
    """Greedy outputs part ways at any one token, so a decoder is judged by the text that they share."""
    return "text_overlap" if metrics["kind"] == "seq2seq" else headline(metrics)


def _agreement(metrics: Json, max_loss: float | None) -> tuple[Check, Check]:
    main = _task_measure(metrics)
    result, least = metrics["trained"], 1 - (_MAX_DISAGREEMENT if max_loss is None else max_loss)
    retained = result["retain"]["agreement"][main] if result["retain"] else None
    return (
        Check("loss", TITLES[main], result["agreement"][main], least, "at least", ".3f"),
        Check("retention", f"{TITLES[main]}, on retained text", retained, 1 - _MAX_FORGETTING, "at least", ".3f"),
    )


def _least_saving(metrics: Json, workflow: Workflow) -> float:
    """Fewer tokens are not what every run is for."""
    tokenizer = workflow.tokenizer
    if tokenizer.mode in ("prune", "adopt") or metrics["trained"]["parameters"] < metrics["source"]["parameters"]:
        return _MIN_SAVED_IF_SMALLER
    return 0.0 if tokenizer.only_listed else _MIN_SAVED


def _generation(source: Json, result: Json) -> Iterator[Check]:
    if not result:
        yield Check("generation", "what the model writes")
        return
    for key, (name, title) in _RATES.items():
        if key in source and key in result:
            yield Check(name, title, result[key], source[f"{key}_interval"][0], "at least", ".0%")
    if result["saving_shown"] is not None:
        yield Check(
            "generation", "the saving that shows in writing", result["saving_shown"], _MIN_SHOWN, "at least", ".0%"
        )
    for key, title, slack in (
        ("repetition", "written text that repeats", _MORE_REPETITION),
        ("broken_utf8", "texts with broken UTF-8", _MORE_BROKEN),
        ("drift", "texts that leave the language", _MORE_DRIFT),
    ):
        yield Check("generation", title, result[key], min(1.0, source[key] + slack), form=".0%")
    limit = (1 + _LESS_PLAUSIBLE) * source["source_bits_per_byte"]
    yield Check("generation", "the source's bits per written byte", result["source_bits_per_byte"], limit, form=".2f")


def _round_trips(found: Json | None) -> Iterator[Check]:
    if not found:
        yield from (Check(name, "the round trip") for name in ("tokenizer", "export"))
        return
    # A tokenizer without bytes has an unknown token for rare characters.
    limit = 0.0 if found["reads_bytes"] else _UNKNOWN_PASSAGES
    yield Check("tokenizer", "passages that do not come back from their ids", found["changed_passages"], limit)
    if problem := found.get("export_problem"):
        yield Check("export", f"errors: {problem}", 1, 0, form="d")
        return
    yield Check("export", "passages with other ids in AutoTokenizer", found["other_ids"], 0.0)
    yield Check("export", "change in the model's outputs", found["output_difference"], _ROUNDING)
