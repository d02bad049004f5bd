"""What is made of a finished run: its exports, and the scores of another folder in its place."""

import logging
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from tokengraft.pipeline.evaluate.checks import check_run, failures
from tokengraft.pipeline.hub.repository import Pin, fetch, pin_model, stored_pin
from tokengraft.pipeline.system.errors import InputError
from tokengraft.pipeline.system.files import Json, read_json
from tokengraft.pipeline.system.memory import keeping
from tokengraft.pipeline.train.spec import LOSSES
from tokengraft.tasks.plan.keys import Plan
from tokengraft.tasks.runs.records import Record
from tokengraft.tasks.runs.source_copy import has_fingerprint, public_name
from tokengraft.tasks.runs.states import Invocation
from tokengraft.tasks.steps import evaluate
from tokengraft.tasks.steps.inputs import Inputs
from tokengraft.tasks.steps.step import Job, Step
from tokengraft.tasks.store.artifacts import Store
from tokengraft.tasks.store.destination import drafting, new_folder

log = logging.getLogger(__name__)

# A run's model, written outside `outputs/` as a folder that stands by itself.


def export_run(
    run: Record,
    destination: Path,
    format_name: str,
    sibling: str | None,
    adapter: Path | None = None,
    quantize: str | None = None,
) -> Json:
    """With `sibling`, that fine-tune of the run's source gets the run's vocabulary, and is exported instead.

    With `adapter`, the folder also holds that adapter of the source, made to fit.
    """
    if format_name not in ("hf", "gguf"):
        raise InputError(f"There is no format {format_name!r}; choose hf, which vLLM reads too, or gguf.")
    if quantize is not None and (quantize.lower(), format_name) != ("q8_0", "gguf"):
        raise InputError("--quantize takes only q8_0, with --format gguf; make other types with llama-quantize.")
    if sibling == "":
        raise InputError("--sibling is empty; name a fine-tune of the run's source, or leave it out.")
    if adapter and (sibling or format_name != "hf"):
        raise InputError(
            "--adapter goes with neither --sibling nor gguf; merge the adapter, and name that with --sibling."
        )
    destination = new_folder(destination)
    model = _model(run)
    facts = _facts(run, model)
    from tokengraft.pipeline.export.card import cautions
    from tokengraft.pipeline.export.gguf import export_gguf
    from tokengraft.pipeline.export.hf import export_hf
    from tokengraft.pipeline.export.peft import write_merged

    with drafting(destination, "export") as draft:
        report: Json = {"training_is_unfinished": not run.has("train")}
        if sibling:
            report["sibling"], facts = _adapt_sibling(run, model, sibling, draft / "sibling", facts)
            model = draft / "sibling"
        if adapter:
            report["adapter"] = _carry_adapter(run, model, adapter.expanduser(), draft / "adapter")
            facts |= {"metrics": {}, "adapter": "beside"}  # the run's scores are not the adapter's
            if "vllm" in run.workflow.export:
                model, facts["adapter"] = write_merged((draft / "adapter").rename(draft / "carried"), model), "merged"
        report["has_source"] = facts["source_folder"] is not None
        report["failed"] = list(map(str, failures(facts["checks"])))
        report["cautions"] = cautions(model, facts)
        if format_name == "hf":
            _check_head(run, model)
            report |= export_hf(model, draft / "export", facts)
        else:
            report |= export_gguf(model, draft / "export", facts, quantize)
        for path in draft.glob("adapter/*"):
            path.rename(draft / "export" / path.name)
        files = sorted(filter(Path.is_file, (draft / "export").rglob("*")))
        report["files"] = {path.relative_to(draft / "export").as_posix(): path.stat().st_size for path in files}
    return {"folder": str(destination), "format": format_name} | report


def _model(run: Record) -> Path:
    if trained := run.artifact("train"):
        return trained.folder
    initialized = run.finished("init")
    if not run.content["stops_before_train"]:
        raise InputError(
            f"The training of {run.name} has not finished; finish it with {run.rerun()}, "
            f"or settle for the untrained model with {run.rerun('--until', 'init')}.{run.earlier_model()}"
        )
    return initialized.folder


def _check_head(run: Record, model: Path) -> None:
    """A sibling, or a run of an earlier release, may have a head that preflight never saw."""
    from tokengraft.pipeline.export.hf import ignored_head

    if problem := ignored_head(model):
        if "vllm" in run.workflow.export:
            raise InputError(f"export names vllm, but {problem}; choose a tied model, or drop vllm from export.")
        log.warning("Serve it only with transformers: %s. A new run from a tied source stays tied.", problem)


def _facts(run: Record, model: Path) -> Json:
    """For the model card."""
    workflow = run.workflow.model_dump(mode="json")
    # The card says what was done, which may not be what was asked for.
    workflow["train"]["tokens"] = read_json(model / LOSSES).get("tokens_in_all", 0)
    if workflow["init"]["method"] == "auto":
        workflow["init"]["method"] = run.finished("init").report["method"]
    if adopted := run.workflow.tokenizer.origin:
        workflow["tokenizer"]["from"] = public_name(run.store, adopted)
    about_run: Json = {"language": run.workflow.language, "workflow": workflow, "metrics": run.metrics}
    about_run["checks"] = check_run(run.metrics, run.workflow) if run.metrics else []
    return about_source(run.store, run.source_pin, run.source_folder()) | about_run


def about_source(store: Store, pin: Pin, folder: Path | None) -> Json:
    return {"source": public_name(store, pin.reference), "source_folder": folder, "revision": pin.revision}


def _source_weights(run: Record) -> Path:
    """A sibling, and an adapter's saved rows, are carried over as their difference from these."""
    pin = run.source_pin
    if pin.revision:
        return fetch(pin, "weights")
    folder = Path(pin.reference)
    if not has_fingerprint(run.store, folder, run.content["inputs"]["fingerprints"]["model"], with_weights=True):
        raise InputError(
            f"This export needs the source as the run read it, but {folder} has changed or gone; restore it."
        )
    return folder


def _adapt_sibling(run: Record, model: Path, sibling: str, out: Path, facts: Json) -> tuple[Json, Json]:
    from tokengraft.pipeline.checkpoint.sibling import write_sibling

    pin = pin_model(sibling, "--sibling")
    folder = fetch(pin, "weights")
    out.mkdir()
    source = _source_weights(run)
    at_source_level = run.finished("init").report.get("at_source_level", True)
    report = write_sibling(source, model, folder, out, run.workflow.init.pad_to_multiple, at_source_level)
    # The run's scores are not this model's.
    return report, facts | about_source(run.store, pin, folder) | {"metrics": {}, "adapted_base": facts["source"]}


def _carry_adapter(run: Record, model: Path, adapter: Path, out: Path) -> Json:
    from tokengraft.pipeline.export.peft import write_adapter

    out.mkdir()
    source = run.source_folder() or _source_weights(run)
    return write_adapter(adapter, source, lambda: _source_weights(run), model, out)


# `eval NAME FOLDER`: a run's evaluation, with another model in the place of its result. Nothing is stored.


def score_folder(run: Record, reference: str, invocation: Invocation) -> Json:
    """As metrics.json, with the folder's scores under `trained`."""
    folder, inputs = _model_folder(run, reference), _recorded_inputs(run)
    plan = Plan(inputs, run.store, {})
    given = Step("given", "train", lambda job: {})
    final = evaluate.evaluate_step(inputs, plan.text, plan.finals["tokenizer"], None, given)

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
