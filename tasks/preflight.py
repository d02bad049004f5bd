"""Every refusal that can be made before any stage runs, the quickest first."""

from importlib.util import find_spec

from tokengraft.pipeline.errors import InputError
from tokengraft.pipeline.json_files import Json
from tokengraft.tasks.inputs import Inputs
from tokengraft.tasks.plan import Plan

_LIKELY_SIZE = 32768
"""Of a vocabulary whose size is yet to be chosen."""
_TRACKERS = ("tensorboard", "wandb", "mlflow", "aim", "comet_ml", "clearml", "dvclive", "swanlab", "trackio")


def preflight(plan: Plan, until: str | None) -> Json:
    """Returns the estimate of memory and disk, if the model's weights will be needed."""
    from tokengraft.pipeline.tokenizer.plan import check_tokenizer_plan

    inputs, workflow = plan.inputs, plan.inputs.workflow
    due = {step.stage for step in plan.goals(until) if not plan.artifact(step)}
    if inputs.missing and due:
        _refuse_missing(plan, until)
        return {}
    source = inputs.folder("model", "tokenizer")
    adopted = inputs.folder("tokenizer.from", "tokenizer") if workflow.tokenizer.origin else None
    check_tokenizer_plan(source, adopted, workflow)
    _check_training(inputs)
    if due <= {"corpus"}:
        return {}

    from tokengraft.pipeline.checkpoint.layout import check_model
    from tokengraft.pipeline.evaluate.harness import check_harness
    from tokengraft.pipeline.export.formats import check_exportable
    from tokengraft.pipeline.resources import check_resources
    from tokengraft.pipeline.runtime import Runtime
    from tokengraft.pipeline.vocab.files import load_vocabulary

    check_model(source)
    check_exportable(source, [*workflow.export])
    Runtime.choose(workflow.device, inputs.precision)
    if workflow.eval.tasks:
        check_harness(workflow.eval.tasks)
    if not due & {"init", "train", "eval"}:
        return {}
    rows = len(load_vocabulary(adopted or source))
    rows = workflow.tokenizer.size or (min(rows, _LIKELY_SIZE) if workflow.tokenizer.mode == "replace" else rows)
    rows = workflow.init.embedding_rows or rows
    teacher = inputs.folder("train.teacher", "tokenizer") if workflow.train.teacher else None
    return check_resources(source, workflow, rows, plan.store.outputs, due, teacher_folder=teacher)


def _refuse_missing(plan: Plan, until: str | None) -> None:
    """Inputs that are gone matter only to a step that has yet to read them."""
    for step in plan.goals(until):
        for key, problem in plan.inputs.missing.items():
            if not plan.artifact(step) and {key, f"{key}.tokenizer"} & set(step.inputs):
                raise InputError(problem)


def _check_training(inputs: Inputs) -> None:
    from tokengraft.pipeline.vocab.files import load_vocabulary
    from tokengraft.pipeline.vocab.same import check_same_vocabulary

    workflow, settings = inputs.workflow, inputs.workflow.train
    if not inputs.pin("model").is_causal and (settings.teacher or settings.self_distillation):
        raise InputError("Distillation needs a causal model; remove train.teacher and train.self_distillation.")
    adopts_for_masked = inputs.pin("model").is_masked and workflow.tokenizer.origin
    if adopts_for_masked and "mask" not in load_vocabulary(inputs.folder("tokenizer.from", "tokenizer")).roles:
        raise InputError("A masked model needs a mask token, and tokenizer.from has none; adopt another tokenizer.")
    if settings.teacher:
        if workflow.tokenizer.mode != "adopt":
            raise InputError(
                "train.teacher needs the student to have the teacher's vocabulary; "
                f"set tokenizer.mode to adopt and tokenizer.from to {settings.teacher}."
            )
        student, teacher = (
            load_vocabulary(inputs.folder(key, "tokenizer")) for key in ("tokenizer.from", "train.teacher")
        )
        check_same_vocabulary(student, teacher, "train.teacher")
    if settings.tracker and not (find_spec(settings.tracker) and settings.tracker in _TRACKERS):
        raise InputError(f"train.tracker is {settings.tracker}; install it, and use one of {', '.join(_TRACKERS)}.")
