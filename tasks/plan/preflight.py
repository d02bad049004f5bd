"""Before any stage runs: every refusal, the quickest first, and what the run will need, save and lose."""

from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from tokengraft.pipeline.config.catalog import load_exporter
from tokengraft.pipeline.config.workflow import embedding_rows
from tokengraft.pipeline.corpus.paths import expand, sources_of
from tokengraft.pipeline.hub.model_config import check_read_only, folder_kind
from tokengraft.pipeline.resources.check import check_resources
from tokengraft.pipeline.resources.duration import multiply_adds_per_second
from tokengraft.pipeline.resources.machine import Machine
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json
from tokengraft.pipeline.system.runtime import Runtime
from tokengraft.tasks.plan.keys import Plan
from tokengraft.tasks.steps.evaluate import read_labelled
from tokengraft.tasks.steps.inputs import Inputs
from tokengraft.tasks.steps.step import Step
from tokengraft.tasks.steps.tokenizer import read_terms

if TYPE_CHECKING:
    from tokengraft.pipeline.vocab.vocabulary import Vocabulary

# What the steps that a run has yet to build will need.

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


# Before the long work: what a run will do, and what it should save and lose.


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
    training = f"train on {workflow.train.tokens:,} tokens" if workflow.train.tokens else "no training"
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


def _depends_on(inputs: Inputs) -> str:
    """What `auto` will choose, as far as that is known before the corpus is read."""
    from tokengraft.pipeline.tokenizer.plan import usable_modes
    from tokengraft.pipeline.tokenizer.statistics import WORTHWHILE_SAVING
    from tokengraft.pipeline.vocab.files import load_vocabulary

    settings, source = inputs.workflow.tokenizer, inputs.pin("model")
    vocabulary = load_vocabulary(inputs.folder("model", "tokenizer"))
    modes = usable_modes(settings.modes, vocabulary, None, settings, inputs.workflow.for_llama_cpp)
    if "extend" in modes and settings.size is None:
        saves = f" if new tokens save {WORTHWHILE_SAVING:.0%} of the corpus's, and otherwise prune"
        return f"extend{saves if 'prune' in modes else ''}, sized so that the result passes its checks"
    if "extend" in modes:
        return f"extend, because tokenizer.vocab_size is above the source's {len(vocabulary):,}"
    otherwise = "prune" if "prune" in modes else "none, unless you name one"
    if source.is_chat or source.is_task_model:
        return f"{otherwise}, because these settings rule out extend, and this model needs its own tokens"
    return f"replace if the model hardly knows the corpus's language, and otherwise {otherwise}"


# Every refusal that can be made before any stage runs, the quickest first.

_TRACKERS = ("tensorboard", "wandb", "mlflow", "aim", "comet_ml", "clearml", "dvclive", "swanlab", "trackio")


def preflight(plan: Plan, until: str | None, workers: int = 1) -> Json:
    """Returns the estimate of memory, disk and time, if the model's weights will be needed."""
    inputs, workflow, steps = plan.inputs, plan.inputs.workflow, plan.unbuilt(until)
    if inputs.missing or not steps:
        refuse_missing(plan, until)
        return {}

    from tokengraft.pipeline.tokenizer.adopt import with_needed_markers
    from tokengraft.pipeline.tokenizer.plan import usable_modes
    from tokengraft.pipeline.vocab.files import load_vocabulary, read_vocabulary

    _check_settings(inputs)
    read_terms(workflow)
    load = cache(load_vocabulary)
    source = inputs.folder("model", "tokenizer")
    adopted = load(inputs.folder("tokenizer.from", "tokenizer")) if workflow.tokenizer.origin else None
    modes = [workflow.tokenizer.mode] if plan.is_decided else workflow.tokenizer.modes
    usable_modes(modes, read_vocabulary(source), adopted, workflow.tokenizer, workflow.for_llama_cpp)
    adopted = adopted and with_needed_markers(load(source), adopted, source)
    target = adopted or (load(built.folder) if (built := plan.result("tokenizer")) else None)
    _check_target(inputs, target, load(inputs.folder("train.from", "tokenizer")) if workflow.train.origin else None)
    if all(step.stage == "corpus" for step in steps):
        return {}

    from tokengraft.pipeline.checkpoint.architecture import position_shift, skeleton
    from tokengraft.pipeline.checkpoint.layout import check_model
    from tokengraft.pipeline.evaluate.harness import check_harness
    from tokengraft.pipeline.system.runtime import Runtime

    check_model(source)
    if workflow.tokenizer.read_only:
        _check_read_only(inputs, source)
    if "hypernetwork" in inputs.methods:
        from tokengraft.pipeline.experimental.stored_hypernetwork import StoredHypernetwork

        StoredHypernetwork.load(Path(str(workflow.init.hypernetwork))).check_tokens(load(source))
    if any(step.kind == "score" for step in steps):
        read_labelled(workflow, source)
    if adopted:
        position_shift(skeleton(source), adopted.roles.get("pad"))
    for name in workflow.export:
        load_exporter(name, "check")(source, workflow)
    device = Runtime.choose(workflow.device, inputs.precision).device.type
    if workflow.train.processes > 1 and any(step.kind == "train" for step in steps):
        _check_processes(device, workers)
    if workflow.eval.tasks:
        check_harness(workflow.eval.tasks)
    return estimate(plan, steps, len(load(source)), len(target) if target else None, workers)


