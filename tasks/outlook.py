"""Before the long work: what a run will do, and what it should save and lose."""

from tokengraft.tasks.inputs import Inputs
from tokengraft.tasks.plan import Plan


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
    modes = usable_modes(settings.modes, vocabulary, None, settings, "gguf" in inputs.workflow.export)
    if "extend" in modes and settings.size is None:
        saves = f" if new tokens save {WORTHWHILE_SAVING:.0%} of the corpus's, and otherwise prune"
        return f"extend{saves if 'prune' in modes else ''}, sized so that the result passes its checks"
    if "extend" in modes:
        return f"extend, because tokenizer.vocab_size is above the source's {len(vocabulary):,}"
    otherwise = "prune" if "prune" in modes else "none, unless you name one"
    if source.is_chat or source.is_task_model:
        return f"{otherwise}, because these settings rule out extend, and this model needs its own tokens"
    return f"replace if the model hardly knows the corpus's language, and otherwise {otherwise}"
