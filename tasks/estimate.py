"""What the steps that a run has yet to build will need."""

from functools import partial

from tokengraft.pipeline.corpus.paths import expand, sources_of
from tokengraft.pipeline.init.padding import embedding_rows
from tokengraft.pipeline.resources.check import check_resources
from tokengraft.pipeline.resources.duration import multiply_adds_per_second
from tokengraft.pipeline.resources.machine import Machine
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.tasks.inputs import Inputs
from tokengraft.tasks.plan import Plan
from tokengraft.tasks.step import Step

# `vocab_size: auto` learns about one token from so much text, and pruning keeps more than that.
_BYTES_PER_LEARNED_TOKEN = 1024
_FEWEST_LEARNED, _MOST_KEPT, _MOST_KEPT_SHARE = 1024, 60_000, 0.75


def estimate(plan: Plan, steps: list[Step], source_size: int, target_size: int | None, workers: int) -> Json:
    """Empty if no step needs the model's weights. Refuses a run that cannot fit."""
    inputs, workflow, init = plan.inputs, plan.inputs.workflow, plan.inputs.workflow.init
    work = {step.name if step.name == "generated" else step.stage for step in steps}
    if any(step.kind == "surprisal" for step in steps):
        work.add("generated")  # it too holds the model, and little else
    if not work & {"generated", "init", "train", "eval"}:
        return {}
    # Workers are forked, which a process that has used its threads or its GPU must not be.
    speed = multiply_adds_per_second(Runtime.choose(workflow.device, inputs.precision)) if workers == 1 else 0
    check = partial(
        check_resources,
        inputs.folder("model", "tokenizer"),
        workflow,
        outputs=plan.store.outputs,
        stages=work,
        machine=Machine.here(workflow.device, plan.store.outputs, speed),
        teacher_folder=inputs.folder("train.teacher", "tokenizer") if workflow.train.teacher else None,
        steps=[step.name for step in steps],
        text_bytes=(text_bytes := _text_bytes(inputs)),
        is_chat=inputs.pin("model").is_chat,
    )
    tokens = target_size or workflow.tokenizer.size or _likely_size(plan, source_size, text_bytes)
    rows = embedding_rows(init.embedding_rows or tokens, init)
    try:
        return check(rows)
    except InputError as error:
        check(min(tokens, rows))  # if that does not fit either, the padding is not the cause
        key = "pad_to_multiple" if rows > (init.embedding_rows or tokens) else "embedding_rows"
        raise InputError(f"{str(error).partition(';')[0]}; lower init.{key}, which makes {rows:,} rows.") from None


def _text_bytes(inputs: Inputs) -> float:
    """As stored. A dataset is taken to fill the tokenizer's sample."""
    workflow, total = inputs.workflow, 0.0
    for key, sources in sources_of(workflow.corpus).items():
        for one in sources if key.endswith(".train") else ():
            is_local = isinstance(one, str) and key not in inputs.missing
            total += (
                sum(path.stat().st_size for path in expand(str(one), key))
                if is_local
                else workflow.tokenizer.sample_mb * 1e6
            )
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
