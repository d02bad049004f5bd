"""The one judge: each figure of a run against its limit. docs/evaluation.md gives the limits.

`run`, `check`, `eval`, the report and the model card all say what these say.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tokengraft.pipeline.config.workflow import Workflow, dotted
from tokengraft.pipeline.evaluate.measures import TITLES, headline, is_task
from tokengraft.pipeline.system.files import Json

_MAX_LOSS, _MAX_DISAGREEMENT, _MAX_FORGETTING = 0.1, 0.05, 0.25
_MIN_SAVED, _MIN_SAVED_IF_SMALLER, _MIN_SHOWN = 0.05, -0.1, 0.5
_MORE_REPETITION, _MORE_DRIFT, _MORE_BROKEN, _LESS_PLAUSIBLE = 0.15, 0.25, 0.15, 0.5
_UNKNOWN_PASSAGES, _ROUNDING = 0.05, 1e-3
_COPIES, _DEARER_ECHO, _ECHO_SLACK = 0.75, 1.25, 0.1
"""A model copies if a repeated line costs it less than the first share of what fresh text does."""
# In standard errors: how far past its limit a sampled figure surely fails, and how far within it likely passes.
_SURELY_FAILS, _LIKELY_PASSES = 2.0, 1.0
_RATES = {
    "copied": ("copying", "numbers, names and code copied exactly", "copies"),
    "chat.old.stopped": ("generation", "replies that stop, in English", "chat.old"),
    "chat.new.stopped": ("generation", "replies that stop, in the corpus's language", "chat.new"),
    "chat.old.followed": ("generation", "instructions followed, in English", "chat.old"),
    "chat.new.followed": ("generation", "instructions followed, in the corpus's language", "chat.new"),
    "json": ("generation", "JSON as asked", "chat.old chat.new"),
    "tool_calls": ("generation", "tool calls that parse", "tool_calls"),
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
    cause: str | None = None
    """It may name local paths, so it is not for a model card."""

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
        limit = f"{self.bound} {self.limit:{self.form}}"
        return [self.name, self.title, f"{self.figure:{self.form}}", limit, "pass" if self.passed else "FAIL"]

    def __str__(self) -> str:
        return "{1}: {2}, where {3} passes".format(*self.cells)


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


def quality_lost(metrics: Json) -> float:
    return metrics["trained"]["bits_per_byte"] / metrics["source"]["bits_per_byte"] - 1


def tokens_saved(metrics: Json) -> float:
    return 1 - metrics["source"]["bytes_per_token"] / metrics["trained"]["bytes_per_token"]


def check_run(
    metrics: Json, workflow: Workflow, max_loss: float | None = None, min_saved: float | None = None
) -> list[Check]:
    max_loss = workflow.tokenizer.max_loss if max_loss is None else max_loss
    least = _least_saving(metrics, workflow) if min_saved is None else min_saved
    source, result, checks = metrics["source"], metrics["trained"], []
    for where, pair, is_language in _texts(source, result):
        checks.append(_loss(metrics, pair, "loss", where, max_loss))
        # A language may be listed only to be kept, so unless asked to, it need not get shorter.
        floor = min(0.0, least) if is_language and min_saved is None else least
        checks.append(Check("saving", f"tokens saved{where}", tokens_saved(pair), floor, "at least"))
    if result.get("validation"):
        pair = {"source": source["validation"], "trained": result["validation"]}
        checks.append(_loss(metrics, pair, "loss", ", on validation text", max_loss))
    retained = {"source": source.get("retain"), "trained": result.get("retain")}
    checks.append(_loss(metrics, retained, "retention", ", on retained text", _MAX_FORGETTING))
    if result.get("beyond"):
        checks.append(_loss(metrics, {"trained": result["beyond"]}, "beyond", ", beyond the corpus", max_loss))
    if source.get("echo") is not None:
        checks.append(Check("copying", "bits per byte of a repeated line", result["echo"], _echo(metrics), form=".2f"))
        written = check_writing(source.get("generation", {}), result.get("generation", {}))
        checks += written or [Check("generation", "what the model writes")]
    return [*checks, *_round_trips(metrics.get("round_trip"))]


def _texts(source: Json, result: Json) -> Iterator[tuple[str, Json, bool]]:
    """Each is checked alone, so that a gain on one cannot hide the ruin of another."""
    yield "", {"source": source, "trained": result}, False
    if source.get("inside"):
        yield ", inside documents", {"source": source["inside"], "trained": result["inside"]}, False
    for name, own in source.get("languages", {}).items():
        yield f", in {name}", {"source": own, "trained": result["languages"][name]}, True


def _loss(metrics: Json, pair: Json, name: str, where: str, most: float | None) -> Check:
    if not is_task(metrics):
        lost = quality_lost(pair) if all(pair.values()) else None
        return Check(name, f"rise in bits per byte{where}", lost, _MAX_LOSS if most is None else most)
    # Greedy outputs part ways at any one token, so a decoder is judged by the text that they share.
    main = "text_overlap" if metrics["kind"] == "seq2seq" else headline(metrics)
    figure = pair["trained"]["agreement"][main] if pair["trained"] else None
    return Check(
        name, TITLES[main] + where, figure, 1 - (_MAX_DISAGREEMENT if most is None else most), "at least", ".3f"
    )


def _least_saving(metrics: Json, workflow: Workflow) -> float:
    """Fewer tokens are not what every run is for."""
    tokenizer = workflow.tokenizer
    if tokenizer.mode in ("prune", "adopt") or metrics["trained"]["parameters"] < metrics["source"]["parameters"]:
        return _MIN_SAVED_IF_SMALLER
    return 0.0 if tokenizer.only_listed else _MIN_SAVED


def _echo(metrics: Json) -> float | None:
    """Above this cost of a repeated line, copying is lost. None if the source hardly copies."""
    source = metrics["source"]
    if source["echo"] >= _COPIES * source["bits_per_byte"]:
        return None
    return max(_DEARER_ECHO * source["echo"] + _ECHO_SLACK, _COPIES * metrics["trained"]["bits_per_byte"])


def check_writing(source: Json, result: Json) -> list[Check]:
    """These are the models' `generation` scores."""
    return [check for check, _ in _generation(source, result)]