def preflight_hypernetwork(plan: Plan) -> None:
    from tokengraft.pipeline.checkpoint.layout import check_model
    from tokengraft.pipeline.system.runtime import Runtime

    inputs, workflow = plan.inputs, plan.inputs.workflow
    source = inputs.folder("model", "tokenizer")
    if folder_kind(source) == "seq2seq":
        raise InputError("There is no hypernetwork for an encoder-decoder; give it a tokenizer with `tokengraft run`.")
    _check_tracker(workflow.train.tracker)
    check_model(source)
    device = Runtime.choose(workflow.device, inputs.precision).device.type
    if workflow.train.processes > 1:
        _check_processes(device, 1)


def refuse_missing(plan: Plan, until: str | None) -> None:
    """Inputs that are gone matter only to a step that has yet to read them."""
    for step in plan.unbuilt(until):
        for key, problem in plan.inputs.missing.items():
            if {key, f"{key}.tokenizer"} & set(step.inputs):
                raise InputError(problem)


def _check_settings(inputs: Inputs) -> None:
    workflow, settings, is_causal = inputs.workflow, inputs.workflow.train, inputs.pin("model").is_causal
    if workflow.corpus.parallel:
        workflow.corpus.parallel.target_column(workflow.language)
    if not is_causal and (settings.teacher or settings.self_distillation):
        raise InputError(
            "Distillation by these keys needs a causal model; remove train.teacher and train.self_distillation."
        )
    if not is_causal and workflow.tokenizer.max_loss is not None:
        raise InputError(
            "Only a causal model can price merges; remove tokenizer.max_loss, and set tokenizer.vocab_size."
        )
    is_task = inputs.pin("model").is_task_model
    if is_task and workflow.eval.control:
        raise InputError(
            "This model is trained to match its source, so a control would learn nothing; remove eval.control."
        )
    if workflow.eval.labelled and not is_task:
        raise InputError("eval.labelled is for encoders, classifiers and encoder-decoders; use eval.tasks.")
    if not is_causal and workflow.eval.tasks:
        raise InputError("lm-eval's tasks need a causal language model; remove eval.tasks.")
    if settings.teacher and not inputs.pin("train.teacher").is_causal:
        raise InputError("train.teacher does not predict the next token from those before it; name a causal model.")
    if settings.origin and not settings.tokens:
        raise InputError("train.from does nothing with train.tokens 0; remove one of them.")
    if settings.tokens and settings.rows == "new" and workflow.tokenizer.mode == "prune":
        raise InputError("Pruning makes no new tokens to train; set train.rows to all, or train.tokens to 0.")
    _check_tracker(settings.tracker)


def _check_read_only(inputs: Inputs, source: Path) -> None:
    workflow, settings = inputs.workflow, inputs.workflow.train
    check_read_only(read_json(source / "config.json"), inputs.pin("model").is_causal)
    if workflow.eval.tasks:
        raise InputError("lm-eval would spell its answers in tokens that are never written; remove eval.tasks.")
    changes_writing = {
        "init.untie": not workflow.init.untie,
        "train.body": settings.body != "frozen",
        "train.rows": settings.rows == "all",
        "train.teacher": settings.teacher,
        "eval.control": workflow.eval.control,
    }
    if key := next((key for key, is_set in changes_writing.items() if is_set), None):
        raise InputError(f"With tokenizer.read_only only the new input rows change, so {key} cannot apply; remove it.")


def _check_tracker(tracker: str | None) -> None:
    if tracker and not (find_spec(tracker) and tracker in _TRACKERS):
        raise InputError(f"train.tracker is {tracker}; install it, and use one of {', '.join(_TRACKERS)}.")


def _check_processes(device: str, workers: int) -> None:
    if device == "mps":  # each process would train alone, and all write one folder
        raise InputError("Processes cannot train together on mps; set train.processes to 1.")
    if device == "cuda" and workers > 1:
        raise InputError("With --workers each step gets one GPU; drop it, or set train.processes to 1.")


def _check_target(inputs: Inputs, target: "Vocabulary | None", earlier: "Vocabulary | None") -> None:
    """Against the new tokenizer if it is adopted or already built, and otherwise against the size asked for.

    `earlier` is that of train.from, which must be the same.
    """
    from tokengraft.pipeline.vocab.shared import check_same_vocabulary

    workflow = inputs.workflow
    if target is None:
        if size := workflow.tokenizer.size:
            embedding_rows(size, workflow.init)
            # A small corpus may give fewer tokens than were asked for, but never more.
            if (theirs := len(earlier or ())) > size:
                raise InputError(
                    f"train.from has {theirs} tokens, but tokenizer.vocab_size is {size}; make them equal."
                )
        return
    embedding_rows(len(target), workflow.init)
    for token in workflow.init.overrides:
        from tokengraft.pipeline.init.apply import overridden_id

        overridden_id(target, token)
    if earlier:
        check_same_vocabulary(target, earlier, "train.from")
    if workflow.tokenizer.origin and inputs.pin("model").is_masked and "mask" not in target.roles:
        raise InputError("A masked model needs a mask token, and tokenizer.from has none; adopt another tokenizer.")
