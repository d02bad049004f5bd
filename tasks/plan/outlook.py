"""Before the long work: what a run will do, what it will need, and what it should save and lose."""

from functools import partial
from typing import TYPE_CHECKING

from tokengraft.pipeline.config.workflow import embedding_rows
from tokengraft.pipeline.corpus.paths import expand, sources_of
from tokengraft.pipeline.system.errors import InputError
from tokengraft.tasks.plan.choices import choose_budget
from tokengraft.tasks.plan.keys import Plan
from tokengraft.tasks.steps.inputs import Inputs
from tokengraft.tasks.steps.step import Step

if TYPE_CHECKING:
    from tokengraft.pipeline.resources.check import Estimate

# `vocab_size: auto` learns about one token from so much text, and pruning keeps more than that.
_BYTES_PER_LEARNED_TOKEN = 1024
_BYTES_PER_TOKEN = 4
_FEWEST_LEARNED, _MOST_KEPT, _MOST_KEPT_SHARE = 1024, 60_000, 0.75


def estimate(
    plan: Plan, steps: list[Step], source_size: int, target_size: int | None, workers: int
) -> "Estimate | None":
    """None if no step needs the model's weights. Refuses a run that cannot fit."""
    inputs, workflow, init = plan.inputs, plan.inputs.workflow, plan.inputs.workflow.init
    work = {step.name if step.name == "generated" else step.stage for step in steps}
    if any(step.kind in ("surprisal", "translated") for step in steps):
        work.add("generated")  # it too holds the model, and little else
    if not work & {"generated", "init", "train", "eval"}:
        return None
    from tokengraft.pipeline.resources.check import check_resources
    from tokengraft.pipeline.resources.estimate import Machine, multiply_adds_per_second
    from tokengraft.pipeline.system.runtime import Runtime

    # Workers share the machine, so its speed would not be theirs, and measuring it would take up one of their GPUs.
    speed = multiply_adds_per_second(Runtime.choose(workflow.device, inputs.precision)) if workers == 1 else 0
    text_bytes = _text_bytes(inputs)
    tokens = target_size or workflow.tokenizer.size or _likely_size(plan, source_size, text_bytes)
    if workflow.train.budget is None and (speed or not workflow.train.minutes):
        new = max(0, tokens - source_size) if workflow.tokenizer.mode == "extend" else tokens
        workflow = workflow.with_tokens(choose_budget(plan, tokens, new, text_bytes / _BYTES_PER_TOKEN).tokens)
    check = partial(
        check_resources,
        inputs.folder("model", "tokenizer"),
        workflow,
        outputs=plan.store.outputs,
        stages=work,
        machine=Machine.here(workflow.device, plan.store.outputs, speed),
        teacher_folder=inputs.folder("train.teacher", "tokenizer") if workflow.train.teacher else None,
        steps=[step.name for step in steps],
        text_bytes=text_bytes,
        is_chat=inputs.pin("model").is_chat,
    )
    rows = embedding_rows(init.embedding_rows or tokens, init)
    try:
        return check(rows)
    except InputError as error:
        check(min(tokens, rows))  # if that does not fit either, the padding is not the cause
        key = "pad_to_multiple" if rows > (init.embedding_rows or tokens) else "embedding_rows"
        raise InputError(
            f"{str(error).partition(';')[0]}; lower init.{key}, which makes {rows:,} embeddings."
        ) from None


def describe_outlook(plan: Plan) -> list[str]:
    inputs, mode = plan.inputs, plan.inputs.workflow.tokenizer.mode
    if not plan.is_decided:
        return [f"Mode: {_depends_on(inputs)}."]
    if not (plan.forecast and (found := plan.artifact(plan.forecast)) and mode in found.report["modes"]):
        reason = "this run began in it" if inputs.keeps_mode else "the other tokenizer keys work in no other"
        return [f"Mode: {mode}, because {reason}."] if inputs.is_auto else []

    report, workflow, trial = found.report, inputs.workflow, found.report["modes"][mode]
    reason = report["reason"] if report["best"] == mode else "this run began in it"
    lines = [f"Mode: {mode}, because {reason}."] if inputs.is_auto else []
    budget = workflow.train.budget
    training = "train" if budget is None else f"train on {budget:,} tokens" if budget else "no training"
    lines.append(
        f"Plan: {mode} the {report['source_size']:,} tokens, to about {trial['vocab_size']:,}; "
        f"initialize with {workflow.init.method}; {training}."
    )
    expected = f"Expect: about {abs(trial['saved']):.0%} {'fewer' if trial['saved'] >= 0 else 'more'} tokens"
    if (loss := trial["loss"]) is not None:
        expected += (
            f", and roughly {abs(loss):.0%} {'more' if loss >= 0 else 'fewer'} bits per byte with default training"
        )
    lines.append(f"{expected}.")
    return lines + [f"Note: {note}" for note in found.manifest["notes"]]


def describe_budget(plan: Plan) -> list[str]:
    """Nothing where the workflow sets it."""
    settings, reason = plan.inputs.workflow.train, plan.inputs.budget_reason
    if settings.budget is None:
        rule = f"{settings.minutes:g} min on this device" if settings.minutes else "the model, device and corpus"
        return [f"Budget: sized to {rule}, once the tokenizer is made."]
    more = (
        " If the loss ends near its limit, twice as many follow." if plan.validation and plan.inputs.may_double else ""
    )
    return [f"Budget: {settings.tokens:,} tokens of training, because {reason}.{more}"] if reason else []


def _depends_on(inputs: Inputs) -> str:
    from tokengraft.pipeline.corpus.folder import CorpusSample
    from tokengraft.pipeline.tokenizer.modes import describe_choice
    from tokengraft.pipeline.tokenizer.request import Request

    workflow, folder = inputs.workflow, inputs.folder("model", "tokenizer")
    return describe_choice(Request.of(folder, CorpusSample(), workflow.tokenizer, for_gguf=workflow.for_llama_cpp))


def _text_bytes(inputs: Inputs) -> float:
    """As stored. A dataset is taken to fill the tokenizer's sample."""
    workflow, total = inputs.workflow, 0.0
    if inputs.translates and (pairs := workflow.corpus.parallel) and "corpus.parallel" not in inputs.missing:
        total += sum(path.stat().st_size for path in expand(pairs.path, "corpus.parallel"))
    for key, sources in sources_of(workflow.corpus).items():
        for source in sources if key.endswith(".train") else ():
            if isinstance(source, str) and key not in inputs.missing:
                total += sum(path.stat().st_size for path in expand(source, key))
            else:
                total += workflow.tokenizer.sample_mb * 1e6
    return min(total, workflow.corpus.max_mb * 1e6) if workflow.corpus.max_mb else total


def _likely_size(plan: Plan, source_size: int, text_bytes: float) -> int:
    settings, forecast = plan.inputs.workflow.tokenizer, plan.forecast and plan.artifact(plan.forecast)
    if forecast and (trial := forecast.report["modes"].get(settings.mode)):
        return trial["vocab_size"]
    learned = max(_FEWEST_LEARNED, min(text_bytes, settings.sample_mb * 1e6) / _BYTES_PER_LEARNED_TOKEN)
    if settings.mode == "extend":
        return source_size + (0 if settings.keep_size else round(learned))
    if settings.mode == "prune":
        return round(min(source_size * _MOST_KEPT_SHARE, _MOST_KEPT))
    return round(min(source_size, learned))