def undecided_samples(source: Json, result: Json) -> set[str]:
    """The kinds of sample, such as `copies`, of which more could still turn a check."""
    return {kind for _, kinds in _generation(source, result) for kind in kinds.split()}


def _generation(source: Json, result: Json) -> Iterator[tuple[Check, str]]:
    """Each check, and the kinds of sample that it rests on if they do not settle it yet."""
    source, result = dotted(source), dotted(result)

    def judged(check: Check, key: str, kinds: str, passes: float = _LIKELY_PASSES) -> tuple[Check, str]:
        intervals = filter(None, (own.get(f"{key}_interval") for own in (source, result)))
        error = sum(((high - low) / 4) ** 2 for low, high in intervals) ** 0.5
        is_open = check.margin is not None and -_SURELY_FAILS * error < check.margin < passes * error
        return check, kinds if is_open else ""

    for key, (name, title, kinds) in _RATES.items():
        if key in source and key in result:
            least = source.get(f"{key}_floor", source[f"{key}_interval"][0])
            yield judged(Check(name, title, result[key], least, "at least", ".0%"), key, kinds, passes=0)
    if not result:
        return
    if (shown := result["saving_shown"]) is not None:
        check = Check("generation", "the saving that shows in writing", shown, _MIN_SHOWN, "at least", ".0%")
        yield judged(check, "saving_shown", "continuations")
    for key, title, limit, form in (
        ("repetition", "written text that repeats", min(1.0, source["repetition"] + _MORE_REPETITION), ".0%"),
        ("broken_utf8", "texts with broken UTF-8", min(1.0, source["broken_utf8"] + _MORE_BROKEN), ".0%"),
        ("drift", "texts that leave the language", min(1.0, source["drift"] + _MORE_DRIFT), ".0%"),
        (
            "source_bits_per_byte",
            "the source's bits per written byte",
            (1 + _LESS_PLAUSIBLE) * source["source_bits_per_byte"],
            ".2f",
        ),
    ):
        yield judged(Check("generation", title, result[key], limit, form=form), key, "continuations")


def _round_trips(found: Json | None) -> Iterator[Check]:
    if not found:
        yield from (Check(name, "the round trip") for name in ("tokenizer", "export"))
        return
    # A tokenizer without bytes has an unknown token for rare characters.
    limit = 0.0 if found["reads_bytes"] else _UNKNOWN_PASSAGES
    yield Check("tokenizer", "passages that do not come back from their ids", found["changed_passages"], limit)
    if problem := found.get("export_problem"):
        yield Check("export", "errors in loading it", 1, 0, form="d", cause=problem)
        return
    yield Check("export", "passages with other ids in AutoTokenizer", found["other_ids"], 0.0)
    yield Check("export", "change in the model's outputs", found["output_difference"], _ROUNDING)
