"""What a run's artifacts hold, as JSON."""

from tokengraft.pipeline.errors import InputError
from tokengraft.pipeline.json_files import Json, read_json
from tokengraft.tasks.runs import Run
from tokengraft.tasks.stages.init import WEIGHTS
from tokengraft.tasks.step import check_stage
from tokengraft.tasks.store import Artifact


def finished(run: Run, stage: str) -> Artifact:
    check_stage(stage)
    if not (artifact := run.plan.artifact(run.plan.finals[stage])):
        raise InputError(f"Stage {stage} of {run.name} is not done; run `tokengraft rerun {run.name}`.")
    return artifact


def inspect_stage(run: Run, stage: str) -> Json:
    artifact = finished(run, stage)
    others = [step for step in run.plan.steps_of(stage) if step is not run.plan.finals[stage]]
    return {
        "folder": str(artifact.folder),
        "report": read_json(artifact.folder / "metrics.json") or artifact.report,
        "manifest": artifact.manifest,
        "steps": {step.name: str(found.folder) for step in others if (found := run.plan.artifact(step))},
    }


def inspect_token(run: Run, text: str) -> Json:
    """The target token that `text` spells, or each of the tokens that it splits into."""
    from tokengraft.pipeline.align.explain import explain_tokens
    from tokengraft.pipeline.align.links import load_links
    from tokengraft.pipeline.vocab.files import load_vocabulary

    if not text:
        raise InputError("--token is empty; give a token's text, with its leading space if it has one.")
    target = load_vocabulary(finished(run, "tokenizer").folder)
    signals = load_links(finished(run, "align").folder)
    initialized = run.plan.artifact(run.plan.finals["init"])
    weights = load_links(initialized.folder / WEIGHTS) if initialized else {}
    source = load_vocabulary(run.plan.inputs.folder("model", "tokenizer"))
    return {"text": text, "tokens": explain_tokens(text, source, target, signals, weights)}
