"""Before any stage runs: every refusal that can be made, the quickest first."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from tokengraft.pipeline.config.catalog import load_exporter
from tokengraft.pipeline.config.stages import TrainSettings
from tokengraft.pipeline.config.workflow import embedding_rows
from tokengraft.pipeline.hub.model_config import check_read_only, folder_kind
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import read_json
from tokengraft.tasks.plan.keys import Plan
from tokengraft.tasks.plan.outlook import estimate
from tokengraft.tasks.steps.evaluate import read_labelled
from tokengraft.tasks.steps.inputs import Inputs
from tokengraft.tasks.steps.tokenizer import read_terms
from tokengraft.tasks.steps.translation import check_translation

if TYPE_CHECKING:
    from tokengraft.pipeline.resources.check import Estimate
    from tokengraft.pipeline.vocab.vocabulary import Vocabulary

_TRACKERS = ("tensorboard", "wandb", "mlflow", "aim", "comet_ml", "clearml", "dvclive", "swanlab", "trackio")


def preflight(plan: Plan, until: str | None, workers: int = 1) -> "Estimate | None":
    """Returns the estimate of memory, disk and time, if the model's weights will be needed."""
    inputs, workflow, steps = plan.inputs, plan.inputs.workflow, plan.unbuilt(until)
    if inputs.missing or not steps:
        refuse_missing(plan, until)
        return None

    from tokengraft.pipeline.tokenizer.adopt import with_needed_markers
    from tokengraft.pipeline.tokenizer.modes import usable_modes
    from tokengraft.pipeline.vocab.files import load_vocabulary, read_vocabulary

    _check_settings(inputs)
    read_terms(workflow)
    load = cache(load_vocabulary)
    source = inputs.folder("model", "tokenizer")
    if inputs.translates:
        check_translation(inputs, source)
    adopted = load(inputs.folder("tokenizer.from", "tokenizer")) if workflow.tokenizer.origin else None
    modes = [workflow.tokenizer.mode] if plan.is_decided else workflow.tokenizer.modes
    usable_modes(modes, read_vocabulary(source), adopted, workflow.tokenizer, workflow.for_llama_cpp)
    adopted = adopted and with_needed_markers(load(source), adopted, source)
    target = adopted or (load(built.folder) if (built := plan.result("tokenizer")) else None)
    _check_target(inputs, target, load(inputs.folder("train.from", "tokenizer")) if workflow.train.origin else None)
    if all(step.stage == "corpus" for step in steps):
        return None

    from tokengraft.pipeline.checkpoint.architecture import position_shift, skeleton
    from tokengraft.pipeline.checkpoint.layout import check_model
    from tokengraft.pipeline.evaluate.harness import check_harness
    from tokengraft.pipeline.model.blocks import blocks_of
    from tokengraft.pipeline.system.runtime import Runtime

    check_model(source)
    if workflow.train.blocks:
        _check_blocks(inputs.training, len(blocks_of(skeleton(source))))
    if workflow.tokenizer.read_only:
        _check_read_only(inputs, source)
    if workflow.tokenizer.plans_for_speed:
        _check_serving(inputs)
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
            "Only a causal model can say what a merge costs; remove tokenizer.max_loss, and set tokenizer.vocab_size."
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


def _check_blocks(settings: TrainSettings, count: int) -> None:
    if settings.body == "frozen":
        raise InputError("train.blocks does nothing while the backbone is frozen; set train.body to lora or full.")
    if beyond := [number for number in settings.blocks or () if not -count <= number < count]:
        raise InputError(
            f"train.blocks has {beyond[0]}, but the model has {count}; use 0 to {count - 1}, or -1 for the last."
        )


def _check_read_only(inputs: Inputs, source: Path) -> None:
    workflow, settings = inputs.workflow, inputs.workflow.train
    check_read_only(read_json(source / "config.json"), inputs.pin("model").is_causal)
    if workflow.eval.tasks:
        raise InputError("lm-eval would spell its answers in tokens that are never generated; remove eval.tasks.")
    changes_writing = {
        "init.untie": not workflow.init.untie,
        "train.rows": settings.rows == "all",
        "train.teacher": settings.teacher,
        "eval.control": workflow.eval.control,
    }
    if key := next((key for key, is_set in changes_writing.items() if is_set), None):
        raise InputError(
            f"With tokenizer.read_only the old embeddings and the LM head stay, so {key} cannot apply; remove it."
        )


def _check_serving(inputs: Inputs) -> None:
    workflow, settings = inputs.workflow, inputs.workflow.train
    if not inputs.pin("model").is_causal:
        raise InputError("tokenizer.reading_share is for a causal model, which generates text; run prune or extend.")
    if workflow.eval.tasks:
        raise InputError("lm-eval would spell its answers in tokens that are never generated; remove eval.tasks.")
    others = {"rows": settings.rows == "all", "teacher": settings.teacher, "read_tokens": settings.read_tokens == 0}
    if key := next((key for key, is_set in others.items() if is_set), None):
        raise InputError(f"Only the source can teach read-only tokens, and keep them silent; remove train.{key}.")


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
            if (trained := len(earlier or ())) > size:
                raise InputError(
                    f"train.from has {trained} tokens, but tokenizer.vocab_size is {size}; make them equal."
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
