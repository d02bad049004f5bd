"""`eval NAME FOLDER`: a run's evaluation, with another model in the place of its result. Nothing is stored."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from tokengraft.pipeline.hub.repository import fetch, pin_model, stored_pin
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.json_files import Json, read_json
from tokengraft.pipeline.system.kept import keeping
from tokengraft.tasks.inputs import Inputs
from tokengraft.tasks.invocation import Invocation
from tokengraft.tasks.plan import Plan
from tokengraft.tasks.records import Record
from tokengraft.tasks.source_copy import has_fingerprint
from tokengraft.tasks.stages import evaluate
from tokengraft.tasks.step import Job, Step


def score_folder(run: Record, reference: str, invocation: Invocation) -> Json:
    """As metrics.json, with the folder's scores under `trained`."""
    folder, inputs = _model_folder(run, reference), _recorded_inputs(run)
    plan = Plan(inputs, run.store, {})
    given = Step("given", "train", lambda job: {})
    final = evaluate.step(inputs, plan.text, plan.finals["tokenizer"], None, given)

    @cache
    def reads_folder(step: Step) -> bool:
        return step is given or any(reads_folder(need.step) for need in step.parents.values())

    def stored(step: Step) -> Path | None:
        """An earlier release may have measured otherwise, and then the source is scored again too."""
        if step.kind not in evaluate.KINDS:
            if not (found := run.artifact(step.name)) and step.kind != "start":
                raise InputError(f"{run.name} has no step {step.name}; finish it with {run.rerun()}.")
            return found.folder if found else None
        found = None if reads_folder(step) else run.artifact(step.name)
        is_current = found and found.manifest["ingredients"]["version"] == step.version
        return (
            found.folder if found and is_current and all(stored(need.step) for need in step.parents.values()) else None
        )

    @cache
    def made(step: Step) -> Path:
        if found := folder if step is given else stored(step):
            return found
        if "model" in step.inputs:
            _check_source(run)
        parents = {alias: made(need.step) for alias, need in step.parents.items()}
        (out := Path(scratch) / step.name.replace(":", "-")).mkdir()
        with invocation.show_step(run.name, step):
            step.build(Job(inputs, parents, out, out, out))
        return out

    with TemporaryDirectory(prefix="tokengraft-eval-") as scratch, keeping():
        return read_json(made(final) / "metrics.json")


def _recorded_inputs(run: Record) -> Inputs:
    recorded = run.content["inputs"]
    pins = {name: stored_pin(pin) for name, pin in recorded["pins"].items()}
    workflow = run.workflow.model_copy(update={"eval": run.workflow.eval.model_copy(update={"control": False})})
    return Inputs(workflow, recorded["precision"], recorded["scoring_precision"], pins, recorded["fingerprints"])


def _check_source(run: Record) -> None:
    pin, fingerprint = run.source_pin, run.content["inputs"]["fingerprints"]["model"]
    if not (pin.revision or has_fingerprint(run.store, Path(pin.reference), fingerprint, with_weights=True)):
        raise InputError(
            f"The folder is judged against the source, but {pin.reference} has changed or gone; restore it."
        )


def _model_folder(run: Record, reference: str) -> Path:
    path = Path(reference).expanduser()
    if (path / "adapter_config.json").exists() and not (path / "config.json").exists():
        raise InputError(f"{reference} holds only an adapter; merge it with `merge_and_unload()`, and save that model.")
    pin = pin_model(str(path) if path.is_dir() else reference, "FOLDER")
    pin.require_model("FOLDER")
    from tokengraft.pipeline.hub.model_config import folder_kind
    from tokengraft.pipeline.vocab.files import load_vocabulary

    folder, own = fetch(pin, "tokenizer"), run.finished("init").folder
    if (kind := folder_kind(folder)) != folder_kind(own):
        raise InputError(f"{reference} is a {kind} model, and {run.name} made a {folder_kind(own)} one; name its like.")
    ours, theirs = load_vocabulary(own).tokens, load_vocabulary(folder).tokens
    if theirs[: len(ours)] != ours:  # a fine-tune may have added a marker, such as for padding
        raise InputError(
            f"{reference} has another tokenizer than {run.name} ({len(theirs):,} tokens against {len(ours):,}, or "
            "other ids); name a model that was trained on from this run's, and saved with its tokenizer."
        )
    return fetch(pin, "weights")
